"""A real PyTorch job. It is played only where the lab's Python has torch."""

import sys
from importlib.util import find_spec
from pathlib import Path

from lab.scenario import HERE, Scenario
from lab.scenarios.training import on_stacked_loop, slow_disk
from support.command import wait_for
from support.stage import CPUS, WORKLOADS


def trains(rig):
    rig.io, panel = rig.cgroup("io"), rig.panel
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = [Path(WORKLOADS).with_name("torch_job.py"), rig.panel_path, on_stacked_loop(rig)]
    enter = ["env", "PYTHONWARNINGS=ignore", "GLOO_SOCKET_IFNAME=lo", "OMP_NUM_THREADS=1"]
    enter += ["sh", "-c", f'echo $$ > {rig.io.folder}/cgroup.procs; exec "$@"', "sh"]
    rig.process = rig.start(*enter, "taskset", "-c", ",".join(map(str, CPUS)), *torchrun, *script)
    rig.callback(rig.io.kill)  # torchrun gives each rank a session of its own
    wait_for(lambda: panel.steps > 20)
    return rig.process


def slow_transform(rig):
    rig.panel.transform_s = rig.draw("transform_s", 0.1, 0.3)
    return "random_crop"


def slowed_rank(rig):
    rig.panel.extra_s = rig.draw("extra_s", 0.04, 0.1)
    return f"rank PID {int(rig.panel.last_rank_pid)}", "log_metrics"


SCENARIOS = [
    Scenario("torch-slow-transform", HERE, trains, slow_transform, "input-bound", "stall", watch_s=20),
    Scenario("torch-slow-disk", HERE, trains, slow_disk, "storage-latency", "stall"),
    Scenario("torch-slowed-rank", HERE, trains, slowed_rank, "straggler", "stall"),
] * bool(find_spec("torch"))
