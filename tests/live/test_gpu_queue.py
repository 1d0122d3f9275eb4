"""Bursts of real uprobes and timers, on a process that feeds a simulated GPU."""

import re
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from lab.cuda import build
from lab.cuda.device import Device
from lab.rig import CORE, Rig
from stallwatch.config import Config
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context
from stallwatch.probes.queues.burst import Bursts
from stallwatch.probes.queues.rank import RankWatch
from stallwatch.probes.queues.runtimes import CUDA_RUNTIME, MATH_LIBRARIES
from stallwatch.probes.symbols.elf import Elf
from stallwatch.samples import Rank
from support.command import wait_for
from support.marks import needs_ebpf

BARE_JOB = Path(build.__file__).with_name("bare_job.py")


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path, 0) as made:
        yield made


def burst_on(pid):
    rank, watch = Rank(pid=pid, tid=pid, name="python"), RankWatch(pid)
    with closing(Context(Host(), Config())) as context:
        watch.add(rank, Bursts(context).run([rank], 1.5)[pid], 0.0, time.monotonic())
    return watch.describe()


@needs_ebpf
@pytest.mark.parametrize(
    ("actions", "hides"), [("launch load sync", True), ("launch sync load", False), ("launch load", True)]
)
def test_a_burst_tells_a_hidden_delay_from_an_exposed_one(rig, actions, hides):
    device = Device(rig, for_torch=False)
    job, seen = rig.start(sys.executable, BARE_JOB, *actions.split(), env=device.job_env), []
    wait_for(lambda: device.totals().launches > 2000)

    def agrees():
        before, feeding = device.totals(), burst_on(job.pid).feeding
        truth = device.totals().since(before)
        seen.append((feeding, idle := 1 - truth.busy_s / truth.wall_s))
        is_right = feeding and feeding.idle == pytest.approx(idle, abs=0.05) and feeding.paused > 0.25
        return is_right and (feeding.paused - feeding.idle > 0.2) == hides

    wait_for(agrees, lambda: seen)
    assert job.poll() is None


@needs_ebpf
def test_a_wait_for_a_cpu_inside_a_launch_is_no_slack(rig):
    device = Device(rig, for_torch=False)
    device.clock.slowness = 0.001
    job = rig.start("taskset", "-c", CORE, sys.executable, BARE_JOB, "launch", env=device.job_env)
    rig.neighbour("busy", cpus=[CORE])
    feeding = wait_for(lambda: burst_on(job.pid).feeding)
    assert feeding.idle is None and feeding.paused > 0.2


@needs_ebpf
def test_a_process_that_launches_nothing_or_has_no_runtime_is_unknown(rig):
    device = Device(rig, for_torch=False)
    quiet = rig.workload("asleep", env=device.job_env)
    assert burst_on(quiet.pid).reason == "next to no launch was seen in libcudart.so.13"
    assert burst_on(rig.workload("asleep").pid).reason == "it has loaded neither libcudart nor libamdhip64"


@pytest.mark.parametrize("library", [CUDA_RUNTIME, *MATH_LIBRARIES])
def test_nvidias_own_libraries_have_each_function_that_is_probed(library):
    if not (files := list(build.ENVIRONMENT.glob("lib/*/site-packages/nvidia/*/lib/*"))):
        pytest.skip("needs the CUDA environment that `make lab` builds")
    (path,) = (one for one in files if re.fullmatch(library.library, one.name))
    names = [name for (name,) in library.targets.values()]
    with path.open("rb") as file:
        assert len(set(Elf(file.fileno()).function_offsets(names).values())) == len(names)
