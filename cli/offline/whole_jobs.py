"""Judges the files of each job together, whichever nodes they are from, for the cases on hangs and crashes."""

import re
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from stallwatch.analyzers.cluster.rank_states import Part, by_run, joined
from stallwatch.cli.offline import snapshots
from stallwatch.config import Config
from stallwatch.probes.files.intake.walk import FilePart
from stallwatch.probes.files.reader import BaseReader, Reading
from stallwatch.samples import Frame
from stallwatch.samples.ranks import RankStates
from stallwatch.schema.verdicts import Answer, Skipped

_LAST_NUMBER = re.compile(r"\d{1,5}(?=\D*$)")


def _series_of(path: str) -> tuple[str, str]:
    """Returns a file's folder, and its name without the last number in it."""
    folder, _, name = path.rpartition("/")
    return folder, _LAST_NUMBER.sub("", name[-200:])


def _runs(parts: Sequence[FilePart], skipped: Sequence[Skipped]) -> list[Part]:
    """Groups the files by run. Those of one folder that are named alike go together first."""
    readings: defaultdict[type[BaseReader], list[Reading]] = defaultdict(list)
    for part in parts:
        for reader, reading in part.readings:
            readings[reader] += [replace(reading, host=part.host, label=part.label)] if reading.records else []
    series: defaultdict[str, defaultdict[str, list[Part]]] = defaultdict(lambda: defaultdict(list))
    for reader, its in readings.items():
        for states in reader.states_of(its):
            folder, name = _series_of(states.source)
            series[folder][name].append([states])
    for path in (one.path for one in skipped):
        # An empty or damaged file among the dumps shows that the job has such a rank.
        (folder, name), number = _series_of(path), _LAST_NUMBER.search(path.rpartition("/")[2][-200:])
        alike = series[folder].get(name) if folder in series else None
        if number and alike and int(number[0]) <= 2 * len(alike) and any(one.is_whole for one in alike[0][0].progress):
            alike.append([RankStates(source=path, min_world_size=int(number[0]) + 1)])
    of_folders = (by_run(run for alike in its.values() for run in by_run(alike)) for its in series.values())
    return by_run(run for runs in of_folders for run in runs)


def judge_jobs(
    parts: Sequence[FilePart], skipped: Sequence[Skipped], config: Config, name: str
) -> list[tuple[RankStates, Answer]]:
    """Returns each run of a job that the files show, with the answer on it."""

    def judged(job: RankStates) -> Answer:
        return snapshots.judge_frames([Frame(time=time.time(), clock=1.0, samples=(job,))], config, name, {})

    return [(job, judged(job)) for job in map(joined, _runs(parts, skipped))]
