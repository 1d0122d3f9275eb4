"""Gives each loss to the part of a history in which it happened.

A stall takes some ticks to confirm, so the tick that opens its verdict also holds losses of the ticks before it.
Those may lie in another segment, or on the other side of a range's end.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from stallwatch.analyzers.window import KEEP_S
from stallwatch.daemon.history.reader import History, Part
from stallwatch.daemon.history.storefile import Damaged
from stallwatch.schema.history import Backdated, Digest, VerdictSpan


def with_losses_backdated(history: History, parts: Sequence[Part]) -> list[Part]:
    """Returns the parts of a range, with verdict spans that hold exactly what was lost in each part's own ticks."""
    result = list(parts)
    for position, part in enumerate((*parts, *_following(history, parts[-1]))):
        digest = part.digest
        if not digest or not any(span.backdated for span in digest.spells):
            continue
        if position < len(result):
            own = replace(digest, spells=tuple(_without_backdated(span, digest) for span in digest.spells))
            result[position] = dataclasses.replace(part, digest=own)
        for span in digest.spells:
            for loss in span.backdated:
                _move(result, position, part, digest, span, loss)
    return result


def _following(history: History, last: Part) -> Iterator[Part]:
    """Yields the minute after a range, which may have found losses inside it."""
    end = last.segment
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


def _without_backdated(span: VerdictSpan, digest: Digest) -> VerdictSpan:
    """Returns a span's own part. With losses before the digest, its cause held from the digest's start."""
    span = replace(span, first_time=digest.first_time) if span.backdated else span
    return _scaled(span, max(0.0, span.lost_s - sum(loss.lost_s for loss in span.backdated)))


def _move(parts: list[Part], position: int, finder: Part, found: Digest, span: VerdictSpan, loss: Backdated) -> None:
    """Adds a loss to the part that holds its tick, if one before `position` does."""
    for index in reversed(range(min(position, len(parts)))):
        segment, digest = parts[index].segment, parts[index].digest
        if segment.run != finder.segment.run or segment.last_clock < loss.clock:
            return
        if digest and segment.first_clock <= loss.clock:
            moment = segment.first_time + loss.clock - segment.first_clock
            moved = replace(_scaled(span, loss.lost_s), first_time=moment, last_time=moment)
            verdicts = {one.id: one for one in found.answer.verdicts if one.id == span.id}
            verdicts |= {one.id: one for one in digest.answer.verdicts}
            answer = replace(digest.answer, verdicts=tuple(verdicts.values()))
            digest = replace(digest, answer=answer, spells=(*digest.spells, moved))
            parts[index] = dataclasses.replace(parts[index], digest=digest)
            return
