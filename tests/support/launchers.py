"""Starts `torch_job.py` through the launchers that users run, from the environment that `make test` builds for them."""

import os
import secrets
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from unittest import SkipTest

from support.command import PROJECT, wait_for
from support.services import Slurm
from support.stage import CPUS, Cgroup
from support.training import Panel

BIN = PROJECT / ".lab/frameworks/bin"
PYTHON, SCRIPT = BIN / "python", Path(__file__).with_name("torch_job.py")
WARM_UP_STEPS = 10
ENVIRONMENT = {"PYTHONWARNINGS": "ignore", "GLOO_SOCKET_IFNAME": "lo", "PYTHONDONTWRITEBYTECODE": ""}
RENDEZVOUS = ["env", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=29500"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
# `spawn` gives its semaphores names, which a job that is killed would leave behind.
OWN_SHM = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]
# The command before the script, and the script's `api`. Each starts two ranks, unless its line says otherwise.
LAUNCHERS = {
    "python": ([PYTHON], "plain"),
    "torchrun": ([BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"], "plain"),
    "torchrun-3": ([BIN / "torchrun", "--nproc-per-node=3", "--master-addr=127.0.0.1"], "plain"),
    "elastic": ([BIN / "torchrun", "--nproc-per-node=3", "--master-addr=127.0.0.1", "--max-restarts=1"], "plain"),
    "lightning": ([PYTHON], "lightning"),
    # With no GPU, --multi_gpu still starts the ranks as it does on GPUs, and the script asks for the CPU.
    "accelerate": ([BIN / "accelerate", "launch", "--multi_gpu", "--num_processes=2"], "accelerate"),
    "spawn": ([*OWN_SHM, *RENDEZVOUS, PYTHON], "spawn"),
    "mpirun": ([*RENDEZVOUS, *MPIRUN, PYTHON], "plain"),
    "srun": ([*RENDEZVOUS, "srun", "--ntasks=2", PYTHON], "plain"),
}
# PyTorch's store listens on every address, so each job gets a network with nothing but loopback.
OWN_NETWORK = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
CONTAINER = ["unshare", "--pid", "--fork", "--mount-proc", "--ipc", "--uts"]


@dataclass
class Launched:
    process: subprocess.Popen
    panel: Panel
    cgroup: Cgroup
    """An I/O cgroup that holds all its processes, but those that Slurm starts."""
    log: Path
    panel_path: Path

    def wait_for_steps(self, steps=WARM_UP_STEPS):
        wanted = self.panel.steps + steps
        wait_for(lambda: self.panel.steps >= wanted or self.process.poll() is not None, self.log.read_text)
        assert self.process.poll() is None, self.log.read_text()
        return self


def require_frameworks():
    if not PYTHON.exists():
        raise SkipTest("needs PyTorch's environment, which `make test` builds")


def launch(stage, launcher, *, container=False, prefix=(), script=SCRIPT, knobs=(), **options):
    """Starts the job on two CPUs, and returns at once. `options` are the script's, and `knobs` the panel's."""
    require_frameworks()
    if launcher in ("mpirun", "srun") and not shutil.which(launcher):
        raise SkipTest(f"needs {launcher}")
    command, api = LAUNCHERS[launcher]
    name, cgroup = f"job-{secrets.token_hex(4)}", stage.cgroup("io")
    panel_path, log = stage.public / f"{name}.panel", stage.folder / f"{name}.log"
    panel = Panel.open(panel_path)
    panel_path.chmod(0o666)
    network = Slurm(stage, cpus=2).inside if launcher == "srun" else OWN_NETWORK
    enter = ["sh", "-c", f'echo $$ > {cgroup.folder}/cgroup.procs; exec "$@"', "sh"]
    pin = ["taskset", "-c", ",".join(map(str, CPUS[-2:]))]
    for knob, value in dict(knobs).items():
        setattr(panel, knob, value)
    arguments = [script, panel_path, *(f"{option}={value}" for option, value in ({"api": api} | options).items())]
    with log.open("w") as file:
        process = stage.start(
            *(*enter, *pin, *network, *CONTAINER * container, *prefix, *command, *arguments),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            cwd=stage.public,
            env=os.environ | ENVIRONMENT | {"TMPDIR": str(stage.public)},
        )
    stage.callback(cgroup.kill)  # torchrun gives each rank a session of its own
    return Launched(process, panel, cgroup, log, panel_path)
