"""Tells whether a server's clients ask more of it than at its baseline: more requests, more at once, or longer ones."""

import math
from typing import Literal, NamedTuple

from stallwatch.analyzers.serving.baseline import Baseline, Figure
from stallwatch.analyzers.serving.totals import Totals

# A smaller rise explains nothing. A reply's bytes rise less than its tokens, since much of it is of a fixed size.
MORE_LOAD, LONGER_REPLIES, LONGER_PROMPTS = 1.2, 1.08, 1.25
# In standard errors: a rise that is likely, and one that is beyond chance however often it is looked for.
LIKELY, SURE = 2.5, 4.5
# A fixed set of clients keeps this share of the ticks at the same number in flight, or one below.
PINNED_SHARE = 0.85
# So many of those clients are between two requests, on average, or else this share of them.
TURNING, TURNING_SHARE = 0.45, 0.06

Kind = Literal["arrivals", "clients", "reply tokens", "reply bytes", "request bytes"]


class Growth(NamedTuple):
    """Holds one measure of what the clients ask, at the baseline and now."""

    kind: Kind
    before: float
    now: float
    errors: float
    """The rise, in standard errors."""

    @property
    def is_load(self) -> bool:
        return self.kind in ("arrivals", "clients")


def clients_of(totals: Totals) -> int | None:
    """Returns the number of clients, if each sends its next request as soon as it has a reply (a closed loop)."""
    ticks = totals.in_flight
    clients = math.ceil(totals.concurrency - 0.02)
    is_pinned = (
        ticks[clients] + ticks[clients - 1] >= PINNED_SHARE * ticks.total() and 2 * ticks[clients] > ticks.total()
    )
    is_full = clients - totals.concurrency <= max(TURNING, TURNING_SHARE * clients)
    return clients if clients and is_pinned and is_full else None


def _growth(kind: Kind, usual: Figure, total: float, weight: float) -> Growth:
    now = total / weight if weight else 0.0
    # Noise grows with the figure, and even a constant one is off by a request at a stretch's ends.
    error = usual.error(weight) * math.sqrt(max(1.0, now / usual.mean)) if usual.mean and weight else math.inf
    least = 1 / min(weight, usual.weight) if kind == "arrivals" and weight and usual.weight else usual.mean / 200
    return Growth(kind, usual.mean, now, (now - usual.mean) / max(error, least))


def load_of(baseline: Baseline, now: Totals) -> Growth:
    """Returns the load: the number of clients where that is fixed, since their rate then only mirrors the latency."""
    before, clients = clients_of(baseline.totals), clients_of(now)
    arrivals = _growth("arrivals", baseline.per_s, now.started, now.span_s)
    if before and clients and clients == before:
        return Growth("clients", before, clients, 0.0)
    # Requests also pile up in a server that has slowed down, but then fewer of them end in each second of its work.
    keeps_up = now.count * baseline.totals.busy_s * MORE_LOAD >= baseline.totals.count * now.busy_s
    if before and clients and (clients < before or keeps_up):
        return Growth("clients", before, clients, math.copysign(math.inf, clients - before))
    return arrivals


def growths_of(baseline: Baseline, now: Totals, errors: float = LIKELY) -> list[Growth]:
    """Returns what has grown by enough to matter and by so many standard errors, the largest rise first."""
    tokens = _growth("reply tokens", baseline.reply_tokens, now.tokens, now.finished)
    in_bytes = _growth("reply bytes", baseline.reply_bytes, now.reply_bytes, now.count)
    measures = (
        (load_of(baseline, now), MORE_LOAD),
        (tokens, MORE_LOAD) if tokens.before and tokens.now else (in_bytes, LONGER_REPLIES),
        (_growth("request bytes", baseline.request_bytes, now.request_bytes, now.count), LONGER_PROMPTS),
    )
    grown = [one for one, least in measures if one.errors >= errors and one.now >= least * one.before > 0]
    return sorted(grown, key=lambda one: one.before / one.now)


def load_trend(baseline: Baseline, now: Totals) -> Literal["more", "same", "less"]:
    """Compares the load with the baseline's. A difference that is small, or may be chance, is none."""
    load = load_of(baseline, now)
    if abs(load.errors) < LIKELY or load.before / MORE_LOAD < load.now < load.before * MORE_LOAD:
        return "same"
    return "more" if load.now > load.before else "less"


def is_same_work(baseline: Baseline, now: Totals) -> bool:
    """Tells whether the clients ask about as much as at this baseline."""
    is_shorter = now.reply_bytes * MORE_LOAD < baseline.reply_bytes.mean * now.count
    return load_trend(baseline, now) == "same" and not is_shorter and not growths_of(baseline, now)
