"""Gives the `Steps` sample: each rank's training steps, with their phases and its baseline.

It reads entry uprobes in PyTorch's and JAX's libraries, through `steps.bpf.c`, and the ranks' `/proc/PID/io`.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.loader import load_with_btf, require_bpf
from stallwatch.probes.bpf.program import BpfProgram
from stallwatch.probes.bpf.stack_maps import PythonFrames
from stallwatch.probes.probe import Context, Probe, SharedState, Unavailable
from stallwatch.probes.processes.table import read_stat
from stallwatch.probes.steps.attachment import Attachment
from stallwatch.probes.steps.boundaries import Boundaries
from stallwatch.probes.steps.pauses import JobPauses
from stallwatch.probes.steps.rank import RankTracker
from stallwatch.probes.steps.reported import Inboxes, ReportedSteps
from stallwatch.probes.steps.writes import WriteWatcher
from stallwatch.probes.symbols.cache import SymbolCache
from stallwatch.samples import Job, Jobs, JobSteps, Rank, RankSteps, Steps

MAX_RANKS = 128
# A process keeps its probes and its baseline for so long after it was last taken for a rank.
KEEP_GONE_S = 10.0
RETRY_S = 60.0
# `python.h` brings these maps, which the program does not use.
_UNUSED_MAPS = dict.fromkeys(("stacks", "line_tables", "python_stacks", "functions"), 1)

Marks = list[tuple[maps.MarkKey, maps.Mark]]


class StepState(SharedState):
    """Holds what the daemon knows for the steps probe."""

    losing_jobs: frozenset[str] = frozenset()
    """The jobs for which a case sees a loss, or looks closer. A baseline that is learnt meanwhile is not healthy."""
    earlier: Mapping[tuple[int, int], RankSteps] = {}
    """The ranks as the daemon's last run left them, by PID and start time."""


class _ProbedRank:
    """Holds the uprobes on one rank, and turns their marks into its steps."""

    def __init__(self, context: Context, program: BpfProgram, pid: int, now: float) -> None:
        stat = read_stat(context.host, pid)
        self.tracker = RankTracker(pid, stat.started if stat else 0, now)
        self.attachment, self.boundaries = Attachment(context, program, pid), Boundaries()
        self.writes = WriteWatcher(context, pid)
        self._steppers, self.seen = program.map(maps.STEPPERS), now
        self._unit, self._has_adopted, self._saw_ranges = 0, False, False

    def add(self, rank: Rank, marks: Marks, hits: maps.Hits | None, now: float, span_s: float) -> None:
        tracker, boundaries, self.seen = self.tracker, self.boundaries, now
        bounds = list(boundaries.steps(sorted(marks, key=lambda row: row[1].at_ns), rank.tid))
        if boundaries.unit != self._unit:
            self._unit, bounds = boundaries.unit, []
            tracker.start_over()
        tracker.counted_by = boundaries.counted_by
        tracker.tid = boundaries.under_way[0] if boundaries.under_way else tracker.tid
        tracker.steps = [tracker.builder.build(one, sees_ranges=self._saw_ranges) for one in bounds]
        tracker.note_writes(self.writes.read(rank, made_steps=bool(bounds)))
        if not bounds and (under_way := boundaries.under_way):
            stepper = self._steppers.get(tracker.pid << 32 | under_way[0])
            tracker.note_pause(stepper.spare_batches - under_way[1].spare_batches if stepper else 0)
        trains_in_torch = tracker.counted_by in ("optimizer", "backward")
        self.attachment.update(hits, len(bounds), span_s, trains_in_torch=trains_in_torch)
        self._saw_ranges = self.attachment.sees_ranges
        if not self.attachment.is_watching:
            boundaries.interrupt()
            tracker.idle_since = now

    def adopt_baseline(self, earlier: Mapping[tuple[int, int], RankSteps]) -> None:
        """Takes over the baseline from before the daemon's restart, once it is clear that it is of the same steps."""
        before = None if self._has_adopted else earlier.get((self.tracker.pid, self.tracker.started))
        if before and before.baseline and before.counted_by == self.tracker.counted_by:
            self.tracker.learner.adopt(before.baseline)
            self._has_adopted = True

    @property
    def limit(self) -> Unavailable | None:
        if self.boundaries.has_no_period:
            return Unavailable("its executions have no period", "start it with `stallwatch run --steps`")
        return self.attachment.limit

    def close(self) -> None:
        self.attachment.close()
        self.writes.close()


class _Program:
    """Holds the loaded BPF program and its maps."""

    def __init__(self, context: Context) -> None:
        self.program = load_with_btf(context, "steps", _UNUSED_MAPS)
        self.python = PythonFrames(self.program)
        self.marks, self.hits = self.program.map(maps.MARKS), self.program.map(maps.HITS)


