"""Detects a job that is stalled by reclaim, compaction, swap or page-cache refaults."""

from shlex import quote

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact, lacks
from stallwatch.analyzers.cases.kernel_hotspot import SYMPTOMS_OF_MEMORY
from stallwatch.analyzers.loss import Loss, ThreadInterval, measure
from stallwatch.analyzers.pauses.crash_findings import killed_for_memory
from stallwatch.analyzers.queries.evidence import time_spent
from stallwatch.analyzers.queries.jobs import current_jobs, held_recently, label, measured_jobs, mostly_sleeps
from stallwatch.analyzers.queries.kernel_threads import holders_for
from stallwatch.analyzers.queries.stacks import COMPACTION, RECLAIM, first_match, time_in
from stallwatch.analyzers.window import Window
from stallwatch.config import Share
from stallwatch.samples import Disks, Job, Memory, MemoryLimit, Pressure, Profile
from stallwatch.text import MIB, size

# Any node refaults or swaps a little. A lower rate than this is no sign of a shortage.
MIN_REFAULT_BYTES_PER_S = MIB
READ_AHEAD = ("page_cache_ra_", "page_cache_sync_ra", "page_cache_async_ra", "ondemand_readahead")
EVENTS = {
    "workingset_refault": "pages read again after reclaim",
    "pswpin": "pages swapped in",
    "pswpout": "pages swapped out",
    "allocstall": "allocations that had to reclaim",
    "compact_stall": "allocations that had to compact",
}


class PressureLimits(Limits, frozen=True):
    """Sets when memory pressure is a risk, where no ledger measures its cost."""

    # The least share of the time in which PSI shows a task stalled on memory.
    min_stalled_share: Share = 0.1
    # Or else, the least share of a cgroup's limit that is read again each second.
    min_refault_share: Share = 0.05


def judge(window: Window, limits: PressureLimits) -> Outcome:
    waits, killed = _judge_waits(window, limits), killed_for_memory(window)
    return [*killed, *waits] if isinstance(waits, list) else killed or waits


def _judge_waits(window: Window, limits: PressureLimits) -> Outcome:
    samples = window.recent(Memory)
    if not samples or samples[-1].events is None:
        return lacks(window, Memory)
    jobs = measured_jobs(window)
    if not isinstance(jobs, list) and not (window.snapshots and current_jobs(window)):
        return jobs
    findings, unsure = [], None
    for job in jobs if isinstance(jobs, list) else current_jobs(window):
        traced = any(rank.ledger and rank.ledger.memory_s is not None for rank in job.ranks)
        if loss := measure(window, job, lambda thread: _lost_s(window, thread)):
            findings.append(_finding(window, job, loss))
        elif (not traced or held_recently(window, job, mostly_sleeps)) and all(
            _is_under_pressure(window, sample, job, limits, by_node=not traced) for sample in samples
        ):
            findings.append(_finding(window, job, None))
        if not (traced and window.latest(Profile)) and any(_may_stall(sample, job) for sample in samples):
            unsure = CannotTell("memory is short, and whether the job waits for it is unknown", "use eBPF, as root")
    return findings or unsure or []


def _limit_of(sample: Memory, job: Job) -> MemoryLimit | None:
    """Returns the job's memory limit that is closest to being reached."""
    own = (limit for limit in sample.limits if limit.job == job.id)
    return max(own, key=lambda limit: limit.used_bytes / limit.limit_bytes, default=None)


def _is_short(sample: Memory) -> bool:
    """Tells whether memory is short: allocations stall, or reclaimed pages are needed again.

    A healthy page cache also drops pages, in the background or at a limit, but nobody wants those again.
    """
    events = sample.events or {}
    moved = sample.page_bytes * sum(events.get(name, 0) for name in ("workingset_refault", "pswpin", "pswpout"))
    needed_again = moved >= MIN_REFAULT_BYTES_PER_S * (sample.span_s or 1)
    return bool(events.get("allocstall") or (events.get("pgscan") and needed_again))


def _may_stall(sample: Memory, job: Job) -> bool:
    limit, compacts = _limit_of(sample, job), (sample.events or {}).get("compact_stall")
    return _is_short(sample) or bool(compacts or (limit and limit.used_bytes > limit.limit_bytes))


