"""Reads `/proc/PID/io` once a tick for all probes. The kernel adds up all of a process's threads for each read."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from stallwatch.probes.host import KeptFile, numbers_in
from stallwatch.probes.probe import Context, SharedState

COUNTERS = ("rchar", "wchar", "read_bytes", "write_bytes")
# Readings that are closer together than this share of the interval belong to one tick.
SAME_TICK_SHARE = 0.1
FORGET_AFTER_S = 10.0
MAX_KEPT = 256


@dataclass
class _Reading:
    """Holds a process's file, and what it last said."""

    file: KeptFile
    clock: float = float("-inf")
    counters: Mapping[str, int] = field(default_factory=dict)


class ProcessIo(SharedState):
    """Gives the I/O counters of processes."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._readings: dict[int, _Reading] = {}
        self._forget_at = 0.0

    def of(self, pid: int) -> Mapping[str, int]:
        """Returns a process's `COUNTERS`, or none if they cannot be read."""
        host, now = self._context.host, time.monotonic()
        if now > self._forget_at:
            self._readings = {known: one for known, one in self._readings.items() if now < one.clock + FORGET_AFTER_S}
            self._forget_at = now + FORGET_AFTER_S
        if (reading := self._readings.get(pid)) is None:
            if not host.live or len(self._readings) >= MAX_KEPT:
                return host.numbers(f"/proc/{pid}/io", *COUNTERS)
            reading = self._readings[pid] = _Reading(KeptFile(host, f"/proc/{pid}/io"))
        if now > reading.clock + SAME_TICK_SHARE * self._context.config.interval_s:
            reading.clock, reading.counters = now, numbers_in(reading.file.text(), COUNTERS)
        return reading.counters

    def close(self) -> None:
        self._readings = {}
