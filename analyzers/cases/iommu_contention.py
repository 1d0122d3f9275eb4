"""Detects CPUs that spend their time waiting for the IOMMU to invalidate mappings."""

from collections import Counter
from collections.abc import Callable, Sequence

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, NotApplicable, Outcome, Page, fact, lacks
from stallwatch.analyzers.loss import ThreadInterval
from stallwatch.analyzers.queries.disks import may_wait_for_iommu
from stallwatch.analyzers.queries.jobs import stalled_jobs
from stallwatch.analyzers.queries.stacks import IOMMU_INVALIDATION, Frames, first_match, sample_count, time_in
from stallwatch.analyzers.window import Window
from stallwatch.config import Count, Share
from stallwatch.samples import Burst, Disks, Invalidations, Iommu, Profile
from stallwatch.samples.devices import Cmdqv, KernelLog
from stallwatch.schema.verdicts import Evidence
from stallwatch.text import percent
from stallwatch.util.caches import stack_cache

LOOK_BACK_S = 5.0
MIN_BURSTS = 3
DMA_UNMAP = "DMA unmap"
# The names to report, where a stack has one: they are the ones that people search for.
WAITERS = ("arm_smmu_cmdq_issue_cmdlist", "qi_submit_sync", "iommu_completion_wait")

# The advice for each state of NVIDIA's extra command queues, which only an Arm SMMU can have.
CMDQV = {
    None: "On Grace, use CMDQV, in the host and in a guest (CONFIG_TEGRA241_CMDQV, and no arm_smmu_v3.disable_cmdqv).",
    "absent": "This SMMU has no CMDQV. In a guest on Grace, have the host hand it a VCMDQ.",
    "off": "CMDQV is off: boot a kernel with CONFIG_TEGRA241_CMDQV, and without arm_smmu_v3.disable_cmdqv or"
    " bypass_vcmdq.",
    "present": "CMDQV is present, but nothing shows it in use: see `sudo dmesg | grep -i cmdq`.",
    "present, use unseen": "CMDQV is present. This container hides /proc/interrupts, which would show it in use: on the"
    " host, see `sudo dmesg | grep -i cmdq`.",
    "in use": "CMDQV is already in use here.",
}
# For each source of invalidations: the callers that show it on a stack, and the remedy.
DRIVERS = {
    "a guest": (
        ("arm_vsmmu_", "iommufd_", "vfio_", "intel_nested_", "arm_smmu_cache_invalidate_user"),
        "A guest's invalidations trap to this host. On Grace, hand the guest a VCMDQ; both kernels and the VMM"
        " must support it. Or boot the guest with iommu.passthrough=1, which drops its DMA protection.",
    ),
    "a shared address space": (
        (
            *("arm_smmu_mm_", "intel_arch_invalidate_secondary", "intel_invalidate_range"),
            *("__mmu_notifier_", "mmu_notifier_"),
        ),
        "These flushes follow the job's own page-table changes, so iommu.strict=0 does not help. Have the job unmap"
        " less (a caching allocator, huge pages).",
    ),
    DMA_UNMAP: (
        ("iommu_dma_unmap", "__iommu_dma_unmap", "dma_unmap_", "iommu_dma_free", "fq_flush", "iommu_unmap"),
        "Boot with iommu.strict=0, which lets a device reach a page for a moment after it is unmapped; or with"
        " iommu.passthrough=1, which drops DMA protection.",
    ),
}
UNKNOWN_DRIVER = ("an unknown caller", "See who calls it in `stallwatch flame -o kernel.svg`.")


class IommuLimits(Limits, frozen=True):
    """Sets how much CPU time, and how many samples, the invalidations must take."""

    # The least share of the samples of busy CPUs. The symbol also runs on healthy nodes, at a fraction of a percent.
    min_busy_share: Share = 0.03
    # With fewer samples, 3% is only a handful, and may be chance.
    min_samples: Count = 200
    min_matching_samples: Count = 10


