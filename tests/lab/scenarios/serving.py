"""Real inference servers under a load generator, and faults on their host."""

import os
import shutil
import sys
from functools import partial
from pathlib import Path

from lab.rig import CORE, OTHER
from lab.scenario import HERE, Scenario
from lab.scenarios import raid
from lab.scenarios.common import NODE
from support.load import start_load
from support.model_servers import PythonServer, free_port, llama_server, python_server

SCRIPT = "/srv/serve.py"


def _loaded(rig, server, request, **load):
    rig.server, rig.request, rig.load_options = server, request, load
    rig.load = start_load(rig, server, request, cpus=[OTHER], **load)
    return server


def _python(rig, load, cgroups=(), **options):
    rig.cpu = rig.cgroup()
    server = python_server(rig, cpus=[CORE], cgroups=[rig.cpu, *cgroups], **options)
    return _loaded(rig, server, server.request(), **load)


def threaded(rig):
    return _python(rig, {"rate": 15}, work=100)


def with_engine(rig):
    return _python(rig, {"clients": 2}, engine="process", work=50, tokens=4)


def with_workers(rig):
    return _python(rig, {"rate": 10, "keep_alive": False}, workers=2, work=100)


def lightly_loaded(rig):
    return _python(rig, {"rate": 2}, work=120)


def with_large_heap(rig):
    return _python(rig, {"rate": 5}, work=50, heap=rig.draw("heap", 300_000, 600_000))


def llama(rig):
    rig.cpu = rig.cgroup()
    server = llama_server(rig, cpus=[CORE], cgroups=[rig.cpu])
    return _loaded(rig, server, server.request(tokens=32), rate=4)


def reads_features(rig):
    rig.disk, rig.io = rig.loop_device(), rig.cgroup("io")
    return _python(rig, {"clients": 2}, [rig.io], work=100, file=rig.disk, read_kib=256)


def warms_up(rig, touch_mib=16):
    """Its first requests read the weights from the disk."""
    rig.memory, weights = rig.cgroup("memory"), rig.folder / "weights"
    with weights.open("wb") as file:
        file.write(b"x" * (256 << 20))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # the server is then charged for its pages
    return _python(rig, {"rate": 8}, [rig.memory], work=50, file=weights, touch_mib=touch_mib)


def maps_weights(rig):
    """A fast disk reads a few MiB again in less time than a request varies by, so each request touches many."""
    server = warms_up(rig, touch_mib=128)
    server.get("/generate?touch_mib=256")
    return server


def reads_array(rig):
    rig.run("mkdir -p /srv; ip link set lo up")
    shutil.copy(Path(__file__).parents[1] / "array_server.py", SCRIPT)
    port, log = free_port(), rig.folder / "server.log"
    with log.open("w") as file:
        process = rig.start(
            "taskset", "-c", CORE, sys.executable, SCRIPT, raid.make_array(rig, 1, "ab"), port, stderr=file
        )
    server = PythonServer(process, port, log).wait_until_ready()
    return _loaded(rig, server, server.request(), rate=2)


def quota(rig):
    rig.cpu.limit_cpu(rig.draw("cpus", 0.3, 0.6))
    return rig.cpu.folder.name


def hogs(rig):
    for _ in range(rig.draw("hogs", 1, 2)):
        rig.neighbour("busy", name="greedy", cpus=[CORE])
    return "greedy"


def collect(rig):
    rig.server.set(collect=1)


def limit_reads(rig):
    rig.io.limit_io(rig.disk, "rbps", rig.draw("mib_s", 2, 4) << 20)
    return rig.io.folder.name


def limit_memory(rig):
    used = int((rig.memory.folder / ("memory.current" if rig.memory.v2 else "memory.usage_in_bytes")).read_text())
    rig.memory.limit_memory((used >> 20) - rig.draw("short_mib", 120, 180))
    return rig.memory.folder.name


def double_the_load(rig):
    start_load(rig, rig.server, rig.request, cpus=[OTHER], **rig.load_options)


def hog_an_idle_server(rig):
    rig.load.stop()
    hogs(rig)
    rig.cpu.limit_cpu(0.05)


def burst(rig):
    rig.repeat((partial(start_load, rig, rig.server, rig.request, cpus=[OTHER], clients=8, count=24), 7))


served = partial(Scenario, serves=True, watch_s=30)
REBUILD_WORDS = ("p99 latency is", "up from", "at the same load. Requests wait", "on this node will not help")
SCENARIOS = [
    served("server-quota", HERE, with_engine, quota, "cpu-quota", "stall"),
    served("server-quota-from-the-start", HERE, with_engine, quota, "cpu-quota", "stall", early=True),
    served("server-neighbour", HERE, with_workers, hogs, "cpu-contention", "stall"),
    served("server-neighbour-at-light-load", HERE, lightly_loaded, hogs, "cpu-contention", "stall"),
    served("server-neighbour-of-llama", HERE, llama, hogs, "cpu-contention", "stall"),
    served("server-gc", HERE, with_large_heap, collect, "python-gc", "stall"),
    served("server-io-limit", HERE, reads_features, limit_reads, "io-throttle", "stall"),
    served("server-memory", HERE, maps_weights, limit_memory, "memory-pressure", "stall"),
    served("server-twice-the-load", HERE, with_engine, double_the_load, "request-latency", "stall", twin=False),
    served("server-idle-beside-faults", HERE, threaded, hog_an_idle_server, like="cpu-contention"),
    served("server-warm-up", HERE, warms_up, like="storage-latency"),
    served("server-bursts", HERE, threaded, burst, like="request-latency"),
    served("server-raid-rebuild", NODE, reads_array, raid.rebuild, "raid-rebuild", "stall", words=REBUILD_WORDS),
]
