"""Reads the CPU times in `/proc/stat`, and gives `CpuLoad` samples."""

from functools import lru_cache
from operator import sub

import msgspec

from stallwatch.probes.files.procfs.procstat import cpu_ticks, parse_cpu_rows
from stallwatch.probes.probe import Context, Probe, Unavailable
from stallwatch.samples import CpuLoad

# Samples share these float objects to save memory: a minute of a large node holds 60,000 values.
_HUNDREDTHS = tuple(number / 100 for number in range(101))
_TABLE = msgspec.json.Decoder(list[tuple[int, ...]])


@lru_cache(maxsize=1024)
def _shares(rises: tuple[int, ...]) -> tuple[float, ...]:
    """Returns one CPU's busy, steal, interrupt and system shares, or none if no time passed or a counter was reset."""
    *parts, total = cpu_ticks(rises)
    if total <= 0 or min(parts) < 0:
        return ()
    return tuple([_HUNDREDTHS[min(100, round(100 * part / total))] for part in parts])


def _rows(text: str) -> dict[int, tuple[int, ...]]:
    """Does what `parse_cpu_rows` does. The kernel's own layout is read as JSON, which is three times as fast."""
    rows = text.partition("\nintr")[0].partition("\ncpu")[2]
    try:
        table = _TABLE.decode("[[" + rows.replace("\ncpu", "],[").replace(" ", ",") + "]]")
    except msgspec.DecodeError:
        return parse_cpu_rows(text)
    is_usual = text.startswith("cpu ") and min(map(len, table)) > 4
    return {row[0]: row[1:9] for row in table} if is_usual else parse_cpu_rows(text)


class CpuProbe(Probe):
    """Reports how busy each CPU is, and how much of its time goes to the kernel, interrupts and the hypervisor."""

    name = "cpu"
    yields = CpuLoad
    loader = "procfs"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._last: dict[int, tuple[int, ...]] = {}

    def read(self, span_s: float | None) -> CpuLoad | None:
        now = _rows(self.host.text("/proc/stat", hot=True) or "")
        if not now:
            raise Unavailable("no CPU times in /proc/stat", "mount or copy /proc/stat")
        last, self._last = self._last, now
        cpus = sorted(now.keys() & last.keys())
        rows = {cpu: shares for cpu in cpus if (shares := _shares(tuple(map(sub, now[cpu], last[cpu]))))}
        if not rows:
            return None
        busy, steal, irq, system = zip(*rows.values(), strict=True)
        return CpuLoad(source="/proc/stat", cpus=tuple(rows), busy=busy, steal=steal, irq=irq, system=system)
