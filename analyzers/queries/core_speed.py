"""Tells a slowdown of a job's steps from the changing speed of shared cores.

A virtual CPU is often one thread of a core whose other thread runs somebody else's work. The same computation then
takes up to 1.7 times as long, for seconds or minutes, and the guest sees no steal and no lower clock.
"""

from statistics import fmean, pstdev

from stallwatch.analyzers.queries.jobs import span_of
from stallwatch.samples import Job, JobSteps, RankSteps

MOST_FACTOR = 1.8
# On cores of a steady speed, blocks of equal steps vary by less than this.
STEADY_SPREAD = 0.02
# How far chance may move the share of its time that such a job is measured to lose.
LEAST_ERROR = 0.1
# The CPU time of a job that computes on CPUs, for each of its ranks, as a share of the wall time.
COMPUTING_SHARE = 0.5


def _varies(rank: RankSteps) -> bool:
    if not (rank.baseline and rank.blocks):
        return False
    if max(rank.baseline.block_spread, rank.baseline.step_spread) >= STEADY_SPREAD:
        return True
    means = [block.mean_s for block in rank.blocks[-6:]]
    return pstdev(means) / fmean(means) >= STEADY_SPREAD


def follows_core_speed(job: Job, steps: JobSteps) -> bool:
    """Tells whether a job's steps are computed on CPUs, at a pace that varies."""
    computes = not job.gpus and (job.running_s or 0.0) >= COMPUTING_SHARE * span_of(job) * len(job.ranks) > 0
    return computes and any(map(_varies, steps.ranks))


def _common_factor(rank: RankSteps) -> float:
    """Returns the factor by which both passes have grown, or with no phases the whole step."""
    if not (rank.baseline and rank.recent):
        return 1.0
    now, before = rank.recent, rank.baseline.pace
    if now.phases and before.phases and before.phases.forward and before.phases.backward:
        return min(now.phases.forward / before.phases.forward, now.phases.backward / before.phases.backward)
    return now.mean_s / before.mean_s


def may_explain(job: Job, steps: JobSteps, least_rest: float) -> bool:
    """Tells whether slower cores may account for a job's slowdown, but for less than `least_rest` of it."""
    if not follows_core_speed(job, steps):
        return False
    common = max(map(_common_factor, steps.ranks))
    paces = [(rank.recent, rank.baseline.pace) for rank in steps.ranks if rank.recent and rank.baseline]
    whole = max((now.mean_s / before.mean_s for now, before in paces), default=1.0)
    # Not all code slows by the same factor.
    return common <= MOST_FACTOR and whole < max(1.0, common) * (1 + max(least_rest, (common - 1) / 2))
