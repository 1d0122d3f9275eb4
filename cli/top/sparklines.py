"""Keeps the last ticks of some figures, and draws them as the sparklines at the end of `top`'s rows."""

from collections import deque
from collections.abc import Iterable, Iterator

from stallwatch.schema.signals import DiskSignal, JobSignal, Signals
from stallwatch.util.step_figures import has_paused

SPARKLINE_TICKS = 60
BARS = "▁▂▃▄▅▆"  # the taller ones would run into the line above

# The least rise that fills a sparkline of rises, so that jitter stays flat.
FULL_RISE = 0.5

Key = tuple[str, object]


def _waiting_share(job: JobSignal) -> float:
    """Returns the share of time spent waiting for a CPU, a quota, a disk, the network, memory or another thread.

    A server waits for the network and for its own threads whenever it is idle, so those do not count for it.
    """
    if not (ledger := job.ledger):
        return 0.0
    for_work = () if job.is_server else (ledger.network, ledger.thread)
    return sum(filter(None, (ledger.cpu_wait, ledger.quota, ledger.disk, ledger.memory, *for_work)))


def latency_ms(disk: DiskSignal) -> float | None:
    """Returns the worse of a disk's read and write latency: the p99 where there is a histogram, or else the mean."""
    return max((side.p99_ms or side.mean_ms for side in (disk.read, disk.write) if side), default=None)


def bar_glyph(share: float) -> str:
    return BARS[max(0, min(len(BARS) - 1, int(share * len(BARS))))]


def _plotted_values(signals: Signals) -> Iterator[tuple[Key, float | None]]:
    """Yields every figure that has a sparkline, under the key by which a panel asks for it."""
    for job in signals.jobs or ():
        if job.ledger:
            yield ("job", job.id), _waiting_share(job)
        if job.requests:
            yield ("p99", job.id), job.requests.p99_s
        if job.steps and not has_paused(job.steps):
            yield ("step", job.id), job.steps.median_s
            yield from ((("rank", rank.pid), rank.steps.median_s) for rank in job.ranks if rank.steps)
    for gpu in signals.gpus or ():
        yield ("gpu", gpu.address), gpu.utilisation if gpu.sm_active is None else gpu.sm_active
    if signals.kernel:
        for symbol in signals.kernel.symbols:
            yield ("symbol", symbol.symbol), symbol.share
    if signals.cpu:
        yield ("cpu", "busy"), sum(signals.cpu.busy) / len(signals.cpu.busy)
    if signals.clocks:
        yield ("cpu", "mhz"), signals.clocks.busy_mhz
    for node in signals.numa or ():
        yield ("numa", node.node), node.miss_share
    for disk in signals.disks or ():
        yield ("disk", disk.name), latency_ms(disk)
    for port in (*(signals.rdma or ()), *(signals.nics or ())):
        yield ("port", port.name), port.sent_bytes_per_s


class Sparklines:
    """Holds the plotted figures of the last `SPARKLINE_TICKS` ticks."""

    def __init__(self, earlier: Iterable[Signals] = ()) -> None:
        self._ticks = deque((dict(_plotted_values(signals)) for signals in earlier), maxlen=SPARKLINE_TICKS)

    def add(self, signals: Signals) -> None:
        self._ticks.append(dict(_plotted_values(signals)))

    def draw(self, key: Key, width: int, full: float | None = None) -> str:
        """Draws a figure with the latest on the right, scaled to `full` or to a higher peak. Unknown is a gap."""
        values = self.values(key, width)
        top = max(filter(None, (full, *values)), default=1.0)
        return "".join(" " if value is None else bar_glyph(value / top) for value in values)

    def draw_rise(self, key: Key, width: int, usual: float | None) -> str:
        """Draws how far a figure is over `usual`, or else over its lowest value. From zero, 20% would not show."""
        values = self.values(key, width)
        known = list(filter(None, values)) or [1.0]
        low = usual or min(known)
        span = max(max(known) - low, FULL_RISE * low)
        return "".join(bar_glyph((value - low) / span) if value else " " for value in values)

    def values(self, key: Key, width: int) -> list[float | None]:
        """Returns the last `width` values of a figure, the latest last."""
        return [tick.get(key) for tick in self._ticks][-width:] if width > 0 else []
