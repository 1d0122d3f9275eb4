"""The simulated GPU: the clock of `driver.c`, and a stand-in NVML that follows it."""

import ctypes
import mmap
import os
import time
from collections import deque
from typing import NamedTuple

from lab.cuda import build
from support import nvml

# NVML's utilisation covers between a sixth of a second and a second, by the model.
FEED_EVERY_S, FEEDS_PER_PERIOD = 0.2, 5
ALONE, MIG, SHARED = "NVML", "MIG", "shared"
"""What NVML tells: the job's own utilisation; none, as of an A100's slice; or that of a GPU that another keeps busy."""


class _Clock(ctypes.Structure):
    _fields_ = (
        *(
            (name, ctypes.c_uint64)
            for name in ("version", "busy_until_ns", "queued_ns", "launches", "blocked_ns", "pid")
        ),
        ("slowness", ctypes.c_double),
    )


class Totals(NamedTuple):
    wall_s: float
    busy_s: float
    blocked_s: float
    launches: float

    def since(self, earlier):
        return Totals(*(now - before for now, before in zip(self, earlier, strict=True)))

    def per(self, steps):
        return Totals(*(total / steps for total in self))


class Device:
    """One GPU for one process. It feeds NVML until `rig` is closed."""

    def __init__(self, rig, view=ALONE, *, for_torch=True):
        folder = rig.public / "cuda"
        folder.mkdir()
        path = build.libraries(folder, for_torch=for_torch) / "clock"
        path.write_bytes(bytes(ctypes.sizeof(_Clock)))
        path.chmod(0o666)
        with path.open("r+b") as file:
            self.clock = _Clock.from_buffer(mmap.mmap(file.fileno(), 0))
        self.clock.slowness = 1.0
        self.nvml, self._view = nvml.Driver(folder, folder / "nvml"), view
        self.nvml.set(count=1, gpm=None, sm=None, tensor=None, instances=1 if view == MIG else None)
        if view == SHARED:
            self.nvml.set(other_pid=rig.neighbour("asleep", name="tenant").pid)
        preloaded = ":".join(str(folder / name) for name in (build.DRIVER, build.RUNTIME, build.BLAS))
        self.job_variables = {"LD_PRELOAD": preloaded, "CUDA_RIG_CLOCK": str(path)}
        self._past = deque([self.totals()], maxlen=FEEDS_PER_PERIOD)
        rig.repeat((self._feed, FEED_EVERY_S))

    @property
    def job_env(self):
        return os.environ | self.job_variables

    def totals(self):
        """What the GPU has done so far, without the work that is still queued."""
        while True:
            version, clock, now_ns = self.clock.version, _Clock.from_buffer_copy(self.clock), time.monotonic_ns()
            if version == self.clock.version and not (version % 2 and os.path.exists(f"/proc/{clock.pid}")):
                busy_ns = clock.queued_ns - max(0, clock.busy_until_ns - now_ns)
                return Totals(now_ns / 1e9, busy_ns / 1e9, clock.blocked_ns / 1e9, clock.launches)
            time.sleep(0.0001)

    def _feed(self):
        now = self.totals()
        period = now.since(self._past[0])
        self._past.append(now)
        busy = 1.0 if self._view == SHARED else min(1.0, max(0.0, period.busy_s / period.wall_s))
        readings = {"busy": round(100 * busy), "dram": round(40 * busy), "milliwatts": round(90_000 + 550_000 * busy)}
        self.nvml.set(pid=self.clock.pid if os.path.exists(f"/proc/{self.clock.pid}") else 0, **readings)
