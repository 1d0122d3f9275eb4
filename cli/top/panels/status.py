"""Tells in one word how each job is doing, and orders jobs so that those in trouble come first."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

from rich.text import Text

from stallwatch.analyzers.registry import CASES
from stallwatch.cli.top.colours import GREEN, RED, YELLOW
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.verdicts import Verdict
from stallwatch.text import percent
from stallwatch.util.request_text import is_silent
from stallwatch.util.step_figures import has_paused

# A step time or a latency is marked from so many times its baseline. Single steps and few requests vary by less.
SLOW_STEP_RATIO, SLOW_REQUEST_RATIO = 1.25, 1.5


class State(Enum):
    """Lists what a job can be said to be, the worst first: its word in a table, in a sentence, and its style."""

    CRASHED = "CRASHED", "crashed", f"bold {RED}"
    HUNG = "HUNG", "hung", f"bold {RED}"
    STALLED = "STALL", "stalled", f"bold {RED}"
    AT_RISK = "RISK", "at risk", f"bold {YELLOW}"
    SILENT = "no reply", "not replying", YELLOW
    PAUSED = "no steps", "making no steps", YELLOW
    SLOW = "slower", "slower than usual", YELLOW
    SILENCED = "silenced", "under a silence", "dim"
    OK = "ok", "ok", GREEN
    UNMEASURED = "unknown", "not measured yet", "dim"
    ENDED = "ended", "ended", "dim"

    def __init__(self, word: str, phrase: str, style: str) -> None:
        self.word, self.phrase, self.style = word, phrase, style

    @property
    def order(self) -> int:
        return list(State).index(self)


@dataclass(frozen=True)
class Status:
    """Holds a job's state, and the open verdicts on it that nobody has silenced."""

    state: State
    verdicts: Sequence[Verdict] = ()

    @property
    def is_in_trouble(self) -> bool:
        return self.state.order <= State.SLOW.order

    @property
    def lost_share(self) -> float:
        return min(1.0, sum(verdict.lost.share for verdict in self.verdicts if verdict.lost))

    @property
    def ranks_at_fault(self) -> set[int]:
        return {rank for verdict in self.verdicts if state_of(verdict) is self.state for rank in verdict.ranks}

    def cell(self) -> Text:
        share = f" {percent(self.lost_share)}" if self.state is State.STALLED and self.lost_share else ""
        return Text(self.state.word + share, self.state.style)


def ratio(now: float | None, usual: float | None) -> float:
    return now / usual if now and usual else 1.0


def state_of(verdict: Verdict) -> State:
    """Returns the state that a stall or a risk puts its job in."""
    is_fatal = verdict.case in CASES and CASES[verdict.case].of_ranks
    if verdict.kind == "stall":
        return State.HUNG if is_fatal else State.STALLED
    return State.CRASHED if is_fatal else State.AT_RISK


def _state_by_figures(job: JobSignal) -> State:
    """Returns what the figures show of a job that has no verdict, or none yet."""
    steps, requests = job.steps, job.requests
    if not job.processes:
        return State.ENDED
    if requests and is_silent(requests):
        return State.SILENT
    if (steps and has_paused(steps)) or (job.pause and job.pause.may_hang):
        return State.PAUSED
    if steps and ratio(steps.median_s, steps.baseline_s) >= SLOW_STEP_RATIO:
        return State.SLOW
    if requests and ratio(requests.p50_s, requests.baseline_p50_s) >= SLOW_REQUEST_RATIO:
        return State.SLOW
    return State.OK if job.ledger or requests else State.UNMEASURED


def _status(verdicts: Sequence[Verdict], job: JobSignal | None) -> Status:
    if alarms := [verdict for verdict in verdicts if verdict.alarming]:
        return Status(min(map(state_of, alarms), key=lambda state: state.order), alarms)
    return Status(State.SILENCED if verdicts else _state_by_figures(job) if job else State.ENDED)


def _open(verdicts: Iterable[Verdict]) -> list[Verdict]:
    return [verdict for verdict in verdicts if verdict.job and verdict.state == "open" and verdict.kind != "note"]


def with_status(jobs: Iterable[JobSignal], verdicts: Iterable[Verdict]) -> list[tuple[JobSignal, Status]]:
    """Returns each job with its status, the worst first. Jobs that are alike keep their places from tick to tick."""
    known = _open(verdicts)
    pairs = [(job, _status([one for one in known if one.job == job.id or job.id in one.overlaps], job)) for job in jobs]
    return sorted(pairs, key=lambda pair: (pair[1].state.order, -pair[1].lost_share, len(pair[0].id), pair[0].id))


def crashed_and_gone(jobs: Iterable[JobSignal], verdicts: Iterable[Verdict]) -> list[str]:
    """Returns the ids of the jobs that have crashed, and so are no longer among the signals."""
    listed = {job.id for job in jobs}
    crashes = (verdict for verdict in _open(verdicts) if verdict.alarming and state_of(verdict) is State.CRASHED)
    return sorted(
        {verdict.job for verdict in crashes if verdict.job and listed.isdisjoint((verdict.job, *verdict.overlaps))}
    )
