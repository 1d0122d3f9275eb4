"""Detects one kernel path that takes much of a job's time."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import partial

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact
from stallwatch.analyzers.loss import Loss, ThreadInterval, job_history, measure
from stallwatch.analyzers.queries.jobs import require_jobs
from stallwatch.analyzers.queries.spinning import UNSAMPLED
from stallwatch.analyzers.queries.stacks import (
    BALANCING,
    COMPACTION,
    FAULT,
    INTERRUPT,
    IOMMU_INVALIDATION,
    RECLAIM,
    Frames,
    first_match,
    hinting_s,
    sample_count,
    stacks_in,
    time_in,
)
from stallwatch.analyzers.queries.steady import measure_steady
from stallwatch.analyzers.window import Window
from stallwatch.config import Count, Positive, Share
from stallwatch.samples import Job, Profile, Stack
from stallwatch.text import percent
from stallwatch.util.caches import stack_cache

MIN_EXPECTED_SAMPLES = 2  # in one interval
MIN_FILE_SAMPLES = 200
SHORT_CHECK_INTERVALS = 5
PAGE_FAULTS, TLB_FLUSHES, MAPPING = "page faults", "TLB flushes", "mapping and unmapping memory"
# The findings of this case that memory pressure and NUMA balancing explain.
SYMPTOMS_OF_MEMORY = (("kernel-hotspot", PAGE_FAULTS), ("kernel-hotspot", TLB_FLUSHES))
# The first path that matches names a stack. These paths count even inside ordinary I/O.
PATHS = {
    "a contended kernel lock": (
        *("native_queued_spin_lock_slowpath", "queued_spin_lock_slowpath", "__pv_queued_spin_lock_slowpath"),
        *("queued_read_lock_slowpath", "queued_write_lock_slowpath", "osq_lock", "mutex_spin_on_owner"),
        *("rwsem_optimistic_spin", "rwsem_spin_on_owner"),
    ),
    TLB_FLUSHES: (
        *("native_flush_tlb_multi", "native_flush_tlb_others", "kvm_flush_tlb_multi"),
        *("arch_tlbbatch_flush", "flush_tlb_func"),
    ),
}
HINTS = {
    "a contended kernel lock": "The lock's callers show what the threads share: one file, socket or address space.",
    TLB_FLUSHES: "Threads of one process unmap or protect memory often; let the allocator keep it.",
    PAGE_FAULTS: "The job keeps mapping fresh memory. Reuse buffers, or let glibc keep what is freed, which holds more"
    " memory: start the job with `MALLOC_TRIM_THRESHOLD_=1073741824 MALLOC_MMAP_THRESHOLD_=33554432`, and for buffers"
    " over 32 MiB also with `MALLOC_MMAP_MAX_=0`.",
}
HINTS[MAPPING] = HINTS[PAGE_FAULTS]
# Both come from memory that is freed and allocated again, so they are measured as one cause.
FRESH_MEMORY = (PAGE_FAULTS, MAPPING)

# A wrapper that only jumps to its ksys_ function leaves no frame.
_CALL = re.compile(r"(?:__(?:x64|arm64|ia32|do|se)_(?:compat_)?|k)sys_(\w+)")
_MAPPING_CALLS = re.compile(r"mmap\w*|munmap|mremap|mprotect|madvise|brk|mlock2?")
# The work of healthy I/O, of waiting, of talking to a device, and of starting and ending.
_ORDINARY_CALLS = re.compile(
    r"p?(read|write)(64|v2?)?|(send|recv)\w*|splice|tee|vmsplice|copy_file_range|io_\w+|ioctl|process_vm_\w+"
    r"|open\w*|close|creat|lseek|\w*stat[a-z]*|getdents\w*|readlink\w*|f?access\w*|fcntl|\w*sync\w*|fallocate|fadvise\w*"
    r"|readahead|unlink\w*|rename\w*|mkdir\w*|f?truncate|accept4?|connect|socket"
    r"|p?poll|p?select6?|epoll_\w+|futex\w*|\w*nanosleep|wait\w+|sched_yield|restart_syscall|exit\w*|execve\w*"
)


class HotspotLimits(Limits, frozen=True):
    """Sets how much of a thread's time one kernel path may take, and for how long."""

    # The least share of the critical thread's wall time. Every job does some work in the kernel, so the tracker's least
    # loss is too low a bar.
    min_path_share: Share = 0.25
    # A job touches much fresh memory while it warms up, so page faults need twice that share to be raised at once.
    # A smaller share of any path is raised once it has held for some time.
    min_steady_share: Share = 0.15
    steady_s: Positive = 10.0
    min_samples: Count = 15


