"""How busy each CPU is, and how much of it goes to interrupts and to the hypervisor."""

from stallwatch.probes.files.procstat import CpuTicks, parse_cpu_ticks
from stallwatch.probes.probe import Context, Probe, Unavailable
from stallwatch.samples import CpuLoad


class CpuProbe(Probe):
    name = "cpu"
    yields = CpuLoad
    loader = "procfs"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._last: dict[int, CpuTicks] = {}

    def read(self, span_s: float | None) -> CpuLoad | None:
        now = parse_cpu_ticks(self.host.text("/proc/stat", hot=True) or "")
        if not now:
            raise Unavailable("no CPU times in /proc/stat", "mount or copy /proc/stat")
        last, self._last = self._last, now
        rows = []
        for cpu in sorted(now.keys() & last.keys()):
            *parts, total = (after - before for after, before in zip(now[cpu], last[cpu], strict=True))
            if total > 0 and min(parts) >= 0:
                rows.append((cpu, *(round(min(1, part / total), 2) for part in parts)))
        if not rows:
            return None
        cpus, busy, steal, irq, system = zip(*rows, strict=True)
        self.context.load = CpuLoad(source="/proc/stat", cpus=cpus, busy=busy, steal=steal, irq=irq, system=system)
        return self.context.load