def judge(window: Window, limits: IommuLimits) -> Outcome:
    iommu = window.latest(Iommu)
    has_no_iommu = iommu is None and isinstance(lacks(window, Iommu), NotApplicable)
    if has_no_iommu and not window.snapshots:  # a file may be another node's
        return NotApplicable()
    profiles = window.last(Profile, max(LOOK_BACK_S, window.ticks_s(window.confirm_intervals)))
    hits: Counter[Frames] = Counter()
    total = intervals = 0
    for profile in profiles:
        matching = [stack for stack in profile.stacks if stack.frames and _invalidation(stack.frames)]
        for stack in matching:
            hits[stack.frames] += stack.count
        total += sum(stack.count for stack in profile.stacks)
        intervals += bool(matching)
    share, timed = hits.total() / total if total else 0.0, window.latest(Invalidations)
    enough = total >= limits.min_samples and hits.total() >= limits.min_matching_samples
    if share >= limits.min_busy_share and enough and intervals >= window.confirm_intervals:
        return _from_samples(window, profiles[-1], hits, total)
    bursts = timed.bursts if timed else ()
    costly = sum(burst.spent_s >= limits.min_busy_share * burst.busy_s for burst in bursts)
    if timed and len(bursts) >= MIN_BURSTS and costly > len(bursts) / 2 and _is_loaded(window):
        return _from_bursts(window, bursts, timed.source)
    if share >= limits.min_busy_share:
        reason = "too few samples to judge the invalidations that were seen"
        return CannotTell(reason, "watch for longer", look_closer=True)
    if timed and timed.loaded and (len(bursts) < MIN_BURSTS or costly > len(bursts) / 2):
        return CannotTell("the IOMMU's wait is still being timed", "watch for a few seconds more", idle=True)

    if has_no_iommu:
        return NotApplicable()
    latest = window.require_latest(Profile)
    if latest.partial:
        return CannotTell(latest.partial, "record it with `sudo perf record -ag`")
    if unseen := unseen_wait(window):
        return unseen
    seen = total if total >= limits.min_samples else sum(s.count for p in window.series(Profile) for s in p.stacks)
    if seen < limits.min_samples:
        return CannotTell("too few samples of busy CPUs", "look under load", idle=True)
    return []


def unseen_wait(window: Window) -> CannotTell | None:
    """Returns why the wait of a strict IOMMU can be neither sampled nor timed, if that is so."""
    iommu, profile, why = window.latest(Iommu), window.latest(Profile), window.missing(Invalidations)
    is_seen = window.latest(Invalidations) or (profile and profile.sees_masked_code)
    if is_seen or not (iommu and iommu.groups.get("DMA")):
        return None
    return CannotTell(
        "the IOMMU is in strict mode, and these samples cannot see into the interrupts where it waits"
        + (f"; it cannot be timed either: {why.reason}" if why else ""),
        (why and why.enable) or "sample with NMIs, or boot with nvme.use_threaded_interrupts=1",
    )


def is_being_timed(window: Window) -> bool:
    """Tells whether a strict IOMMU under load is yet to be judged. Its probe may start later than the disks'."""
    if timed := window.latest(Invalidations):
        return len(timed.bursts) < MIN_BURSTS or not _is_loaded(window)
    iommu, why = window.latest(Iommu), window.missing(Invalidations)
    return bool(iommu and iommu.groups.get("DMA") and not window.snapshots and (why is None or why.passing))


@stack_cache
def _invalidation(frames: Frames) -> str | None:
    """Returns the frame in which a stack waits for an invalidation, if it does."""
    return first_match(frames, WAITERS) or first_match(frames, IOMMU_INVALIDATION)


def _is_loaded(window: Window) -> bool:
    recent = window.recent(Invalidations)
    return bool(recent) and all(sample.loaded for sample in recent)


def _from_samples(window: Window, profile: Profile, hits: Counter[Frames], total: int) -> list[Finding]:
    symbols: Counter[str] = Counter()
    for frames, samples in hits.items():
        symbols[_invalidation(frames) or ""] += samples
    symbol, seen = symbols.most_common(1)[0][0], sample_count(profile, total, _invalidation)
    return _findings(window, symbol, hits.total() / total, hits, seen, lambda one: time_in(window, one, _invalidation))


def _from_bursts(window: Window, bursts: Sequence[Burst], source: str) -> list[Finding]:
    def lost_s(thread: ThreadInterval) -> float:
        sample = window.at(Invalidations, thread.clock)
        share = sum(burst.by_thread_s.get(thread.rank.tid, 0.0) for burst in bursts) / sum(one.span_s for one in bursts)
        return min(thread.ledger.running_s, share * thread.ledger.wall_s) if sample and sample.loaded else 0.0

    share = sum(burst.spent_s for burst in bursts) / sum(burst.busy_s for burst in bursts)
    seen = fact("calls timed", sum(burst.calls for burst in bursts), "", source)
    return _findings(window, bursts[-1].function, share, Counter(burst.frames for burst in bursts), seen, lost_s)


