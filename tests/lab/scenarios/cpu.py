"""Quotas, neighbours, affinity and hot kernel paths."""

import os
import signal
from pathlib import Path

from lab.rig import CORE, OTHER
from lab.scenario import HERE, Scenario
from lab.scenarios.common import computes


def computes_in_child_cgroup(rig):
    rig.cpu = rig.cgroup()
    return rig.job("busy", cgroup=rig.cgroup(parent=rig.cpu))


def half_busy(rig):
    rig.cpu = rig.cgroup()
    return rig.job("half_busy", cgroup=rig.cpu)


def workers(rig):
    return rig.job("workers", CORE, OTHER, cpus=None)


def many_workers(rig):
    return rig.job("workers", *["any"] * (2 * os.cpu_count()), cpus=range(os.cpu_count()))


def works(*work):
    return lambda rig: rig.job(*work)


def turns_to(*work):
    """A job that computes until it is signalled."""
    return lambda rig: rig.job("busy_until_signalled", *work)


def signal_the_job(*words):
    return lambda rig: rig.process.send_signal(signal.SIGUSR1) or words


def quota(rig):
    rig.cpu.limit_cpu(rig.draw("cpus", 0.15, 0.8))
    return rig.cpu.folder.name


def roomy_quota(rig):
    rig.cpu.limit_cpu(rig.draw("cpus", 1.2, 2.0))


def hogs(rig):
    for _ in range(rig.draw("hogs", 1, 3)):
        rig.neighbour("busy", name="greedy", cpus=[CORE])
    return "greedy"


def bursty_hog(rig):
    hog = rig.neighbour("half_busy", rig.draw("burst_s", 0.01, 0.1), name="greedy", cpus=[CORE])
    return f"greedy (PID {hog.pid})"


def hog_elsewhere(rig):
    rig.neighbour("busy", name="greedy")


def one_core(rig):
    for child in Path(f"/proc/{rig.process.pid}/task/{rig.process.pid}/children").read_text().split():
        os.sched_setaffinity(int(child), {CORE})
    return f"CPU {CORE}"


SCENARIOS = [
    Scenario("quota", HERE, computes, quota, "cpu-quota", "stall"),
    Scenario("quota-of-parent", HERE, computes_in_child_cgroup, quota, "cpu-quota", "stall", early=True),
    Scenario("quota-not-reached", HERE, half_busy, roomy_quota, like="cpu-quota"),
    Scenario("hogs", HERE, computes, hogs, "cpu-contention", "stall"),
    Scenario("bursty-hog", HERE, computes, bursty_hog, "cpu-contention", "stall", early=True),
    Scenario("hog-elsewhere", HERE, computes, hog_elsewhere, like="cpu-contention"),
    Scenario("hog-beside-a-spin", HERE, works("yielding"), hogs, like="cpu-contention"),
    Scenario("workers-on-one-core", HERE, workers, one_core, "cpu-affinity", "stall"),
    Scenario("job-fills-every-core", HERE, many_workers, like="cpu-affinity"),
    Scenario("page-faults", HERE, turns_to("churn_memory"), signal_the_job("page faults"), "kernel-hotspot", "stall"),
    Scenario("hot-system-call", HERE, turns_to("draw_random"), signal_the_job("getrandom"), "kernel-hotspot", "stall"),
    Scenario("kernel-copies", HERE, works("copy", "/dev/zero"), like="kernel-hotspot"),
]
