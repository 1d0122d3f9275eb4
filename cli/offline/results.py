"""Reads benchmark results and saved references for `accept`, with whatever their files show about the node."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

import msgspec
from msgspec.structs import replace

from stallwatch.analyzers.cluster.gate import causes_of, merged, merged_answers
from stallwatch.analyzers.history.comparison import ComparedSide
from stallwatch.cli.offline.analysis import AnalyzeOptions, analyze_found
from stallwatch.cli.offline.answers import MAX_BYTES
from stallwatch.cli.offline.recorded_steps import is_recorded, read_step_run
from stallwatch.config import Config
from stallwatch.errors import StallwatchError
from stallwatch.probes.files.collectives.nccl_tests import NcclTests
from stallwatch.probes.files.intake import text
from stallwatch.probes.files.intake.streams import Stream
from stallwatch.probes.files.intake.walk import REFUSED, UNKNOWN, FilePart, Found, walk
from stallwatch.probes.files.registry import READERS
from stallwatch.probes.files.results.fio import Fio
from stallwatch.probes.files.results.nccl import NcclResults
from stallwatch.probes.files.results.reading import Results
from stallwatch.probes.files.results.training import TrainingLog
from stallwatch.schema.acceptance import REFERENCE_FORMAT, Measure, Reference
from stallwatch.schema.verdicts import Answer, Skipped, iso_time, worst_first
from stallwatch.text import size
from stallwatch.version import VERSION

NO_RESULT = "it has no result of nccl-tests, no JSON of fio, and no step times or throughput; --pattern can name them"
WRAPPED = "its lines are wrapped, so its figures may be cut; give it as the program wrote it"


class NoResult(StallwatchError):
    """Raised for a file that is sound, and holds no figure to compare."""


class _Format(msgspec.Struct):
    stallwatch_reference: Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True)
class Runs:
    """Holds the figures measured in some runs, and the answer that `analyze` gives for the same files."""

    measures: tuple[Measure, ...]
    seen: Answer
    is_watched: bool = False
    """Whether `seen` is an answer on the node itself, and not only on the files."""

    def on_node(self, node: Answer) -> "Runs":
        """Returns the same runs, with this answer on their node."""
        return Runs(self.measures, _merge_log_verdicts(node, self.seen), is_watched=True)

    def as_reference(self) -> Reference:
        return Reference(
            host=self.seen.host if self.is_watched else None,
            time=iso_time(time.time()),
            version=VERSION,
            measures=merged(self.measures),
            configuration=self.seen.configuration,
            causes=causes_of(self.seen),
        )


def _merge_log_verdicts(node: Answer, logs: Answer) -> Answer:
    """Adds the verdicts found in the benchmark's output, since NCCL's lines may show what the node's probes do not."""
    known = {verdict.case for verdict in node.verdicts}
    added = [verdict for verdict in logs.verdicts if verdict.case not in known]
    raised = {verdict.case for verdict in added}
    return replace(
        node,
        verdicts=worst_first((*node.verdicts, *added)),
        ruled_out=tuple(case for case in node.ruled_out if case not in raised),
        not_applicable=tuple(case for case in node.not_applicable if case not in raised),
        unchecked=tuple(one for one in node.unchecked if one.case not in raised),
        configuration=logs.configuration | node.configuration,
    )


def _is_incomplete(file: Skipped) -> bool:
    """Returns whether the file is damaged or past a limit, and so may hold a result that was not read."""
    return "cannot be read" in file.reason or file.reason.startswith(REFUSED)


def _measures(name: str, found: Sequence[Found]) -> list[Measure]:
    """Returns the figures found under one path. A failed run or a damaged file is an error, and is never skipped."""
    measures: list[Measure] = []
    for one in found:
        if isinstance(one, Skipped) and (len(found) == 1 or _is_incomplete(one)) and one.reason != UNKNOWN:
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
        raise NoResult(f"{name}: {NO_RESULT}")
    return measures


def read_runs(paths: Sequence[str], config: Config, log: type[TrainingLog] = TrainingLog, name: str = "") -> Runs:
    """Reads the results in logs, recordings and saved answers. In an error message, `name` replaces a log's path."""
    recorded = {path: read_step_run(path) for path in paths if is_recorded(path)}
    if not recorded:
        return _read_logs(paths, config, log, name)
    measures, answers = zip(*recorded.values(), strict=True)
    if not (logs := [path for path in paths if path not in recorded]):
        return Runs(measures, merged_answers(answers), is_watched=True)
    runs = _read_logs(logs, config, log, name)
    return Runs((*measures, *runs.measures), runs.seen).on_node(merged_answers(answers))


def _read_logs(paths: Sequence[str], config: Config, log: type[TrainingLog], name: str) -> Runs:
    readers = (*(() if log.own else (NcclResults, Fio)), log, *(kind for kind in READERS if kind is not NcclTests))
    found = {path: list(walk([path], readers)) for path in paths}
    measures = tuple(one for path, of_path in found.items() for one in _measures(name or path, of_path))
    seen = analyze_found(paths, [one for of_path in found.values() for one in of_path], AnalyzeOptions(config))
    return Runs(measures, replace(seen, configuration=ComparedSide("", seen).configuration, collect=None))


def saved_reference(path: str) -> Reference | None:
    """Returns the reference that the file holds, or None for a file of another kind."""
    whole = ""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                blocks = (block.text for block in text.blocks(Stream(file.read)))
                head, is_large = next(blocks), os.path.getsize(path) > MAX_BYTES
                if is_large and '"stallwatch_reference"' in head:
                    raise StallwatchError(f"{path}: it is over {size(MAX_BYTES)}, the limit for a reference")
                # A long log is not read to its end. With sorted keys, a reference's mark follows its measures.
                whole = "".join([head, *blocks]) if '"measures"' in head and not is_large else head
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
