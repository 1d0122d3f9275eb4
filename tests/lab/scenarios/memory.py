"""Limits that a job outgrows, and a node that runs out."""

from lab.scenario import HERE, Scenario
from lab.scenarios.common import NODE

DATA_MIB = 160


def _data_set(rig, folder):
    rig.memory, rig.data = rig.cgroup("memory"), folder / "data"
    rig.run(f"dd if=/dev/zero of={rig.data} bs=1M count={DATA_MIB} oflag=direct")


def scans(rig):
    _data_set(rig, rig.file_system(rig.loop_device(mib=256)))
    return rig.job("scan_file", rig.data, cgroup=rig.memory)


def maps(rig):
    _data_set(rig, rig.file_system(rig.loop_device(mib=256)))
    return rig.job("touch_file", rig.data, cgroup=rig.memory)


def streams(rig):
    """It reads far more than its limit, and each page once."""
    rig.memory, data = rig.cgroup("memory"), rig.folder / "sparse"
    rig.run(f"truncate -s 1T {data}")
    rig.memory.limit_memory(rig.draw("limit_mib", 64, 128))
    return rig.job("scan_file", data, cgroup=rig.memory)


def heap_with_swap(rig):
    swap, rig.memory = rig.nvme("c"), rig.cgroup("memory")
    rig.run(f"mkswap {swap} && swapon {swap}")
    rig.callback(rig.run, f"swapoff {swap}")
    return rig.job("touch_memory", DATA_MIB, cgroup=rig.memory)


def tight_limit(rig):
    rig.memory.limit_memory(rig.draw("limit_mib", 50, 120))
    return rig.memory.folder.name


def roomy_limit(rig):
    rig.memory.limit_memory(rig.draw("limit_mib", 200, 300))


def neighbour_at_its_limit(rig):
    theirs, data = rig.cgroup("memory"), rig.folder / "theirs"
    rig.run(f"truncate -s {DATA_MIB}M {data}")
    theirs.limit_memory(rig.draw("limit_mib", 50, 120))
    rig.neighbour("scan_file", data, cgroup=theirs)


def node_runs_out(rig):
    """The guest's idle pages go to swap first, so more is taken until some of the job's are there."""
    rig.neighbour("take_memory", rig.draw("missing_mib", 50, 100))
    for _ in range(8):
        if int(rig.run(f"grep VmSwap /proc/{rig.process.pid}/status").split()[1]) > 20 << 10:
            break
        rig.neighbour("take_memory", 20)
    return "node is short"


SCENARIOS = [
    Scenario("data-outgrows-limit", HERE, scans, tight_limit, "memory-pressure", "stall"),
    Scenario("mapping-outgrows-limit", HERE, maps, tight_limit, "memory-pressure", "stall", early=True),
    Scenario("memory-limit-not-reached", HERE, scans, roomy_limit, like="memory-pressure"),
    Scenario("full-calm-page-cache", HERE, streams, like="memory-pressure"),
    Scenario("neighbour-at-its-limit", HERE, scans, neighbour_at_its_limit, like="memory-pressure"),
    Scenario("heap-swaps-at-limit", NODE, heap_with_swap, tight_limit, "memory-pressure", "stall"),
    Scenario("node-swaps", NODE, heap_with_swap, node_runs_out, "memory-pressure", "stall"),
]
