"""Puts lines together again that a terminal, `fold` or a mail program has wrapped.

A wrapped file has many different lines that end at one column, and the lines after those begin as no others do. A
line that only happened to end there is told by the next one, which begins like a line.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import dropwhile, pairwise
from statistics import fmean

from stallwatch.probes.files.intake.lines import Lines
from stallwatch.probes.files.intake.prefixes import has_log_header

MIN_WIDTH, MIN_WIDTH_OF_MAIL, MAX_WIDTH_OF_MAIL, MAX_WIDTH = 40, 55, 80, 250
MAX_SHORT_ROWS = 40
USUAL_WIDTHS = (72, 80, 100, 120, 132)
SAMPLED_ROWS = 2000
# A ticket's own sentences may be longer than the lines that were pasted into it.
MAX_LONGER_ROWS = 5
# The chance that lines of a file that was not wrapped would look as if it had been.
MAX_CHANCE = 0.002
_NUMBER = re.compile(r"\b[0-9a-f]+\b|\d+")
_OPENING_CHARS = 6
# A code fence, a rule, an ellipsis, a prompt, or a further line of the GPU driver's message.
_NO_REST = re.compile(r"```|[-=*.]{3}|[$#] |[^@]{1,40}@[^$#]{1,200}[$#]|\s*NVRM: ")

BeginsLine = Callable[[str], bool]
"""Tells whether a reader knows a row as the start of a line."""


def _columns(row: str) -> int:
    return len(row.expandtabs())


def _indentation(row: str) -> str:
    """Returns the blanks that a row begins with. A single space may just as well stand between two words."""
    blanks = row[: len(row) - len(row.lstrip())]
    return "" if blanks == " " else blanks


@lru_cache(maxsize=2 * SAMPLED_ROWS)
def _opening(row: str) -> str:
    """Returns the first few characters of a row, with all numbers alike."""
    return _NUMBER.sub("0", " ".join(row[:48].split()))[:_OPENING_CHARS]


class _LineStarts:
    """Learns how the lines of a file begin, from the rows that cannot be the rest of another line."""

    def __init__(self, begins_line: BeginsLine) -> None:
        self._begins_line = begins_line
        self.openings, self.indentations = Counter[str](), set[str]()

    def learn(self, rows: Sequence[str], may_continue: Sequence[bool]) -> None:
        for row, follows in zip(rows[:SAMPLED_ROWS], [False, *may_continue], strict=False):
            if not follows and row.strip():
                self.openings[_opening(row)] += 1
                self.indentations.add(_indentation(row))

    def has(self, row: str) -> bool:
        return _opening(row) in self.openings or self._begins_line(row)

    def is_rest(self, row: str) -> bool:
        """Returns whether nothing speaks for the row being a line of its own."""
        return bool(row.strip()) and not _indentation(row) and not self.has(row)


def _are_full(rows: Sequence[str], width: int) -> list[bool]:
    """Returns for each row whether the next row's first character would not have fitted on it."""
    return [
        _columns(row) <= width < _columns(row + ("\t" if following.startswith("\t") else " "))
        for row, following in pairwise([*rows, ""])
    ]


def _overflows(row: str, following: str, width: int) -> bool:
    """Returns whether the next row's first word would not have fitted on this one."""
    words = following.split(maxsplit=1)
    return bool(words and row) and not _indentation(following) and width - len(words[0]) - 1 < _columns(row)


