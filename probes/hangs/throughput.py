"""Tells from a few counters that a job with no known steps is at work, which spares it the snapshots of a pause."""

from collections.abc import Collection

from stallwatch.probes.probe import Context
from stallwatch.probes.process_io import ProcessIo
from stallwatch.samples import Rank

# A snapshot that showed this much I/O by a rank and its helpers would count as progress too.
RANK_BYTES_PER_S = 1 << 18
MAX_CHILDREN = 32
# A new pause is looked at more often than a long one. So a job whose I/O keeps stopping is left in one long pause.
MAX_LAPSES = 5


def _takes_turns(rank: Rank) -> bool:
    """Tells whether a rank's critical thread both ran and was woken. One in a collective only sleeps, or only spins."""
    is_woken = any(wait.count for wait in rank.waits) or any(loader.handovers for loader in rank.loaders)
    return bool(rank.ledger and rank.ledger.running_s) and is_woken


class Throughput:
    """Follows how much each rank of one job reads and writes, with its child processes."""

    def __init__(self, context: Context) -> None:
        self._host, self._io = context.host, context.shared(ProcessIo)
        self._totals: dict[int, int] = {}
        self._read_at = 0.0
        self._worked, self._lapses = False, 0

    def shows_work(self, ranks: Collection[Rank], now: float) -> bool:
        """Tells whether each rank has moved data since the last call, and its own loop goes round."""
        works = self._lapses < MAX_LAPSES and self._moves_data(ranks, now)
        self._worked, self._lapses = works, self._lapses + (self._worked and not works)
        return works

    def _moves_data(self, ranks: Collection[Rank], now: float) -> bool:
        before, span_s, self._totals, self._read_at = self._totals, now - self._read_at, {}, now
        if not all(map(_takes_turns, ranks)):
            return False
        rises = [self._rises(rank.pid, before) for rank in ranks]
        return all(own_bytes > 0 and own_bytes + sum(rest) >= RANK_BYTES_PER_S * span_s for own_bytes, *rest in rises)

    def _rises(self, pid: int, before: dict[int, int]) -> list[int]:
        """Returns the bytes that a process has moved, and then those of each of its children."""
        children = (self._host.text(f"/proc/{pid}/task/{pid}/children") or "").split()[:MAX_CHILDREN]
        rises = []
        for one in (pid, *map(int, children)):
            counters = self._io.of(one)
            self._totals[one] = total = counters.get("rchar", 0) + counters.get("wchar", 0)
            rises.append(max(0, total - before.get(one, total)))
        return rises