def _cmdqv(iommu: Iommu | None, log: KernelLog | None) -> tuple[Cmdqv | None, str]:
    """Returns CMDQV's state and its source. A parameter can turn off queues that the log shows being set up."""
    if log and log.cmdqv and not (iommu and iommu.cmdqv in ("off", "in use")):
        return log.cmdqv, log.source
    return (iommu.cmdqv, "/sys/module/arm_smmu_v3") if iommu and iommu.cmdqv else (None, "")


def _slowed_disks(window: Window) -> set[str]:
    """Returns the disks that may only look slow, because their requests wait to be unmapped."""
    return {disk.name for sample in window.recent(Disks) for disk in sample.disks if may_wait_for_iommu(sample, disk)}


def _findings(
    window: Window,
    symbol: str,
    share: float,
    stacks: Counter[Frames],
    seen: Evidence,
    lost_s: Callable[[ThreadInterval], float],
) -> list[Finding]:
    drivers: Counter[tuple[str, str]] = Counter()
    for frames, weight in stacks.items():
        callers = ((name, fix) for name, (prefixes, fix) in DRIVERS.items() if first_match(frames, prefixes))
        drivers[next(callers, UNKNOWN_DRIVER)] += weight
    (driver, remedy), iommu = drivers.most_common(1)[0][0], window.latest(Iommu)
    evidence = [
        fact(f"busy CPU in {symbol}", 100 * share, "%", seen.source),
        seen,
        fact("driven by", driver, "", seen.source),
    ]
    if iommu:
        evidence.append(fact("groups", ", ".join(f"{n} {kind}" for kind, n in iommu.groups.items()), "", iommu.source))
    if symbol.lstrip("_").startswith("arm_smmu"):
        state, source = _cmdqv(iommu, window.latest(KernelLog))
        evidence.append(fact("CMDQV", state or "unknown", "", source))
        remedy += f" {CMDQV[state]}"
    elif driver == DMA_UNMAP:
        remedy += " Also remove intel_iommu=strict or amd_iommu=fullflush, if one is set."
    cause = f"IOMMU invalidations, driven by {driver}"
    slowed_disks = sorted(_slowed_disks(window)) if driver == DMA_UNMAP else ()
    return [
        Finding(
            subject="iommu",
            owner="node",
            job=job,
            loss=loss,
            culprit=symbol,
            what=f"to {cause}" if loss else f"{percent(share)} of busy CPU time goes to {cause}",
            evidence=tuple(evidence),
            remedy=remedy,
            verify="`stallwatch check` rules out iommu-contention under the same load.",
            symptoms=tuple(("storage-latency", disk) for disk in slowed_disks),
        )
        for job, loss in stalled_jobs(window, lost_s)
    ]


CASE = Case(
    "iommu-contention",
    IommuLimits,
    judge,
    Page(
        title="CPUs wait for the IOMMU",
        raised="At least 3% of busy CPU time goes to waiting for the IOMMU to invalidate mappings. This covers Arm's"
        " SMMUv3 and the IOMMUs of Intel and AMD. The verdict says whether the invalidations come from DMA unmapping,"
        " a shared address space or a virtual machine. On Arm, it also says whether NVIDIA's extra command queues"
        " (CMDQV) are present, turned off or in use."
        "\nSamples taken by a timer cannot see code that runs with interrupts disabled. So when the IOMMU is in strict"
        " mode and there is I/O, the invalidation function is also timed directly, for 0.25 s at a time.",
        quiet="The function shows up in a profile but takes little time, even in strict mode. If the IOMMU is in"
        " strict mode, the function cannot be timed, and the samples are not taken by NMIs, then finding nothing"
        " leaves the case unchecked.",
        cost="The time that a rank's training thread spends in those invalidations. If only other threads spend that"
        " time, it is a risk.",
        fix="Enable CMDQV in the host and the guest, or use lazy or passthrough mode, which weaken DMA protection.",
        proof="lab",
        proof_detail="An emulated SMMUv3 and an emulated Intel IOMMU under NVMe load, with default and with threaded"
        " interrupts. Strict mode was compared with lazy and passthrough mode. AMD's IOMMU, shared address spaces and"
        " invalidations from virtual machines are simulated.",
        incidents=(
            "In a virtual machine on a GB200 NVL72, DeepSeek-V3 iterations took 12-14% longer, and 24% of the host's"
            " cycles went to arm_smmu_cmdq_issue_cmdlist. CMDQV fixed it (NVIDIA Technical Blog, Exemplar Cloud,"
            " 2026).",
        ),
    ),
    of_node=True,
    lowers=("io_cpu",),
    on_cpu_frames=IOMMU_INVALIDATION,
    culprit_kind="function",
    replicas_help=False,
    cause=lambda _: "contention for the IOMMU",
)
