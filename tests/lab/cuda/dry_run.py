"""Runs the four jobs of `make test-gpu` on the simulated GPU, so that they keep working between runs on a real one."""

import subprocess
import sys
import tempfile
from pathlib import Path

from gpu.trials import TRIALS

from lab.cuda import build
from lab.cuda.device import Device
from lab.rig import Rig


def run(prefix=()):
    """Returns what it prints, and raises if it fails. With no CUPTI, the profiler's columns are empty."""
    with tempfile.TemporaryDirectory(prefix="stallwatch-lab-") as folder, Rig(Path(folder), 0) as rig:
        device, results = Device(rig), rig.public / "results"
        results.mkdir()
        results.chmod(0o777)
        variables = (f"--job-env={name}={value}" for name, value in device.job_variables.items())
        command = [
            *prefix,
            sys.executable,
            "-m",
            "gpu",
            f"--results={results}",
            *variables,
            *(one.name for one in TRIALS),
        ]
        env = device.nvml.env | {"GPU_PYTHON": str(build.PYTHON)}
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        print(done.stdout)
        raise RuntimeError(done.stdout)
    return f"\n{done.stdout}"
