"""Moves through a history, and rebuilds the answer that `top` showed or would have shown at each tick."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import AnswerBuilder, concerns
from stallwatch.analyzers.history.playback import Playback
from stallwatch.analyzers.history.summary import matching_jobs
from stallwatch.cli.top.sparklines import SPARKLINE_TICKS
from stallwatch.daemon.history.profiles import read_profile
from stallwatch.daemon.history.reader import History, open_history
from stallwatch.daemon.history.storefile import Damaged, Segment
from stallwatch.errors import StallwatchError
from stallwatch.schema.verdicts import Answer, Verdict
from stallwatch.util.profiles import Folded
from stallwatch.util.times import Range, parse_time, span_text, time_text

CACHED_SEGMENTS = 6
FLAME_S = 60


@dataclass(frozen=True)
class PastTick:
    """Holds the answer at one tick of the history, and where that tick is stored."""

    segment: int
    index: int
    time: float
    answer: Answer
    is_digest: bool = False
    """Whether it stands for a whole minute, of which only the digest is retained."""
    length: float = 1.0
    """How long it lasted, in configured intervals."""


@dataclass(frozen=True)
class Position:
    """Says where the cursor is after a move, with all that `top` needs to draw that tick."""

    tick: PastTick
    recent: Sequence[Answer]
    """The answers up to and including this tick's, for the sparklines."""
    is_last: bool
    notice: str = ""


