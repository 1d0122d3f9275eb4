"""Reads step times and throughput from a training log, and gives a `Measure` of each."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import accumulate, compress, repeat
from operator import not_
from typing import ClassVar

from ahocorasick_rs import BytesAhoCorasick

from stallwatch.probes.files.intake.shapes import ShapedBlock, shapes_of, without_escapes
from stallwatch.probes.files.intake.streams import Refused
from stallwatch.probes.files.reader import Block, Reader
from stallwatch.probes.files.results.columns import Column, columns_of
from stallwatch.probes.files.results.line_shapes import Kind, Shape, ShapeLearner, kind_of
from stallwatch.probes.files.results.patterns import NAMES, WORDS, Key, OwnPattern, figures_in, read_figure, text_around
from stallwatch.probes.files.results.quantities import Unreadable
from stallwatch.probes.files.results.reading import Results
from stallwatch.probes.files.results.series import Series
from stallwatch.schema.acceptance import Measure
from stallwatch.text import size

MAX_SERIES = 64
MAX_LINE_CHARS = 8 << 20
_MAX_SHAPE_BYTES = 8 << 20
# The first lines are read one by one. They begin the series, and a short log is not worth learning its shapes.
_FIRST_LINES = 200
_WORDS = BytesAhoCorasick([word.encode() for word in WORDS])
_COUNT = r"[ .:=\"']{1,60}(\d{1,3}(?:[,_]\d{3}){1,2}|\d{1,9})(k?)\b"
# The settings that make two runs comparable. Each pattern begins with its word, which makes the search quick.
_SETTINGS = {
    "ranks": re.compile(rf"world(?<![a-z_]world)[ _]size\b{_COUNT}".encode()),
    "global batch size": re.compile(rf"global(?<![a-z_]global)[ _]batch[ _]size\b{_COUNT}".encode()),
    "sequence length": re.compile(rf"seq(?<![a-z_]seq)(?:uence)?[ _]len(?:gth)?\b{_COUNT}".encode()),
}


def _cite(match: re.Match[str], numbers: Sequence[int]) -> str:
    """Returns the number of a match's line, given those of its text, and the words around it."""
    row = match.string.count("\n", 0, match.end())
    return f"line {numbers[min(row, len(numbers) - 1)]}, '{text_around(match.string, match.end())}'"


def _rows_with_words(text: bytes) -> set[int]:
    """Returns the indexes of the rows that hold one of `WORDS`. One search is far quicker than one for each row."""
    starts = [start for _, start, _ in _WORDS.find_matches_as_indexes(text)]
    return set(accumulate(map(text.count, repeat(b"\n"), [0, *starts], starts)))


def _tells_digits_apart(pattern: re.Pattern[str]) -> bool:
    return bool(re.search(r"\d|\(\?P=", re.sub(r"\{\d*,?\d*\}|0-9", "", pattern.pattern)))


