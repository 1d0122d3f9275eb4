"""Tells in one word how each job is doing, and orders jobs so that those in trouble come first."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from rich.text import Text

from stallwatch.analyzers.registry import CASES
from stallwatch.cli.top.colours import GREEN, RED, YELLOW
from stallwatch.cli.top.panels.panel import PanelData
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.verdicts import Verdict
from stallwatch.text import percent
from stallwatch.util.request_text import is_silent
from stallwatch.util.step_figures import has_paused

# A step time or a latency is marked from so many times its baseline. Single steps and few requests vary by less.
SLOW_STEP_RATIO, SLOW_REQUEST_RATIO = 1.25, 1.5
# A job is called slower once so many samples in a row, or so many requests, show it.
SLOW_SAMPLES, SLOW_REQUESTS = 5, 10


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
    EVALUATING = "eval", "evaluating", GREEN
    SAVING = "saving", "saving a checkpoint", GREEN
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


def _state_by_figures(data: PanelData, job: JobSignal) -> State:
    """Returns what the figures show of a job that has no verdict, or none yet."""
    steps, requests = job.steps, job.requests
    if not job.processes:
        return State.ENDED
    if requests and is_silent(requests):
        return State.SILENT
    if job.pause and job.pause.may_hang:
        return State.PAUSED
    if steps and has_paused(steps):
        if steps.phases and steps.phases.evaluation + steps.phases.checkpoint > 0.5:
            return State.EVALUATING if steps.phases.evaluation > steps.phases.checkpoint else State.SAVING
        return State.PAUSED
    recent = data.sparklines.values(("step", job.id), SLOW_SAMPLES)
    if steps and sum(ratio(step_s, steps.baseline_s) >= SLOW_STEP_RATIO for step_s in recent) == SLOW_SAMPLES:
        return State.SLOW
    is_slow_server = requests and ratio(requests.p50_s, requests.baseline_p50_s) >= SLOW_REQUEST_RATIO
    if requests and is_slow_server and requests.count >= SLOW_REQUESTS:
        return State.SLOW
    return State.OK if job.ledger or requests else State.UNMEASURED


def _open_verdicts(data: PanelData) -> list[Verdict]:
    return [verdict for verdict in data.verdicts if verdict.job and verdict.state == "open" and verdict.kind != "note"]


def _status(data: PanelData, job: JobSignal) -> Status:
    verdicts = [verdict for verdict in _open_verdicts(data) if job.id in (verdict.job, *verdict.overlaps)]
    if alarms := [verdict for verdict in verdicts if verdict.alarming]:
        return Status(min(map(state_of, alarms), key=lambda state: state.order), alarms)
    return Status(State.SILENCED if verdicts else _state_by_figures(data, job))


def jobs_with_status(data: PanelData) -> list[tuple[JobSignal, Status]]:
    """Returns each job with its status, those in trouble first. The others keep their places from tick to tick."""

    def place(pair: tuple[JobSignal, Status]) -> tuple[int, float, int, str]:
        job, status = pair
        order = status.state.order if status.is_in_trouble or status.state is State.ENDED else State.OK.order
        return order, -status.lost_share, len(job.id), job.id

    return sorted(((job, _status(data, job)) for job in data.signals.jobs or ()), key=place)


def crashed_and_gone(data: PanelData) -> list[str]:
    """Returns the ids of the jobs that have crashed, and so are no longer among the signals."""
    listed = {job.id for job in data.signals.jobs or ()}
    crashes = (verdict for verdict in _open_verdicts(data) if verdict.alarming and state_of(verdict) is State.CRASHED)
    return sorted({one.job for one in crashes if one.job and listed.isdisjoint((one.job, *one.overlaps))})
