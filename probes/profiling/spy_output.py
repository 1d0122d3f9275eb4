"""Reads the stacks in the raw output of `py-spy record`.

py-spy gives either each function's first line or the line that it runs, so the latter come from a second run.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from stallwatch.probes.bpf.stack_maps import Frames
from stallwatch.probes.symbols.own_code import own_frame, python_frame

# The names in py-spy's output come from the job, and may imitate any other part of that output.
MAX_NAME, MAX_PATH = 124, 1020
_PROCESS = re.compile(r'process ([0-9]{1,9}):"')
_THREAD = re.compile(r'(?:^|";|;)thread \((?:([0-9]{1,9})|\w+)\)[^;]*;')
_FILE_AND_LINE = re.compile(r"(.*?)(?::([0-9]{1,9}))?\)")


class _Frame(NamedTuple):
    name: str
    path: str
    line: int

    @property
    def text(self) -> str:
        return python_frame(self.name, self.path[-MAX_NAME:], self.line)


class _Row(NamedTuple):
    """Holds one line of the output."""

    pid: int
    tid: int
    frames: tuple[_Frame, ...]
    samples: int
    own: int | None
    """The position of the job's own frame."""

    @property
    def route(self) -> tuple[object, ...]:
        """Returns what two runs must share to be at the same call: all frames up to the own one's callee."""
        frames = () if self.own is None else self.frames[: self.own + 2]
        return self.pid, self.tid, *((frame.name, frame.path) for frame in frames)


def parse_raw(text: str, pid: int, with_lines: str = "") -> Counter[tuple[int, int, Frames, str | None]]:
    """Counts the samples by process, thread, frames and own line. Command lines are not kept.

    `text` is of a run with `--function`, and `with_lines` of one without it in the same seconds. The samples of a route
    are shared among its lines in the proportion that the second run found.
    """
    seen: defaultdict[tuple[object, ...], Counter[str]] = defaultdict(Counter)
    for row in _rows(with_lines, pid):
        if row.own is not None and row.frames[row.own].line:
            seen[row.route][row.frames[row.own].text] += row.samples
    routes: defaultdict[tuple[object, ...], list[_Row]] = defaultdict(list)
    for row in _rows(text, pid):
        routes[row.route].append(row)
    counts: Counter[tuple[int, int, Frames, str | None]] = Counter()
    for route, rows in routes.items():
        for row, line, samples in _share(rows, seen[route]):
            counts[row.pid, row.tid, tuple(frame.text for frame in row.frames), line] += samples
    return counts


def _share(rows: list[_Row], lines: Counter[str]) -> Iterator[tuple[_Row, str | None, int]]:
    """Deals the rows' samples out to the lines, so that both the rows' sums and the lines' proportions hold."""
    total, weight, passed = sum(row.samples for row in rows), lines.total(), 0
    ends: list[tuple[str | None, int]] = []
    for name, count in lines.most_common():
        passed += count
        ends.append((name, round(total * passed / weight)))
    remaining, dealt = ends[::-1] or [(None, total)], 0
    for row in rows:
        row_end = dealt + row.samples
        while dealt < row_end:
            line, line_end = remaining[-1]
            if line_end <= dealt:
                remaining.pop()
                continue
            yield row, line, min(row_end, line_end) - dealt
            dealt = min(row_end, line_end)


def _rows(text: str, pid: int) -> Iterator[_Row]:
    for line in text.splitlines():
        stack, _, samples = line.rpartition(" ")
        if not (thread := _THREAD.search(stack)) or not samples.isdecimal() or len(samples) > 9 or not int(samples):
            continue
        owner = int([pid, *_PROCESS.findall(stack[: thread.end()])][-1])
        frames = tuple(filter(None, map(_frame, stack[thread.end() :].split(";"))))
        yield _Row(owner, int(thread[1] or owner), frames, int(samples), own_frame([frame.path for frame in frames]))


def _frame(text: str) -> _Frame | None:
    name, bracket, rest = text.rpartition(" (")
    source = _FILE_AND_LINE.fullmatch(rest) if bracket else None
    return _Frame(name[-MAX_NAME:], source[1][-MAX_PATH:], int(source[2] or 0)) if source else None
