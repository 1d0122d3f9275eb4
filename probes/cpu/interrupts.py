"""Reads `/proc/interrupts`, `/proc/softirqs` and `/proc/net/dev`, and gives `Interrupts` samples."""

from stallwatch.probes import masked
from stallwatch.probes.counters import Counters
from stallwatch.probes.files.procfs.interrupts import parse_columns
from stallwatch.probes.files.procfs.net_dev import parse_net_dev
from stallwatch.probes.probe import Context, Probe
from stallwatch.samples import CpuLoad, Interrupts, IrqCpu, IrqLine, Jobs

# /proc/interrupts has megabytes on a large node. It is read only if interrupts take this share of a rank's CPU.
SUSPECT_SHARE = 0.08
MAX_LINES = 3


class InterruptsProbe(Probe):
    """Reports which devices and softirqs interrupt the CPUs of ranks, where that takes much of their time."""

    name = "interrupts"
    yields = Interrupts
    needs = (Jobs, CpuLoad)
    loader = "procfs"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._counts: Counters[tuple[int, str]] = Counters()
        self._packets: Counters[str] = Counters()

    def read(self, span_s: float | None) -> Interrupts:
        host, suspects = self.host, self._suspects()
        if host.live and not suspects:
            self._counts, self._packets = Counters(), Counters()
            return Interrupts()
        columns = suspects if host.live else range(1 << 16)  # a tree's first snapshot shows no suspects
        table = masked.read_interrupts(host)
        self.limit = masked.hidden(masked.INTERRUPTS, masked.INTERRUPTS) if table == "" else None
        lines, softirqs = (parse_columns(text or "", columns) for text in (table, host.text("/proc/softirqs")))
        rises = self._counts.advance({(cpu, row.label): n for row in lines + softirqs for cpu, n in row.counts.items()})
        cpus = []
        for cpu in sorted(suspects):
            devices = [
                IrqLine(irq=int(row.label), name=row.name, count=rise)
                for row in lines
                if row.label.isdecimal() and (rise := rises.get((cpu, row.label)))
            ]
            devices.sort(key=lambda line: -line.count)
            kinds = {row.label: rise for row in softirqs if (rise := rises.get((cpu, row.label)))}
            cpus.append(IrqCpu(cpu=cpu, lines=tuple(devices[:MAX_LINES]), softirqs=kinds))
        interfaces = parse_net_dev(host.text("/proc/net/dev") or "")
        packets = self._packets.advance({name: totals.received_packets for name, totals in interfaces.items()})
        received = {name: rise for name, rise in packets.items() if rise}
        return Interrupts(
            source=masked.INTERRUPTS, cpus=tuple(cpus), received_packets=received, lines_hidden=table == ""
        )

    def _suspects(self) -> set[int]:
        """Returns the CPUs that run a rank and spend at least `SUSPECT_SHARE` of their time in interrupts."""
        load = self.latest(CpuLoad)
        used = {rank.cpu for job in self.jobs for rank in job.ranks}
        shares = zip(load.cpus, load.irq, strict=True) if load else ()
        return {cpu for cpu, share in shares if share >= SUSPECT_SHARE and cpu in used}
