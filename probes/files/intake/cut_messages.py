"""Joins a known message that was wrapped, where too few lines are wrapped to show a width.

The sign is what the rows say: together they match a reader's patterns differently than apart. A message that is cut
in two may be missed, or may lose the words that make it harmless.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise, product

from ahocorasick_rs import AhoCorasick

from stallwatch.probes.files.intake.lines import Lines
from stallwatch.probes.files.intake.wrapping import SAMPLED_ROWS, BeginsLine
from stallwatch.probes.files.reader import MAX_LINE_CHARS, MessagePattern

# A mail program ends a row early if a long word follows.
MIN_ROW_CHARS = 10
# With more than the second number of rests, only a line that has blanks at all of its cuts, or at none, is tried.
MAX_RESTS, MAX_MIXED_RESTS = 16, 4
# For one file: the length of each text that is tried, times its number of patterns.
MAX_SEARCHED_CHARS = 10_000_000


def _without_blanks(text: str) -> str:
    return text.replace(" ", "").replace("\n", "")


@cache
def _pattern_finder(messages: tuple[MessagePattern, ...]) -> Callable[[str], set[MessagePattern]]:
    """Returns a function that gives the patterns whose words a text holds, wherever its blanks and line breaks are."""
    patterns = [one for one in messages for _ in one.words]
    searcher = AhoCorasick([_without_blanks(word) for one in messages for word in one.words])

    def find(text: str) -> set[MessagePattern]:
        matches = searcher.find_matches_as_indexes(_without_blanks(text), overlapping=True)
        return {patterns[index] for index, _, _ in matches}

    return find


def _matches(message: MessagePattern, text: str) -> bool:
    return any(word in text for word in message.words) and bool(re.search(message.pattern, text))


class CutMessages:
    """Joins the cut messages in the first rows of one file."""

    def __init__(self, messages: tuple[MessagePattern, ...], begins_line: BeginsLine) -> None:
        self._patterns_in, self._begins_line = _pattern_finder(messages), begins_line
        self._searched_chars, self._words = 0, set[str]()
        self.width: int | None = None
        """The length of the longest row that has been continued, if any has."""

    def __call__(self, lines: Lines) -> Lines:
        head = lines.text.split("\n", SAMPLED_ROWS)[:SAMPLED_ROWS]
        if all(one.is_detail for one in self._patterns_in("".join(head))):
            return lines
        starts = [at for at, following in enumerate(head[1:]) if following and not self._begins_line(following)]
        self._words = {word for row in head for word in row.split()} if starts else set()
        joined: dict[int, tuple[str, int]] = {}  # by its first row, each line and the row after its last
        end = 0
        for at in starts:
            if at < end or self._is_spent:
                continue
            line, end = head[at], at + 1
            if self._is_only_header(lines, at):
                line, end = joined[at] = f"{line} {head[end]}", end + 1
            while longer := self._longer(line, self._rests(head, end, MAX_LINE_CHARS - len(line))):
                line, end = longer[0], end + longer[1]
                joined[at] = line, end
        if not joined:
            return lines
        rows, continued = lines.rows.copy(), [False] * len(lines.rows)
        for at, (line, end) in joined.items():
            self.width = max(self.width or 0, *map(len, rows[at : end - 1]))
            rows[at:end] = [line, *[""] * (end - at - 1)]
            continued[at : end - 1] = [True] * (end - at - 1)
        return lines.joined(rows, continued)

    @property
    def _is_spent(self) -> bool:
        return self._searched_chars >= MAX_SEARCHED_CHARS

    def _matching(self, patterns: set[MessagePattern], text: str) -> set[MessagePattern]:
        self._searched_chars += len(patterns) * len(text)
        return {one for one in patterns if _matches(one, text)}

    def lacks_blank(self, row: str, rest: str) -> bool:
        """Returns whether two rows of one line make a known message only with a blank between them."""
        if self._is_spent or not (patterns := self._patterns_in(row + rest)):
            return False
        without_blank = self._matching(patterns, row + rest) | self._matching(patterns, row)
        return bool(self._matching(patterns, f"{row} {rest}") - without_blank)

    def _is_only_header(self, lines: Lines, at: int) -> bool:
        """Returns whether a labelled row ends with a colon, and the next has a message but no label."""
        row, following = lines.rows[at : at + 2]
        has_lost_label = any(labels.names[at] and not labels.names[at + 1] for labels in lines.labels)
        if not (has_lost_label and row.endswith(":") and len(following) <= MAX_LINE_CHARS):
            return False
        return bool(self._matching(self._patterns_in(following), following))

    def _rests(self, rows: Sequence[str], start: int, room: int) -> list[str]:
        """Returns the rows from `start` on that could go on with the line before them, up to `room` characters."""
        rests: list[str] = []
        for before, row in pairwise(rows[start - 1 : start + MAX_RESTS]):
            is_own_line = not row.strip() or row.startswith(("\t", "   ")) or self._begins_line(row)
            room -= len(row)
            with_next_word = f"{before} {row.partition(' ')[0]}"
            would_have_fitted = rests and len(with_next_word) < max(map(len, [*rests, row]))
            if is_own_line or would_have_fitted or len(before) < MIN_ROW_CHARS or room < 0:
                break
            rests.append(row)
        return rests

    def _gaps(self, row: str, rest: str) -> tuple[str, str]:
        """Returns what may have stood between two rows, the likelier first: a blank, or nothing if a word was cut."""
        return ("", " ") if row.rpartition(" ")[2] + rest.partition(" ")[0] in self._words else (" ", "")

    def _longer(self, line: str, rests: Sequence[str]) -> tuple[str, int] | None:
        """Returns the line with the fewest rests that change what it says, and their number."""
        if not rests or not (patterns := self._patterns_in("".join([line, *rests]))):
            return None
        of_line = self._matching(patterns, line)
        apart = of_line.copy()
        choices = [self._gaps(*pair) for pair in pairwise([line, *rests])]
        for count in range(1, len(rests) + 1):
            apart |= self._matching(patterns, rests[count - 1])
            changes: dict[str, int] = {}
            uniform = [("",) * count, (" ",) * count]
            for gaps in product(*choices[:count]) if count <= MAX_MIXED_RESTS else uniform:
                whole = line + "".join(gap + rest for gap, rest in zip(gaps, rests, strict=False))
                together = self._matching(patterns, whole)
                lost = {one for one in of_line - together if _is_lost_to_words(one, whole, len(line))}
                changes[whole] = len(together - apart) + len(lost)
            best = max(changes, key=changes.__getitem__)
            if changes[best]:
                return best, count
        return None


def _is_lost_to_words(pattern: MessagePattern, whole: str, cut: int) -> bool:
    """Returns whether a pattern fails for what follows the cut. It may also fail as soon as any letter follows."""
    return any(_matches(pattern, whole[:cut] + letter) for letter in ("x", whole[cut]))
