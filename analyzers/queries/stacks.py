"""Matches kernel stacks, and prices a kernel path."""

from collections.abc import Callable

from stallwatch.analyzers.case import fact
from stallwatch.analyzers.loss import ThreadInterval
from stallwatch.analyzers.window import Window
from stallwatch.samples import Memory, Profile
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
_OF_KNOWN_KIND = (
    *BALANCING,
    "do_anonymous_page",
    "do_huge_pmd_anon",
    "do_wp_page",
    "do_swap_page",
    "do_fault",
    "filemap_",
)
PAGE_FAULTS, TLB_FLUSHES = "page faults", "TLB flushes"
SYMPTOMS_OF_MEMORY = (("kernel-hotspot", PAGE_FAULTS), ("kernel-hotspot", TLB_FLUSHES))


def first_match(frames: Frames, prefixes: tuple[str, ...]) -> str | None:
    """The outermost frame that starts with one of the prefixes."""
    for frame in frames:
        if frame.startswith(prefixes):
            return frame
    return None


def sample_count(profile: Profile, total: int, matches: Callable[[Frames], object]) -> Evidence:
    """For a file, it cites the heaviest stack that matches."""
    heaviest = max(
        (one for one in profile.stacks if one.line and matches(one.frames)), key=lambda one: one.count, default=None
    )
    source = f"{profile.source}:{heaviest.line}" if heaviest else profile.source
    return fact("samples", "not given" if profile.in_shares else total, "", source)


def time_in(window: Window, turn: ThreadInterval, matches: Callable[[Frames], object]) -> float:
    """The part of a critical thread's running time whose samples match."""
    profile = window.at(Profile, turn.clock)
    stacks = window.stacks_of(profile, turn.rank.tid) if profile else ()
    matched = sum(stack.count for stack in stacks if stack.frames and matches(stack.frames))
    return turn.ledger.running_s * matched / sum(stack.count for stack in stacks) if matched else 0.0


def hinting_s(window: Window, turn: ThreadInterval) -> float:
    """Much of a page fault is spent before the kernel knows its kind. This is NUMA balancing's part, by the counts."""
    sample = window.at(Memory, turn.clock)
    events = (sample.events if sample else None) or {}
    if not events.get("numa_hint_faults"):
        return 0.0
    entering_s = time_in(window, turn, lambda f: first_match(f, FAULT) and not first_match(f, _OF_KNOWN_KIND))
    return entering_s * min(1.0, events["numa_hint_faults"] / max(1, events.get("pgfault", 0)))
