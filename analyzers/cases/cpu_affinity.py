"""Detects a job whose busy workers queue on one or two CPUs while other CPUs idle."""

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact
from stallwatch.analyzers.findings import thread_pools
from stallwatch.analyzers.findings.input_bound import CROWDED
from stallwatch.analyzers.loss import Loss, ThreadInterval, recent_intervals
from stallwatch.analyzers.queries.jobs import label, ledger_source, mostly_sleeps, require_jobs, without_servers
from stallwatch.analyzers.queries.spinning import measure_work
from stallwatch.analyzers.window import Window
from stallwatch.config import Count, Positive, Share
from stallwatch.samples import CpuLoad, Crowd, Job, MaskSource
from stallwatch.util.cpulist import format_cpulist, name_cpus, parse_cpulist

MASK_SOURCES: dict[MaskSource, str] = {
    "cpuset": "the job's cpuset (--cpus-per-task, --cpuset-cpus, AllowedCPUs=)",
    "launcher": "how the job was started (taskset, numactl, mpirun --bind-to, srun --cpu-bind)",
    "job": "the job or a library in it (OMP_PROC_BIND, KMP_AFFINITY, sched_setaffinity before a fork)",
}


class AffinityLimits(Limits, frozen=True):
    """Sets which affinity masks count as too narrow."""

    # A wider mask is an allocation that the job fills, not an accident.
    max_cpus: Count = 2
    # The least idle time outside the mask, in CPUs. With less, a wider mask would not help.
    min_idle_cpus: Positive = 0.3
    # Where the cause of a rank's sleep is unknown, it is a risk if its workers queue for this share of their time.
    min_loader_wait_share: Share = 0.4


def judge(window: Window, limits: AffinityLimits) -> Outcome:
    jobs = without_servers(window, require_jobs(window))
    window.require_latest(CpuLoad)

    def crowds(thread: ThreadInterval) -> list[Crowd]:
        narrow = (crowd for crowd in thread.job.crowds if len(parse_cpulist(crowd.cpus)) <= limits.max_cpus)
        return [crowd for crowd in narrow if _idle_cpus(window, thread, crowd) >= limits.min_idle_cpus]

    def own_crowd(thread: ThreadInterval) -> Crowd | None:
        return next((crowd for crowd in crowds(thread) if crowd.cpus == thread.rank.allowed_cpus), None)

    def lost_s(thread: ThreadInterval) -> float:
        if not (crowd := own_crowd(thread)):
            return 0.0
        # The threads can gain no more than is idle elsewhere, so only a part of their wait would go away.
        gain_s = min(crowd.wait_s, _idle_cpus(window, thread, crowd) * thread.ledger.wall_s)
        avoidable_share = gain_s / (crowd.running_s + gain_s) * (crowd.running_s + crowd.wait_s) / crowd.wait_s
        return thread.rank.own_wait_s * avoidable_share

    def loader_crowd(threads: list[ThreadInterval]) -> Crowd | None:
        masks = {thread.rank.allowed_cpus for thread in threads if thread.rank.own_wait_s > thread.ledger.other_s}
        if not mostly_sleeps(threads[0].job):
            return None
        least_s = limits.min_loader_wait_share * threads[0].ledger.wall_s
        return next((c for c in crowds(threads[0]) if c.cpus not in masks and c.wait_s >= least_s * c.threads), None)

    findings, unsure = [], None
    for job in jobs:
        if not job.crowds:
            continue
        recent, loss = recent_intervals(window, job), measure_work(window, job, lost_s)
        if isinstance(loss, CannotTell):
            unsure = loss
        elif loss and (crowd := own_crowd(loss.threads[-1])):
            findings.append(_finding(window, loss.threads[-1], crowd, loss))
        elif all(map(loader_crowd, recent)) and (crowd := loader_crowd(recent[0])):
            findings.append(_finding(window, recent[0][0], crowd, None))
    if not all(rank.allowed_cpus or not rank.holders for job in jobs for rank in job.ranks):
        unsure = CannotTell("the job's CPU mask is unknown", "copy /proc/PID/status")
    return findings or unsure or []


def _idle_cpus(window: Window, thread: ThreadInterval, crowd: Crowd) -> float:
    """Returns the idle time outside the mask on which the threads queue, in CPUs."""
    if (load := window.at(CpuLoad, thread.clock)) is None:
        return 0.0
    busy, idle = window.per_tick(
        ("busy by CPU", load.clock),
        lambda: (dict(zip(load.cpus, load.busy, strict=True)), len(load.busy) - sum(load.busy)),
    )
    return idle - sum(1 - busy[cpu] for cpu in parse_cpulist(crowd.cpus) if cpu in busy)


def _finding(window: Window, thread: ThreadInterval, crowd: Crowd, loss: Loss | None) -> Finding:
    job: Job = thread.job
    where, source, load = name_cpus(crowd.cpus), ledger_source(window), window.latest(CpuLoad)
    everywhere = format_cpulist(load.cpus if load else ())
    if crowd.mask_source == "cpuset":
        first_step = f"Give the job {crowd.threads} CPUs, or run fewer workers."
    else:
        first_step = (
            f"Widen it: `for p in {' '.join(map(str, crowd.pids))}; do taskset -a -pc {everywhere} $p; done`, but keep"
            " to CPUs that are yours and near the accelerator."
        )
    waiting_pct = 100 * crowd.wait_s / crowd.threads / thread.ledger.wall_s
    crowded = f"{crowd.threads} busy threads queue on {where} while other CPUs idle"
    return Finding(
        key="",
        subject=where,
        owner="job",
        job=job,
        loss=loss,
        symptoms=(("input-bound", CROWDED), ("cpu-contention", thread_pools.SUBJECT)) if loss else (),
        what=f"because {crowded}" if loss else f"{label(job)} mostly sleeps, and its {crowded}",
        evidence=(
            fact("affinity mask", crowd.cpus, "", f"/proc/{crowd.pids[0]}/status"),
            fact("each waits behind the others", waiting_pct, "%", source),
            fact("idle outside the mask", _idle_cpus(window, thread, crowd), "CPUs", "/proc/stat"),
        ),
        remedy=f"The mask {crowd.cpus} likely comes from {MASK_SOURCES[crowd.mask_source]}. {first_step}",
        verify=f"`taskset -a -pc {crowd.pids[0]}` shows the wider mask, and the job's wait for a CPU falls.",
    )


CASE = Case(
    "cpu-affinity",
    AffinityLimits,
    judge,
    Page(
        title="The job's workers are held on one or two CPUs",
        raised="A job's busy threads share an affinity mask of one or two CPUs and wait for each other there, while"
        " other CPUs are idle. The verdict gives the mask, and says what probably set it.",
        quiet="Each worker has its own core, the mask has more than two CPUs, or there is no idle CPU to move to."
        " Servers are left out, because their threads queue whenever the load is high.",
        cost="The time that the rank waits for a CPU behind the job's own threads, up to what the idle CPUs could take"
        " over. If only its workers queue, and the rank sleeps for an unknown reason, it is a risk.",
        fix="Widen the mask where it is set: the launcher, an OpenMP binding, or the cpuset.",
        proof="lab",
        proof_detail="Two busy workers on one core. With one worker on each core, nothing is raised.",
        incidents=("Forked data loader workers were all pinned to the same core (pytorch/pytorch#99625).",),
    ),
    tenant_safe=True,
    cause=lambda one: f"an affinity mask with too many threads on {one.subject}",
)