class HistoryCursor:
    """Finds positions in a store or recording: by time, by steps, or by verdict.

    It blocks, so `top` calls it from a thread. Each move opens the history anew, since a daemon may be writing it.
    """

    def __init__(self, locate: Callable[[], Path], jobs: Sequence[str]) -> None:
        self._locate, self._jobs = locate, jobs
        self._cache: OrderedDict[Segment, list[PastTick]] = OrderedDict()

    def _ticks_of(self, history: History, segment: Segment) -> list[PastTick]:
        """Returns a segment's ticks through a cache. A damaged segment has none."""
        if segment not in self._cache:
            self._cache[segment] = []
            with suppress(Damaged):
                self._cache[segment] = self._replay(history, segment)
            while len(self._cache) > CACHED_SEGMENTS:
                self._cache.popitem(last=False)
        self._cache.move_to_end(segment)
        return self._cache[segment]

    def _replay(self, history: History, segment: Segment) -> list[PastTick]:
        """Rebuilds the answer at each tick of a segment, or gives one for its digest if the ticks are gone."""
        part = history.part(segment, fine=True)
        if not (part and part.digest):
            return []
        members, answer = part.digest.members, part.digest.answer
        jobs = [job for one in self._jobs for job in matching_jobs(members, one) or [one]]
        if not part.ticks:
            answer = replace(answer, verdicts=tuple(verdict for verdict in answer.verdicts if concerns(verdict, jobs)))
            return [PastTick(segment.id, 0, segment.last_time, answer, is_digest=True, length=60)]
        playback, ticks = Playback(part.run.config, part.run.host), []
        for index, stored in enumerate(part.ticks):
            answer = AnswerBuilder(jobs).add(playback.step(stored)).answer(playback, part.run.configuration, 0)
            length = playback.window.ticks_s(1) / playback.window.interval_s
            ticks.append(PastTick(segment.id, index, stored.frame.time, answer, length=max(1.0, length)))
        return ticks

    def _ticks_from(self, history: History, start: PastTick, direction: int) -> Iterator[PastTick]:
        """Yields the ticks after `start`, or those before it if `direction` is -1, the nearest first."""
        for segment in history.segments[::direction]:
            if (segment.id - start.segment) * direction >= 0:
                for tick in self._ticks_of(history, segment)[::direction]:
                    if segment.id != start.segment or (tick.index - start.index) * direction > 0:
                        yield tick

    def _position(self, history: History, tick: PastTick, notice: str = "") -> Position:
        """Returns the position at a tick, with the unbroken run of answers that lead up to it."""
        recent, oldest = [tick.answer], tick
        for before in () if tick.is_digest else self._ticks_from(history, tick, -1):
            if len(recent) >= SPARKLINE_TICKS or before.is_digest or not 0 < oldest.time - before.time < 15:
                break
            recent.append((oldest := before).answer)
        is_last = tick.segment == history.segments[-1].id and not next(self._ticks_from(history, tick, 1), None)
        return Position(tick, recent[::-1], is_last, notice)

    def _nearest(self, history: History, when: float) -> PastTick:
        """Returns the tick nearest to a time. Where the clock was set back and two match, it is the later one."""

        def distance_s(segment: Segment) -> float:
            return max(0.0, segment.first_time - when, when - segment.last_time)

        for segment in sorted(history.segments, key=lambda segment: (distance_s(segment), -segment.id)):
            if ticks := self._ticks_of(history, segment):
                return min(ticks, key=lambda tick: abs(tick.time - when))
        raise Damaged(f"{history.path}: damaged throughout")

    def to_time(self, text: str) -> Position:
        """Goes to the tick nearest to a time that the user typed."""
        with open_history(self._locate()) as history:
            try:
                last = history.segments[-1].last_time
                # A time of day just past the end is meant to be of that day.
                earlier, later = parse_time(text, history.now), parse_time(text, history.now, after=last)
                when = later if earlier < history.segments[0].first_time - (later - last) else earlier
            except ValueError as error:
                raise StallwatchError(str(error)) from None
            tick = self._nearest(history, when + 0.5 if when % 1 == 0 else when)  # the middle of a whole second
            missed = abs(tick.time - when) > (60 if tick.is_digest else 15)
            notice = f"nothing is kept of {time_text(when)}; this is the nearest" if missed else ""
            return self._position(history, tick, notice)

    def to_end(self, direction: int) -> Position:
        """Goes to the last tick, or to the first if `direction` is -1."""
        with open_history(self._locate()) as history:
            for segment in history.segments[::-direction]:
                if ticks := self._ticks_of(history, segment):
                    return self._position(history, ticks[::-direction][0])
            raise Damaged(f"{history.path}: damaged throughout")

    def step(self, start: PastTick | float, steps: int) -> Position:
        """Moves by `steps` intervals. A digest counts as a minute of them, and a long tick as several."""
        with open_history(self._locate()) as history:
            tick = first = start if isinstance(start, PastTick) else self._nearest(history, start)
            remaining: float = abs(steps)
            for found in self._ticks_from(history, first, 1 if steps > 0 else -1) if steps else ():
                tick, remaining = found, remaining - found.length
                if remaining <= 0:
                    break
            notice = f"the history {'ends' if steps > 0 else 'begins'} here" if remaining > 0 else ""
            return self._position(history, tick, notice)

    def _stalls_and_risks(self, history: History) -> Iterator[tuple[Segment, Verdict]]:
        """Yields each stall or risk of the chosen jobs, with the first of its segments that is still retained."""
        for verdict, first, last in history.verdicts():
            names_job = any(matching_jobs({verdict.job or "": ()}, job) for job in self._jobs)
            wanted = names_job or concerns(verdict, self._jobs)
            if wanted and verdict.kind != "note" and (segments := history.between(first, last)):
                yield segments[0], verdict

    def _first_tick_with(self, history: History, segment: Segment, verdict: Verdict) -> PastTick | None:
        ticks = self._ticks_of(history, segment)
        return next((one for one in ticks if any(shown.id == verdict.id for shown in one.answer.verdicts)), None)

    def to_verdict(self, start: PastTick | float, direction: int) -> Position:
        """Goes to where the next verdict opened, or the previous one if `direction` is -1."""
        with open_history(self._locate()) as history:
            here = start if isinstance(start, PastTick) else self._nearest(history, start)
            best: PastTick | None = None
            for segment, verdict in sorted(self._stalls_and_risks(history), key=lambda found: direction * found[0].id):
                if best and segment.id != best.segment:
                    break
                if (segment.id - here.segment) * direction >= 0 and (
                    found := self._first_tick_with(history, segment, verdict)
                ):
                    beyond = segment.id != here.segment or (found.index - here.index) * direction > 0
                    best = found if beyond and (not best or (best.index - found.index) * direction > 0) else best
            notice = "" if best else f"no {'later' if direction > 0 else 'earlier'} verdict"
            return self._position(history, best or here, notice)

    def to_worst(self) -> Position:
        """Goes to the last tick at which the costliest verdict was seen, or else to the end."""
        with open_history(self._locate()) as history:
            ids = {verdict.id for _, verdict in self._stalls_and_risks(history)}
            rows = [row for row in history.verdicts() if row[0].id in ids]
            if rows:
                worst, first, last = max(
                    rows, key=lambda row: (row[0].drain, row[0].lost.seconds if row[0].lost else 0)
                )
                for segment in history.between(first, last)[::-1]:
                    for tick in self._ticks_of(history, segment)[::-1]:
                        seen = tick.is_digest or not worst.until or tick.answer.time <= worst.until
                        if seen and any(shown.id == worst.id for shown in tick.answer.verdicts):
                            return self._position(history, tick)
        return self.to_end(1)

    def flame(self, tick: PastTick) -> tuple[Folded, str]:
        """Returns the stacks of the minute that leads up to a tick, and that period as text."""
        within = Range(f"@{tick.time - FLAME_S + 1:.3f}", f"@{tick.time + 0.001:.3f}")
        folded, span = read_profile(self._locate(), within, self._jobs)
        return folded, span_text(*span)
