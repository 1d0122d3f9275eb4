"""Keeps what is known of one rank's steps, and describes each tick of them as a `RankSteps`."""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from stallwatch.probes.steps.baseline import BaselineLearner
from stallwatch.probes.steps.step import Step, StepBuilder, explains_pause, sum_phases
from stallwatch.samples import CountedBy, Rank, RankSteps, StepRun
from stallwatch.text import MIB
from stallwatch.util.step_times import bucket_of

# A tick's steps are merged into about so many runs.
RUNS = 3
# A step held a checkpoint that other threads or processes wrote, if they wrote so much while it ran this much longer.
CHECKPOINT_BYTES, CHECKPOINT_EXCESS_S, CHECKPOINT_EXCESS_SHARE = MIB, 0.05, 0.5


def _run(steps: Sequence[Step]) -> StepRun:
    count, span_s, checkpoint_s, evaluation_s = 0, 0.0, 0.0, 0.0
    for step in steps:
        count, span_s = count + step.count, span_s + step.span_s
        checkpoint_s, evaluation_s = checkpoint_s + step.checkpoint_s, evaluation_s + step.evaluation_s
    return StepRun(
        end=round(steps[-1].end, 4),
        count=count,
        span_s=round(span_s, 6),
        phases=sum_phases([step.phases or () for step in steps]) if steps[0].phases else None,
        checkpoint_s=checkpoint_s and round(checkpoint_s, 6),
        evaluation_s=evaluation_s and round(evaluation_s, 6),
    )


def _times(steps: Sequence[Step]) -> dict[int, int]:
    times: dict[int, int] = {}
    for step in steps:
        bucket = bucket_of(step.mean_s)
        times[bucket] = times.get(bucket, 0) + step.count
    return times


def runs_of(steps: Sequence[Step]) -> tuple[StepRun, ...]:
    """Merges consecutive steps into a few runs. Paused steps stay apart, unless there are many of them."""
    paused = [at for at, step in enumerate(steps) if step.checkpoint_s or step.evaluation_s]
    cuts = {-(-run * len(steps) // RUNS) for run in range(RUNS + 1)}
    cuts.update(at for at in range(1, len(steps)) if (steps[at].phases is None) != (steps[at - 1].phases is None))
    if len(paused) <= RUNS:
        cuts.update(paused, (at + 1 for at in paused))
    return tuple(_run(steps[start:end]) for start, end in pairwise(sorted(cuts)))


class RankTracker:
    """Follows one rank from tick to tick: its usual step, its writes and its baseline."""

    def __init__(self, pid: int, started: int, now: float) -> None:
        self.pid, self.started = pid, started
        self.builder, self.learner = StepBuilder(), BaselineLearner()
        self.counted_by: CountedBy | None = None
        self.tid = pid
        self.steps: list[Step] = []
        """Those of the current tick."""
        self.idle_since = now
        self.pause: Literal["checkpoint", "evaluation"] | None = None
        self._last: StepRun | None = None
        self._written_by_tick: deque[int] = deque([0], maxlen=4)
        self._written_in_step = self._spare_batches = 0

    def start_over(self) -> None:
        """Forgets the usual step and the baseline, because steps are now counted in another way."""
        self.builder, self.learner = StepBuilder(), BaselineLearner()

    def note_writes(self, written_bytes: int) -> None:
        """Takes what the rank's process and its helpers wrote in this tick, and finds the step that waited for it."""
        extra_bytes = max(0, written_bytes - min(self._written_by_tick))  # beyond a steady stream of logs
        self._written_by_tick.append(written_bytes)
        self._written_in_step += extra_bytes
        if not self.steps:
            return
        in_step, self._written_in_step = self._written_in_step, extra_bytes
        if any(step.saved_bytes for step in self.steps):
            self._written_in_step = 0
        elif in_step >= CHECKPOINT_BYTES and (usual := self.builder.usual):
            longest = max(self.steps, key=lambda step: step.training_s)
            excess_s = self.builder.excess_s(longest)
            is_held_up = excess_s >= max(CHECKPOINT_EXCESS_S, CHECKPOINT_EXCESS_SHARE * usual.training_s)
            if is_held_up and explains_pause(in_step, excess_s):
                longest.checkpoint_s += self.builder.take(longest, excess_s)
                longest.saved_bytes, self._written_in_step = in_step, 0

    def note_pause(self, spare_batches: int) -> None:
        """Tells what delays the step that is under way, from the batches that no backward pass followed in it."""
        if self._written_by_tick[-1] >= CHECKPOINT_BYTES and self._written_in_step >= CHECKPOINT_BYTES:
            self.pause = "checkpoint"
        elif spare_batches > self._spare_batches and self.builder.is_evaluation(spare_batches):
            self.pause = "evaluation"
        self._spare_batches = spare_batches

    def describe(self, rank: Rank, now: float, span_s: float, *, shows_loss: bool) -> RankSteps:
        """Ends the tick."""
        steps, learner, runs = self.steps, self.learner, runs_of(self.steps)
        waited_s = sum(wait.wait_s for wait in rank.waits if wait.kind == "rank")
        waited_s = max(0.0, waited_s - sum(step.checkpoint_s + step.evaluation_s for step in steps))
        self.builder.remember(steps)
        learner.add(steps, span_s, waited_s, shows_loss=shows_loss)
        if runs:
            self._last, self.idle_since = runs[-1], runs[-1].end
            self.pause, self._spare_batches = None, 0
        return RankSteps(
            pid=self.pid,
            rank=rank.rank,
            started=self.started,
            counted_by=self.counted_by,
            tid=None if self.tid == self.pid else self.tid,
            runs=runs,
            times=_times(steps),
            last=None if runs else self._last,
            idle_s=round(max(0.0, now - self.idle_since), 3),
            pause=self.pause,
            has_loader=self.builder.has_loader,
            baseline=learner.baseline,
            blocks=learner.blocks,
            recent=learner.recent,
        )
