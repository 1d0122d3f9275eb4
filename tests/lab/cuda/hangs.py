"""Hangs two ranks of PyTorch's real NCCL process group, over the simulated GPU and a stand-in for NCCL."""

import subprocess
import tempfile
import time
from pathlib import Path

from lab.cuda import build
from lab.cuda.device import Device
from lab.failures import CASES, HANG, LIMITS_S
from lab.rig import Rig
from stallwatch import Client
from support.command import wait_for
from support.launchers import OWN_NETWORK

JOB = Path(__file__).with_name("ranks_job.py")
VICTIM, WATCH_S = 1, 40.0
# By play, the ranks to blame and what the verdict has to say. The last is healthy.
PLAYS = {
    "deadlock": ((VICTIM,), "waits for a lock in deadlock"),
    "endless-kernel": ((VICTIM,), "endless_kernel"),
    "lost-link": ((), "no rank is at fault"),
    "checkpoint": None,
}


def _start(rig, device, name):
    (peers := rig.public / "peers").write_bytes(bytes(64))
    preloaded = f"{device.job_variables['LD_PRELOAD']}:{rig.public / 'cuda' / build.NCCL}"
    variables = device.job_env | {"LD_PRELOAD": preloaded, "CUDA_RIG_PEERS": str(peers), "WORLD_SIZE": "2"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    script = 'for rank in 0 1; do RANK=$rank "$@" & echo $!; done; wait'
    command = build.PYTHON, JOB, rig.public / "go", name.replace("-", "_"), VICTIM
    launcher = rig.start(*OWN_NETWORK, "sh", "-c", script, "sh", *command, env=variables, stdout=subprocess.PIPE)
    device.nvml.set(count=2)
    for gpu in (0, 1):
        device.nvml.set(gpu, pid=int(launcher.stdout.readline()))


def check(name):
    """Returns what the daemon said, and raises if that is wrong."""
    with tempfile.TemporaryDirectory(prefix="stallwatch-lab-") as folder, Rig(Path(folder), 0) as rig:
        device = Device(rig)
        _start(rig, device, name)
        rig.daemon(env=device.nvml.env)
        with Client(rig.socket, timeout_s=120) as client:
            wait_for(lambda: any(job.steps and job.steps.count > 20 for job in client.check().signals.jobs), pause_s=1)
            (rig.public / "go").touch()
            began, found = time.monotonic(), []
            for answer in client.follow():
                found = [verdict for verdict in answer.verdicts if verdict.case in CASES]
                if found or time.monotonic() > began + WATCH_S:
                    break
        seconds, pauses = time.monotonic() - began, [job.pause for job in answer.signals.jobs]
    if PLAYS[name] is None:
        assert not found, found
        return "quiet"
    ranks, words = PLAYS[name]
    assert [(one.case, one.ranks) for one in found] == [(HANG, ranks)] and seconds < LIMITS_S[HANG], found or pauses
    assert words in found[0].summary and any(rank.number for rank in pauses[0].ranks), found
    return f"after {seconds:.0f} s: {found[0].summary}"