def judge(window: Window, limits: HotspotLimits) -> Outcome:
    latest = window.require_latest(Profile)
    if window.snapshots:
        return _judge_file(latest, limits)
    findings, unsure = [], None
    for job in require_jobs(window):
        if any(_is_unsampled(window, thread) for thread in next(job_history(window, job))):
            unsure = UNSAMPLED
        stacks = (stack for rank in job.threads for stack in window.stacks_of(latest, rank.tid) if stack.frames)
        paths = {path for stack in stacks if (path := path_of(stack.frames))}
        for cause in sorted({FRESH_MEMORY if path in FRESH_MEMORY else (path,) for path in paths}):
            if isinstance(loss := _measure(window, job, cause, limits), CannotTell):
                unsure = loss
            elif loss:
                sampled = [stack for thread in loss.threads for stack in stacks_in(window, thread)]
                path, leaves = max(((path, _leaves(sampled, path)) for path in cause), key=lambda x: x[1].total())
                if leaves.total() >= limits.min_samples or (leaves and window.is_open(CASE.id, job.id, *cause)):
                    hottest = _hottest(window, job, cause, leaves)
                    findings.append(_finding(job, cause[0], path, loss, leaves, hottest, latest.source))
                else:
                    unsure = CannotTell(f"too few samples to judge {path}", "watch for longer", look_closer=True)
    return findings or unsure or []


def _measure(window: Window, job: Job, paths: tuple[str, ...], limits: HotspotLimits) -> Loss | CannotTell | None:
    """Returns the loss to some paths, if their share is steady or else large enough to be raised at once."""

    def spent_s(thread: ThreadInterval) -> float:
        if paths != FRESH_MEMORY:
            return time_in(window, thread, lambda frames: path_of(frames) in paths)
        if _is_filling_memory(thread):
            return 0.0
        return max(0.0, time_in(window, thread, lambda frames: path_of(frames) in paths) - hinting_s(window, thread))

    def hot(least_share: float, intervals: int = 0) -> Loss | None:
        def when_hot_s(thread: ThreadInterval) -> float:
            return seconds if (seconds := spent_s(thread)) >= least_share * thread.ledger.wall_s else 0.0

        loss = measure(window, job, when_hot_s, intervals=intervals)
        return loss if loss and loss.share >= least_share else None

    is_open = window.is_open(CASE.id, job.id, *paths)
    least_share = min(limits.min_steady_share, limits.min_path_share)
    steady = measure_steady(window, job, spent_s, least_share=least_share, lasts_s=limits.steady_s, is_open=is_open)
    if isinstance(steady, Loss):
        return steady
    if paths != FRESH_MEMORY:
        return hot(limits.min_path_share) or steady
    # A short check is all that is known of a job, and it shows no warm-up if the share is the same throughout.
    watched = sum(1 for _ in job_history(window, job)) if steady else 0
    throughout = hot(limits.min_path_share, watched) if watched >= SHORT_CHECK_INTERVALS else None
    return throughout or hot(2 * limits.min_path_share) or steady


@stack_cache
def path_of(frames: Frames) -> str | None:
    """Returns the name of the costly path that a stack is on, or None for ordinary work."""
    call = next((match[1] for frame in frames if (match := _CALL.match(frame))), None)
    if call == "sched_yield" or first_match(frames, (*IOMMU_INVALIDATION, *BALANCING)):
        return None
    if path := next((name for name, prefixes in PATHS.items() if first_match(frames, prefixes)), None):
        return path
    if first_match(frames, (*INTERRUPT, *COMPACTION, *RECLAIM)):  # other cases cover these
        return None
    if call is None:
        # A fault on a mapped file is how that file is read or written.
        on_file = first_match(frames, ("filemap_", "do_read_fault", "do_shared_fault", "do_page_mkwrite"))
        return PAGE_FAULTS if first_match(frames, FAULT) and not on_file else None
    if _MAPPING_CALLS.fullmatch(call):
        return MAPPING
    return None if _ORDINARY_CALLS.fullmatch(call) else f"the system call {call}"


def _is_on(path: str, frames: Frames) -> bool:
    return bool(frames) and path_of(frames) == path


