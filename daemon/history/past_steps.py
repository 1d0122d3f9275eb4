"""Reads the ranks' baselines back from the history, so that they outlast a restart of the daemon."""

from collections.abc import Collection
from contextlib import suppress

from stallwatch.daemon.history.reader import History
from stallwatch.daemon.history.storefile import Damaged
from stallwatch.samples import RankSteps, Steps

# The latest segments may be of a run that was too short to see a step.
SEGMENTS = 5


def past_baselines(
    history: History, own_runs: Collection[int], boot_id: str | None
) -> dict[tuple[int, int], RankSteps]:
    """Returns each rank as earlier runs last saw it with a baseline in this boot, by PID and start time."""
    found = {}
    for segment in [one for one in history.segments if one.run not in own_runs and one.detail_bytes][-SEGMENTS:]:
        with suppress(Damaged):
            frames = (tick.frame for tick in history.ticks(segment) if tick.frame.boot_id == boot_id)
            jobs = (job for one in frames for sample in one.samples if isinstance(sample, Steps) for job in sample.jobs)
            found.update({(rank.pid, rank.started): rank for job in jobs for rank in job.ranks if rank.baseline})
    return found
