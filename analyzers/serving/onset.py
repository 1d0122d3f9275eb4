"""Finds when a server's delay reached its present size, so that calmer ticks before do not dilute its cost."""

from collections.abc import Sequence

from stallwatch.analyzers.loss import Interval

# A delay has jumped if its share of the time is this multiple of what it was, and higher by so many standard errors.
JUMP, JUMP_ERRORS = 1.5, 3.0


def since_last_jump(ticks: Sequence[Interval], least: int) -> Sequence[Interval]:
    """Returns the ticks since the lost share of the time last jumped, or all of them. It keeps at least `least`."""
    while first := _jump(ticks, least):
        ticks = ticks[first:]
    return ticks


def _jump(ticks: Sequence[Interval], least: int) -> int:
    """Returns the index at which a step up fits the shares best, by weighted least squares, or 0 for no clear step.

    A delay that comes in bursts varies too much from tick to tick for its latest burst to pass as a step.
    """
    span_s, lost_s = sum(one.span_s for one in ticks), sum(one.lost_s for one in ticks)
    best, explained, before_span_s, before_lost_s = 0, 0.0, 0.0, 0.0
    for first, previous in enumerate(ticks[: max(0, len(ticks) - least)], start=1):
        before_span_s, before_lost_s = before_span_s + previous.span_s, before_lost_s + previous.lost_s
        if 0 < before_span_s < span_s:
            before, after = before_lost_s / before_span_s, (lost_s - before_lost_s) / (span_s - before_span_s)
            squares = (after - before) ** 2 * before_span_s * (1 - before_span_s / span_s)
            if after >= JUMP * before and squares > explained:
                best, explained = first, squares
    if not best:
        return 0
    unexplained = sum(one.lost_s**2 / one.span_s for one in ticks if one.span_s) - lost_s**2 / span_s - explained
    return best if explained * (len(ticks) - 2) >= JUMP_ERRORS**2 * unexplained else 0
