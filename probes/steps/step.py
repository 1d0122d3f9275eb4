"""Turns two marks into a step with phases, and tells its checkpoint and its evaluation from training."""

from collections import deque
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import astuple

from stallwatch.probes.steps.boundaries import EXECUTION, Bounds
from stallwatch.samples import Phases
from stallwatch.text import MIB

USUAL_STEPS = 15
# A step with so many more spare batches than usual evaluated. The end of an epoch gives one.
EVALUATION_BATCHES = 2
# A pause that writes more slowly than this is spent on something else, as when a compiler fills its cache.
MIN_CHECKPOINT_BYTES_PER_S = 2 * MIB


class Step(Struct, gc=False):
    """Holds one step of one rank. Times are seconds, and `end` is on the monotonic clock."""

    end: float
    span_s: float
    phases: tuple[float, ...] | None = None
    """In the order of `Phases`."""
    checkpoint_s: float = 0.0
    evaluation_s: float = 0.0
    saved_bytes: int = 0
    """What the rank itself wrote in its checkpoint."""
    count: int = 1
    """How many steps it sums. Only a job that reports its own steps gives several at once."""
    has_new_optimizer: bool = False
    """Another optimizer ends it than began it, so the job may have gone on to another model."""

    @property
    def training_s(self) -> float:
        return self.span_s - self.checkpoint_s - self.evaluation_s

    @property
    def mean_s(self) -> float:
        return (self.span_s - self.checkpoint_s - self.evaluation_s) / self.count

    @property
    def is_paused(self) -> bool:
        return bool(self.checkpoint_s or self.evaluation_s)


def sum_phases(parts: Iterable[Sequence[float] | Phases], scale: float = 1.0) -> Phases:
    rows = [astuple(part) if isinstance(part, Phases) else part for part in parts]
    return Phases(*[round(scale * sum(column), 6) for column in zip(*rows, strict=True)])


def explains_pause(written_bytes: int, pause_s: float) -> bool:
    """Tells whether enough was written in a pause for it to be a checkpoint."""
    return written_bytes >= MIN_CHECKPOINT_BYTES_PER_S * pause_s


class StepBuilder:
    """Builds a rank's steps, and remembers what a usual one of them is like."""

    def __init__(self) -> None:
        self._latest: deque[Step] = deque(maxlen=USUAL_STEPS)
        self._spare: deque[int] = deque(maxlen=USUAL_STEPS)
        self._forward_per_pass_s: float | None = None
        self.usual: Step | None = None
        """The median one of the latest steps before this tick."""
        self.has_loader = False

    def remember(self, steps: Sequence[Step]) -> None:
        """Takes a tick's steps, once their pauses are known."""
        if steps:
            self._latest.extend(steps)
            self.usual = sorted(self._latest, key=lambda step: step.training_s)[(len(self._latest) - 1) // 2]

    def build(self, bounds: Bounds, *, sees_ranges: bool) -> Step:
        (first_number, start), (last_number, end) = bounds
        step = Step(end.at_ns / 1e9, (end.at_ns - start.at_ns) / 1e9, saved_bytes=end.saved_bytes - start.saved_bytes)
        step.has_new_optimizer = end.object != start.object and bool(start.object and end.object)
        passes, self.has_loader = max(1, end.passes - start.passes), end.batches > 0
        spare = last_number - first_number if end.kind == EXECUTION else end.spare_batches - start.spare_batches
        extra = spare - (min(self._spare) if self._spare else spare if end.kind == EXECUTION else passes - 1)
        self._spare.append(spare)
        if end.kind == EXECUTION:  # its phases are not seen, so a pause is what the step takes longer than usual
            excess_s = self.excess_s(step)
            step.saved_bytes = step.saved_bytes if explains_pause(step.saved_bytes, excess_s) else 0
            step.checkpoint_s = excess_s if step.saved_bytes else 0.0
            step.evaluation_s = excess_s if extra >= EVALUATION_BATCHES and not step.saved_bytes else 0.0
            return step
        input_s, forward_s = (end.input_ns - start.input_ns) / 1e9, (end.forward_ns - start.forward_ns) / 1e9
        backward_s = (end.backward_ns - start.backward_ns) / 1e9
        step.checkpoint_s = (end.checkpoint_ns - start.checkpoint_ns) / 1e9
        if saves := end.saves_in_forward - start.saves_in_forward:
            # No mark parts them. A forward pass is taken to be as usual, or else half as long as a backward pass.
            moved_s = min(step.checkpoint_s, saves * (self._forward_per_pass_s or backward_s / passes / 2))
            forward_s, step.checkpoint_s = forward_s + moved_s, step.checkpoint_s - moved_s
        else:
            self._forward_per_pass_s = forward_s / passes
        other_s = (end.other_ns - start.other_ns) / 1e9
        if end.torch_saves == start.torch_saves and not explains_pause(step.saved_bytes, step.checkpoint_s):
            if saves:
                forward_s += step.checkpoint_s
            else:
                other_s += step.checkpoint_s
            step.checkpoint_s, step.saved_bytes = 0.0, 0
        between_s = (end.between_batches_ns - start.between_batches_ns) / 1e9
        if extra >= EVALUATION_BATCHES:
            evaluated_s = min(input_s, (end.spare_input_ns - start.spare_input_ns) / 1e9)
            step.evaluation_s, input_s = between_s + evaluated_s, input_s - evaluated_s
        elif extra > 0:  # an epoch has ended, and the loader starts anew
            input_s += between_s
        else:
            forward_s += between_s
        if sees_ranges and end.untimed == start.untimed:
            optimizer_s = (end.optimizer_ns - start.optimizer_ns) / 1e9
            step.phases = input_s, forward_s, backward_s, optimizer_s, other_s
        return step

    def is_evaluation(self, spare_batches: int) -> bool:
        return spare_batches - min(self._spare, default=0) >= EVALUATION_BATCHES

    def excess_s(self, step: Step) -> float:
        """Returns how much longer than usual a step has trained."""
        return max(0.0, step.training_s - self.usual.training_s) if self.usual else 0.0

    def take(self, step: Step, seconds: float) -> float:
        """Takes time that was really a pause out of a step's phases, from those that ran long. Returns how much."""
        seconds = min(seconds, self.excess_s(step))
        if step.phases and seconds:
            usual = (self.usual and self.usual.phases) or (0.0,) * len(step.phases)
            over = [max(0.0, own_s - usual_s) for own_s, usual_s in zip(step.phases, usual, strict=True)]
            share = seconds / max(seconds, sum(over))
            step.phases = tuple(own_s - share * over_s for own_s, over_s in zip(step.phases, over, strict=True))
        return seconds
