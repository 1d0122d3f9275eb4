"""Learns the pace that a rank can keep, from blocks of its steps. One model's baseline only ever becomes faster."""

from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from stallwatch.probes.steps.step import Step, sum_phases
from stallwatch.samples import Baseline, Block, Pace, Phases

WARM_UP_STEPS = 3
# A block ends after this time and this many steps, or after the longer time with any number of steps.
BLOCK_S, BLOCK_STEPS, LONG_BLOCK_S = 2.0, 4, 20.0
# The first baseline rests on so many blocks. Its pace is final with the second number, and its spread with the third.
FIRST_BLOCKS, PACE_BLOCKS, SPREAD_BLOCKS = 5, 15, 60
KEPT_BLOCKS, RECENT_BLOCKS = 12, 3
# A block is as usual if it is within this share of the baseline, or within so many times the spread.
USUAL_SHARE, USUAL_SPREADS = 0.05, 2.0
# Slower blocks count towards the spread if the pace is as usual again within so many of them.
LONGEST_EXCURSION = 8
# A new optimizer trains another model if its first blocks, of which so many are awaited, are not as usual.
NEW_OPTIMIZER_BLOCKS = 3
FASTER_SHARE, FASTER_ERRORS = 0.03, 4.0
# Where blocks vary by more than this, their median is far from their mean, and a few of them tell neither.
WIDE_SPREAD, OUTLIER_SPREADS = 0.1, 5.0


class _Block(NamedTuple):
    summary: Block
    median_s: float
    variance: float
    """Of its steps, relative to their mean."""
    phases: Phases | None
    """Of one step."""
    waited_share: float
    shows_loss: bool


