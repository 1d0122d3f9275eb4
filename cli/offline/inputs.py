"""Reads the inputs of `report`, `diff` and `flame`: a recording, a saved answer, or the files that `analyze` knows."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stallwatch.cli.offline.analysis import AnalyzeOptions, analyze_found
from stallwatch.cli.offline.answers import MAX_BYTES, MalformedAnswer, NoAnswer, decode_answer
from stallwatch.daemon.history.excerpt import Excerpt, read_excerpt
from stallwatch.daemon.history.reader import is_history
from stallwatch.errors import StallwatchError
from stallwatch.probes.files.intake.streams import Refused
from stallwatch.probes.files.intake.walk import STANDARD_INPUT, UNKNOWN, FilePart, Found, walk
from stallwatch.probes.files.profiles.whole_stacks import TOO_LONG, StackCollector, StackReader
from stallwatch.probes.files.reader import Block, Reader
from stallwatch.probes.files.registry import READERS
from stallwatch.schema.verdicts import Answer, Skipped
from stallwatch.util.profiles import Folded

# Stacks are recognized by a file's first lines, so a longer text with none has none, and need not be read to its end.
MAX_CHARS_WITHOUT_STACKS = 4 << 20
NO_STACKS = "it is no stallwatch recording, folded stacks, or perf script text with comm, pid, time, ip and sym"


def _give_up_on_other_text(path: str, collector: StackCollector) -> type[Reader]:
    """Returns a reader that refuses the file at `path` once it is clear that the collector gets nothing from it."""

    class OtherText(Reader):
        kind = "other text"
        needs_line_starts = False
        chars = 0

        def wants(self, block: Block) -> bool:
            return collector.unit is None and self.name in (path, STANDARD_INPUT)

        def feed(self, block: Block) -> None:
            self.chars += len(block.text)
            if self.chars > MAX_CHARS_WITHOUT_STACKS:
                raise Refused(NO_STACKS if "\n" in block.text else TOO_LONG)

        def finish(self) -> None:
            return None

    return OtherText


def read_stacks(path: str, pids: Collection[int] = (), warn: Callable[[str], object] = str) -> tuple[Folded, str]:
    """Returns the stacks in `perf script` text or a file of folded stacks, with the unit of their weights.

    `warn` is told of what could not be read, such as the rest of a damaged file.
    """
    collector = StackCollector(pids)
    found = walk([path], (*collector.readers, _give_up_on_other_text(path, collector)))
    skipped = [one for one in found if isinstance(one, Skipped) and not one.reason.startswith(UNKNOWN)]
    if not collector.unit or collector.unfinished:
        raise StallwatchError(f"{path}: {skipped[-1].reason if skipped else NO_STACKS}")
    if not collector.stacks:
        why = "no sample has such a PID; folded stacks have none at all" if pids else "no sample has a weight"
        raise StallwatchError(f"{path}: {why}")
    for one in skipped:
        warn(f"{one.path}: {one.reason}")
    return collector.stacks, collector.unit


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
    readings = [(reader, reading) for reader, reading in one.readings if not issubclass(reader, StackReader)]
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
    collector = StackCollector()
    found = list(walk(paths, (*READERS, *collector.readers)))
    answer = analyze_found(paths, list(map(_without_stacks, found)), options)
    if not (collector.stacks and collector.unit) or collector.unfinished:
        return Excerpt(answer)
    return Excerpt(answer, on_cpu=collector.stacks, unit=collector.unit)