@dataclass
class Wrapping:
    """Joins the lines that were wrapped at one width, either at that column or between words."""

    width: int
    at_words: bool
    begins_line: BeginsLine
    rests: Sequence[str]
    """Some rows that are the rest of a line."""
    is_doubtful: bool = False
    """Some lines may not be as they were."""
    lacks_blank: Callable[[str, str], bool] = lambda _row, _rest: False
    """Tells whether a full row ended with a word after all, given the row after it."""

    def __call__(self, lines: Lines) -> Lines:
        rows = lines.rows.copy()
        overflows = [_overflows(row, following, self.width) for row, following in pairwise(rows)]
        full = _are_full(rows, self.width)
        line_starts = _LineStarts(self.begins_line)
        line_starts.learn(rows, overflows if self.at_words else full)
        # A terminal's copy has lost the blanks at the ends of its rows, so one may have been full without looking it.
        is_trimmed = not any(row.endswith(" ") for row, is_full in zip(rows, full, strict=True) if is_full)
        continued = [False] * len(rows)
        for at, (row, following) in enumerate(pairwise(lines.rows)):
            if self.at_words:
                continued[at] = overflows[at] and line_starts.is_rest(following)
                is_one_word = full[at] and " " not in row.strip()
                if continued[at] and not is_one_word and not row.endswith(" "):
                    rows[at] += " "
            elif full[at] and following:
                continued[at] = self._is_continuation(following, line_starts)
                if continued[at] and is_trimmed and self.lacks_blank(row, following):
                    rows[at] += " "
            elif overflows[at] and _columns(row) < self.width and line_starts.is_rest(following):
                continued[at] = is_trimmed and _columns(row) >= self.width - 2
                if continued[at]:
                    rows[at] += " " * (self.width - _columns(row))
                self.is_doubtful |= is_trimmed or row.endswith(" ")
        begins_with_rest = lines.numbers[0] > 1 and line_starts.is_rest(rows[0])
        self.is_doubtful |= self.at_words or begins_with_rest or (is_trimmed and sum(continued) > 1)
        return lines.joined(rows, continued)

    def _is_continuation(self, following: str, line_starts: _LineStarts) -> bool:
        """Returns whether the row after a full one continues its line, and notes any doubt."""
        if not following.strip():
            return True
        indentation, is_distinctive = _indentation(following), len(_opening(following)) == _OPENING_CHARS
        if line_starts.has(following) and indentation in line_starts.indentations:
            self.is_doubtful |= not is_distinctive or not re.search("[A-Za-z]", following)
            return not is_distinctive and not indentation
        self.is_doubtful |= bool(indentation)
        return not indentation or indentation not in line_starts.indentations


def _shapes(rows: Iterable[str]) -> int:
    """Returns how many of the rows differ in more than their numbers."""
    return len({_NUMBER.sub("0", " ".join(row.split())) for row in rows})


def _last_breaks(rows: Sequence[str], may_continue: Sequence[bool], line_starts: _LineStarts) -> list[tuple[str, str]]:
    """Returns each row that seems to be followed by the last piece of its line, with that piece.

    The rows of a table and padded ones also end at one column, but they follow each other, or begin alike.
    """

    def is_break(at: int) -> bool:
        row, rest = rows[at : at + 2]
        is_of_table = at > 0 and may_continue[at - 1] and _opening(rows[at - 1]) == _opening(row)
        is_padded = row.endswith("  ") and not row.isspace()
        if may_continue[at + 1] or is_of_table or is_padded or not line_starts.is_rest(rest):
            return False
        return row.split()[:1] != rest.split()[:1]

    return [(rows[at], rows[at + 1]) for at in range(len(rows) - 1) if may_continue[at] and is_break(at)]


def _at_column(rows: Sequence[str], width: int, longer: int, begins_line: BeginsLine) -> Wrapping | None:
    """Returns the wrapping if lines were cut at exactly this width. `longer` counts the rows that are wider."""
    full = _are_full(rows, width)
    line_starts = _LineStarts(begins_line)
    line_starts.learn(rows, full)
    breaks = [(row, rest) for row, rest in _last_breaks(rows, full, line_starts) if _columns(rest) < width]
    shapes = _shapes(row for row, _ in breaks)
    if longer:
        is_wrapped = shapes >= 3 + 2 * longer
    else:
        # Every rank of a job may print the same long line.
        within_words = len({row for row, rest in breaks if row[-1] != " " != rest[0]})
        is_wrapped = shapes >= (1 if width in USUAL_WIDTHS else 2) or within_words >= 3
    return Wrapping(width, False, begins_line, [rest for _, rest in breaks]) if is_wrapped else None


