"""Reads the tables of nccl-tests and rccl-tests. Gives their bandwidths as facts, and wrong values as `Matches`.

Their columns vary, and lines of NCCL's own log can land in the middle of a row.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from stallwatch.probes.files.collectives.nccl_log import NcclLog
from stallwatch.probes.files.host_names import is_default_name
from stallwatch.probes.files.reader import MAX_LINE_CHARS, Block, Reader, Reading, known
from stallwatch.samples.matches import Match, Matches
from stallwatch.signatures.tools import VALUES_WERE_RIGHT, WRONG_VALUES
from stallwatch.text import count, size, some_of

MAX_RUNS, MAX_ROWS, MAX_HOSTS = 64, 1024, 4096
_STARTS = re.compile(r"# (?:nThreads?:? \d+ nGpus:? |Collective test starting: (\w{1,64}))")
_SIZES = re.compile(r"minBytes (\d{1,18}) maxBytes \d+ step: (\d{1,18}\(\w{1,8}\))")
_RANK = re.compile(r"Rank +(\d{1,7}) .* on +(\S{1,64}) device ")
_HEADER = re.compile(r"# +(size +count .* busbw .*)")
_AVERAGE = re.compile(r"# Avg bus bandwidth +: (\d{1,9}(?:\.\d+)?(?:e[+-]?\d\d?)?)\s")
_FIGURE = re.compile(r"\d{1,9}(\.\d+)?")
_ERRORS = re.compile(r"(\d{1,18}|\d(?:\.\d{1,9})?e[+-]\d\d)(\*?)")
_VERDICT = re.compile(r"Out of bounds values *: (\d{1,18}) (OK|FAILED)")
_BARE_ROW = re.compile(
    r" *\d{1,18} +\d{1,18} +\w{1,12} +(?:sum|prod|min|max|avg|none) +-?\d{1,7}(?:(?: +[\d.]{1,12}){3} +\S{1,12}){2} *$"
)
_USUAL_COLUMNS = ("size", "count", "type", "redop", "root", *("time", "algbw", "busbw", "#wrong") * 2)
# Old versions print the largest difference, and allow this much for each rank but one.
_TOLERANCES = {"half": 1e-2, "bfloat16": 1e-2, "float": 1e-5, "double": 1e-12}
_MOST_LIKELY_RANKS = 1024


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
    is_checked: bool = False
    """Its rows count their wrong values."""
    verdict: str = ""
    """`OK` or `FAILED`, if it has ended."""
    wrong_sizes: list[int] = field(default_factory=list)
    first_wrong: tuple[int, str] = (0, "")
    """The number and text of the first line that shows wrong values."""

    @property
    def wrong(self) -> bool:
        """Whether it found wrong values. Old versions know best which differences they allow."""
        is_excused = self.verdict == "OK" and "error" in self.columns
        return self.verdict == "FAILED" or (bool(self.wrong_sizes) and not is_excused)

    def note_errors(self, columns: Sequence[str], cells: Sequence[str], line: int) -> None:
        """Looks at a row's counts of wrong values. Only a cell before them may be empty."""
        errors = (
            _ERRORS.fullmatch(cell)
            for name, cell in zip(columns[::-1], cells[::-1], strict=False)
            if name in ("#wrong", "error")
        )
        others = max((self.ranks or _MOST_LIKELY_RANKS) - 1, 1)
        # The difference is rounded to one digit.
        allowed = 2 * others * _TOLERANCES.get("".join(cells[2:3]), 0) if "error" in columns else 0
        for found in filter(None, errors):
            self.is_checked = True
            if (found[2] or float(found[1]) > allowed) and len(self.wrong_sizes) < MAX_ROWS:
                self.first_wrong = self.first_wrong if self.wrong_sizes else (line, " ".join(cells))
                self.wrong_sizes.append(int(cells[0][:18]))


class NcclTests(Reader):
    """Collects the runs of nccl-tests in a log."""

    kind = "nccl-tests"
    follow_up = NcclLog
    marks = ("# nThread", " busbw ", "Out of bounds values", "float     sum      -1 ")
    start = re.compile(r"# (?:nThreads?:? | +size +count |Out of bounds values)")

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.runs: list[Run] = []
        self._torn_row = ""
        self._fragment = Run()
        """The rows and the verdict that come before any header."""

    def wants(self, block: Block) -> bool:
        under_way = bool(self.runs) and self.runs[-1].average is None
        return len(self.runs) < MAX_RUNS and (under_way or super().wants(block))

    def feed(self, block: Block) -> None:
        end = 0
        for line in block.text.splitlines(keepends=True):
            start, end = end, end + len(line)
            if len(line) > MAX_LINE_CHARS:
                continue
            if " NCCL " in line:
                if "  " in (before := line.partition(" NCCL ")[0]):  # which every row has
                    self._keep_torn_row(before)
            elif "#" in line:
                self._note_comment(line)
                if verdict := _VERDICT.search(line):
                    self._note_verdict(verdict, block.line_at(start))
            elif "  " in line and self.runs and self.runs[-1].columns:
                self._note_row(line, block, start)
            elif not self.runs and _BARE_ROW.match(line) and "e-" not in line:
                self._fragment.note_errors(_USUAL_COLUMNS, line.split(), block.line_at(start))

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

    def _note_verdict(self, verdict: re.Match[str], line: int) -> None:
        run = self.runs[-1] if self.runs else self._fragment
        if run.verdict != "FAILED":
            run.verdict = verdict[2]
            run.first_wrong = run.first_wrong if run.wrong_sizes else (line, verdict[0])

    def _note_row(self, line: str, block: Block, offset: int) -> None:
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
                if run.columns.count("busbw") == 2:  # or else its header is wrapped
                    run.note_errors(run.columns, cells, block.line_at(offset))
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
        every_run = (*self.runs, self._fragment)
        matches = [self._wrong_values(run) for run in every_run if run.wrong]
        if not matches and any(run.is_checked and run.verdict for run in every_run):
            matches = [Match(signature=VALUES_WERE_RIGHT, source=self.name)]
        is_known = runs or matches or self._fragment.is_checked or self._fragment.verdict
        return Reading(facts, [Matches(matches=tuple(matches))] if matches else []) if is_known else None

    def _wrong_values(self, run: Run) -> Match:
        sizes = [size(one) if one >= 1024 else f"{one} B" for one in sorted(set(run.wrong_sizes))]
        span = f" at {count(len(sizes), 'size')} from {sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else ""
        ranks = f"{count(run.ranks, 'rank')} on {some_of(sorted(run.hosts))}" if run.ranks else "its ranks"
        values = {
            "test": run.name or "nccl-tests",
            "sizes": span or "".join(f" at {one}" for one in sizes),
            "ranks": ranks,
            "hosts": " ".join(sorted(host for host in run.hosts if not is_default_name(host))),
        }
        line, text = run.first_wrong
        return Match(signature=WRONG_VALUES.id, source=self.cite(line), text=text[:200], values=values)
