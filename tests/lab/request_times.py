"""Compares the request times that the daemon measures with the client's clock, on real servers."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from lab.machine import OLDEST_SUITE, Machine
from stallwatch import Client
from support.command import wait_for
from support.load import percentile, start_load
from support.model_servers import llama_server, python_server
from support.stage import CPUS, Stage

ERROR = 0.1
# A server may begin its reply at once. Then the client's own wake-up is most of what it measures.
SHORTEST_S = 0.005
# Keeps the client's clock from counting the client's own waits for a CPU.
PROMPT = ("chrt", "--fifo", "1")
# Before 6.12 the probe reads packets in another way, which only x86-64 has.
MACHINES = (Machine("amd64", 0, OLDEST_SUITE), Machine("amd64", 0), Machine("amd64", -1), Machine("arm64", -1))


class Play(NamedTuple):
    start: object
    server: dict
    requests: list
    load: dict
    is_apart: bool = False
    """The server and the client each have a network of their own, and a link between them."""


PLAYS = {
    "uvicorn-5-ms": Play(python_server, {}, [{"work": 2, "sleep_ms": 4.5}], {"rate": 80, "count": 501}),
    "uvicorn-workers": Play(
        python_server,
        {"workers": 2, "host": "::1"},
        [{"sleep_ms": 30}, {"sleep_ms": 10, "tokens": 8, "stream": 1}],
        {"clients": 2, "count": 21, "keep_alive": False},
    ),
    "uvicorn-blocked-loop": Play(
        python_server, {"engine": "loop"}, [{"sleep_ms": 40}], {"rate": 18, "poisson": True, "count": 151}
    ),
    "uvicorn-stream": Play(
        python_server, {"engine": "process"}, [{"tokens": 30, "stream": 1}], {"clients": 4, "count": 41}
    ),
    "uvicorn-30-s": Play(
        python_server,
        {},
        [{"sleep_ms": 100, "tokens": 100, "stream": stream} for stream in (0, 0, 1)],
        {"clients": 3, "count": 3},
    ),
    "uvicorn-container": Play(
        python_server,
        {"host": "10.0.0.1"},
        [{"tokens": 8, "pad": 50_000, "stream": stream} for stream in (0, 1)],
        {"clients": 2, "count": 101},
        is_apart=True,
    ),
    "llama-short": Play(llama_server, {}, [{"tokens": 6}], {"rate": 30, "count": 201}),
    "llama-queued-streams": Play(
        llama_server, {"slots": 2}, [{"tokens": 64, "stream": 1}], {"clients": 4, "count": 41, "keep_alive": False}
    ),
    "llama-long": Play(llama_server, {}, [{"tokens": 1500, "stream": 1}], {"clients": 5, "count": 5}),
}


def _two_networks(stage):
    """Returns a command prefix for each end of a link."""
    keepers = [stage.workload("asleep", name="keeper", prefix=["unshare", "--net"]) for _ in range(2)]
    ends = [["nsenter", f"--target={keeper.pid}", "--net"] for keeper in keepers]
    subprocess.run([*ends[0], *f"ip link add end1 type veth peer end2 netns {keepers[1].pid}".split()], check=True)
    for number, end in enumerate(ends, 1):
        setup = f"ip address add 10.0.0.{number}/24 dev end{number} && ip link set end{number} up"
        subprocess.run([*end, "sh", "-c", setup], check=True)
    return ends


def compare(stage, name):
    """Returns the daemon's and the client's value of each figure. The daemon is not told of the server."""
    play = PLAYS[name]
    stage.daemon()
    cgroup = stage.cgroup("io")
    inside, outside = _two_networks(stage) if play.is_apart else ((), ())
    server = play.start(stage, cpus=CPUS[-1:], cgroups=[cgroup], prefix=inside, wait=not inside, **play.server)
    requests = [server.request(**knobs) for knobs in play.requests]
    with Client(stage.socket, timeout_s=120) as client:

        def is_ours(job):
            pids = set(map(int, (cgroup.folder / "cgroup.procs").read_text().split()))
            return any(rank.pid in pids for rank in job.ranks)

        def signal(answer):
            return next((job.requests for job in answer.signals.jobs or () if job.requests and is_ours(job)), None)

        warm_up = start_load(stage, server, server.request(tokens=4), prefix=outside, rate=40)
        wait_for(lambda: signal(client.check(1)))
        warm_up.stop()
        wait_for(lambda: not (last := signal(client.check(1))).count and not last.in_flight)
        client.begin()
        load = start_load(stage, server, *requests, cpus=CPUS[:1], prefix=[*outside, *PROMPT], **play.load)
        replies = load.wait()
        with Client(stage.socket) as other:  # a period ends with the last whole tick, and a shorter check awaits none
            wait_for(lambda: not signal(other.check(1)).in_flight)
        ours = signal(client.end())
    assert all(reply.status == 200 for reply in replies)
    whole, first_byte = [reply.whole_s for reply in replies], [reply.first_byte_s for reply in replies]
    compared = {"count": (ours.count, len(replies))}
    for prefix, times in (("", whole), ("first_byte_", first_byte)):
        for figure, share in (("p50_s", 0.5), ("p99_s", 0.99)):
            compared[prefix + figure] = getattr(ours, prefix + figure), round(percentile(times, share), 5)
    return compared


def check(name):
    with tempfile.TemporaryDirectory(prefix="stallwatch-lab-") as folder, Stage(Path(folder)) as stage:
        compared = compare(stage, name)
    assert not wrong(compared), compared
    return compared


def wrong(compared):
    allowed = {name: ERROR * max(theirs, SHORTEST_S) for name, (_, theirs) in compared.items()} | {"count": 0}
    return {name: (ours, theirs) for name, (ours, theirs) in compared.items() if abs(ours - theirs) > allowed[name]}
