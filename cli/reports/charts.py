"""Gives the time axis and the scale of a chart of one job, such as that of its steps or of its latency."""

import math
from collections.abc import Sequence

from stallwatch.analyzers.history.slim import SlimDigest, Work
from stallwatch.cli.reports.timeline import Timeline
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.verdicts import Verdict

MAX_GRID_LINES = 5
# The scale ends at this many times the usual value, so that a step that compiles does not flatten the rest.
MAX_PEAK, USUAL_QUANTILE = 3, 0.95

Runs = Sequence[Sequence[tuple[float, float]]]


def grid_for(runs: Runs, baseline: Runs) -> list[float]:
    """Returns round values from 0 to the top of a scale for a figure and its baseline; none if there is no figure."""
    values = sorted(value for run in runs for _, value in run)
    if not values or values[-1] <= 0:
        return []
    usual = values[int(USUAL_QUANTILE * (len(values) - 1))] or values[-1]
    highest = max([min(values[-1], MAX_PEAK * usual), *(value for run in baseline for _, value in run)])
    power = 10.0 ** math.floor(math.log10(highest / MAX_GRID_LINES))
    spacing = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * MAX_GRID_LINES >= highest)
    return [spacing * line for line in range(math.ceil(highest / spacing) + 1)]


def own_timeline(
    job: JobSignal,
    stretches: Sequence[Sequence[SlimDigest]],
    verdicts: Sequence[Verdict],
    work: Work,
) -> Timeline | None:
    """Returns a timeline with a job's verdicts, from when it first showed such `work` until it was last watched."""

    def cut(stretch: Sequence[SlimDigest]) -> Sequence[SlimDigest]:
        watched = [index for index, digest in enumerate(stretch) if digest.shows(job.id, work)]
        return stretch[watched[0] : watched[-1] + 1] if watched else ()

    if not (own := list(filter(None, map(cut, stretches)))):
        return None
    held = {span.id for digests in own for digest in digests for span in digest.spells}
    return Timeline(own, [one for one in verdicts if one.job in (job.id, None) and one.id in held], [job])
