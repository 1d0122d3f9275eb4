"""Derives times from a `StepSignal`, for whatever prints or compares steps."""

from msgspec.structs import asdict

from stallwatch.schema.steps import StepSignal

# So many of its usual steps have to be missing before a job counts as making none.
PAUSE_STEPS = 3


def wall_s(steps: StepSignal) -> float | None:
    """Returns the mean wall time of a step, with its part of the checkpoints and evaluation."""
    return 1 / steps.per_s if steps.count and steps.per_s > 0 else steps.median_s


def phase_times(steps: StepSignal) -> dict[str, float]:
    """Returns the seconds that each phase takes in a mean step, in their order. It is empty if they are unknown."""
    if not (steps.phases and (whole_s := wall_s(steps))):
        return {}
    return {phase: share * whole_s for phase, share in asdict(steps.phases).items()}


def has_paused(steps: StepSignal) -> bool:
    """Tells whether the next step is long overdue. A period that is shorter than a step is no pause."""
    return steps.idle_s > max(1.0, PAUSE_STEPS * (steps.p99_s or steps.median_s or 0.0))
