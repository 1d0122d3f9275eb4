"""A GPU's memory is nearly gone, and the job suffers for it."""

from itertools import pairwise
from statistics import mean

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact, lacks
from stallwatch.analyzers.queries.gpus import current_gpus, gpu_at, is_loaded, title
from stallwatch.analyzers.queries.jobs import current_jobs
from stallwatch.analyzers.window import Window
from stallwatch.config import Count, Share
from stallwatch.samples.devices import Gpu, Gpus, KernelLog
from stallwatch.schema.verdicts import Evidence

RECENT_S = 60.0
MIN_READINGS = 3


class HbmLimits(Limits, frozen=True):
    full_share: Share = 0.97
    # An allocator that finds no room gives back its cache and tries again: so much of the memory, so often in a minute.
    min_flush_share: Share = 0.03
    min_flushes: Count = 3


def judge(window: Window, limits: HbmLimits) -> Outcome:
    gpus = current_gpus(window)
    if not isinstance(gpus, list):
        return gpus
    shares = [share for gpu in gpus if (share := _used_share(gpu)) is not None]
    if not shares:
        return CannotTell("the use of device memory is unknown")
    findings = []
    for gpu in gpus:
        lately = (gpu_at(sample, gpu.address) for sample in window.last(Gpus, window.ticks_s(5)))
        is_full = any(then and (_used_share(then) or 0) >= limits.full_share for then in lately)
        if is_full and (sign := _suffering(window, gpu, limits)):
            findings.append(_finding(window, gpu, *sign))
    if findings or max(shares) < limits.full_share:
        return findings
    if window.snapshots:
        return CannotTell(
            "device memory is full, as a caching allocator keeps it", "run `stallwatch check` beside the job"
        )
    return [] if window.recent(Gpus) else lacks(window, Gpus)


def _used_share(gpu: Gpu) -> float | None:
    """What the driver reserves is in neither the used nor the free memory."""
    if not gpu.memory_bytes or (gpu.free_bytes is None and gpu.used_bytes is None):
        return None
    if gpu.free_bytes is None:
        return (gpu.used_bytes or 0) / gpu.memory_bytes
    return 1 - gpu.free_bytes / gpu.memory_bytes


def _suffering(window: Window, gpu: Gpu, limits: HbmLimits) -> tuple[str, Evidence] | None:
    log = window.latest(KernelLog)
    for event in log.events if log else ():
        if event.kind == "out of memory" and not event.before_restart and (event.age_s or 0) < RECENT_S:
            return "allocations fail", fact("failed allocations", event.count, "", event.source)
    # Only of the present users: the memory of one that has ended is no flush.
    readings = (gpu_at(sample, gpu.address) for sample in window.series(Gpus))
    past = [(then, share) for then in readings if then and then.pids == gpu.pids and (share := _used_share(then))]
    flushes = sum(a >= limits.full_share and a - b >= limits.min_flush_share for (_, a), (_, b) in pairwise(past))
    if flushes >= limits.min_flushes:
        return "its allocator keeps giving back its cache", fact("flushes in the last minute", flushes, "", gpu.source)
    roomy = [then.sm_active for then, share in past if share < limits.full_share and then.sm_active is not None]
    full = [then for then, share in past[-MIN_READINGS:] if share >= limits.full_share and then.sm_active is not None]
    if len(roomy) >= MIN_READINGS and len(full) == MIN_READINGS and all(map(is_loaded, full)):
        before, now = mean(roomy), mean(then.sm_active or 0.0 for then in full)
        if now < before / 2:
            return "its SMs have slowed since", fact(f"SM activity, from {before:.0%}", 100 * now, "%", gpu.source)
    return None


def _finding(window: Window, gpu: Gpu, words: str, evidence: Evidence) -> Finding:
    jobs = (job for job in current_jobs(window) if any(gpu.address in rank.accelerators for rank in job.ranks))
    return Finding(
        subject=gpu.address,
        owner="job",
        job=next(jobs, None),
        what=f"{title(gpu)} is out of memory, and {words}",
        evidence=(fact("memory in use", 100 * (_used_share(gpu) or 0), "%", gpu.cite("used_bytes")), evidence),
        remedy="Leave it some room: a smaller batch, or recomputed activations, which cost time. Against fragmentation"
        " in PyTorch, `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`.",
        verify="Used memory stands still, and so does num_alloc_retries in `torch.cuda.memory_stats()`.",
    )


CASE = Case(
    "hbm-pressure",
    HbmLimits,
    judge,
    Page(
        title="Device memory has run out",
        raised="97% of a GPU's memory is in use, and the driver logs failed allocations, or the allocator keeps giving"
        " back its cache and filling it again, or the SMs' activity has halved since while the GPU reads busy.",
        quiet="A caching allocator that holds most of the memory steadily; a job that ends.",
        cost="A risk.",
        fix="A smaller batch, recomputation, or an allocator that fragments less.",
        proof="simulated",
        proof_detail="Simulated readings. The thresholds have not met a real GPU.",
    ),
)
