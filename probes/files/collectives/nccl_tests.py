"""Reads the tables of nccl-tests, and gives their bandwidths as facts, with no sample.

Their columns vary, and lines of NCCL's own log can land in the middle of a row.
"""

import re
from dataclasses import dataclass, field

from stallwatch.probes.files.collectives.nccl_log import NcclLog
from stallwatch.probes.files.reader import MAX_LINE_CHARS, Block, Reader, Reading, known

MAX_RUNS, MAX_ROWS, MAX_HOSTS = 64, 1024, 4096
_STARTS = re.compile(r"# (?:nThread \d+ nGpus |Collective test starting: (\w{1,64}))")
_SIZES = re.compile(r"minBytes (\d{1,18}) maxBytes \d+ step: (\d{1,18}\(\w{1,8}\))")
_RANK = re.compile(r"Rank +(\d{1,7}) .* on +(\S{1,64}) device ")
_HEADER = re.compile(r"# +(size +count .* busbw .*)")
_AVERAGE = re.compile(r"# Avg bus bandwidth +: (\d{1,9}(?:\.\d+)?(?:e[+-]?\d\d?)?)\s")
_FIGURE = re.compile(r"\d{1,9}(\.\d+)?")


@dataclass
class Run:
    """Holds the header and the rows of one run of a test."""

    name: str = ""
    ranks: int = 0
    hosts: set[str] = field(default_factory=set)
    columns: list[str] = field(default_factory=list)
    extra_words: int = 0
    """How many words follow the last known column: another writer's, or columns of a later version."""
    rows: list[tuple[int, float]] = field(default_factory=list)
    """Bytes, and the out-of-place bus bandwidth in GB/s."""
    average: float | None = None
    largest: list[str] = field(default_factory=list)
    """The cells of the row with the largest size."""
    least_bytes: int | None = None
    step: str = ""
    wrong: bool = False


class NcclTests(Reader):
    """Collects the runs of nccl-tests in a log."""

    kind = "nccl-tests"
    follow_up = NcclLog
    marks = ("# nThread ", " busbw ")
    start = re.compile(r"# (?:nThread | +size +count )")

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.runs: list[Run] = []
        self._torn_row = ""

    def wants(self, block: Block) -> bool:
        under_way = bool(self.runs) and self.runs[-1].average is None
        return len(self.runs) < MAX_RUNS and (under_way or super().wants(block))

    def feed(self, block: Block) -> None:
        for line in block.text.splitlines(keepends=True):
            if len(line) > MAX_LINE_CHARS:
                continue
            if " NCCL " in line:
                if "  " in (before := line.partition(" NCCL ")[0]):  # which every row has
                    self._keep_torn_row(before)
            elif "#" in line:
                self._note_comment(line)
            elif "  " in line and self.runs and self.runs[-1].columns:
                self._note_row(line)

    def _keep_torn_row(self, before: str) -> None:
        """Keeps the start of a row that a line of NCCL's log has interrupted, to join it with the rest."""
        hosts = self.runs[-1].hosts if self.runs else ()
        cut = max((before.rfind(f"{host}:") for host in hosts), default=-1)
        if cut > 0:
            self._torn_row = f"{self._torn_row} {before[:cut]}"[-MAX_LINE_CHARS:]

    def _note_comment(self, line: str) -> None:
        start, header = _STARTS.search(line), _HEADER.search(line)
        if (start or header) and (not self.runs or self.runs[-1].columns):
            self.runs.append(Run())
        if not self.runs:
            return
        run = self.runs[-1]
        if sizes := _SIZES.search(line):
            run.least_bytes, run.step = int(sizes[1]), sizes[2]
        elif start and start[1]:
            run.name = start[1].removesuffix("_perf")
        elif header:
            words, self._torn_row = header[1].split(), ""
            end = len(words) - words[::-1].index("busbw") + 1  # the count of errors follows it
            run.columns, run.extra_words = words[:end], len(words[end:])
        elif (rank := _RANK.search(line)) and len(run.hosts) < MAX_HOSTS:
            run.ranks = max(run.ranks, int(rank[1]) + 1)
            run.hosts.add(rank[2])
        elif average := _AVERAGE.search(line):
            run.average = float(average[1])
        elif "Out of bounds values" in line and "FAILED" in line:
            run.wrong = True

    def _note_row(self, line: str) -> None:
        run, cells = self.runs[-1], line.split()
        fits = (len(run.columns), len(run.columns) - ("redop" in run.columns))  # that cell may be empty
        if len(cells) < fits[1]:
            cells = self._torn_row.split() + cells
        self._torn_row = ""
        if run.extra_words and len(cells) == fits[0] + run.extra_words:
            cells = cells[: fits[0]]
        if len(cells) in fits and line.endswith("\n") and cells[0].isdecimal() and len(run.rows) < MAX_ROWS:
            busbw = cells[run.columns.index("busbw") - len(run.columns)]
            if _FIGURE.fullmatch(busbw):
                run.rows.append((int(cells[0][:18]), float(busbw)))
                if not run.largest or run.rows[-1][0] >= int(run.largest[0][:18]):
                    run.largest = cells

    def finish(self) -> Reading | None:
        runs, facts = [run for run in self.runs if run.columns or run.ranks], dict[str, float | str]()
        for number, run in enumerate(runs, 1):
            figures = known(
                hosts=len(run.hosts) or None,
                ranks=run.ranks or None,
                rows=len(run.rows),
                largest_bytes=max(run.rows)[0] if run.rows else None,
                busbw_at_largest=max(run.rows)[1] if run.rows else None,
                peak_busbw=max((busbw for _, busbw in run.rows), default=None),
                average_busbw=run.average,
            )
            unique = run.name and sum(other.name == run.name for other in runs) == 1
            label = f"{run.name if unique else number}." if len(runs) > 1 else ""
            facts |= {label + name: value for name, value in figures.items()}
        return Reading(facts) if runs else None
