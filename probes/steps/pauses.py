"""Joins the checkpoints and evaluations of a job's ranks. While one rank pauses, those in lockstep wait for it."""

from collections import deque
from collections.abc import Mapping

from stallwatch.probes.steps.rank import RankTracker
from stallwatch.probes.steps.step import Step
from stallwatch.samples import Checkpoint, Job

KEPT_CHECKPOINTS = 6


def _overlaps(one: Step, other: Step) -> bool:
    """Tells whether two ranks' steps are the same step of their job."""
    both_s = min(one.end, other.end) - max(one.end - one.span_s, other.end - other.span_s)
    return 2 * both_s > max(one.span_s, other.span_s)


class JobPauses:
    """Gives a rank's pause to the steps of the ranks that waited for it, and lists the job's checkpoints."""

    def __init__(self) -> None:
        self.checkpoints: deque[Checkpoint] = deque(maxlen=KEPT_CHECKPOINTS)
        self._earlier: list[tuple[int | None, Step]] = []
        """The paused steps of the tick before, by launcher. A rank's step may end just after a tick does."""
        self._last_saved: Step | None = None

    def add(self, job: Job, trackers: Mapping[int, RankTracker]) -> None:
        ranks = [(rank, trackers[rank.pid]) for rank in job.ranks if rank.pid in trackers]
        own = [(rank, step) for rank, tracker in ranks for step in tracker.steps if step.is_paused]
        for rank, step in sorted(own, key=lambda row: row[1].end):
            if step.saved_bytes and step.checkpoint_s:
                self._list(step, rank.rank)
        under_way = {rank.launcher: tracker.pause for rank, tracker in ranks if tracker.pause and not tracker.steps}
        for rank, tracker in ranks if under_way and job.lockstep else ():
            tracker.pause = tracker.pause or under_way.get(rank.launcher)
        latest = [(rank.launcher, step) for rank, step in own]
        paused, self._earlier = [*self._earlier, *latest], latest
        for rank, tracker in ranks if paused and job.lockstep else ():
            for step in tracker.steps:
                same = [one for launcher, one in paused if launcher == rank.launcher and _overlaps(one, step)]
                if same:
                    longest = max(same, key=lambda one: one.checkpoint_s + one.evaluation_s)
                    _wait_for(tracker, step, longest)

    def _list(self, step: Step, rank: int | None) -> None:
        """Adds a checkpoint to the list. The shards that several ranks write are one checkpoint."""
        span_s, written_bytes, saver = step.checkpoint_s, step.saved_bytes, rank
        if self._last_saved and _overlaps(self._last_saved, step):
            shard = self.checkpoints.pop()
            span_s, written_bytes, saver = max(span_s, shard.span_s), written_bytes + shard.written_bytes, None
        self._last_saved = step
        self.checkpoints.append(
            Checkpoint(end=round(step.end, 3), span_s=round(span_s, 4), written_bytes=written_bytes, rank=saver)
        )


def _wait_for(tracker: RankTracker, step: Step, paused: Step) -> None:
    """Counts what a step ran longer than usual as the pause that another rank took in it."""
    if step is not paused:
        step.checkpoint_s += tracker.builder.take(step, max(0.0, paused.checkpoint_s - step.checkpoint_s))
        step.evaluation_s += tracker.builder.take(step, max(0.0, paused.evaluation_s - step.evaluation_s))
