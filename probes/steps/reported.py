"""Follows the steps that a job's owner reports over the socket, as `stallwatch run --steps` does from its output."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from statistics import median_low
from threading import Lock

from msgspec.structs import replace

from stallwatch.probes.probe import SharedState
from stallwatch.probes.processes.targets import Target
from stallwatch.probes.steps.rank import RankTracker
from stallwatch.probes.steps.step import Step
from stallwatch.samples import Job, JobSteps, Rank, RankSteps

# Beyond so many in one tick, reported steps are summed.
MAX_PENDING = 1024
# Uprobes that are attached get so many ticks with reported steps to count one themselves.
UPROBES_FIRST_TICKS = 3
# The next report is due after the usual time between the latest few, and late after so many times that.
KEPT_GAPS, LATE_FACTOR = 5, 1.5
NO_PHASES = "a job's output does not show them"


class Inbox:
    """Holds one job's reported steps until the probe's next tick. The daemon's loop fills it."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._lock = Lock()
        self._series = 0
        self._steps: list[Step] = []
        self.reports = self.taken = 0
        """How many reports have come, and how many of them the probe has taken."""

    def put(self, series: int, steps: Iterable[Step]) -> None:
        with self._lock:
            if series != self._series:
                self._series, self._steps = series, []
            for step in steps:
                if len(self._steps) >= MAX_PENDING:
                    last = self._steps.pop()
                    step = Step(step.end, last.span_s + step.span_s, count=last.count + step.count)
                self._steps.append(step)
            self.reports += 1

    def take(self) -> tuple[int, list[Step]]:
        with self._lock:
            steps, self._steps, self.taken = self._steps, [], self.reports
            return self._series, steps


class Inboxes(SharedState):
    """Holds the inbox of each job that a client reports for."""

    by_job: Mapping[str, Inbox] = {}


class _ReportedJob:
    """Follows one job's reported steps. They are the whole job's, so one rank stands for all of them."""

    def __init__(self, inbox: Inbox, job: Job | None, now: float) -> None:
        self.inbox = inbox
        pid = min((rank.pid for rank in job.ranks), default=None) if job else None
        self._rank = Rank(pid=(pid := pid or inbox.target.pid or 0), name="", tid=pid)
        self._tracker = RankTracker(pid, inbox.target.started, now)
        self._gaps_s: deque[float] = deque(maxlen=KEPT_GAPS)
        self._series = self._ticks_held = 0
        self.is_probed = False
        """Uprobes count its steps, or did when it ended."""

    def hold(self) -> bool:
        """Returns whether its first steps are still to be left in the inbox."""
        self._ticks_held += self.inbox.reports > self.inbox.taken
        return self._ticks_held <= UPROBES_FIRST_TICKS

    def tick(self, now: float, span_s: float, *, shows_loss: bool) -> RankSteps:
        tracker, (series, steps) = self._tracker, self.inbox.take()
        if series != self._series:
            self._series = series
            self._gaps_s.clear()
            tracker.start_over()
        tracker.steps = steps
        if steps:
            tracker.counted_by = "output"
            self._gaps_s.append(sum(step.span_s for step in steps) - steps[-1].span_s / steps[-1].count)
        described = tracker.describe(self._rank, now, span_s, shows_loss=shows_loss)
        # Between two lines that each stand for many steps, the job is not idle.
        unseen_s = LATE_FACTOR * median_low(self._gaps_s) if self._gaps_s else 0.0
        return replace(described, idle_s=round(max(0.0, described.idle_s - unseen_s), 3))


class ReportedSteps:
    """Adds reported steps to those of the uprobes, which win where they count any."""

    def __init__(self, inboxes: Inboxes) -> None:
        self._inboxes = inboxes
        self._jobs: dict[str, _ReportedJob] = {}

    def join(
        self, probed: Iterable[JobSteps], jobs: Sequence[Job], losing: frozenset[str], now: float, span_s: float
    ) -> tuple[JobSteps, ...]:
        """Ends a tick. A job that has just ended is given once more, with its last steps."""
        joined, running, before, self._jobs = (
            {one.id: one for one in probed},
            {one.id: one for one in jobs},
            self._jobs,
            {},
        )
        for name, inbox in self._inboxes.by_job.items():
            job, theirs, known = running.get(name), joined.get(name), before.get(name)
            reported = self._jobs[name] = known if known and known.inbox is inbox else _ReportedJob(inbox, job, now)
            if job and job.ranks:
                reported.is_probed = bool(theirs and any(rank.counted_by for rank in theirs.ranks))
            if theirs and theirs.ranks and not reported.is_probed and reported.hold():
                continue
            rank = reported.tick(now, span_s, shows_loss=name in losing)
            if rank.counted_by and not reported.is_probed and (job or rank.runs):
                joined[name] = JobSteps(id=name, ranks=(rank,), reason=NO_PHASES)
        return tuple(joined.values())
