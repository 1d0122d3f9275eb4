"""Detects an md array that rebuilds or is degraded, or whose scrub holds up a job."""

from functools import partial

from stallwatch.analyzers.case import Case, Finding, Limits, NotApplicable, Outcome, Page, fact
from stallwatch.analyzers.loss import Loss, ThreadInterval, measure
from stallwatch.analyzers.queries.disks import RATINGS, Wait, allowed_s, load_of, may_feed_a_job, waits_of
from stallwatch.analyzers.queries.jobs import current_jobs
from stallwatch.analyzers.queries.kernel_threads import holders_for
from stallwatch.analyzers.queries.stacks import DISK_WAITS
from stallwatch.analyzers.window import Window
from stallwatch.config import Positive
from stallwatch.samples import Disk, DiskClass, Disks, Job, Raid, RaidArray, Transfers
from stallwatch.schema.verdicts import Verdict
from stallwatch.text import count, duration, percent

REBUILDS = {"recover": "rebuilding", "resync": "resyncing", "reshape": "reshaping"}
SCRUBS = {"check": "being scrubbed", "repair": "being scrubbed"}


class RaidLimits(Limits, frozen=True):
    """Sets how slow a job's requests must be for the array to be blamed."""

    # The job's requests must take this many times what a good idle device takes, before the array is blamed.
    min_slowdown: Positive = 4.0


def judge(window: Window, limits: RaidLimits) -> Outcome:
    raid = window.require_latest(Raid)
    if not raid.arrays:
        return NotApplicable()
    findings = []
    for array in raid.arrays:
        task = None if array.postponed else (REBUILDS | SCRUBS).get(array.action)
        lost_s = partial(_lost_s, window, array, limits)
        jobs = current_jobs(window) if task else ()
        stalls = [_finding(window, array, task, job, loss) for job in jobs if (loss := measure(window, job, lost_s))]
        findings += stalls
        if not stalls and (array.missing or (task and (array.action in REBUILDS or _slows_a_job(window, array)))):
            findings.append(_finding(window, array, task, None, None))
    return findings


def _lost_s(window: Window, array: RaidArray, limits: RaidLimits, thread: ThreadInterval) -> float:
    """Returns a thread's wait for the array beyond what idle devices take, and its wait behind the array's threads."""

    def excess_share(kind: DiskClass, done: Wait | Transfers) -> float:
        idle_s = done.requests * RATINGS[kind].good_s + done.size_bytes / RATINGS[kind].poor_bytes_per_s
        return 1 - idle_s / done.latency_s if done.latency_s > limits.min_slowdown * idle_s else 0.0

    waits, disk_s = waits_of(window, thread), 0.0
    for name in waits.keys() & array.disks:
        # A job with many requests in flight queues behind itself, rebuild or not.
        wait = waits[name]
        own = wait.size_bytes / max(1, wait.disk.size_bytes)
        disk_s += wait.wait_s * min(excess_share(wait.disk.kind, wait), max(0.0, 1 - own))
    # A parity array reads its members from a thread of its own, so only its own counts show such a wait.
    raid, disks = window.at(Raid, thread.clock), window.at(Disks, thread.clock)
    served = next((one.served for one in raid.arrays if one.name == array.name), None) if raid else None
    members = [disk for disk in disks.disks if disk.name in array.disks] if disks else []
    if served and members:
        elsewhere_s = sum(wait.latency_s for name, wait in waits.items() if name not in array.disks)
        waited_s = min((thread.ledger.disk_s or 0.0) - elsewhere_s, served.latency_s)
        own = served.size_bytes / max(1, sum(disk.size_bytes for disk in members))
        disk_s = max(disk_s, waited_s * min(excess_share(members[0].kind, served), max(0.0, 1 - own)))
    return disk_s + sum(one.wait_s for one in holders_for(thread, "raid") if one.name.startswith(f"{array.name}_"))


def _slows_a_job(window: Window, array: RaidArray) -> bool:
    """Tells whether a member is slow for its class while a job may wait for it, though no ledger shows a loss."""

    def slow(sample: Disks, disk: Disk) -> bool:
        load = load_of(disk, sample.span_s)
        return bool(load and load.mean_s > allowed_s(disk, load) and may_feed_a_job(window, sample, disk))

    samples = window.recent(Disks)
    return bool(samples) and all(any(slow(one, d) for d in one.disks if d.name in array.disks) for one in samples)


def _cause(verdict: Verdict) -> str:
    if not verdict.culprit:
        return f"a degraded RAID array ({verdict.subject})"
    is_scrub = any(one.name == "state" and one.value in SCRUBS for one in verdict.evidence)
    return f"a {'scrub' if is_scrub else 'rebuild'} of RAID array {verdict.subject}"