def _at_words(rows: Sequence[str], width: int, begins_line: BeginsLine) -> Wrapping | None:
    """Returns the wrapping if lines were broken between words to fit this width."""
    overflows = [_overflows(row, following, width) for row, following in pairwise([*rows, ""])]
    line_starts = _LineStarts(begins_line)
    line_starts.learn(rows, overflows)
    # A rule of dashes is one long word, which would not have fitted on any row.
    breaks = [(row, rest) for row, rest in _last_breaks(rows, overflows, line_starts) if re.search(r"\w", rest)]
    short = [row for row, _ in breaks if _columns(row) < width or row.endswith(" ")]
    if width < MIN_WIDTH_OF_MAIL or len(breaks) < 2 or 2 * len(short) <= len(breaks):
        return None
    # The share of the file's own lines that would pass for the rest of another.
    unique = {_opening(row) for row in rows if not _indentation(row) and line_starts.openings[_opening(row)] == 1}
    chance = (len(unique) + 1) / (line_starts.openings.total() + 2)
    signs = _shapes(f"{row} {rest}" for row, rest in breaks) + (len(breaks) >= 4)
    rests = [line_starts.is_rest(rest) for rest, overflow in zip(rows[1:], overflows, strict=False) if overflow]
    is_wrapped = chance**signs <= MAX_CHANCE and fmean(rests) >= min(0.3, 4 * chance)
    return Wrapping(width, True, begins_line, [rest for _, rest in breaks]) if is_wrapped else None


def _of_short_log(rows: Sequence[str], width: int, begins_line: BeginsLine) -> Wrapping | None:
    """Returns the wrapping of a log that is too short for chance to be ruled out, but whose lines have headers.

    Each of its rows with no header has to follow a row that had no room for it. A message that is cut in two may
    lose the words that make it harmless.
    """
    if len(rows) > MAX_SHORT_ROWS or not MIN_WIDTH_OF_MAIL <= width <= MAX_WIDTH:
        return None
    rows = list(dropwhile(lambda row: not has_log_header(row), rows))
    breaks = [(row, rest) for row, rest in pairwise(rows) if row.strip() and rest.strip() and not has_log_header(rest)]
    if not breaks or any(begins_line(rest) or _NO_REST.match(rest) for _, rest in breaks):
        return None
    if not all(_overflows(row, rest, width) or _columns(row) == width for row, rest in breaks):
        return None
    rests, ends = [rest for _, rest in breaks], {_columns(row) for row, _ in breaks}
    if len(breaks) > 1 and len(ends) == 1:
        return Wrapping(ends.pop(), False, begins_line, rests)
    return Wrapping(width, True, begins_line, rests) if width <= MAX_WIDTH_OF_MAIL or len(breaks) > 1 else None


def find_wrapping(lines: Lines, begins_line: BeginsLine) -> Wrapping | None:
    """Returns how the lines are wrapped, if they are."""
    rows = lines.text.split("\n", SAMPLED_ROWS)[:SAMPLED_ROWS]
    # A mail program leaves a word whole that is longer than its lines.
    widest = max((_columns(row) for row in rows if " " in row.strip()), default=0)
    if widest <= MAX_WIDTH and (at_words := _at_words(rows, widest, begins_line)):
        return at_words
    widths, longer = Counter(map(_columns, rows)), 0
    for width in sorted(widths, reverse=True):
        if width < MIN_WIDTH or longer > MAX_LONGER_ROWS:
            break
        is_likely = width <= MAX_WIDTH and (not longer or widths[width] > 2 * longer)
        if is_likely and (at_column := _at_column(rows, width, longer, begins_line)):
            return at_column
        longer += widths[width]
    return _of_short_log(rows, widest, begins_line)
