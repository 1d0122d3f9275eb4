"""Decides when a rank's next burst is due, and keeps what its last one showed."""

from stallwatch.probes.probe import Unavailable
from stallwatch.probes.queues.burst import Recorded
from stallwatch.probes.queues.model import WorkEstimate
from stallwatch.probes.queues.timeline import stretches_of
from stallwatch.samples import Feeding, Rank, RankQueue

# Bursts are spaced so that they take this share of a rank's time, given what a hit and a timer's sample cost it.
BUDGET_SHARE, HIT_S, SAMPLING_SHARE = 0.001, 2.5e-6, 0.005
MIN_GAP_S = 20.0
# A new sign of trouble calls for a burst at once: for so many in a row, and then for one in this time.
URGENT_BURSTS, URGENT_EVERY_S = 3, 60.0
# A loss that is reported so soon after a rank's first burst began was there before it.
FIRST_REPORT_S = 2.5
# A job that starts up launches nothing yet, so a burst that showed nothing is repeated, ever more rarely.
FIRST_RETRY_S, LAST_RETRY_S = 2.0, 60.0
MIN_LAUNCHES, MIN_SPAN_S = 5, 0.25


class RankWatch:
    """Holds the schedule of one rank's bursts, and its latest result."""

    def __init__(self, pid: int) -> None:
        self._pid, self._work = pid, WorkEstimate()
        self._feeding: Feeding | None = None
        self._why_not: Unavailable | None = None
        self._retry_s = FIRST_RETRY_S
        self._on_call = False
        self._first_at: float | None = None
        self._asked_at: float | None = None
        """Since when a burst has been awaited."""
        self._due_at = self._urgent_until = 0.0

    def update(self, now: float, *, in_question: bool, is_troubled: bool) -> None:
        """Takes note, on each tick, of whether the rank loses time or its GPU idles while it runs."""
        if not in_question:
            self._asked_at = None
        elif self._first_at is None:
            self._first_at = self._asked_at = now
        elif is_troubled and self._on_call and self._asked_at is None:
            self._asked_at, self._urgent_until = now, max(now, self._urgent_until) + URGENT_EVERY_S
        is_settled = self._first_at is not None and now - self._first_at > FIRST_REPORT_S
        self._on_call = (
            is_settled and not is_troubled and self._urgent_until <= now + (URGENT_BURSTS - 1) * URGENT_EVERY_S
        )

    def is_due(self, now: float) -> bool:
        return self._asked_at is not None or now >= self._due_at

    def add(self, rank: Rank, result: Recorded | Unavailable, began: float, now: float) -> None:
        """Takes the result of a burst that was started at `began`."""
        if self._asked_at is not None and self._asked_at <= began:
            self._asked_at = None
        found = self._summarise(rank, result) if isinstance(result, Recorded) else result
        if isinstance(found, Unavailable):
            self._feeding, self._why_not = None, found
            self._due_at, self._retry_s = now + self._retry_s, min(LAST_RETRY_S, 2 * self._retry_s)
        else:
            self._feeding, self._why_not, self._retry_s = found, None, FIRST_RETRY_S
            cost_s = (now - began) * (HIT_S * found.launches / found.span_s + SAMPLING_SHARE)
            self._due_at = now + max(MIN_GAP_S, cost_s / BUDGET_SHARE)

    def _summarise(self, rank: Rank, recorded: Recorded) -> Feeding | Unavailable:
        asleep_s = sum(wait.wait_s for wait in rank.waits if wait.kind == "accelerator")
        stretches = stretches_of(recorded.events, asleep_s / rank.ledger.wall_s if rank.ledger else 0.0)
        span_s, launches = sum(one.span_s for one in stretches), sum(one.launches for one in stretches)
        if launches < MIN_LAUNCHES or span_s < MIN_SPAN_S:
            return Unavailable(f"next to no launch was seen in {recorded.library}", "look again while it trains")
        idle = self._work.idle_share(stretches)
        return Feeding(
            end=round(recorded.events[-1].at_ns / 1e9, 3),
            span_s=round(span_s, 3),
            launches=launches,
            slack=round(sum(one.blocked_s for one in stretches) / span_s, 3),
            paused=round(sum(one.pause_s for one in stretches) / span_s, 3),
            idle=None if idle is None else round(idle, 3),
            library=recorded.library,
        )

    def describe(self) -> RankQueue:
        why = self._why_not
        return RankQueue(
            pid=self._pid,
            feeding=self._feeding,
            pending=self._asked_at is not None,
            on_call=self._on_call,
            reason=why.reason if why else None,
            enable=why.enable if why else None,
        )
