"""Reads the inputs of `report`, `diff` and `flame`: a recording, a saved answer, or the files that `analyze` knows."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stallwatch.cli.offline.analysis import AnalyzeOptions, analyze_found
from stallwatch.cli.offline.answers import MAX_BYTES, MalformedAnswer, NoAnswer, decode_answer
from stallwatch.daemon.history.excerpt import Excerpt, read_excerpt
from stallwatch.daemon.history.reader import is_history
from stallwatch.errors import StallwatchError
from stallwatch.probes.files.intake.walk import UNKNOWN, FilePart, Found, walk
from stallwatch.probes.files.profiles.whole_stacks import STACK_READERS
from stallwatch.probes.files.registry import READERS
from stallwatch.schema.verdicts import Answer, Skipped
from stallwatch.util.profiles import Folded


def _profile(found: Sequence[Found], pids: Collection[int] = ()) -> tuple[Folded, str] | None:
    """Returns the summed stacks and their unit, from the files that have the same unit as the first one."""
    parts = (one for one in found if isinstance(one, FilePart))
    readings = [reading for one in parts for reader, reading in one.readings if reader in STACK_READERS]
    if not readings:
        return None
    unit, folded = readings[0].facts["unit"], Counter[str]()
    for reading in (reading for reading in readings if reading.facts["unit"] == unit):
        for (pid, tid, stack), weight in reading.stacks.items():
            if not pids or pid in pids or tid in pids:
                folded[stack] += weight
    return dict(folded), str(unit)


def read_stacks(path: str, pids: Collection[int] = ()) -> tuple[Folded, str]:
    """Returns the stacks in `perf script` text or a file of folded stacks, with the unit of their weights."""
    found = list(walk([path], STACK_READERS))
    if profile := _profile(found, pids):
        if pids and not profile[0]:
            raise StallwatchError(f"{path}: no sample has such a PID; folded stacks have none at all")
        return profile
    why = next((one.reason for one in found if isinstance(one, Skipped) and one.reason != UNKNOWN), None)
    why = why or "it is no stallwatch recording, folded stacks, or perf script text with comm, pid, time, ip and sym"
    raise StallwatchError(f"{path}: {why}")


def _saved_answer(path: str) -> Answer | None:
    """Returns the answer that the file holds, or None for a file of another kind."""
    with suppress(OSError, NoAnswer):
        if os.path.isfile(path) and os.path.getsize(path) <= MAX_BYTES:
            try:
                return decode_answer(Path(path).read_bytes())
            except MalformedAnswer as error:
                raise StallwatchError(f"{path}: {error}") from None
    return None


def _without_stacks(one: Found) -> Found:
    """Removes the readings that serve only flame graphs. A file with no others becomes `Skipped`."""
    if not isinstance(one, FilePart):
        return one
    readings = [(reader, reading) for reader, reading in one.readings if reader not in STACK_READERS]
    return replace(one, readings=readings) if readings else Skipped(one.name, "no case judges the samples of its event")


def read_inputs(paths: Sequence[str], options: AnalyzeOptions) -> Excerpt:
    """Returns the answer for these paths, with any profile and history that they hold."""
    jobs = options.job_ids
    if len(paths) == 1 and is_history(Path(paths[0])):
        return read_excerpt(Path(paths[0]), options.within, jobs, profiles=True)
    if len(paths) == 1 and (answer := _saved_answer(paths[0])):
        if options.within or jobs:
            raise StallwatchError(f"{paths[0]}: a saved answer has no times or jobs to choose from")
        return Excerpt(answer)
    found = list(walk(paths, (*READERS, *STACK_READERS)))
    answer = analyze_found(paths, list(map(_without_stacks, found)), options)
    profile = _profile(found)
    return Excerpt(answer, on_cpu=profile[0], unit=profile[1]) if profile else Excerpt(answer)
