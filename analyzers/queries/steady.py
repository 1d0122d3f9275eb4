"""Measures a cause that is known only from samples, and that every job has a little of.

One interval has too few samples to hold against a threshold. So the samples are pooled to decide whether the cause
is there, and each interval's loss is then taken as it was sampled, which is right on average.
"""

from collections.abc import Callable
from math import sqrt

from stallwatch.analyzers.case import CannotTell
from stallwatch.analyzers.loss import Loss, ThreadInterval, job_history, measure, rank_loss
from stallwatch.analyzers.queries import python
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job

# The pool is made longer, up to a minute, until it has this many samples.
WANTED_SAMPLES = 50
# A share has to be this many standard errors over its threshold.
MARGIN = 1.5
# A verdict stays open down to this part of the threshold, so that a cause near it does not flap.
KEEP_OPEN_FACTOR = 2 / 3
# It may dip to this part, as long as the last minute as a whole stays over the other.
DIP_FACTOR = 1 / 3


def measure_steady(
    window: Window,
    job: Job,
    spent_s: Callable[[ThreadInterval], float],
    *,
    least_share: float,
    lasts_s: float,
    is_open: bool,
) -> Loss | CannotTell | None:
    """Returns the loss if it has held `least_share` of a rank's time for `lasts_s`, or less while `is_open`."""
    if not any(rank_loss(interval, spent_s)[0].lost_s for interval in next(job_history(window, job), [])):
        return None
    pools: dict[int, list[tuple[float, float]]] = {}  # for each rank, its intervals' lengths and losses, latest first
    pooled_s = sampled_s = weights = samples = 0.0
    for count, intervals in enumerate(job_history(window, job), 1):
        for interval in intervals:
            own_loss_s = rank_loss(interval, spent_s)[0].lost_s
            pools.setdefault(interval.rank.pid, []).append((interval.ledger.wall_s, own_loss_s))
        wall_s, hz = intervals[0].ledger.wall_s, python.sampling_hz(window, intervals[0].clock)
        pooled_s += wall_s
        if hz and wall_s:
            # The share is weighted by time, so a stretch at a low rate is not made more certain by one at a high rate.
            sampled_s, weights = sampled_s + wall_s, weights + wall_s / hz
            samples = sampled_s**2 / weights
        lasted = pooled_s > lasts_s - window.interval_s / 2 and count >= window.confirm_intervals
        if lasted and samples >= WANTED_SAMPLES:
            break
    worst = max(pools, key=lambda pid: sum(lost_s for _, lost_s in pools[pid]))
    pool = pools[worst]
    share = _share(pool)
    if share < least_share * (DIP_FACTOR if is_open else 1):
        return None
    if share < least_share * KEEP_OPEN_FACTOR:
        own = (one for intervals in job_history(window, job) for one in intervals if one.rank.pid == worst)
        minute = [(one.ledger.wall_s, rank_loss(one, spent_s)[0].lost_s) for one in own]
        if _share(minute) < least_share * KEEP_OPEN_FACTOR:
            return None
    if not is_open:
        third = max(1, len(pool) // 3)
        if min(_share(pool[:third]), _share(pool[-third:])) < share / 2:
            return None  # it has just begun, or it is ending as a warm-up does
        if not lasted:
            return CannotTell(
                "a cost may be only that of a warm-up", f"watch for {lasts_s + 2:.0f} s", look_closer=True
            )
        if share - MARGIN * sqrt(share * (1 - share) / max(1.0, samples)) < least_share:
            return CannotTell(
                "too few samples to judge a cost near its threshold", "watch for longer", look_closer=True
            )

    def lost_s(interval: ThreadInterval) -> float:
        # In lockstep each interval's worst rank counts, and the worst of several noisy shares is too high.
        return spent_s(interval) if interval.owning_rank.pid == worst or not interval.job.lockstep else 0.0

    with_loss = sum(lost_s >= window.min_loss_share * wall_s for wall_s, lost_s in pool)
    return measure(window, job, lost_s, intervals=0 if is_open else with_loss)


def _share(pool: list[tuple[float, float]]) -> float:
    return min(1.0, sum(lost_s for _, lost_s in pool) / sum(wall_s for wall_s, _ in pool))
