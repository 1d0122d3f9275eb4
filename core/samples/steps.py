"""Defines the sample of the jobs' training steps: their times, their phases, and each rank's baseline."""

from typing import Literal

from stallwatch.samples.records import Record, Sample

CountedBy = Literal["optimizer", "backward", "executions", "output"]
"""What marks a step: an optimizer's step, a backward pass, a period of JAX's executions, or a printed line."""


class Phases(Record, frozen=True, array_like=True):
    """Splits the host's time in training steps, in seconds. Checkpoints and evaluation are not part of it."""

    input: float = 0.0
    forward: float = 0.0
    backward: float = 0.0
    optimizer: float = 0.0
    other: float = 0.0


class StepRun(Record, frozen=True):
    """Sums consecutive steps of one rank. A checkpoint or an evaluation is part of the step that it delays."""

    end: float
    """When the last of them ended, on the frame's monotonic clock."""
    count: int
    span_s: float
    phases: Phases | None = None
    """They add up to `training_s`. None if they were not timed."""
    checkpoint_s: float = 0.0
    evaluation_s: float = 0.0

    @property
    def training_s(self) -> float:
        return self.span_s - self.checkpoint_s - self.evaluation_s


class Pace(Record, frozen=True):
    """Describes a rank's typical step over some time, without checkpoints and evaluation."""

    mean_s: float
    median_s: float
    phases: Phases | None = None
    waited_s: float = 0.0
    """The part of a step in which it waits for other ranks."""


class Baseline(Record, frozen=True):
    """Holds the pace that a rank has shown that it can keep, and how much that varies."""

    pace: Pace
    blocks: int
    """How many blocks of steps it rests on."""
    block_spread: float
    """The standard deviation of a block's mean, as a share of the mean."""
    step_spread: float
    """The same, of a single step."""
    healthy: bool
    """No case saw a loss while it was learnt."""


class Block(Record, frozen=True, array_like=True):
    """Sums a few seconds of steps, and several steps at least, without checkpoints and evaluation."""

    end: float
    count: int
    training_s: float

    @property
    def mean_s(self) -> float:
        return self.training_s / self.count


class RankSteps(Record, frozen=True):
    """Holds the steps that one rank finished in one interval, and how they compare with its earlier ones."""

    pid: int
    rank: int | None = None
    started: int = 0
    """When its process started, in clock ticks since boot. It tells a reused PID."""
    counted_by: CountedBy | None = None
    """None until it has made a step."""
    tid: int | None = None
    """The thread that makes its steps, if that is not its main thread."""
    runs: tuple[StepRun, ...] = ()
    """Oldest first. A step with a checkpoint or an evaluation is a run of its own."""
    times: dict[int, int] = {}
    """The steps by their training time, in the buckets of `util.step_times`."""
    last: StepRun | None = None
    """Its latest steps, only if there are no `runs`."""
    idle_s: float = 0.0
    """The time since its latest step ended, or else since its steps are watched for."""
    pause: Literal["checkpoint", "evaluation"] | None = None
    """What delays the step that is under way, on this rank or on one that it waits for."""
    has_loader: bool = False
    """It takes batches from a DataLoader. If not, all between a step and the next backward pass is `forward`."""
    baseline: Baseline | None = None
    blocks: tuple[Block, ...] = ()
    """The latest ones, oldest first."""
    recent: Pace | None = None
    """Its pace in the last few blocks."""


class Checkpoint(Record, frozen=True):
    """Describes one checkpoint that held up a job's steps."""

    end: float
    """The end of the step that it delayed."""
    span_s: float
    written_bytes: int
    rank: int | None = None


class JobSteps(Record, frozen=True):
    """Holds the steps of one job's ranks."""

    id: str
    ranks: tuple[RankSteps, ...] = ()
    """Those whose steps are watched for."""
    checkpoints: tuple[Checkpoint, ...] = ()
    """The latest ones, oldest first."""
    checkpoint_folder: str | None = None
    reason: str | None = None
    """Why its steps, or their phases, are unknown."""
    enable: str | None = None


class Steps(Sample, frozen=True):
    """Holds the steps of all jobs in one interval."""

    jobs: tuple[JobSteps, ...] = ()
