"""Turns the engine's steps into ticks for the store, and plays ticks back without judging them again."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from stallwatch.analyzers.case import CannotTell, NotApplicable, Outcome
from stallwatch.analyzers.engine.charges import Charge, Charges
from stallwatch.analyzers.engine.engine import Engine
from stallwatch.analyzers.queries.jobs import current_jobs
from stallwatch.analyzers.window import Window
from stallwatch.config import Config
from stallwatch.samples import AnySample, Frame, Missing
from stallwatch.schema.history import Backdated, Coverage, Tick, UsualRequests
from stallwatch.schema.verdicts import Verdict

_CHECKED, _ABSENT = Coverage(state="checked"), Coverage(state="not applicable")


def coverage_of(outcome: Outcome) -> Coverage:
    """Returns how far a case could be checked, given its outcome."""
    if isinstance(outcome, CannotTell):
        return Coverage(
            state="idle" if outcome.idle else "unchecked",
            reason=outcome.reason,
            enable=outcome.enable,
            explained_by=outcome.explained_by,
        )
    return _CHECKED if isinstance(outcome, list) else _ABSENT


def _outcome(coverage: Coverage) -> Outcome:
    if coverage.state in ("idle", "unchecked"):
        idle = coverage.state == "idle"
        return CannotTell(coverage.reason, coverage.enable, idle=idle, explained_by=coverage.explained_by)
    return [] if coverage.state == "checked" else NotApplicable()


class TickBuilder:
    """Builds the `Tick` that is stored after each engine step.

    It holds samples, verdicts, and changes in lost time and coverage.
    """

    def __init__(self, earlier: Sequence[Verdict] = ()) -> None:
        self._coverage: dict[str, Coverage] = {}
        self._totals = {verdict.id: (verdict.job, verdict.lost.seconds) for verdict in earlier if verdict.lost}
        """By verdict, the job that it last stalled, and that job's loss so far."""

    def build(self, engine: Engine, frame: Frame, changes: Sequence[Verdict]) -> Tick:
        """Returns the tick for the step that the engine has just made on `frame`."""
        before = self._coverage
        self._coverage = {case: coverage_of(outcome) for case, outcome in engine.outcomes.items()}
        backdated: defaultdict[str, tuple[Backdated, ...]] = defaultdict(tuple)
        for charge in engine.charges.latest:
            if charge.clock < frame.clock:
                backdated[charge.verdict] += (Backdated(clock=charge.clock, lost_s=round(charge.lost_s, 3)),)
        return Tick(
            frame=frame,
            verdicts=(*engine.open_verdicts(), *(v for v in changes if v.state == "closed")),
            lost_s=self._added_s(engine),
            sight={case: coverage for case, coverage in self._coverage.items() if coverage != before.get(case)},
            backdated=dict(backdated),
            baselines=engine.baselines(),
        )

    def _added_s(self, engine: Engine) -> dict[str, float]:
        """Returns what the step added to each verdict. Differences of rounded totals add up with no rounding error."""
        entries = {entry.verdict.id: entry for entry in engine.tracker.entries()}
        added = {}
        for name, job in dict.fromkeys((charge.verdict, charge.job) for charge in engine.charges.latest):
            last_job, last_total_s = self._totals.get(name, (job, 0.0))
            total_s = round(entries[name].lost_s, 3)
            added[name] = round(total_s - (last_total_s if job == last_job else 0.0), 3)
            self._totals[name] = job, total_s
        self._totals = {name: total for name, total in self._totals.items() if name in entries}
        return added


def _kind(sample: AnySample) -> str:
    return sample.kind if isinstance(sample, Missing) else type(sample).__name__


class KeyframeBuilder:
    """Remembers the latest samples and coverage, to make a keyframe: a tick that can be read without earlier ones."""

    def __init__(self) -> None:
        self._samples: dict[str, AnySample] = {}
        self._coverage: dict[str, Coverage] = {}

    def add(self, tick: Tick) -> None:
        self._samples.update((_kind(sample), sample) for sample in (*tick.carried, *tick.frame.samples))
        self._coverage.update(tick.sight)

    def keyframe(self, tick: Tick) -> Tick:
        """Returns the tick that was added last as a keyframe."""
        fresh = set(map(_kind, tick.frame.samples))
        carried = tuple(sample for kind, sample in self._samples.items() if kind not in fresh)
        return replace(tick, sight=dict(self._coverage), carried=carried)


def lacking(window: Window, tick: Tick) -> Frame:
    """Returns a frame of the keyframe's carried samples that the window has not seen."""

    def is_new(sample: AnySample) -> bool:
        latest = window.latest(type(sample))
        return latest is None or latest.clock < sample.clock

    return replace(tick.frame, samples=tuple(filter(is_new, tick.carried)))


class Playback:
    """Replays stored ticks, and offers the same state as an engine, without running any case."""

    def __init__(self, config: Config, host: str) -> None:
        self.host, self.price, self.window = host, config.price, Window(config)
        self.outcomes: dict[str, Outcome] = {}
        self.charges = Charges()
        self.time = 0.0
        self._verdicts: tuple[Verdict, ...] = ()
        self._baselines: Mapping[str, UsualRequests] = {}

    def step(self, tick: Tick) -> "Playback":
        if tick.carried:
            self.window.add(lacking(self.window, tick))
        self.window.add(tick.frame)
        self.outcomes.update((case, _outcome(coverage)) for case, coverage in tick.sight.items())
        self.time, self._verdicts, self._baselines = tick.frame.time, tick.verdicts, tick.baselines
        self.charges.begin_step(tick.frame.clock)
        for charge in self._charges_of(tick):
            self.charges.add(charge)
        return self

    def _charges_of(self, tick: Tick) -> Iterator[Charge]:
        gpus = {job.id: job.gpus for job in current_jobs(self.window)} if tick.lost_s else {}
        for verdict in tick.verdicts:
            if verdict.job and verdict.id in tick.lost_s:
                parts = [(one.clock, one.lost_s) for one in tick.backdated.get(verdict.id, ())]
                parts.append((tick.frame.clock, tick.lost_s[verdict.id] - sum(lost_s for _, lost_s in parts)))
                for clock, lost_s in parts:
                    yield Charge(verdict.id, verdict.job, clock, lost_s, gpus.get(verdict.job, 0))

    def verdicts(self) -> Sequence[Verdict]:
        return self._verdicts

    def baselines(self) -> Mapping[str, UsualRequests]:
        return self._baselines
