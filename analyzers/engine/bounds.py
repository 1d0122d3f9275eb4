"""Marks the stalls whose cost is only an upper bound, because nothing tells how long the job's GPUs idled."""

from collections.abc import Mapping
from dataclasses import replace

from stallwatch.analyzers.case import Outcome, fact
from stallwatch.analyzers.engine.apportion import stalls_by_job, with_finding
from stallwatch.analyzers.gpu_idle import overlap_of, queue_of, read_idle_share
from stallwatch.analyzers.window import Window

UPPER_BOUND = fact("the GPU's idle time", "unknown: its queue may hide part of this cost", "", "uprobes")


def mark_upper_bounds(window: Window, outcomes: Mapping[str, Outcome]) -> dict[str, Outcome]:
    """Returns the outcomes with a piece of evidence added to each such stall."""
    marked = dict(outcomes)
    for stalls in stalls_by_job(outcomes).values():
        for case, finding, loss in stalls:
            job, clock = loss.threads[-1].job, loss.threads[-1].clock
            is_probed = any(queue_of(window, rank) for rank in job.ranks)
            is_timed = finding.in_pauses or (finding.steps and finding.steps.before_s)
            if finding.requests and finding.requests.before_p50_s:
                continue
            if is_probed and not (is_timed or overlap_of(window, job)) and read_idle_share(window, job, clock) is None:
                bounded = replace(finding, evidence=(*finding.evidence, UPPER_BOUND))
                marked[case] = with_finding(marked[case], finding, bounded)
    return marked
