"""Gives each loss to the part of a history in which it happened.

A stall takes some ticks to confirm, so the tick that opens its verdict also holds losses of the ticks before it.
Those may lie in another segment, or on the other side of a range's end.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from stallwatch.analyzers.history.slim import SlimDigest
from stallwatch.analyzers.window import KEEP_S
from stallwatch.daemon.history.reader import History, Part
from stallwatch.daemon.history.storefile import Damaged, Segment
from stallwatch.schema.history import Backdated, VerdictSpan

SlimPart = tuple[Segment, SlimDigest]


def backdate(earlier: Sequence[SlimPart], segment: Segment, digest: SlimDigest) -> None:
    """Moves the losses that a digest found, and that happened before it, to the spans of the `earlier` digests.

    Losses from before the first of those are dropped.
    """
    if any(span.backdated for span in digest.spells):
        for span in digest.spells:
            for loss in span.backdated:
                _move(earlier, segment, span, loss)
        digest.spells = tuple(_without_backdated(span, digest) for span in digest.spells)


def following(history: History, end: Segment) -> Iterator[Part]:
    """Yields the minute after the end of a range, which may have found losses inside it."""
    for segment in history.between(end.id, end.id + 3):
        follows = end.last_clock < segment.last_clock and segment.first_clock < end.last_clock + KEEP_S
        if segment.run == end.run and follows:
            since = end.last_time + 0.0005 if segment.id == end.id else segment.first_time
            with suppress(Damaged):  # it is not a part of the range
                if part := history.part(segment, since):
                    yield part


def _scaled(span: VerdictSpan, lost_s: float) -> VerdictSpan:
    """Returns the span with another lost time, and its lost GPU time in proportion."""
    gpus = span.lost_gpu_s / span.lost_s if span.lost_s else 0.0
    return replace(span, lost_s=lost_s, lost_gpu_s=lost_s * gpus, backdated=())


def _without_backdated(span: VerdictSpan, digest: SlimDigest) -> VerdictSpan:
    """Returns a span's own part. With losses before the digest, its cause held from the digest's start."""
    span = replace(span, first_time=digest.first_time) if span.backdated else span
    return _scaled(span, max(0.0, span.lost_s - sum(loss.lost_s for loss in span.backdated)))


def _move(earlier: Sequence[SlimPart], finder: Segment, span: VerdictSpan, loss: Backdated) -> None:
    """Adds a loss to the digest that holds its tick, if one does."""
    for segment, digest in reversed(earlier):
        if segment.run != finder.run or segment.last_clock < loss.clock:
            return
        if segment.first_clock <= loss.clock:
            moment = segment.first_time + loss.clock - segment.first_clock
            digest.spells += (replace(_scaled(span, loss.lost_s), first_time=moment, last_time=moment),)
            return