def _pace(blocks: Sequence[_Block]) -> Pace:
    mean_s = median(one.summary.mean_s for one in blocks)
    if (spread := _spread(blocks)) > WIDE_SPREAD:
        usual = [one.summary for one in blocks if one.summary.mean_s <= mean_s * (1 + OUTLIER_SPREADS * spread)]
        mean_s = sum(one.training_s for one in usual) / sum(one.count for one in usual)
    # The phases of the middle half, scaled to the mean, leave out hiccups as the median does.
    timed = sorted((one for one in blocks if one.phases), key=lambda one: one.summary.mean_s)
    middle = timed[len(timed) // 4 : len(timed) - len(timed) // 4]
    scale = mean_s / (sum(one.summary.mean_s for one in middle) or 1.0)
    return Pace(
        mean_s=round(mean_s, 6),
        median_s=round(median(one.median_s for one in blocks), 6),
        phases=sum_phases((one.phases for one in middle if one.phases), scale) if middle else None,
        waited_s=round(mean_s * median(one.waited_share for one in blocks), 6),
    )


def _spread(blocks: Sequence[_Block]) -> float:
    """Returns the relative standard deviation of the blocks' means, without the fifth that lie farthest out."""
    means = [one.summary.mean_s for one in blocks]
    middle = median(means)
    deviations = sorted(abs(mean_s / middle - 1) for mean_s in means)
    seen = deviations[int(0.8 * (len(means) - 1))] / 1.28  # 80% of a normal distribution lies within 1.28 of them
    by_chance: float = median(one.variance / one.summary.count for one in blocks) ** 0.5
    return max(seen, by_chance)


def _is_healthy(blocks: Sequence[_Block]) -> bool:
    return 3 * sum(one.shows_loss for one in blocks) < len(blocks)


class BaselineLearner:
    """Cuts a rank's steps into blocks, and keeps its baseline and its recent pace."""

    def __init__(self, baseline: Baseline | None = None) -> None:
        """A `baseline` from an earlier run of the daemon is final, until the rank beats it."""
        self.baseline = baseline
        self.recent: Pace | None = None
        self.blocks: tuple[Block, ...] = ()
        self._steps: list[Step] = []
        self._training_s = self._waited_s = self._wall_s = self._losing_s = 0.0
        self._warm_up = WARM_UP_STEPS
        self._latest: deque[_Block] = deque(maxlen=SPREAD_BLOCKS)
        self._learnt: list[_Block] | None = None if baseline else []
        """The blocks that the baseline rests on, until it is final."""
        self._slower: list[_Block] = []
        self._of_new_optimizer: list[_Block] | None = None
        """The blocks since the optimizer changed, until it is known whether the model has too."""

    def adopt(self, baseline: Baseline) -> None:
        self.baseline, self._learnt = baseline, None

    def add(self, steps: Sequence[Step], span_s: float, waited_s: float, *, shows_loss: bool) -> None:
        """Takes a tick: its steps, its length, the rank's wait for other ranks, and whether a case saw a loss."""
        self._wall_s, self._waited_s = self._wall_s + span_s, self._waited_s + waited_s
        self._losing_s += span_s if shows_loss else 0.0
        has_ended = False
        for step in steps[self._warm_up :]:
            if step.has_new_optimizer:
                self._of_new_optimizer = []
            self._steps.append(step)
            self._training_s += step.training_s
            if self._training_s >= (BLOCK_S if len(self._steps) >= BLOCK_STEPS else LONG_BLOCK_S):
                self._end_block()
                has_ended = True
        self._warm_up = max(0, self._warm_up - len(steps))
        if has_ended:
            self._wall_s = self._waited_s = self._losing_s = 0.0
            self.blocks = tuple(one.summary for one in self._latest)[-KEPT_BLOCKS:]
            self.recent = _pace(list(self._latest)[-RECENT_BLOCKS:])

    def _end_block(self) -> None:
        steps, self._steps, training_s, self._training_s = self._steps, [], self._training_s, 0.0
        count = sum(step.count for step in steps)
        mean_s, timed = training_s / count, [step.phases for step in steps if step.phases]
        block = _Block(
            summary=Block(round(steps[-1].end, 3), count, round(training_s, 4)),
            median_s=median(step.mean_s for step in steps),
            variance=sum(step.count * (step.mean_s / mean_s - 1) ** 2 for step in steps) / max(1, len(steps) - 1),
            phases=sum_phases(timed, mean_s / (sum(map(sum, timed)) or 1.0)) if timed else None,
            waited_share=min(1.0, self._waited_s / (self._wall_s or 1.0)),
            shows_loss=2 * self._losing_s > self._wall_s,
        )
        self._latest.append(block)
        if of_new_model := self._blocks_of_new_model(block):
            self.baseline, self._learnt, self._slower = None, of_new_model, []
            self._latest = deque(of_new_model, maxlen=SPREAD_BLOCKS)
        elif better := self._better_blocks():
            self._learnt, self._slower = better, []
            self._learn(better)
        elif self._learnt is not None:
            self._admit(block, self._learnt)

    def _blocks_of_new_model(self, block: _Block) -> list[_Block]:
        """Returns the blocks of a new optimizer, once they show that it has another pace than the baseline."""
        if (blocks := self._of_new_optimizer) is None:
            return []
        blocks.append(block)
        if len(blocks) < NEW_OPTIMIZER_BLOCKS:
            return []
        self._of_new_optimizer = None
        is_other = self.baseline and abs(_pace(blocks).mean_s / self.baseline.pace.mean_s - 1) > USUAL_SHARE
        return blocks[1:] if is_other else []  # the first holds the change, and the new model's warm-up

    def _better_blocks(self) -> list[_Block]:
        """Returns the latest blocks if they make a better baseline: a faster one, or as fast and healthy."""
        if self.baseline is None:
            return []
        is_wide = self.baseline.healthy and self.baseline.block_spread > WIDE_SPREAD
        needed = min(self.baseline.blocks, SPREAD_BLOCKS if is_wide else PACE_BLOCKS)
        before = self.baseline.pace.mean_s
        latest = list(self._latest)[-needed:]
        if len(latest) < needed:
            return []
        slowest_s = sorted(one.summary.mean_s for one in latest)[-1 - needed // 4]
        if slowest_s < before * (1 - FASTER_SHARE):
            error = _spread(latest) / needed**0.5  # in hours of steps that vary, some stretch is fast by chance
            if _pace(latest).mean_s * (1 + FASTER_ERRORS * error) < before:
                return latest
        has_recovered = not self.baseline.healthy and not any(one.shows_loss for one in latest)
        return latest if has_recovered and slowest_s <= before * (1 + FASTER_SHARE) else []

    def _admit(self, block: _Block, learnt: list[_Block]) -> None:
        """Adds a block to those that the baseline rests on, unless it may be the start of a slowdown."""
        if self.baseline:
            usual = max(USUAL_SHARE, USUAL_SPREADS * self.baseline.block_spread)
            if block.summary.mean_s > self.baseline.pace.mean_s * (1 + usual):
                self._slower = [*self._slower, block][: LONGEST_EXCURSION + 1]
                return
            if block.shows_loss and self.baseline.healthy:
                return
        excursion, self._slower = self._slower, []
        if len(excursion) <= LONGEST_EXCURSION:
            learnt += (one for one in excursion if not one.shows_loss)
        learnt.append(block)
        if len(learnt) >= FIRST_BLOCKS:
            self._learn(learnt)
        if len(learnt) >= SPREAD_BLOCKS:
            self._learnt = None

    def _learn(self, learnt: list[_Block]) -> None:
        spread = _spread(learnt)
        first = learnt if spread > WIDE_SPREAD else learnt[:PACE_BLOCKS]
        pace, before = _pace(first), self.baseline
        if before and not _is_healthy(first):
            pace = min(before.pace, pace, key=lambda one: one.mean_s + one.median_s)  # a stall must not raise it
        if pace.phases is None:  # they are timed only in bursts
            pace = replace(pace, phases=_pace(learnt).phases)
        self.baseline = Baseline(
            pace=pace,
            blocks=len(learnt),
            block_spread=round(spread, 4),
            step_spread=round(median(one.variance for one in learnt) ** 0.5, 4),
            healthy=_is_healthy(first),
        )