class StepsProbe(Probe):
    """Attaches uprobes to the ranks of each job that uses a framework. With no such job, it loads nothing."""

    name = "steps"
    yields = Steps
    needs = (Jobs,)
    loader = "ebpf, libbpf"
    deadline_s = 2.0  # the tick that meets the first job loads the program

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if not context.host.live:
            raise Unavailable("a copied tree has no steps", "run stallwatch on the node itself")
        self._state = context.shared(StepState)
        self._bpf: _Program | None = None
        self._load_at = 0.0
        self._ranks: dict[int, _ProbedRank] = {}
        self._pauses: dict[str, JobPauses] = {}
        self._reported = ReportedSteps(context.shared(Inboxes))
        try:
            require_bpf(context, "libbpf")
        except Unavailable as error:
            self.loader, self.limit = "output", Unavailable(error.reason, error.enable)

    def read(self, span_s: float | None) -> Steps:
        now, jobs = time.monotonic(), [job for job in self.jobs if job.has_framework and not job.serves]
        if jobs and (bpf := self._load(now)):
            self._read_ranks(bpf, jobs, now, span_s or 0.0)
        for pid in [pid for pid, probed in self._ranks.items() if now - probed.seen > KEEP_GONE_S]:
            self._ranks.pop(pid).close()
        self._pauses = {job.id: self._pauses.get(job.id) or JobPauses() for job in jobs}
        trackers = {pid: probed.tracker for pid, probed in self._ranks.items()}
        for job in jobs:
            self._pauses[job.id].add(job, trackers)
        described = self._describe_ranks(jobs, now, span_s or 0.0)
        probed = (self._describe(job, described) for job in jobs)
        joined = self._reported.join(probed, self.jobs, self._state.losing_jobs, now, span_s or 0.0)
        return Steps(source="uprobes", jobs=joined)

    def close(self) -> None:
        while self._ranks:
            self._ranks.popitem()[1].close()
        self._bpf = None  # the program is closed once the threads that detach it have let go of it

    def _load(self, now: float) -> _Program | None:
        if self._bpf is None and now >= self._load_at:
            try:
                self._bpf, self.limit = _Program(self.context), None
            except Unavailable as error:
                self.limit, self._load_at = Unavailable(error.reason, error.enable), now + RETRY_S
        return self._bpf

    def _read_ranks(self, bpf: _Program, jobs: Sequence[Job], now: float, span_s: float) -> None:
        if symbols := self.context.shared_if_made(SymbolCache):
            bpf.python.set_layouts(symbols.layouts)
        marks: defaultdict[int, Marks] = defaultdict(list)
        for row in bpf.marks.items(drain=True):
            marks[row[0].tgid].append(row)
        hits, self.dropped = dict(bpf.hits.items(drain=True)), bpf.program.dropped()
        for pid, rank in {rank.pid: rank for job in jobs for rank in job.ranks}.items():
            if pid not in self._ranks and len(self._ranks) < MAX_RANKS:
                self._ranks[pid] = _ProbedRank(self.context, bpf.program, pid, now)
            if probed := self._ranks.get(pid):
                probed.add(rank, marks[pid], hits.get(pid), now, span_s)
                probed.adopt_baseline(self._state.earlier)

    def _describe_ranks(self, jobs: Sequence[Job], now: float, span_s: float) -> dict[int, RankSteps]:
        """Describes each rank once, though a job that a user named may hold it too."""
        losing = {rank.pid for job in jobs if job.id in self._state.losing_jobs for rank in job.ranks}
        ranks = {rank.pid: rank for job in jobs for rank in job.ranks if rank.pid in self._ranks}
        return {
            pid: self._ranks[pid].tracker.describe(rank, now, span_s, shows_loss=pid in losing)
            for pid, rank in ranks.items()
        }

    def _describe(self, job: Job, described: Mapping[int, RankSteps]) -> JobSteps:
        ranks = {rank.pid: self._ranks[rank.pid] for rank in job.ranks if rank.pid in self._ranks}
        checkpoints = tuple(self._pauses[job.id].checkpoints)
        savers = [one for one in ranks.values() if any(step.saved_bytes for step in one.tracker.steps)]
        if savers and len(checkpoints) > 1:
            savers[0].writes.find_folder()
        limit = self.limit or next(filter(None, (probed.limit for probed in ranks.values())), None)
        return JobSteps(
            id=job.id,
            ranks=tuple(described[pid] for pid, probed in ranks.items() if probed.attachment.is_watching),
            checkpoints=checkpoints,
            checkpoint_folder=next(filter(None, (probed.writes.folder for probed in ranks.values())), None),
            reason=limit.reason if limit else None,
            enable=limit.enable if limit else None,
        )
