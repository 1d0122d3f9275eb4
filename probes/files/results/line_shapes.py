"""Reads the figures of many log lines at once, by what one line of each shape shows.

A line's shape is its text with every digit made a 1. A log has millions of lines but few shapes, and the patterns do
not tell one digit from another. So they run once for each shape, which gives where each figure's digits stand and what
they are to be multiplied by. The rest takes no Python code for each line.
"""

import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, cycle
from math import isclose
from operator import attrgetter, itemgetter

from stallwatch.probes.files.results.patterns import MAX_FIGURE_CHARS, Key, OwnPattern, figures_in, read_figure
from stallwatch.probes.files.results.quantities import DIGITS, GAP, Figure, Unreadable
from stallwatch.probes.files.results.series import Notation

_MAX_FIGURES = 32
_DIGITS = b"0123456789"
AS_SHAPE = bytes.maketrans(_DIGITS, b"1" * 10)
_MARKS = bytes(set(range(256)) - set(_DIGITS + b"eE+-\n"))
_NUMBER = re.compile(DIGITS)
# Here the digits after a figure do matter: `x10` and `1/2` would change its value.
_MAY_BE_ARITHMETIC = re.compile(rf"{GAP}(?:x ?\d\d|\d/\d\b)")

Kind = tuple[str, str, bool]
"""A `Key` that only tells whether there is a progress bar, since the bar's total is not in the shape."""
_ByFirstByte = dict[int, Notation]
"""The notations of one figure in a line. `0.250` has only one reading, and `1.250` has two."""


def kind_of(key: Key) -> Kind:
    return key[0], key[1], bool(key[2])


@dataclass
class _Figures:
    """Holds the figures of one kind in a line of some shape."""

    notations: list[_ByFirstByte] = field(default_factory=list)
    numbers: list[tuple[int, int]] = field(default_factory=list)
    bars: list[tuple[int, int]] = field(default_factory=list)
    """These two give the start and end, in bytes, of each figure's number and of its bar's total."""
    unreadable: int = 0
    is_regular: bool = True
    """Each is one number times a factor, unlike `1m10s`."""
    number_format: str = ""
    bar_format: str = ""
    """These two are the formats with which `struct` takes the numbers, and the bars' totals, out of a line."""

    def with_formats(self, line_bytes: int) -> "_Figures":
        self.number_format, self.bar_format = _format(self.numbers, line_bytes), _format(self.bars, line_bytes)
        return self


def _format(spans: Sequence[tuple[int, int]], line_bytes: int) -> str:
    """Returns the format with which `struct` takes these spans out of a line, and passes its newline."""
    parts, at = [], 0
    for start, end in spans:
        parts.append(f"{start - at}x{end - start}s")
        at = end
    return f"{''.join(parts)}{line_bytes + 1 - at}x"


class Shape:
    """Holds where the figures stand in lines that differ only in their digits."""

    def __init__(self, line_bytes: int, figures: dict[Kind, _Figures]) -> None:
        self.figures = {kind: its.with_formats(line_bytes) for kind, its in figures.items()}
        self.no_figures = _Figures().with_formats(line_bytes)


_notation = lru_cache(maxsize=1024)(Notation)


def _number_at(line: str, at: int) -> str:
    number = _NUMBER.match(line[at : at + MAX_FIGURE_CHARS].lower())
    return number[0] if number and "1" in number[0] else ""


def _value(digits: str) -> float:
    return float(digits.encode().translate(None, _MARKS))


def _reread(key: Key, match: re.Match[str], own: OwnPattern | None, at: int, digits: str) -> Figure:
    """Returns the match's figure with other digits at an offset. Raises `Unreadable` if it then is none."""
    line = match.string[:at] + digits + match.string[at + len(digits) :]
    other = match.re.match(line, match.start())
    if not (other and (figure := read_figure(key, other, own))):
        raise Unreadable
    return figure


def _of_one(figure: Figure, digits: str, *, is_inverse: bool) -> Notation:
    """Returns the notation in which these digits are this figure. It is rounded, so that equal ones are shared."""
    scaled = figure.times(_value(digits) if is_inverse else 1 / _value(digits))
    with_point, with_comma = (None if value is None else float(f"{value:.14g}") for value in scaled[:2])
    return _notation(Figure(with_point, with_comma, figure.unit, is_unsure=figure.is_unsure), is_inverse)


