"""Several faults at once, and one that keeps coming back."""

from lab.rig import CORE
from lab.scenario import HERE, Scenario
from lab.scenarios.common import NODE, computes

EVERY_S = 20


def trains(disk):
    def job(rig):
        rig.disk, rig.cpu = disk(rig), rig.cgroup()
        rig.io = rig.cpu if rig.cpu.v2 else rig.cgroup("io")
        process = rig.job("train", rig.disk, cgroup=rig.cpu)
        rig.io.add(process)
        return process

    return job


def _quota_and_hog(rig):
    rig.cpu.limit_cpu(rig.draw("cpus", 0.1, 0.16))
    for _ in range(2):
        rig.neighbour("busy", name="greedy", cpus=[CORE])
    return "greedy", rig.disk.name, rig.cpu.folder.name


def quota_hog_and_io_limit(rig):
    rig.io.limit_io(rig.disk, "riops", rig.draw("riops", 80, 120))
    return _quota_and_hog(rig)


def quota_hog_and_slow_drive(rig):
    rig.cap_drive("a", iops=rig.draw("iops", 40, 60))
    return _quota_and_hog(rig)


def quota_in_bouts(rig):
    cpus, seconds = rig.draw("cpus", 0.2, 0.6), rig.draw("bout_s", 4.0, 7.0)
    rig.repeat((lambda: rig.cpu.limit_cpu(cpus), seconds), (lambda: rig.cpu.limit_cpu(None), EVERY_S - seconds))


CPU_CASES = ("cpu-quota", "cpu-contention")
SCENARIOS = [
    Scenario(
        "three-at-once",
        HERE,
        trains(lambda rig: rig.loop_device()),
        quota_hog_and_io_limit,
        (*CPU_CASES, "io-throttle"),
        "stall",
    ),
    Scenario(
        "three-at-once-nvme",
        NODE,
        trains(lambda rig: rig.nvme()),
        quota_hog_and_slow_drive,
        (*CPU_CASES, "storage-latency"),
        "stall",
    ),
    Scenario("every-20-s", HERE, computes, quota_in_bouts, "cpu-quota", "stall", bouts=3),
]
