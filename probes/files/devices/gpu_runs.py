"""Turns the rows of a GPU summary, such as nvidia-smi's table, into one `Gpus` sample, however often it was printed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from stallwatch.probes.files.reader import Reading
from stallwatch.samples import AnySample
from stallwatch.samples.devices import Gpu, Gpus

MAX_GPUS = 256
NO_ROWS: dict[str, float | str] = {"gpus": "none in what could be read; its lines may be wrapped or cut off"}
# From this many runs on, the command was in a loop, and its last run is no more telling than the one before.
LOOP_RUNS = 4
_FIGURE = re.compile(r"\d{1,15}(?:\.\d{1,9})?")


def figure_in(cell: str | None) -> float | None:
    """Returns the number that a cell begins with, or None for one such as `N/A`."""
    found = _FIGURE.match(cell.strip()) if cell else None
    return float(found[0]) if found else None


def whole_in(cell: str | None, scale: int = 1) -> int | None:
    """Returns a cell's number times `scale`, as an integer that a sample can hold."""
    return None if (value := figure_in(cell)) is None else min(int(value * scale), 2**63 - 1)


def share_in(cell: str | None) -> float | None:
    """Returns a cell's percentage as a share."""
    return None if (value := figure_in(cell)) is None or value > 100 else value / 100


@dataclass
class SummaryReading(Reading):
    """Gives way to `nvidia-smi -q`, which says more, unless the summary shows a fault."""

    def samples_among(self, readings: Sequence[Reading]) -> list[AnySample]:
        others = (sample for one in readings if not isinstance(one, SummaryReading) for sample in one.samples)
        if not any(gpu.memory_bytes for sample in others if isinstance(sample, Gpus) for gpu in sample.gpus):
            return self.samples
        return [one for one in self.samples if not isinstance(one, Gpus) or any(map(_shows_fault, one.gpus))]


def _shows_fault(gpu: Gpu) -> bool:
    return bool(gpu.status or gpu.lost or gpu.uncorrected_errors or gpu.beyond_repair or gpu.recovery)


def _mean(now: float | None, before: float | None) -> float | None:
    return now if now is None or before is None else (now + before) / 2


class GpuRuns:
    """Keeps the last two runs of a command. A GPU that is listed again begins the next run."""

    def __init__(self, source: str) -> None:
        self._source, self._runs = source, 1
        self._previous: dict[str, Gpu] = {}
        self.last: dict[str, Gpu] = {}

    def add(self, gpu: Gpu) -> None:
        if gpu.address in self.last:
            self._previous, self.last, self._runs = self.last, {}, self._runs + 1
        if len(self.last) < MAX_GPUS:
            self.last[gpu.address] = gpu

    def gpus(self) -> tuple[Gpu, ...]:
        """Returns each GPU's last reading. The load is the mean of two where one may show a mere moment.

        That is so in a loop, and where GPUs may take turns at being idle, as the stages of a pipeline do.
        """
        latest = self._previous | self.last  # the last run may be cut off
        takes_turns = len({(gpu.utilisation or 0) > 0.5 for gpu in self._previous.values()}) > 1
        if not takes_turns and self._runs < LOOP_RUNS:
            return tuple(latest.values())
        pairs = ((gpu, self._previous.get(address, gpu)) for address, gpu in latest.items())
        return tuple(
            replace(now, utilisation=_mean(now.utilisation, old.utilisation), power_w=_mean(now.power_w, old.power_w))
            for now, old in pairs
        )

    def reading(self, matches: Sequence[AnySample] = ()) -> Reading | None:
        """Returns the reading with these GPUs and matches, or None if there are neither."""
        if not (gpus := self.gpus()):
            return Reading(samples=list(matches)) if matches else None
        return SummaryReading({"gpus": len(gpus)}, [Gpus(source=self._source, gpus=gpus), *matches])
