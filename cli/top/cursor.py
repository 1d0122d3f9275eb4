"""Moves through a history, and gives what `top` showed or would have shown at each tick."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import AnswerBuilder, concerns
from stallwatch.analyzers.history.playback import Playback
from stallwatch.analyzers.history.summary import matching_jobs
from stallwatch.cli.top.history import HISTORY
from stallwatch.daemon.history.excerpt import read_profile
from stallwatch.daemon.history.reader import History, open_history
from stallwatch.daemon.history.storefile import Damaged, Segment
from stallwatch.errors import StallwatchError
from stallwatch.schema.verdicts import Answer, Verdict
from stallwatch.util.profiles import Folded
from stallwatch.util.times import Range, parse_time, span_text, time_text

CACHED_SEGMENTS = 6
FLAME_S = 60


@dataclass(frozen=True)
class Moment:
    segment: int
    index: int
    time: float
    answer: Answer
    coarse: bool = False
    """Only the digest of its minute is kept."""
    length: float = 1.0
    """In ticks of the configured interval."""


@dataclass(frozen=True)
class Position:
    moment: Moment
    trail: Sequence[Answer]
    """Up to and with its own, for the short histories."""
    is_last: bool
    remark: str = ""


class HistoryCursor:
    """It blocks, so `top` calls it from a thread. Each move opens the history anew: a daemon may be writing it."""

    def __init__(self, locate: Callable[[], Path], jobs: Sequence[str]) -> None:
        self._locate, self._wanted = locate, jobs
        self._cache: OrderedDict[Segment, list[Moment]] = OrderedDict()

    @contextmanager
    def _opened(self) -> Iterator[History]:
        with open_history(self._locate()) as history:
            yield history

    def _moments(self, history: History, segment: Segment) -> list[Moment]:
        """None of a damaged one."""
        if segment not in self._cache:
            self._cache[segment] = []
            with suppress(Damaged):
                self._cache[segment] = self._read(history, segment)
            while len(self._cache) > CACHED_SEGMENTS:
                self._cache.popitem(last=False)
        self._cache.move_to_end(segment)
        return self._cache[segment]

    def _read(self, history: History, segment: Segment) -> list[Moment]:
        part = history.part(segment, fine=True)
        if not (part and part.digest):
            return []
        members, answer = part.digest.members, part.digest.answer
        jobs = [job for one in self._wanted for job in matching_jobs(members, one) or [one]]
        if not part.ticks:
            answer = replace(answer, verdicts=tuple(verdict for verdict in answer.verdicts if concerns(verdict, jobs)))
            return [Moment(segment.id, 0, segment.last_time, answer, coarse=True, length=60)]
        playback, moments = Playback(part.run.config, part.run.host), []
        for index, tick in enumerate(part.ticks):
            answer = AnswerBuilder(jobs).add(playback.step(tick)).answer(playback, part.run.configuration, 0)
            length = playback.window.ticks_s(1) / playback.window.interval_s
            moments.append(Moment(segment.id, index, tick.frame.time, answer, length=max(1.0, length)))
        return moments

    def _onwards(self, history: History, start: Moment, direction: int) -> Iterator[Moment]:
        """From the one beside `start`."""
        for segment in history.segments[::direction]:
            if (segment.id - start.segment) * direction >= 0:
                for moment in self._moments(history, segment)[::direction]:
                    if segment.id != start.segment or (moment.index - start.index) * direction > 0:
                        yield moment

    def _stop(self, history: History, moment: Moment, remark: str = "") -> Position:
        trail, oldest = [moment.answer], moment
        for before in () if moment.coarse else self._onwards(history, moment, -1):
            if len(trail) >= HISTORY or before.coarse or not 0 < oldest.time - before.time < 15:
                break
            trail.append((oldest := before).answer)
        is_last = moment.segment == history.segments[-1].id and not next(self._onwards(history, moment, 1), None)
        return Position(moment, trail[::-1], is_last, remark)

    def _nearest(self, history: History, when: float) -> Moment:
        """Where the clock was set back, the later of the two."""

        def distance_s(segment: Segment) -> float:
            return max(0.0, segment.first_time - when, when - segment.last_time)

        for segment in sorted(history.segments, key=lambda segment: (distance_s(segment), -segment.id)):
            if moments := self._moments(history, segment):
                return min(moments, key=lambda moment: abs(moment.time - when))
        raise Damaged(f"{history.path}: damaged throughout")

    def to_time(self, text: str) -> Position:
        with self._opened() as history:
            try:
                last = history.segments[-1].last_time
                # A time of day just past the end is meant to be of that day.
                meanings = [parse_time(text, history.now), parse_time(text, history.now, after=last)]
                when = meanings[meanings[0] < history.segments[0].first_time - (meanings[1] - last)]
            except ValueError as error:
                raise StallwatchError(str(error)) from None
            moment = self._nearest(history, when + 0.5 * (when % 1 == 0))
            missed = abs(moment.time - when) > (60 if moment.coarse else 15)
            return self._stop(history, moment, f"nothing is kept of {time_text(when)}; this is the nearest" * missed)

    def to_end(self, direction: int) -> Position:
        with self._opened() as history:
            for segment in history.segments[::-direction]:
                if moments := self._moments(history, segment):
                    return self._stop(history, moments[::-direction][0])
            raise Damaged(f"{history.path}: damaged throughout")

    def step(self, start: Moment | float, ticks: int) -> Position:
        """A digest counts as a minute of them, and a long tick as several."""
        with self._opened() as history:
            moment = first = start if isinstance(start, Moment) else self._nearest(history, start)
            left: float = abs(ticks)
            for found in self._onwards(history, first, 1 if ticks > 0 else -1) if ticks else ():
                moment, left = found, left - found.length
                if left <= 0:
                    break
            return self._stop(history, moment, f"the history {'ends' if ticks > 0 else 'begins'} here" * (left > 0))

    def _openings(self, history: History) -> Iterator[tuple[Segment, Verdict]]:
        """Each stall or risk, with the first of its segments that is left."""
        for verdict, first, last in history.verdicts():
            wanted = concerns(verdict, self._wanted) or any(
                matching_jobs({verdict.job or "": ()}, j) for j in self._wanted
            )
            if wanted and verdict.kind != "note" and (segments := history.between(first, last)):
                yield segments[0], verdict

    def _opening(self, history: History, segment: Segment, verdict: Verdict) -> Moment | None:
        moments = self._moments(history, segment)
        return next((one for one in moments if any(shown.id == verdict.id for shown in one.answer.verdicts)), None)

    def to_verdict(self, start: Moment | float, direction: int) -> Position:
        with self._opened() as history:
            here = start if isinstance(start, Moment) else self._nearest(history, start)
            best: Moment | None = None
            for segment, verdict in sorted(self._openings(history), key=lambda found: direction * found[0].id):
                if best and segment.id != best.segment:
                    break
                if (segment.id - here.segment) * direction >= 0 and (found := self._opening(history, segment, verdict)):
                    beyond = segment.id != here.segment or (found.index - here.index) * direction > 0
                    best = found if beyond and (not best or (best.index - found.index) * direction > 0) else best
            return self._stop(
                history, best or here, f"no {'later' if direction > 0 else 'earlier'} verdict" * (not best)
            )

    def to_worst(self) -> Position:
        """The last tick at which the costliest verdict was seen, or else the end."""
        with self._opened() as history:
            ids = {verdict.id for _, verdict in self._openings(history)}
            rows = [row for row in history.verdicts() if row[0].id in ids]
            if rows:
                worst, first, last = max(
                    rows, key=lambda row: (row[0].drain, row[0].lost.seconds if row[0].lost else 0)
                )
                for segment in history.between(first, last)[::-1]:
                    for moment in self._moments(history, segment)[::-1]:
                        seen = moment.coarse or not worst.until or moment.answer.time <= worst.until
                        if seen and any(shown.id == worst.id for shown in moment.answer.verdicts):
                            return self._stop(history, moment)
        return self.to_end(1)

    def flame(self, moment: Moment) -> tuple[Folded, str]:
        """Of the minute that leads up to it."""
        within = Range(f"@{moment.time - FLAME_S + 1:.3f}", f"@{moment.time + 0.001:.3f}")
        folded, span = read_profile(self._locate(), within, self._wanted)
        return folded, span_text(*span)
