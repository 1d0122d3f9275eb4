"""The short histories beside the figures."""

from collections import deque
from collections.abc import Iterable, Iterator

from stallwatch.schema.signals import DiskSignal, LedgerShares, Signals

HISTORY = 60
BARS = "▁▂▃▄▅▆"  # the taller ones would run into the line above

Key = tuple[str, object]


def held_up(ledger: LedgerShares) -> float:
    waits = (ledger.cpu_wait, ledger.quota, ledger.disk, ledger.network, ledger.memory, ledger.thread)
    return sum(filter(None, waits))


def latency_ms(disk: DiskSignal) -> float | None:
    """p99 where there is a histogram, else the mean; of reads or writes, whichever is worse."""
    return max((side.p99_ms or side.mean_ms for side in (disk.read, disk.write) if side), default=None)


def bar(share: float) -> str:
    return BARS[max(0, min(len(BARS) - 1, int(share * len(BARS))))]


def _values(signals: Signals) -> Iterator[tuple[Key, float | None]]:
    for job in signals.jobs or ():
        if job.ledger:
            yield ("job", job.id), held_up(job.ledger)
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


class History:
    def __init__(self, earlier: Iterable[Signals] = ()) -> None:
        self._ticks = deque((dict(_values(signals)) for signals in earlier), maxlen=HISTORY)

    def add(self, signals: Signals) -> None:
        self._ticks.append(dict(_values(signals)))

    def spark(self, key: Key, width: int, full: float | None = None) -> str:
        """The latest on the right, scaled to `full` or else to its own peak. An unknown value is a gap."""
        values = [tick.get(key) for tick in self._ticks][-width:] if width > 0 else []
        top = full or max(filter(None, values), default=1.0)
        return "".join(" " if value is None else bar(value / top) for value in values).rjust(width)
