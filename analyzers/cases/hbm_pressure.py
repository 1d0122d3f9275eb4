"""Detects a GPU whose memory is nearly full, where that harms the job."""

from itertools import pairwise
from statistics import mean

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact, lacks
from stallwatch.analyzers.queries.gpus import gpu_at, is_loaded, past_readings, require_gpus, title
from stallwatch.analyzers.queries.jobs import current_jobs
from stallwatch.analyzers.window import Window
from stallwatch.config import Count, Share
from stallwatch.samples.devices import Gpu, Gpus, KernelLog
from stallwatch.schema.verdicts import Evidence

RECENT_S = 60.0
MIN_READINGS = 3
REMEDY = (
    "Leave it some room: a smaller batch, or recomputed activations, which cost time. Against fragmentation"
    " in PyTorch, `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`."
)
VERIFY = "Used memory stands still, and so does num_alloc_retries in `torch.cuda.memory_stats()`."


class HbmLimits(Limits, frozen=True):
    """Sets when device memory counts as full, and when its allocator counts as thrashing."""

    full_share: Share = 0.97
    # An allocator that finds no room frees its cache and tries again. These are the least share of the memory that such
    # a flush frees, and the least number of flushes in a minute.
    min_flush_share: Share = 0.03
    min_flushes: Count = 3


def judge(window: Window, limits: HbmLimits) -> Outcome:
    gpus = require_gpus(window)
    shares = [share for gpu in gpus if (share := _used_share(gpu)) is not None]
    if not shares:
        return CannotTell("the use of device memory is unknown")
    findings = []
    for gpu in gpus:
        recent = (gpu_at(sample, gpu.address) for sample in window.last(Gpus, window.ticks_s(5)))
        is_full = any(one and (_used_share(one) or 0) >= limits.full_share for one in recent)
        if is_full and (sign := _harm(window, gpu, limits)):
            findings.append(_finding(window, gpu, *sign))
    if findings or max(shares) < limits.full_share:
        return findings
    if window.snapshots:
        reason = "device memory is full, as a caching allocator keeps it"
        return CannotTell(reason, "run `stallwatch check` beside the job")
    return [] if window.recent(Gpus) else lacks(window, Gpus)


def _used_share(gpu: Gpu) -> float | None:
    """Returns the share of the memory in use. What the driver reserves is reported as neither used nor free."""
    if not gpu.memory_bytes or (gpu.free_bytes is None and gpu.used_bytes is None):
        return None
    if gpu.free_bytes is None:
        return (gpu.used_bytes or 0) / gpu.memory_bytes
    return 1 - gpu.free_bytes / gpu.memory_bytes


def _harm(window: Window, gpu: Gpu, limits: HbmLimits) -> tuple[str, Evidence] | None:
    """Returns the words and the evidence for the harm that full memory does, if any is seen."""
    log = window.latest(KernelLog)
    for event in log.events if log else ():
        if event.kind == "out of memory" and not event.before_restart and (event.age_s or 0) < RECENT_S:
            return "allocations fail", fact("failed allocations", event.count, "", event.source)
    # Only readings with the same processes count: memory that is freed when one ends is no flush.
    readings = past_readings(window, gpu.address)
    past = [(one, share) for one in readings if one.pids == gpu.pids and (share := _used_share(one))]
    flushes = sum(a >= limits.full_share and a - b >= limits.min_flush_share for (_, a), (_, b) in pairwise(past))
    if flushes >= limits.min_flushes:
        return "its allocator keeps giving back its cache", fact("flushes in the last minute", flushes, "", gpu.source)
    with_room = [one.sm_active for one, share in past if share < limits.full_share and one.sm_active is not None]
    full = [one for one, share in past[-MIN_READINGS:] if share >= limits.full_share and one.sm_active is not None]
    if len(with_room) >= MIN_READINGS and len(full) == MIN_READINGS and all(map(is_loaded, full)):
        before, now = mean(with_room), mean(one.sm_active or 0.0 for one in full)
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
        remedy=REMEDY,
        verify=VERIFY,
    )


CASE = Case(
    "hbm-pressure",
    HbmLimits,
    judge,
    Page(
        title="Device memory has run out",
        raised="At least 97% of a GPU's memory is in use, and there is a sign of harm. The driver logs failed"
        " allocations, or the allocator frees and refills its cache at least three times a minute, or SM activity has"
        " halved since the memory filled, although the GPU reads as busy."
        "\nIn a job's log, it is raised if the first failure is a GPU out-of-memory error.",
        quiet="A caching allocator holds most of the memory steadily, as PyTorch's does. Memory that is freed when a"
        " process ends does not count.",
        cost="It is a risk: the time that it costs is not measured.",
        fix="Use a smaller batch, recompute activations, or use an allocator that fragments less.",
        proof="simulated",
        proof_detail="Simulated readings. The log of a job that ran out of memory on an H100. There, the memory that"
        " JAX reserves raised nothing.",
    ),
    idles_gpus=True,
    cause=lambda one: f"a lack of GPU memory ({one.subject})",
)
