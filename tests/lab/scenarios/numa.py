"""Two NUMA nodes. The PCI device on node 1 is emulated; a stand-in for the driver's file makes it a GPU."""

import os
from pathlib import Path

from lab.machine import ACCELERATOR_BUS
from lab.rig import CORE, OTHER
from lab.scenario import Scenario
from lab.scenarios.common import TWO_NODES

ADDRESS = f"0000:{ACCELERATOR_BUS + 1:02x}:00.0"
SCAN = Path("/sys/kernel/debug/sched/numa_balancing")


def on_a_gpu(rig):
    """The driver's files are stand-ins, and an empty library has CUDA's name."""
    rig.run(f"""
        mount -t tmpfs none /proc/driver
        mkdir -p /proc/driver/nvidia/gpus/{ADDRESS}
        echo 'Device Minor: 0' > /proc/driver/nvidia/gpus/{ADDRESS}/information
        touch /dev/nvidia0
        cp /usr/lib/*/libdl.so.2 {rig.folder}/libcuda.so.1
    """)
    rig.callback(rig.run, "umount -l /proc/driver; rm /dev/nvidia0")
    hold = ["sh", "-c", 'exec "$@" 9</dev/nvidia0', "sh", "numactl", "--localalloc"]
    hold += ["env", f"LD_PRELOAD={rig.folder}/libcuda.so.1"]
    return rig.job("touch_memory", rig.draw("mib", 100, 200), prefix=hold)


def keeps_a_heap(rig):
    return rig.job("touch_memory", rig.draw("mib", 100, 200))


def placed(*policy):
    return lambda rig: rig.job("touch_memory", rig.draw("mib", 100, 200), prefix=["numactl", *policy])


def beside_a_loader(rig):
    rig.neighbour("renew_memory", rig.draw("mib_s", 30, 60), prefix=["numactl", "--preferred=1"])
    return placed("--localalloc")(rig)


def pin_far(rig):
    os.sched_setaffinity(rig.process.pid, {OTHER})
    os.sched_setaffinity(0, {CORE})
    return "pinned to node 0", ADDRESS


def move_pages_far(rig):
    rig.run(f"migratepages {rig.process.pid} 1 0")
    return "of its memory on node 0"


def fill_the_node(rig):
    rig.neighbour("fill_node", 1, prefix=["numactl", "--preferred=1"])
    return "node 1 is full"


def scans(low_ms, high_ms, step_mib=256):
    """A pass over the job's memory takes the period, in steps. In an emulator, a step of 256 MiB costs seconds."""

    def change(rig):
        period_ms = rig.draw("scan_ms", low_ms, high_ms)
        rig.set(SCAN / "scan_size_mb", step_mib)
        rig.set(SCAN / "scan_period_min_ms", period_ms)
        rig.set(SCAN / "scan_period_max_ms", period_ms)
        rig.set("/proc/sys/kernel/numa_balancing", 1)

    return change


def unbalanced(rig):
    rig.set("/proc/sys/kernel/numa_balancing", 0)
    return keeps_a_heap(rig)


SCENARIOS = [
    Scenario("rank-on-far-node", TWO_NODES, on_a_gpu, pin_far, "numa-misplacement", "risk"),
    Scenario("memory-on-far-node", TWO_NODES, on_a_gpu, move_pages_far, "numa-misplacement", "risk", early=True),
    Scenario("node-overflows", TWO_NODES, beside_a_loader, fill_the_node, "numa-misplacement", "risk"),
    Scenario("interleaved", TWO_NODES, placed("--interleave=all"), like="numa-misplacement"),
    Scenario("eager-balancing", TWO_NODES, unbalanced, scans(20, 100), "numa-balancing", "stall"),
    Scenario("cheap-balancing", TWO_NODES, unbalanced, scans(900_000, 1_800_000, 1), like="numa-balancing"),
]