def _notations(key: Key, match: re.Match[str], own: OwnPattern | None, figure: Figure, at: int) -> _ByFirstByte | None:
    """Returns the notations of a figure, if trials show that it depends only on the number at this offset."""
    ones = _number_at(match.string, at)
    mantissa, mark, exponent = ones.partition("e")
    others = cycle("2345678")
    varied = re.sub("1", lambda _: next(others), mantissa) + mark + exponent.replace("1", "2")
    with suppress(Unreadable, ValueError):
        trial = _reread(key, match, own, at, varied)
        for is_inverse in (False, True):
            usual, other = _of_one(figure, ones, is_inverse=is_inverse), _of_one(trial, varied, is_inverse=is_inverse)
            if all(isclose(a or 0, b or 0) for a, b in zip(usual.of_one[:2], other.of_one[:2], strict=True)):
                notations = dict.fromkeys(b"0123456789.", usual)
                if mantissa[0] == "1" and mantissa.count("1") > 1:
                    padded = f"0{ones[1:]}"
                    del notations[ord("0")]
                    with suppress(Unreadable):  # as 0,123,456 is
                        of_zero = _reread(key, match, own, at, padded)
                        notations[ord("0")] = _of_one(of_zero, padded, is_inverse=is_inverse)
                return notations
    return None


def _byte_span(line: str, start: int, end: int) -> tuple[int, int]:
    return len(line[:start].encode()), len(line[:end].encode())


class ShapeLearner:
    """Finds where the figures stand in lines of a shape. Shapes that write a figure alike share its trials."""

    def __init__(self, own: OwnPattern | None) -> None:
        self._own = own
        self._trials: dict[object, _ByFirstByte | None] = {}

    def learn(self, text: bytes) -> Shape | None:
        """Returns the shape with this text, or None if it has no figure."""
        line, by_kind = text.decode(), dict[Kind, _Figures]()
        for key, match in figures_in(line, self._own):
            if (figures := by_kind.setdefault(kind_of(key), _Figures())).is_regular:
                self._add(figures, key, match, line)
        return Shape(len(text), by_kind) if by_kind else None

    def _add(self, figures: _Figures, key: Key, match: re.Match[str], line: str) -> None:
        """Notes where a figure of the line stands and how it is read, or else that these figures are not regular."""
        try:
            figure = read_figure(key, match, self._own)
        except Unreadable:
            figures.unreadable += 1
            figures.is_regular &= not key[2]  # its series is not known
            return
        if not figure:
            return
        start = match.end(1) - len(match[1].lstrip()) if self._own else match.start("figure")
        after_counter = line.find(" ", start) + 1  # as in `step 5 900 tokens/s`
        is_plain = len(match.string) == len(line) and not _MAY_BE_ARITHMETIC.match(figure.rest)
        for at in (start, after_counter) if is_plain and len(figures.numbers) < _MAX_FIGURES else ():
            if not (number := _number_at(line, at)):
                continue
            alike = key, figure._replace(rest=""), at - start, line[max(0, start - 16) : at + len(number) + 16]
            if alike not in self._trials:
                self._trials[alike] = _notations(key, match, self._own, figure, at)
            if notations := self._trials[alike]:
                span = _byte_span(line, at, at + len(number))
                figures.is_regular &= not figures.numbers or figures.numbers[-1][1] <= span[0]
                figures.notations.append(notations)
                figures.numbers.append(span)
                figures.bars += [_byte_span(line, *match.span("bar"))] if key[2] else []
                return
        figures.is_regular = False


@dataclass
class Column:
    """Holds the figures of one kind in many lines, in their order."""

    numbers: list[float]
    notations: list[Notation]
    bars: Sequence[bytes]
    """The total of each figure's progress bar, if the kind has one."""
    unreadable: int


def columns_of(data: bytes, shapes: Sequence[Shape]) -> Iterator[tuple[Kind, Column | None]]:
    """Yields each kind of figure in these lines, which have these shapes. A kind with no column is not regular."""
    distinct = dict.fromkeys(shapes)
    for kind in dict.fromkeys(chain.from_iterable(map(attrgetter("figures"), distinct))):
        of_shape = {shape: shape.figures.get(kind, shape.no_figures) for shape in distinct}
        if not all(map(attrgetter("is_regular"), of_shape.values())):
            yield kind, None
            continue
        of_lines = list(map(of_shape.__getitem__, shapes))
        has_unreadable = any(map(attrgetter("unreadable"), of_shape.values()))
        unreadable = sum(map(attrgetter("unreadable"), of_lines)) if has_unreadable else 0
        yield kind, _column(data, of_lines, unreadable, has_bars=kind[2])


def _column(data: bytes, of_lines: Sequence[_Figures], unreadable: int, *, has_bars: bool) -> Column | None:
    def fields(format_name: str) -> tuple[bytes, ...]:
        return struct.Struct("".join(map(attrgetter(format_name), of_lines))).unpack(data)

    texts, by_first_byte = fields("number_format"), chain.from_iterable(map(attrgetter("notations"), of_lines))
    try:
        notations = list(map(dict.__getitem__, by_first_byte, map(itemgetter(0), texts)))
    except KeyError:
        return None
    numbers = list(map(float, b"\n".join(texts).translate(None, _MARKS).split()))
    return Column(numbers, notations, fields("bar_format") if has_bars else (), unreadable)
