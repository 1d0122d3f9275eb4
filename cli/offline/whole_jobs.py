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
from stallwatch.schema.verdicts import Answer


def _runs(parts: Sequence[FilePart]) -> list[Part]:
    """Groups the files by run. Those of one folder that are named alike go together first."""
    readings: defaultdict[type[BaseReader], list[Reading]] = defaultdict(list)
    for part in parts:
        for reader, reading in part.readings:
            readings[reader] += [replace(reading, host=part.host, label=part.label)] if reading.records else []
    series: defaultdict[str, defaultdict[str, list[Part]]] = defaultdict(lambda: defaultdict(list))
    for reader, its in readings.items():
        for states in reader.states_of(its):
            folder, _, name = states.source.rpartition("/")
            series[folder][re.sub(r"\d+(?=\D*$)", "", name[-200:])].append([states])
    of_folders = (by_run(run for alike in its.values() for run in by_run(alike)) for its in series.values())
    return by_run(run for runs in of_folders for run in runs)


def judge_jobs(parts: Sequence[FilePart], config: Config, name: str) -> list[Answer]:
    """Returns an answer for each run of a job that the files show."""
    frames = (Frame(time=time.time(), clock=1.0, samples=(joined(run),)) for run in _runs(parts))
    return [snapshots.judge_frames([frame], config, name, {}) for frame in frames]