def _has_room(sample: Memory, limit: MemoryLimit) -> bool:
    """Tells whether the node has room for a higher limit. If not, the data has to be read each time anyway."""
    return (sample.available_bytes or 0) >= limit.limit_bytes


def _compacting_s(window: Window, thread: ThreadInterval) -> float:
    return time_in(window, thread, lambda frames: first_match(frames, COMPACTION))


def _lost_s(window: Window, thread: ThreadInterval) -> float:
    sample, lost_s = window.at(Memory, thread.clock), sum(holder.wait_s for holder in holders_for(thread, "memory"))
    if sample is None or sample.available_bytes is None:
        return lost_s
    lost_s += (thread.ledger.memory_s or 0.0) + _compacting_s(window, thread)
    if not _is_short(sample):
        return lost_s
    lost_s += time_in(window, thread, lambda f: first_match(f, RECLAIM) and not first_match(f, COMPACTION))
    # The kernel calls a refault a stall only if the page was in active use, which a scan in a circle never is.
    limit = _limit_of(sample, thread.job)
    return lost_s + _refault_s(window, thread, limit) if limit and _has_room(sample, limit) else lost_s


def _refault_s(window: Window, thread: ThreadInterval, limit: MemoryLimit) -> float:
    """Returns the time spent on reading refaults back. Read-ahead can hide the wait for the disk, but not its work."""
    disks = window.at(Disks, thread.clock)
    issuers = (one for disk in disks.disks for one in disk.issuers) if disks else ()
    read_bytes = sum(one.size_bytes for one in issuers if one.pid == thread.rank.pid)
    if not read_bytes:
        return 0.0
    reading_s = (thread.ledger.disk_s or 0.0) + sum(holder.wait_s for holder in holders_for(thread, "deferred work"))
    reading_s += time_in(
        window, thread, lambda f: first_match(f, READ_AHEAD) and not first_match(f, RECLAIM + COMPACTION)
    )
    return reading_s * min(1.0, (limit.refault_bytes or 0) / read_bytes)


def _is_under_pressure(window: Window, sample: Memory, job: Job, limits: PressureLimits, *, by_node: bool) -> bool:
    """Tells whether counters show pressure on the job's cgroup, or with `by_node` on the whole node."""
    span_s, limit = sample.span_s or 1, _limit_of(sample, job)
    if limit:
        refaults = (limit.refault_bytes or 0) >= limits.min_refault_share * limit.limit_bytes * span_s
        return (limit.stalled_s or 0) >= limits.min_stalled_share * span_s or (refaults and _has_room(sample, limit))
    pressure = window.at(Pressure, sample.clock)
    stalled = bool(pressure and pressure.some.get("memory", 0) >= limits.min_stalled_share)
    # Reclaim inside somebody else's cgroup raises the node's PSI too, but no allocation of the node stalls.
    of_node = any((sample.events or {}).get(name) for name in ("allocstall", "compact_stall"))
    return by_node and stalled and of_node


def _behind_s(loss: Loss, kernel_thread: str) -> float:
    """Returns how long the job waited for a CPU that one kind of kernel thread held."""
    holders = (holder for thread in loss.threads for holder in holders_for(thread, "memory"))
    return sum(holder.wait_s for holder in holders if holder.name.startswith(kernel_thread))


