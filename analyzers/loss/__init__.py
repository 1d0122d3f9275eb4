"""Measures how much time a cause takes from a job. Every verdict's `lost` comes from here.

The input is the ledgers of the job's critical threads, and of the data loaders that they wait for.
"""

from stallwatch.analyzers.loss.estimates import Estimate, Interval, Loss, may_lose_now, rank_loss
from stallwatch.analyzers.loss.intervals import (
    ThreadInterval,
    by_launch,
    job_history,
    recent_intervals,
    waiting_for_ranks_s,
)
from stallwatch.analyzers.loss.measuring import (
    LARGE_SHARE,
    Measurement,
    measure,
    measure_job,
    report_loss,
    sparing,
    steady_loss,
    try_measure,
    watch_losses,
)

__all__ = [
    "LARGE_SHARE",
    "Estimate",
    "Interval",
    "Loss",
    "Measurement",
    "ThreadInterval",
    "by_launch",
    "job_history",
    "may_lose_now",
    "measure",
    "measure_job",
    "rank_loss",
    "recent_intervals",
    "report_loss",
    "sparing",
    "steady_loss",
    "try_measure",
    "waiting_for_ranks_s",
    "watch_losses",
]