def _finding(window: Window, array: RaidArray, task: str | None, job: Job | None, loss: Loss | None) -> Finding:
    name, source = array.name, array.source
    evidence = [fact("state", f"{array.action} (postponed)" if array.postponed else array.action, "", source)]
    threads = loss.threads if loss else ()
    if waits := [wait for thread in threads for disk, wait in waits_of(window, thread).items() if disk in array.disks]:
        mean_s = sum(wait.latency_s for wait in waits) / sum(wait.requests for wait in waits)
        evidence.append(fact("mean latency of the job's requests", 1000 * mean_s, "ms", "block_rq_complete"))
    if array.missing:
        evidence.append(fact("members missing", array.missing, "", source))
    if array.faulty:
        evidence.append(fact("faulty", ", ".join(array.faulty), "", source))
    if array.spares and array.action == "recover":
        evidence.append(fact("rebuilding onto", ", ".join(array.spares), "", source))
    if array.done_share is not None:
        evidence.append(fact("done", 100 * array.done_share, "%", source))
    if array.speed_kib_s:
        evidence.append(fact("speed", array.speed_kib_s / 1024, "MiB/s", source))
    if array.left_s is not None:
        evidence.append(fact("time left", array.left_s / 60, "min", source))

    if task:
        progress = [f"{percent(array.done_share)} done"] if array.done_share is not None else []
        progress += [f"{duration(array.left_s)} left"] if array.left_s is not None else []
        state = f"is {task}" + (f" ({', '.join(progress)})" if progress else "")
        limit = max(1000, round((array.speed_kib_s or 40_000) // 4, -3))
        cost = "It then takes longer" + (", and the array has less redundancy until it ends" if array.missing else "")
        remedy = (
            f"Wait for it to end, or slow it to {limit} KiB/s: `echo {limit} > /sys/block/{name}/md/sync_speed_max`."
            f" {cost}. It stays above sync_speed_min, so lower that too if it was raised. Writing the word system"
            " undoes either."
        )
        if array.action in SCRUBS:
            remedy += f" A scrub can be stopped: `echo idle > /sys/block/{name}/md/sync_action`."
    else:
        state = f"is degraded: it lacks {count(array.missing, 'member')}"
        remedy = (
            f"Replace {', '.join(array.faulty) or 'the missing member'}, then `mdadm /dev/{name} --add /dev/NEW`."
            " The rebuild that follows slows I/O, so run it while the node is free."
        )
    return Finding(
        subject=name,
        owner="node",
        job=job,
        loss=loss,
        culprit=f"{name}_{'reshape' if array.action == 'reshape' else 'resync'}" if task else None,
        what=f"waiting for {name}, which {state}" if loss else f"{name} {state}",
        evidence=tuple(evidence),
        remedy=remedy,
        verify=f"`cat /proc/mdstat` shows {name} with all its members and no progress bar.",
        symptoms=tuple(
            (case, disk) for case in ("storage-latency", "storage-contention") for disk in array.disks if task
        ),
    )


CASE = Case(
    "raid-rebuild",
    RaidLimits,
    judge,
    Page(
        title="A RAID array rebuilds or is degraded",
        raised="An md array is recovering, resyncing or reshaping, or has lost a member. By itself, that is a risk. It"
        " becomes a stall once a job waits for the array's drives, and a scrub that holds up a job counts too. A drive"
        " that is slow during the rebuild is reported in the same verdict."
        "\nIn a kernel log, a failed member is a risk until the log shows that the array has been rebuilt.",
        quiet="A scrub does not hold up any job, or the resync of a complete array is only delayed or pending. Spare"
        " drives and inactive arrays raise nothing.",
        cost="The job's wait for the array's drives, minus what idle drives would have taken. Its wait for a CPU"
        " behind the array's kernel threads is added.",
        fix="Wait for the rebuild, or lower its speed limit. Replace a faulty member.",
        proof="lab",
        proof_detail="A reader on RAID1 and RAID5 arrays of emulated NVMe drives, with rebuilds, a lost member and a"
        " fast scrub. A gentle scrub raises nothing. Also /proc/mdstat of real arrays.",
        incidents=(
            "Inference latency rose by 60% while three nodes rebuilt their arrays, although the GPUs read as 79-84%"
            " busy (a press report).",
        ),
    ),
    of_node=True,
    lowers=("storage", "io_cpu"),
    off_cpu_frames=DISK_WAITS,
    culprit_kind="process",
    replicas_help=False,
    cause=_cause,
)
