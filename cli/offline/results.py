"""Reads benchmark results and saved references for `accept`, with whatever their files show about the node."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

import msgspec

from stallwatch.analyzers.cluster.gate import causes_of, merged
from stallwatch.analyzers.history.comparison import ComparedSide
from stallwatch.cli.offline.analysis import AnalyzeOptions, analyze_found
from stallwatch.cli.offline.answers import MAX_BYTES
from stallwatch.config import Config
from stallwatch.errors import StallwatchError
from stallwatch.probes.files.collectives.nccl_tests import NcclTests
from stallwatch.probes.files.intake import text
from stallwatch.probes.files.intake.streams import Stream
from stallwatch.probes.files.intake.walk import UNKNOWN, FilePart, Found, walk
from stallwatch.probes.files.registry import READERS
from stallwatch.probes.files.results.fio import Fio
from stallwatch.probes.files.results.nccl import NcclResults
from stallwatch.probes.files.results.reading import Results
from stallwatch.probes.files.results.training import TrainingLog
from stallwatch.schema.acceptance import REFERENCE_FORMAT, Measure, Reference
from stallwatch.schema.verdicts import Answer, Skipped, iso_time
from stallwatch.version import VERSION

NO_RESULT = "it has no result of nccl-tests, no JSON of fio, and no step times or throughput; --pattern can name them"
WRAPPED = "its lines are wrapped, so its figures may be cut; give it as the program wrote it"


class _Format(msgspec.Struct):
    stallwatch_reference: Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True)
class Runs:
    """Holds the figures measured in some runs, and the answer that `analyze` gives for the same files."""

    measures: tuple[Measure, ...]
    seen: Answer

    def as_reference(self, host: str | None) -> Reference:
        return Reference(
            host=host,
            time=iso_time(time.time()),
            version=VERSION,
            measures=merged(self.measures),
            configuration=self.seen.configuration,
            causes=causes_of(self.seen),
        )


def _measures(name: str, found: Sequence[Found]) -> list[Measure]:
    """Returns the figures found under one path. A failed run or a damaged file is an error, and is never skipped."""
    measures: list[Measure] = []
    for one in found:
        if isinstance(one, Skipped) and (len(found) == 1 or "cannot be read" in one.reason) and one.reason != UNKNOWN:
            raise StallwatchError(f"{name if len(found) == 1 else one.path}: {one.reason}")
        if not isinstance(one, FilePart):
            continue
        readings = [reading for _, reading in one.readings if isinstance(reading, Results)]
        if one.is_wrapped and readings:
            raise StallwatchError(f"{name}: {WRAPPED}")
        if failures := [why for reading in readings for why in reading.failures]:
            raise StallwatchError(f"{name}: {failures[0]}")
        if readings and readings[0].unreadable:
            raise StallwatchError(f"{name}: {readings[0].unreadable}")
        if readings:  # the first wins: a benchmark's own figures go before what looks like training steps
            measures += readings[0].measures
    if not measures:
        raise StallwatchError(f"{name}: {NO_RESULT}")
    return measures


def read_runs(paths: Sequence[str], config: Config, log: type[TrainingLog] = TrainingLog, name: str = "") -> Runs:
    """Reads the results under these paths. In an error message, `name` replaces the path."""
    readers = (*(() if log.own else (NcclResults, Fio)), log, *(kind for kind in READERS if kind is not NcclTests))
    found = {path: list(walk([path], readers)) for path in paths}
    measures = tuple(one for path, of_path in found.items() for one in _measures(name or path, of_path))
    seen = analyze_found(paths, [one for of_path in found.values() for one in of_path], AnalyzeOptions(config))
    return Runs(
        measures, msgspec.structs.replace(seen, configuration=ComparedSide("", seen).configuration, collect=None)
    )


def saved_reference(path: str) -> Reference | None:
    """Returns the reference that the file holds, or None for a file of another kind."""
    whole = ""
    with suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= MAX_BYTES:
            with open(path, "rb") as file:
                whole = "".join(block.text for block in text.blocks(Stream(file.read)))
    if '"stallwatch_reference"' not in whole:
        return None
    try:
        fields = msgspec.json.decode(whole[whole.find("{") : whole.rfind("}") + 1], type=dict)
        if msgspec.convert(fields, _Format).stallwatch_reference > REFERENCE_FORMAT:
            raise StallwatchError(
                f"{path}: the reference is from a newer stallwatch; this one reads format {REFERENCE_FORMAT}"
            )
        return msgspec.convert(fields, Reference)
    except (msgspec.DecodeError, RecursionError) as error:
        raise StallwatchError(f"{path}: the reference is damaged ({error})") from None
