"""Reads the node's pressure stall information (PSI) in `/proc/pressure`, and gives `Pressure` samples."""

from stallwatch.probes.counters import Counters
from stallwatch.probes.host import to_int
from stallwatch.probes.probe import Context, Probe, Unavailable
from stallwatch.samples import Pressure


class PressureProbe(Probe):
    """Reports the share of the time in which some task stalled on CPU, I/O or memory."""

    name = "pressure"
    yields = Pressure
    loader = "procfs"
    ticks = 2

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._stalled_us: Counters[str] = Counters()

    def read(self, span_s: float | None) -> Pressure | None:
        totals = {
            resource: to_int((self.host.text(f"/proc/pressure/{resource}", hot=True) or "").partition("total=")[2])
            for resource in ("cpu", "io", "memory")
        }
        if all(total is None for total in totals.values()):
            raise Unavailable("no /proc/pressure", "boot with psi=1")
        rises = self._stalled_us.advance(totals)
        if not span_s:
            return None
        shares = {resource: round(min(1, rise / 1e6 / span_s), 3) for resource, rise in rises.items()}
        return Pressure(source="/proc/pressure", some=shares)
