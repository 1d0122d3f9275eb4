"""Tells whether a server's clients ask more of it than at its baseline: more requests, more at once, or longer ones."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from stallwatch.analyzers.serving.baseline import Baseline, Figure, Ratio, reply_bytes, reply_tokens, request_bytes
from stallwatch.analyzers.serving.totals import Totals, pooled

# A smaller rise explains nothing. A reply's bytes rise less than its tokens, since much of it is of a fixed size.
MORE_LOAD, LONGER_REPLIES, LONGER_PROMPTS = 1.2, 1.08, 1.25
# In standard errors: a rise that is likely, which is enough to describe a change but not to prove one.
LIKELY = 2.5
LEAST_ERROR = 0.01
MUCH_MORE = 1.6
# A baseline of fewer requests than this has likely missed the largest ones, and so understates the noise.
RARE_ONE_IN = 150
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
    is_sure: bool = False
    """It is beyond chance, however often it is looked for."""

    @property
    def is_load(self) -> bool:
        return self.kind in ("arrivals", "clients")


class Size(NamedTuple):
    """Describes one measure of a request's size."""

    kind: Kind
    usual: Figure
    ratio: Ratio
    least_factor: float


def clients_of(totals: Totals) -> int | None:
    """Returns the number of clients, if each sends its next request as soon as it has a reply (a closed loop)."""
    clients = math.ceil(totals.concurrency - 0.02)
    full, one_short = totals.in_flight.get(clients, 0), totals.in_flight.get(clients - 1, 0)
    is_pinned = full + one_short >= PINNED_SHARE * totals.ticks and 2 * full > totals.ticks
    is_full = clients - totals.concurrency <= max(TURNING, TURNING_SHARE * clients)
    return clients if clients and is_pinned and is_full and not totals.has_open_streams else None


def _arrivals(usual: Figure, now: Totals) -> Growth:
    """Compares the rates. The noise of a count grows with its root, and even a fixed pace is off by one request."""
    if not (usual.mean and now.span_s):
        return Growth("arrivals", usual.mean, now.per_s, 0.0)
    error = usual.error(now.span_s) * math.sqrt(max(1.0, (1 + now.per_s / usual.mean) / 2))
    least = 1 / min(now.span_s, usual.weight)
    if now.per_s < MUCH_MORE * usual.mean:  # a few ticks of random arrivals may look like a fixed pace
        least = max(least, math.sqrt(usual.mean * (1 / usual.weight + 1 / now.span_s)))
    return Growth("arrivals", usual.mean, now.per_s, (now.per_s - usual.mean) / max(error, least))


def _growth_of(size: Size, parts: Sequence[Totals]) -> Growth:
    """Compares a figure of each request, such as its size. One giant moves a mean, so every part has to show it."""
    kind, usual, ratio, _ = size
    known = [(total, weight) for total, weight in map(ratio, parts) if weight]
    weight = sum(weight for _, weight in known)
    if not (usual.mean and known and (least := min(total / weight for total, weight in known))):
        return Growth(kind, usual.mean, 0.0, 0.0)
    now = sum(total for total, _ in known) / weight
    rise = math.log(min(now / usual.mean, max(1.0, least / usual.mean) ** 2))
    error = usual.error(weight) / usual.mean * math.sqrt(1 + RARE_ONE_IN / usual.weight)
    return Growth(kind, usual.mean, now, rise / max(error, LEAST_ERROR))


def load_of(baseline: Baseline, now: Totals) -> Growth:
    """Returns the load: the number of clients where that is fixed, since their rate then only mirrors the latency."""
    before, clients = clients_of(baseline.totals), clients_of(now)
    arrivals = _arrivals(baseline.per_s, now)
    if before and clients and clients == before:
        return Growth("clients", before, clients, 0.0)
    # Requests also pile up in a server that has slowed down, but then fewer of them end in each second of its work.
    keeps_up = now.count * baseline.totals.busy_s * MORE_LOAD >= baseline.totals.count * now.busy_s
    if before and clients and (clients < before or keeps_up):
        return Growth("clients", before, clients, math.copysign(math.inf, clients - before))
    return arrivals


def _is_likely(growth: Growth) -> bool:
    return growth.errors >= (LIKELY / 2 if growth.now >= MUCH_MORE * growth.before else LIKELY)


def sizes_of(baseline: Baseline, now: Sequence[Totals]) -> tuple[Size, Size]:
    """Returns the measures of a reply and of a prompt. That of a reply is its tokens, where the server counts them."""
    reply = Size("reply bytes", baseline.reply_bytes, reply_bytes, LONGER_REPLIES)
    if baseline.reply_tokens.mean and any(one.tokens and one.finished for one in now):
        reply = Size("reply tokens", baseline.reply_tokens, reply_tokens, MORE_LOAD)
    return reply, Size("request bytes", baseline.request_bytes, request_bytes, LONGER_PROMPTS)


def growths_of(baseline: Baseline, *parts: Totals) -> list[Growth]:
    """Returns what has likely grown by enough to matter in these stretches, the largest rise first."""
    measures = [(load_of(baseline, pooled(parts)), MORE_LOAD)]
    measures += [(_growth_of(size, parts), size.least_factor) for size in sizes_of(baseline, parts)]
    grown = [one for one, least in measures if one.now >= least * one.before > 0 and _is_likely(one)]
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