class TrainingLog(Reader):
    """Collects a series of figures for each pattern that matches, and reports the likeliest time and throughput."""

    kind = "training log"
    splits_redraws = reads_shapes = True
    own: ClassVar[OwnPattern | None] = None

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._series: dict[Key, Series] = {}
        self._settings: dict[str, str] = {}
        self._crashed = self._has_begun = False
        self._learner = ShapeLearner(self.own)
        self._shapes: dict[bytes, Shape | None] = {}
        self._seen_once: set[int] = set()
        """The hashes of the shapes that have been seen, but not learned."""
        self._shape_bytes = 0
        self._unended, self._unended_number = "", 0
        """The start of a line that goes on in the next block, and its number."""

    def wants(self, block: Block) -> bool:
        return True

    def feed(self, block: Block) -> None:
        raw = block.raw_text
        self._crashed |= "Traceback (most recent call last)" in raw and "Exception ignored" not in raw
        if isinstance(block, ShapedBlock) and self._has_begun and not self._unended:
            if not self._read_by_shape(block.data, block.shapes, lambda: block.text, block.numbers):
                self._read_singly(block.text, block.numbers)
            return
        end = block.text.rfind("\n") + 1
        if end:
            self._read(self._unended + block.text[:end], block.numbers)
        self._unended = block.text[end:] if end else self._unended + block.text
        self._unended_number = block.numbers[-1]
        if len(self._unended) > MAX_LINE_CHARS:
            raise Refused(
                f"line {block.numbers[-1]:,} is over {size(MAX_LINE_CHARS)}, the limit for a line of a result"
            )

    def _read(self, text: str, numbers: Sequence[int]) -> None:
        """Reads whole lines, which have these numbers."""
        if not self._has_begun:
            self._has_begun, rows = True, text.split("\n", _FIRST_LINES)
            rest = rows[-1] if len(rows) > _FIRST_LINES and not self._spans_lines(text, rows[:-1]) else ""
            self._note_settings(text.encode())
            self._read_singly(text[: len(text) - len(rest)], numbers)
            text, numbers = rest, numbers[_FIRST_LINES:]
        data = text.replace("\x1b", "\x1a").encode()  # an escape that cleaning has left is no colour
        if text and not self._read_by_shape(data, shapes_of(data), lambda: text, numbers):
            self._read_singly(text, numbers)

    def _spans_lines(self, text: str, rows: Sequence[str]) -> bool:
        """Returns whether the user's pattern finds other figures in these first rows than in each by itself."""
        if not self.own:
            return False
        singly = [figure for row in rows for figure in self.own[0].findall(row)]
        return singly != self.own[0].findall(text, 0, sum(map(len, rows)) + len(rows))

    def _note_settings(self, data: bytes, new_shapes: bytes = b"") -> None:
        """Notes the settings that the lines state. Their `new_shapes`, in lower case, are searched first."""
        wanted = (pattern for name, pattern in _SETTINGS.items() if name not in self._settings)
        if new_shapes and not any(pattern.search(new_shapes) for pattern in wanted):
            return
        data = without_escapes(data).lower()
        for name, pattern in _SETTINGS.items():
            if name not in self._settings and (match := pattern.search(data)):
                self._settings[name] = (match[1].translate(None, b",_") + match[2]).decode()

    def _series_of(self, key: Key) -> Series | None:
        if key not in self._series and len(self._series) < MAX_SERIES:
            self._series[key] = Series(is_time="time" in key[0])
        return self._series.get(key)

    def _read_singly(self, text: str, numbers: Sequence[int], only: Collection[Kind | Key] | None = None) -> None:
        """Reads each figure by itself, which is many times slower than by its line's shape."""
        for key, match in figures_in(text, self.own):
            is_wanted = only is None or key in only or kind_of(key) in only
            if is_wanted and (series := self._series_of(key)) is not None:
                cite = partial(_cite, match, numbers)
                try:
                    if figure := read_figure(key, match, self.own):
                        series.add(figure, cite)
                except Unreadable as error:
                    series.add_unreadable(error, cite)

    def _learn(self, unknown: Sequence[bytes], in_lower_case: bytes, lines: int) -> bool:
        """Learns these shapes of so many lines. Returns False if most are new, as they may never come again."""
        new = unknown if self.own else [unknown[row] for row in _rows_with_words(in_lower_case)]
        first_seen = set(map(hash, new)) - self._seen_once
        if 2 * len(first_seen) > lines:
            self._seen_once |= first_seen
            self._shape_bytes += 64 * len(first_seen)
            return False
        self._shapes |= {text: self._learner.learn(text) for text in new}
        self._shape_bytes += sum(len(text) + 200 for text in new)
        return True

    def _read_by_shape(
        self, data: bytes, texts: Sequence[bytes], clean_text: Callable[[], str], numbers: Sequence[int]
    ) -> bool:
        """Reads lines whose shapes have these `texts`. Returns False, and adds no figure, if that cannot be done."""
        if self._shape_bytes > _MAX_SHAPE_BYTES:
            self._learner, self._shapes, self._seen_once, self._shape_bytes = ShapeLearner(self.own), {}, set(), 0
        of_rows = list(map(self._shapes.get, texts))
        unknown = [] if all(of_rows) else list(set(compress(texts, map(not_, of_rows))).difference(self._shapes))
        in_lower_case = without_escapes(b"\n".join(unknown)).lower()
        if in_lower_case:
            self._note_settings(data, in_lower_case)
        if (self.own and _tells_digits_apart(self.own[0])) or not self._learn(unknown, in_lower_case, len(texts)):
            return False
        if unknown:
            of_rows = list(map(self._shapes.get, texts))
        shapes = list(filter(None, of_rows))
        if len(shapes) < len(of_rows):
            data = b"\n".join([*compress(data.split(b"\n"), of_rows), b""])
        columns = dict(columns_of(data, shapes))
        found = sum(len(column.numbers) + column.unreadable for column in columns.values() if column)
        if self.own and found != len(self.own[0].findall(clean_text())):
            return False
        left: list[Kind | Key] = [kind for kind, column in columns.items() if not column]
        left += [key for kind, column in columns.items() if column for key in self._add_column(kind, column)]
        if left:
            kinds = {one[:2] for one in left}
            wanted = {shape for shape in set(shapes) if any(kind[:2] in kinds for kind in shape.layout.figures)}
            are_wanted = list(map(wanted.__contains__, of_rows))
            rows = "\n".join(compress(clean_text().split("\n"), are_wanted))
            self._read_singly(rows, list(compress(numbers, are_wanted)), left)
        return True

    def _add_column(self, kind: Kind, column: Column) -> list[Key]:
        """Adds a column's figures to their series. Returns those series whose figures must be read singly."""
        left, bars = [], dict.fromkeys(column.bars) if kind[2] else {b"": None}
        for bar in bars:
            key, numbers, notations = (kind[0], kind[1], bar.decode()), column.numbers, column.notations
            if (series := self._series_of(key)) is None:
                continue
            if len(bars) > 1:
                are_its = list(map(bar.__eq__, column.bars))
                numbers, notations = list(compress(numbers, are_its)), list(compress(notations, are_its))
            if not series.add_many(numbers, notations, column.unreadable):
                left.append(key)
        return left

    def _best_key(self, is_time: bool) -> Key | None:
        """Returns the series of the first pattern that has at least 5% as many figures as the longest series."""
        sizes = {key: len(series) for key, series in self._series.items() if series and ("time" in key[0]) == is_time}
        fair = [key for key, count in sizes.items() if 20 * count >= max(sizes.values())]
        return min(fair, key=lambda key: (NAMES.index(key[0]), -sizes[key]), default=None)

    def _measure(self, key: Key) -> Measure:
        series, is_time = self._series[key], "time" in key[0]
        times = series.times()
        return Measure(
            kind="training",
            name="step time" if is_time else "throughput",
            unit=key[1],
            is_time=is_time,
            shape=self._settings | ({"unit": series.unit} if series.unit else {}),
            values=(times.steady() if is_time else len(times) / (len(times) + series.zeros) / times.steady(),),
            seconds=times.total if is_time else 0.0,
            scale=series.scale if self.own else None,
        )

    def finish(self) -> Results | None:
        """Returns the step time and the throughput, but not one that has far fewer figures than the other."""
        self._note_settings(self._unended.encode())
        self._read_singly(self._unended, [self._unended_number])
        keys = [key for is_time in (True, False) if (key := self._best_key(is_time))]
        if not keys:
            return None
        most = max(len(self._series[key]) for key in keys)
        failures = ["the run crashed: its log has a traceback"] if self._crashed else []
        results = Results({"steps": most}, failures=failures)
        try:
            results.measures = [self._measure(key) for key in keys if 20 * len(self._series[key]) >= most]
        except Unreadable as error:
            hint = "" if self.own else "; --pattern or --time-pattern can name the figure"
            results.unreadable = f"{error}{hint}"
        return results


def with_pattern(pattern: re.Pattern[str], is_time: bool) -> type[TrainingLog]:
    """Returns a reader that takes its figures from the first group of the user's pattern.

    It is a subclass, since the intake takes classes, and makes a reader of each for every file.
    """
    return type("UserPatternLog", (TrainingLog,), {"own": (pattern, is_time)})
