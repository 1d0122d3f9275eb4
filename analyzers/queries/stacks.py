"""Recognises kernel code paths in stacks, and estimates the time that a thread spends on them."""

from collections.abc import Callable, Sequence

from stallwatch.analyzers.case import fact
from stallwatch.analyzers.loss import ThreadInterval
from stallwatch.analyzers.window import Window
from stallwatch.samples import Memory, Profile, Stack
from stallwatch.schema.verdicts import Evidence

Frames = tuple[str, ...]

# Static callees may be inlined or not, so these are prefixes.
IOMMU_INVALIDATION = (
    *("arm_smmu_cmdq_", "__arm_smmu_cmdq_"),
    *("qi_submit_sync", "qi_flush_"),
    *("iommu_completion_wait", "wait_on_sem", "amd_iommu_domain_flush_pages"),
)
INTERRUPT = ("handle_irq_event", "handle_softirqs", "__do_softirq", "__softirqentry_text_start", "__sysvec_")
FAULT = (
    *("handle_mm_fault", "do_user_addr_fault", "exc_page_fault", "asm_exc_page_fault"),
    *("do_page_fault", "do_mem_abort"),
)
BALANCING = ("task_numa_work", "task_numa_fault", "do_numa_page", "do_huge_pmd_numa_page", "migrate_misplaced_")
COMPACTION = ("__alloc_pages_direct_compact", "try_to_compact_pages", "compact_zone")
RECLAIM = (
    *("try_to_free_pages", "try_to_free_mem_cgroup_pages", "do_try_to_free_pages", "node_reclaim", "shrink_node"),
    *("mem_cgroup_handle_over_high", "__mem_cgroup_handle_over_high", "do_swap_page"),
)
_FAULT_OF_KNOWN_KIND = (
    *BALANCING,
    *("do_anonymous_page", "do_huge_pmd_anon", "do_wp_page", "do_swap_page", "do_fault", "filemap_"),
)
DISK_WAITS = ("io_schedule", "blk_io_schedule", "submit_bio_wait", "read_events", "balance_dirty_pages")


def first_match(frames: Frames, prefixes: tuple[str, ...]) -> str | None:
    """Returns the outermost frame that starts with one of the prefixes."""
    for frame in frames:
        if frame.startswith(prefixes):
            return frame
    return None


def sample_count(profile: Profile, total: int, matches: Callable[[Frames], object]) -> Evidence:
    """Returns the number of samples as evidence. For a file, it cites the line of the heaviest matching stack."""
    matching = (stack for stack in profile.stacks if stack.line and matches(stack.frames))
    heaviest = max(matching, key=lambda stack: stack.count, default=None)
    source = f"{profile.source}:{heaviest.line}" if heaviest else profile.source
    return fact("samples", "not given" if profile.in_shares else total, "", source)


def stacks_in(window: Window, thread: ThreadInterval) -> Sequence[Stack]:
    """Returns a thread's on-CPU stacks in its interval."""
    profile = window.at(Profile, thread.clock)
    return window.stacks_of(profile, thread.rank.tid) if profile else ()


def time_in(window: Window, thread: ThreadInterval, matches: Callable[[Frames], object]) -> float:
    """Returns the part of a thread's running time whose samples match."""
    stacks = stacks_in(window, thread)
    matched = sum(stack.count for stack in stacks if stack.frames and matches(stack.frames))
    return thread.ledger.running_s * matched / sum(stack.count for stack in stacks) if matched else 0.0


def hinting_s(window: Window, thread: ThreadInterval) -> float:
    """Estimates the time that a thread spends entering NUMA hinting faults.

    Much of a page fault passes before the kernel knows its kind, so that time is split by the node's fault counts.
    """
    sample = window.at(Memory, thread.clock)
    events = (sample.events if sample else None) or {}
    if not events.get("numa_hint_faults"):
        return 0.0
    entering_s = time_in(window, thread, lambda f: first_match(f, FAULT) and not first_match(f, _FAULT_OF_KNOWN_KIND))
    return entering_s * min(1.0, events["numa_hint_faults"] / max(1, events.get("pgfault", 0)))
