"""Builds and steers the stand-in NVML of `nvml.c`."""

import os
import shutil
import subprocess
import time
from pathlib import Path
from unittest import SkipTest

LIBRARY = "libnvidia-ml.so.1"
GIB = 1 << 30
ADDRESSES = [f"0000:{0x1A + index:02x}:00.0" for index in range(16)]
AT_WORK = {
    "count": 2,
    "busy": 98,
    "gpm": 1,
    "sm": 85,
    "tensor": 55,
    "dram": 40,
    "memory": 80 * GIB,
    "used": 60 * GIB,
    "milliwatts": 640_000,
    "limit": 700_000,
    "default_limit": 700_000,
    "mhz": 1900,
    "max_mhz": 1980,
    "celsius": 60,
    "generation": 5,
    "max_generation": 5,
    "width": 16,
    "max_width": 16,
    "replays": 67,
    "bar1": 128 * GIB,
    "reasons": 4,
    "uncorrected": 0,
    "remap_failed": 0,
    "nvlinks": 18,
    "fabric": 3,
    "fabric_version": 3,
    "xids": 0,
}


def build(folder):
    if not shutil.which("gcc"):
        raise SkipTest("needs gcc")
    subprocess.run(
        ["gcc", "-O1", "-shared", "-fPIC", "-o", folder / LIBRARY, Path(__file__).with_suffix(".c")], check=True
    )
    return folder


class Driver:
    def __init__(self, library_folder, state):
        self.variables = {"LD_LIBRARY_PATH": str(library_folder), "NVML_STATE": str(state)}
        self._state, self.values = state, {}
        self.set(**AT_WORK)

    @property
    def env(self):
        return os.environ | self.variables

    def set(self, gpu=None, **values):
        """For all GPUs, or for one. None takes a figure away."""
        self.values |= {key if gpu is None else f"{gpu}.{key}": value for key, value in values.items()}
        draft = self._state.with_suffix(".new")
        draft.write_text("".join(f"{key} {value}\n" for key, value in self.values.items() if value is not None))
        os.utime(draft, ns=(0, time.time_ns()))  # the kernel's own stamp is too coarse to tell two drafts apart
        draft.replace(self._state)
