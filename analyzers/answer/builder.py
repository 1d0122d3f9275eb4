"""Gathers what the engine said over a period into one answer."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

from msgspec.structs import replace

from stallwatch.analyzers.answer.configuration import configuration_of
from stallwatch.analyzers.answer.headroom import headroom_of
from stallwatch.analyzers.answer.ledgers import JobTotals
from stallwatch.analyzers.answer.requests import ServerTotals
from stallwatch.analyzers.answer.signals import signals_of
from stallwatch.analyzers.case import CannotTell, NotApplicable, Outcome, symptom_of
from stallwatch.analyzers.engine.charges import Charges
from stallwatch.analyzers.engine.neighbours import without_neighbours
from stallwatch.analyzers.engine.repeats import without_repeats
from stallwatch.analyzers.queries.jobs import measured_jobs
from stallwatch.analyzers.registry import CASES
from stallwatch.analyzers.window import Window
from stallwatch.config import PriceConfig
from stallwatch.samples import Jobs
from stallwatch.schema.history import UsualRequests
from stallwatch.schema.signals import Signals
from stallwatch.schema.verdicts import Answer, Unchecked, Verdict, iso_time, worst_first
from stallwatch.version import VERSION


class EngineState(Protocol):
    """Gives the state after a step. Both the engine and a playback of stored ticks fit it."""

    host: str
    time: float
    price: PriceConfig
    window: Window
    outcomes: dict[str, Outcome]
    charges: Charges

    def verdicts(self) -> Sequence[Verdict]: ...

    def baselines(self) -> Mapping[str, UsualRequests]: ...


def concerns(verdict: Verdict, jobs: Collection[str]) -> bool:
    """Tells whether a verdict matters to somebody who named `jobs`. The node's own verdicts concern all."""
    case = CASES.get(verdict.case)  # a recording may be from a later version
    return not jobs or verdict.job is None or verdict.job in jobs or case is None or case.of_node


def explained_cases(symptoms: Iterable[tuple[str, str]], raised: Collection[str]) -> dict[str, Unchecked]:
    """Returns an entry for each case that had no verdict of its own, and showed as a symptom of one that had.

    `symptoms` are pairs of a case and its cause. A cause with no verdict among the `raised` was another job's.
    """
    return {
        case: Unchecked(case, symptom_of(cause).reason, explained_by=cause)
        for case, cause in symptoms
        if cause in raised and case not in raised
    }


class AnswerBuilder:
    """Collects verdicts and outcomes over the steps of a period, and builds one answer from them."""

    def __init__(self, jobs: Collection[str] = (), *, whole: bool = False) -> None:
        """With `whole`, the ledgers cover every step that is added, however many."""
        self._jobs = jobs
        self._totals = JobTotals(jobs) if whole else None
        self._servers = ServerTotals(jobs) if whole else None
        self._verdicts: dict[str, Verdict] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._symptoms: dict[tuple[str, str], None] = {}
        self.coverage: Counter[str] = Counter()
        """For each case, the ticks in which it could be judged, less those in which it could not."""

    def add(self, engine: EngineState) -> "AnswerBuilder":
        """Adds the engine's latest step. Call it once after each step."""
        for verdict in engine.verdicts():
            if (verdict.state == "open" or verdict.id in self._verdicts) and concerns(verdict, self._jobs):
                self._verdicts[verdict.id] = verdict
        if self._totals and (sample := engine.window.latest(Jobs)):
            self._totals.add(engine.window, sample).charge(engine.charges.latest)
        if self._servers:
            self._servers.add_tick(engine.window, engine.baselines())
        named = measured_jobs(engine.window, self._jobs) if self._jobs and not engine.window.snapshots else []
        for case, outcome in engine.outcomes.items():
            if isinstance(outcome, CannotTell) and outcome.explained_by:
                self._symptoms[case, outcome.explained_by] = None
                outcome = []
            is_about_jobs = self._jobs and case in CASES and CASES[case].needs_load and not CASES[case].of_node
            if isinstance(outcome, list) and isinstance(named, CannotTell) and is_about_jobs:
                outcome = named  # it was judged on other jobs
            self._add_outcome(case, outcome)
        return self

    def end(self) -> "AnswerBuilder":
        """Notes that the period has ended because its jobs have."""
        if self._totals:
            self._totals.end()
        return self

    def _add_outcome(self, case: str, outcome: Outcome) -> None:
        """Keeps a case's outcome for the period.

        A case is ruled out only if it could be checked in at least half of the ticks under load. Idle ticks do not
        change the result.
        """
        if isinstance(outcome, CannotTell) and outcome.idle:
            if case not in self.coverage:
                self._outcomes[case] = outcome
            return
        self.coverage[case] += -1 if isinstance(outcome, CannotTell) else 1
        if isinstance(outcome, CannotTell) or self.coverage[case] >= 0:
            self._outcomes[case] = outcome

    def answer(
        self, engine: EngineState, configuration: Mapping[str, str], signal_s: float, *, repeats: bool = False
    ) -> Answer:
        """Returns the answer, with signals that cover the last `signal_s`.

        With `repeats`, jobs that are made of the same processes each keep their verdict.
        """
        verdicts = self._verdicts.values() if repeats else without_repeats(self._verdicts.values(), self._jobs)
        raised = {verdict.case for verdict in self._verdicts.values()}
        explained = explained_cases(self._symptoms, raised)
        listed = {*raised, *explained}
        rest = {case: outcome for case, outcome in self._outcomes.items() if case not in listed}
        unjudged = [
            Unchecked(case, one.reason, one.enable) for case, one in rest.items() if isinstance(one, CannotTell)
        ]
        answer = Answer(
            host=engine.host,
            time=iso_time(engine.time),
            verdicts=worst_first(verdicts),
            ruled_out=tuple(case for case, outcome in rest.items() if isinstance(outcome, list)),
            not_applicable=tuple(case for case, outcome in rest.items() if isinstance(outcome, NotApplicable)),
            unchecked=(*unjudged, *explained.values()),
            signals=self._signals(engine, signal_s),
            configuration={**configuration, **configuration_of(engine.window)},
            headroom=headroom_of(engine.window, engine.verdicts()),
            version=VERSION,
        )
        return answer if repeats else without_neighbours(answer, self._jobs)

    def _signals(self, engine: EngineState, seconds: float) -> Signals:
        window = engine.window
        jobs = (self._totals or self._latest_totals(engine, seconds)).signals(window, engine.price)
        servers = self._servers or ServerTotals(self._jobs).add_last(window, seconds, engine.baselines())
        jobs = jobs and tuple(servers.fill(window, job) for job in jobs)
        return replace(signals_of(window, seconds, jobs), servers=servers.of_no_job())

    def _latest_totals(self, engine: EngineState, seconds: float) -> JobTotals:
        totals = JobTotals(self._jobs)
        for sample in engine.window.last(Jobs, seconds):
            totals.add(engine.window, sample)
        totals.charge(engine.charges)
        return totals