def _judge_file(profile: Profile, limits: HotspotLimits) -> Outcome:
    """Judges a profile from a file. That names no job and no phase, so only paths that are always costly count."""
    total, findings = sum(stack.count for stack in profile.stacks), []
    if total < MIN_FILE_SAMPLES:
        return CannotTell("too few samples of busy CPUs", "record for longer, under load")
    for path in PATHS:
        leaves = _leaves(profile.stacks, path)
        if (share := leaves.total() / total) >= limits.min_path_share:
            hottest, seen = leaves.most_common(1)[0][0], sample_count(profile, total, partial(_is_on, path))
            finding = Finding(
                subject=path,
                owner="job",
                culprit=hottest,
                what=f"{percent(share)} of busy CPU time goes to {path} ({hottest})",
                evidence=(fact("busy CPU on this path", 100 * share, "%", seen.source), seen),
                remedy=HINTS[path],
                verify="The path is narrow in a new profile.",
            )
            findings.append(finding)
    return findings or (CannotTell(profile.partial, "record it with `sudo perf record -ag`") if profile.partial else [])


def _is_unsampled(window: Window, thread: ThreadInterval) -> bool:
    """Tells whether a thread ran for long enough to be sampled, and has no samples."""
    profiles = window.last(Profile, window.ticks_s(window.confirm_intervals))
    expected = thread.ledger.running_s * profiles[-1].hz
    return expected >= MIN_EXPECTED_SAMPLES and not any(window.stacks_of(one, thread.rank.tid) for one in profiles)


def _is_filling_memory(thread: ThreadInterval) -> bool:
    """Tells whether a rank keeps the pages that it touches, as at start-up, or frees them, as at a phase's end."""
    faults, grown = thread.rank.faults, thread.rank.grown_pages
    return faults is not None and grown is not None and abs(grown) * 2 > faults


def _leaves(stacks: Iterable[Stack], path: str) -> Counter[str]:
    """Counts the samples on a path by their innermost frame."""
    leaves: Counter[str] = Counter()
    for stack in stacks:
        if _is_on(path, stack.frames):
            leaves[stack.frames[-1]] += stack.count
    return leaves


def _hottest(window: Window, job: Job, paths: tuple[str, ...], leaves: Counter[str]) -> str:
    """Returns the function with the most samples since the stall opened. Those of a few ticks differ by chance."""
    so_far: Counter[str] = window.learnt(job.id, (CASE.id, paths), Counter)
    if not window.is_open(CASE.id, job.id, *paths):
        so_far.clear()
    so_far.update(leaves)
    return so_far.most_common(1)[0][0]


def _finding(job: Job, key: str, path: str, loss: Loss, leaves: Counter[str], hottest: str, source: str) -> Finding:
    pid = loss.threads[-1].rank.pid
    return Finding(
        key=key,
        subject=path,
        owner="job",
        job=job,
        loss=loss,
        culprit=hottest,
        what=f"in the kernel, on {path} ({hottest})",
        evidence=(
            fact("samples on this path", leaves.total(), "", source),
            *(fact(f"of them in {leaf}", 100 * n / leaves.total(), "%", source) for leaf, n in leaves.most_common(3)),
        ),
        remedy=f"See the whole path: `stallwatch flame --pid {pid} -o kernel.svg`."
        f" {HINTS.get(path, 'Have the job make this call less often.')}",
        verify="The path is narrow in a new flame graph.",
    )


CASE = Case(
    "kernel-hotspot",
    HotspotLimits,
    judge,
    Page(
        title="A kernel path takes much of the job's time",
        raised="A rank's training thread spends much of its time on one path in the kernel, which the verdict names."
        " That can be a contended lock, TLB flushes, page faults and the mapping of memory, or any system call that is"
        " neither I/O nor a wait."
        "\nIt is raised once the path has taken 15% of the thread's time for 10 s. It is raised at once at 25%, or at"
        " 50% for page faults. It stays open until the share falls under 5%,"
        " or that of a minute under 10%."
        "\nIn perf output, it is a risk if at least 25% of the busy samples are on a lock or on TLB flushes.",
        quiet="The time goes to idle loops, to spin-waits, or to the copies and system calls of normal I/O. Page"
        " faults do not count during a short warm-up, or while the job's memory grows, as at start-up.",
        cost="The thread's running time, multiplied by the share of its samples on that path.",
        fix="Use a flame graph to see which code enters that path.",
        proof="lab",
        proof_detail="A process that keeps mapping, touching and unmapping memory, and a PyTorch job whose tensors are"
        " mapped again in every step. Processes that copy, spin or fill their memory once raise nothing. The stacks"
        " for locks and TLB flushes are simulated.",
    ),
    frames_by_subject=PATHS,
    culprit_kind="function",
    is_always_some=True,
    cause=lambda one: f"work in the kernel ({one.subject})",
)