def _finding(window: Window, job: Job, loss: Loss | None) -> Finding:
    sample = window.last(Memory, 0)[0]
    events, span_s, limit = sample.events or {}, sample.span_s or 1, _limit_of(sample, job)
    evidence = [fact(EVENTS[name], events[name] / span_s, "/s", sample.source) for name in EVENTS if name in events]
    if loss and any(thread.ledger.memory_s for thread in loss.threads):
        evidence.append(time_spent(window, loss, "waiting for memory", lambda thread: thread.ledger.memory_s))
    if sample.available_bytes is not None:
        evidence.append(fact("available on the node", sample.available_bytes // MIB, "MiB", "/proc/meminfo"))
    only_evicts = False
    if loss:
        half_s = sum(interval.lost_s for interval in loss.intervals) / 2
        compacts = _behind_s(loss, "kcompactd") + sum(_compacting_s(window, thread) for thread in loss.threads) > half_s
        only_evicts = _behind_s(loss, "kswapd") > half_s and not any(map(_is_short, window.recent(Memory)))
    else:
        compacts = events.get("compact_stall", 0) > events.get("allocstall", 0) and not limit
    limit = None if only_evicts else limit
    effect = "swapping" if events.get("pswpin") or events.get("pswpout") else "reclaim"
    if compacts:
        subject, cause = "compaction", "compacting memory for huge pages"
        defrag = "/sys/kernel/mm/transparent_hugepage/defrag"
        evidence.append(fact("huge page defrag", sample.huge_page_defrag or "unknown", "", defrag))
        direct = sample.huge_page_defrag not in (None, "defer", "never")
        fix = f"`echo defer > {defrag}`" if direct else "`sysctl vm.compaction_proactiveness=0`"
        remedy = f"{fix} makes the kernel compact less eagerly. The job then gets fewer huge pages."
    elif only_evicts:
        subject, cause = "memory", "kswapd, which takes its CPU to evict pages that nobody needs again"
        remedy = (
            "Memory is not short. Move kswapd to other CPUs: `taskset -pc CPUS PID`, for each of `pgrep kswapd`."
            " Or have the program that streams through the page cache use direct I/O."
        )
    elif limit:
        subject, cause = limit.cgroup, f"{effect} at the memory limit of {size(limit.limit_bytes)} on {limit.cgroup}"
        evidence.append(fact("limit", limit.limit_bytes // MIB, "MiB", limit.limit_file))
        first = ", after memory.memsw.limit_in_bytes if that is set" if limit.limit_file.endswith("_in_bytes") else ""
        remedy = (
            f"Raise the limit, which counts the page cache too{first}: `echo {2 * limit.limit_bytes // MIB}M >"
            f" {quote(limit.limit_file)}`. That takes memory from its neighbours. Change it too where it comes from"
            " (MemoryMax=, --mem, limits.memory). Or have the job keep less: fewer workers, less prefetching."
        )
    else:
        subject, cause = "memory", f"{effect}, as the node is short of memory"
        remedy = (
            "See who holds it: `ps -eo rss,pid,comm --sort -rss | head`. Limit or move that, or have the job keep less."
        )
    return Finding(
        key="",
        subject=subject,
        owner="job" if limit and not compacts else "node",
        job=job,
        loss=loss,
        culprit=limit.cgroup if limit and not compacts else None,
        what=f"to {cause}" if loss else f"{label(job)} is exposed to {cause}",
        evidence=tuple(evidence),
        remedy=remedy,
        verify="workingset_refault, pswpin and compact_stall stop rising in /proc/vmstat.",
        symptoms=SYMPTOMS_OF_MEMORY,
    )


CASE = Case(
    "memory-pressure",
    PressureLimits,
    judge,
    Page(
        title="The job waits for memory",
        raised="A rank's training thread spends its time reclaiming or compacting memory, waiting for swap, or reading"
        " data again that was just dropped from the page cache. The verdict says whether the cause is a cgroup's"
        " memory limit, a shortage on the whole node, huge pages, or kswapd on the job's CPU."
        "\nIn a job's log, it is raised if the first failure is an out-of-memory kill or a failed allocation. In a"
        " kernel log, it is raised for a kill by the OOM killer, systemd-oomd or earlyoom. The kill of a small service"
        " is only a note.",
        quiet="The page cache is full, but nothing that it drops is needed again. Data that is read only once, or that"
        " is too large for the node anyway, does not count. Nor does a limit that is not reached, or another cgroup at"
        " its own limit.",
        cost="The thread's wait for memory, plus its running time in reclaim and compaction. At a cgroup's limit, the"
        " time to read dropped pages again is added. Without eBPF, it is a risk.",
        fix="Use less memory, raise the limit, or change the huge-page mode.",
        proof="lab",
        proof_detail="A data set and a heap that outgrow their cgroup's limit, and a virtual machine that runs out of"
        " memory and swaps. Compaction is simulated.",
    ),
    lowers=("ram",),
    explains_wait="memory",
    on_cpu_frames=(*RECLAIM, *COMPACTION),
    off_cpu_frames=(*RECLAIM, "folio_wait_bit", "reclaim_throttle"),
    breaks=("memory",),
    cause=lambda one: f"the memory limit of cgroup {one.culprit}" if one.culprit else "memory pressure",
)
