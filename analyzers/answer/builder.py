"""Gathers what the engine said over a period into one answer."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

from stallwatch.analyzers.answer.configuration import configuration_of
from stallwatch.analyzers.answer.headroom import headroom_of
from stallwatch.analyzers.answer.ledgers import JobTotals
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
from stallwatch.schema.verdicts import Answer, Unchecked, Verdict, iso_time, worst_first
from stallwatch.version import VERSION


class Judge(Protocol):
    """An engine, or a playback of what one said."""

    host: str
    time: float
    price: PriceConfig
    window: Window
    outcomes: dict[str, Outcome]
    charges: Charges

    def verdicts(self) -> Sequence[Verdict]: ...


def concerns(verdict: Verdict, jobs: Collection[str]) -> bool:
    """Whether somebody who named `jobs` wants to hear of it. The node's own verdicts concern all."""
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
    def __init__(self, jobs: Collection[str] = (), *, whole: bool = False) -> None:
        """With `whole`, the ledgers cover every step that is noted, however many."""
        self._jobs = jobs
        self._books = JobTotals(jobs) if whole else None
        self._verdicts: dict[str, Verdict] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._symptoms: dict[tuple[str, str], None] = {}
        self.sight: Counter[str] = Counter()
        """For each case, the ticks in which it could be judged, less those in which it could not."""

    def add(self, engine: Judge) -> "AnswerBuilder":
        """Takes in the latest step. Call it once after each."""
        for verdict in engine.verdicts():
            if (verdict.state == "open" or verdict.id in self._verdicts) and concerns(verdict, self._jobs):
                self._verdicts[verdict.id] = verdict
        if self._books and (sample := engine.window.latest(Jobs)):
            self._books.add(engine.window, sample).charge(engine.charges.latest)
        named = measured_jobs(engine.window, self._jobs) if self._jobs and not engine.window.snapshots else []
        for case, outcome in engine.outcomes.items():
            if isinstance(outcome, CannotTell) and outcome.explained_by:
                self._symptoms[case, outcome.explained_by] = None
                outcome = []
            of_their_work = self._jobs and case in CASES and CASES[case].needs_load and not CASES[case].of_node
            if isinstance(outcome, list) and isinstance(named, CannotTell) and of_their_work:
                outcome = named  # it was judged on other jobs
            self._note_outcome(case, outcome)
        return self

    def _note_outcome(self, case: str, outcome: Outcome) -> None:
        """Ruled out takes sight for most of the time under load, and holds when the load ends."""
        if isinstance(outcome, CannotTell) and outcome.idle:
            if case not in self.sight:
                self._outcomes[case] = outcome
            return
        self.sight[case] += -1 if isinstance(outcome, CannotTell) else 1
        if isinstance(outcome, CannotTell) or self.sight[case] >= 0:
            self._outcomes[case] = outcome

    def answer(
        self, engine: Judge, configuration: Mapping[str, str], signal_s: float, *, repeats: bool = False
    ) -> Answer:
        """The signals cover the last `signal_s`. With `repeats`, jobs of the same processes each keep their verdict."""
        verdicts = self._verdicts.values() if repeats else without_repeats(self._verdicts.values(), self._jobs)
        raised = {verdict.case for verdict in self._verdicts.values()}
        explained = explained_cases(self._symptoms, raised)
        listed = {*raised, *explained}
        rest = {case: outcome for case, outcome in self._outcomes.items() if case not in listed}
        unjudged = [
            Unchecked(case, one.reason, one.enable) for case, one in rest.items() if isinstance(one, CannotTell)
        ]
        books = self._books or self._latest_books(engine, signal_s)
        answer = Answer(
            host=engine.host,
            time=iso_time(engine.time),
            verdicts=worst_first(verdicts),
            ruled_out=tuple(case for case, outcome in rest.items() if isinstance(outcome, list)),
            not_applicable=tuple(case for case, outcome in rest.items() if isinstance(outcome, NotApplicable)),
            unchecked=(*unjudged, *explained.values()),
            signals=signals_of(engine.window, signal_s, books.signals(engine.window, engine.price)),
            configuration={**configuration, **configuration_of(engine.window)},
            headroom=headroom_of(engine.window, engine.verdicts()),
            version=VERSION,
        )
        return answer if repeats else without_neighbours(answer, self._jobs)

    def _latest_books(self, engine: Judge, seconds: float) -> JobTotals:
        books = JobTotals(self._jobs)
        for sample in engine.window.last(Jobs, seconds):
            books.add(engine.window, sample)
        books.charge(engine.charges)
        return books
