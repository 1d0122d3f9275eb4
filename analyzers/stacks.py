"""Matches kernel stacks, and prices a kernel path."""

from collections.abc import Callable

from stallwatch.analyzers.loss import Turn
from stallwatch.analyzers.window import Window
from stallwatch.samples import Profile

Frames = tuple[str, ...]

# Static callees may be inlined or not, so these are prefixes.
IOMMU_INVALIDATION = (
    *("arm_smmu_cmdq_", "__arm_smmu_cmdq_"),
    *("qi_submit_sync", "qi_flush_"),
    *("iommu_completion_wait", "wait_on_sem", "amd_iommu_domain_flush_pages"),
)


def first_match(frames: Frames, prefixes: tuple[str, ...]) -> str | None:
    """The outermost frame that starts with one of the prefixes."""
    return next((frame for frame in frames if frame.startswith(prefixes)), None)


def time_in(window: Window, turn: Turn, matches: Callable[[Frames], object]) -> float:
    """The part of a critical thread's running time whose samples match."""
    profile = window.at(Profile, turn.clock)
    stacks = window.stacks_of(profile, turn.rank.tid) if profile else ()
    matched = sum(stack.count for stack in stacks if stack.frames and matches(stack.frames))
    return turn.ledger.running_s * matched / sum(stack.count for stack in stacks) if matched else 0.0
