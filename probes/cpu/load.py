"""How busy each CPU is, and how much of it goes to interrupts and to the hypervisor."""

from functools import lru_cache
from operator import sub

from stallwatch.probes.files.procfs.procstat import cpu_ticks, parse_cpu_rows
from stallwatch.probes.probe import Context, Probe, Unavailable
from stallwatch.samples import CpuLoad

# One object for each value: a minute of a wide node holds 60,000 of them.
_HUNDREDTHS = tuple(number / 100 for number in range(101))


@lru_cache(maxsize=1024)
def _shares(rises: tuple[int, ...]) -> tuple[float, ...]:
    """Empty if no time passed, or a counter was reset."""
    *parts, total = cpu_ticks(rises)
    return tuple(_HUNDREDTHS[min(100, round(100 * part / total))] for part in parts) if total > 0 <= min(parts) else ()


class CpuProbe(Probe):
    name = "cpu"
    yields = CpuLoad
    loader = "procfs"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._last: dict[int, tuple[int, ...]] = {}

    def read(self, span_s: float | None) -> CpuLoad | None:
        now = parse_cpu_rows(self.host.text("/proc/stat", hot=True) or "")
        if not now:
            raise Unavailable("no CPU times in /proc/stat", "mount or copy /proc/stat")
        last, self._last = self._last, now
        cpus = sorted(now.keys() & last.keys())
        rows = {cpu: shares for cpu in cpus if (shares := _shares(tuple(map(sub, now[cpu], last[cpu]))))}
        if not rows:
            return None
        busy, steal, irq, system = zip(*rows.values(), strict=True)
        return CpuLoad(source="/proc/stat", cpus=tuple(rows), busy=busy, steal=steal, irq=irq, system=system)
