"""Detects a job whose cgroup, or an ancestor of it, runs out of CPU quota."""

import math
from shlex import quote

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact, lacks
from stallwatch.analyzers.loss import Loss
from stallwatch.analyzers.queries.evidence import time_spent
from stallwatch.analyzers.queries.jobs import (
    current_jobs,
    held_recently,
    label,
    ledger_source,
    measured_jobs,
    mostly_sleeps,
    sees_disk_waits,
    span_of,
)
from stallwatch.analyzers.queries.spinning import measure_work
from stallwatch.analyzers.window import Window
from stallwatch.config import Share
from stallwatch.samples import Job, Jobs, Quota
from stallwatch.text import count, figure, percent


class QuotaLimits(Limits, frozen=True):
    """Sets how often a quota must run out to be a risk."""

    # The share of throttled periods. It applies where there is no ledger, or a rank sleeps while its workers are
    # throttled.
    min_throttled_periods_share: Share = 0.25


def judge(window: Window, limits: QuotaLimits) -> Outcome:
    jobs = measured_jobs(window)
    if not isinstance(jobs, list):
        return _by_counters(window, limits) if window.snapshots and current_jobs(window) else jobs
    findings, unsure = [], None
    for job in jobs:
        loss = measure_work(window, job, lambda thread: thread.ledger.quota_s)
        if isinstance(loss, CannotTell):
            unsure = loss
        elif loss or held_recently(window, job, lambda past: mostly_sleeps(past) and _runs_out(past, limits)):
            findings.append(_finding(window, job, loss))
    if not findings and any(job.quotas is None and not sees_disk_waits(job) for job in jobs):
        return CannotTell("the job's cgroup cannot be read", "mount /sys/fs/cgroup, or use eBPF")
    return findings or unsure or []


def _by_counters(window: Window, limits: QuotaLimits) -> Outcome:
    """Judges copied trees, which have no ledger, by the counters in `cpu.stat`."""
    jobs = current_jobs(window)
    if any(job.quotas is None for job in jobs):
        return CannotTell("the job's cgroup cannot be read", "copy /proc/PID/cgroup and /sys/fs/cgroup")
    if any(quota.periods is None for job in jobs for quota in job.quotas or ()):
        return lacks(window, Jobs)
    return [_finding(window, job, None) for job in jobs if _runs_out(job, limits)]


def _runs_out(job: Job, limits: QuotaLimits) -> bool:
    """Tells whether the job exhausts a quota. If none of its threads is busy, a neighbour under the same limit does."""
    own = job.busy_threads or not span_of(job)
    shares = map(_throttled_share, job.quotas or ())
    return bool(own) and any(share >= limits.min_throttled_periods_share for share in shares)


def _throttled_share(quota: Quota) -> float:
    return (quota.throttled_periods or 0) / quota.periods if quota.periods else 0.0


def _finding(window: Window, job: Job, loss: Loss | None) -> Finding:
    # A limit that has just been lifted still caused the loss, so earlier intervals are searched too.
    earlier = (quotas for thread in reversed(loss.threads if loss else ()) if (quotas := thread.job.quotas))
    limits = next((some for some in (job.quotas, *earlier) if some and any(one.cpus for one in some)), job.quotas)
    quota = max(limits or (), key=lambda quota: (quota.throttled_s or 0, _throttled_share(quota)), default=None)
    evidence = [time_spent(window, loss, "throttled", lambda thread: thread.ledger.quota_s)] if loss else []
    stat_file = quota.limit_file.rpartition("/")[0] + "/cpu.stat" if quota else ""
    if quota and quota.periods:
        evidence.append(fact("periods in which it ran out", 100 * _throttled_share(quota), "%", stat_file))
    if quota is None or quota.cpus is None:
        return Finding(
            key="",
            subject=quota.cgroup if quota else "a cgroup that cannot be read",
            owner="job",
            job=job,
            loss=loss,
            what="to a CPU quota" if loss else f"{label(job)} keeps running into a CPU quota",
            evidence=tuple(evidence),
            remedy="Ask the operator to raise the CPU limit of the job or its container, or run fewer threads.",
            verify="`stallwatch check` rules out cpu-quota.",
        )
    evidence.append(fact("limit", quota.cpus, "CPUs", quota.limit_file))
    if job.busy_threads:
        evidence.append(fact("busy threads", job.busy_threads, "", ledger_source(window)))
    limit = f"the quota of {figure(quota.cpus)} CPU{'s' if quota.cpus > 1 else ''} on cgroup {quota.cgroup}"
    enough = max(job.busy_threads, math.floor(quota.cpus) + 1)
    fewer = f" Or run at most {count(math.floor(quota.cpus), 'busy thread')} (OMP_NUM_THREADS, loader workers)."
    return Finding(
        key="",
        subject=quota.cgroup,
        owner="job",
        job=job,
        loss=loss,
        culprit=quota.cgroup,
        what=f"to {limit}"
        if loss
        else f"{label(job)} runs into {limit} in {percent(_throttled_share(quota))} of periods",
        evidence=tuple(evidence),
        remedy=f"Raise the limit to {count(enough, 'CPU')}: `echo {enough * quota.period_us} >"
        f" {quote(quota.limit_file)}`."
        " That takes CPU time from its neighbours, and lasts only until the limit is next set: change it too where"
        f" it comes from (CPUQuota=, --cpus, limits.cpu).{fewer if quota.cpus >= 1 else ''}",
        verify=f"nr_throttled stops rising in `cat {quote(stat_file)}`.",
    )


CASE = Case(
    "cpu-quota",
    QuotaLimits,
    judge,
    Page(
        title="The job runs out of CPU quota",
        raised="A rank's training thread is throttled by a cgroup's CPU limit. Once a cgroup has used up its quota,"
        " the kernel stops all of its threads until the next period, even if cores are idle. The limit may be on the"
        " job's own cgroup or on a parent, under cgroup v1 or v2.",
        quiet="The job has a quota but does not reach it, or was throttled only in the past. Throttling a thread that"
        " only spins costs nothing.",
        cost="The time for which the thread was ready to run but throttled."
        "\nIt is a risk if only the workers are throttled while the rank sleeps for an unknown reason, or if copied"
        " files show only the cgroup's counters. The quota must then run out in at least 25% of the periods.",
        fix="Raise the limit, or run no more busy threads than it allows.",
        proof="lab",
        proof_detail="A busy process in a cgroup with a CPU limit, with and without eBPF. A limit that is not reached"
        " raises nothing.",
        incidents=(
            "About 192 threads under a quota of 8 cores were throttled in 95% of periods (onyx-dot-app/onyx#12351).",
        ),
    ),
    tenant_safe=True,
    explains_wait="quota",
    cause=lambda one: f"the CPU quota of cgroup {one.culprit}" if one.culprit else "a CPU quota",
)
