"""Learns where the figures stand in the log lines of one shape, and how they are read.

A line's shape is its text with every digit made a 1. The patterns do not tell one digit from another, so they run once
for each shape. That gives where each figure's digits stand and what they are to be multiplied by.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import cycle
from math import isclose
from typing import NamedTuple

from stallwatch.probes.files.intake.terminal import ESCAPE
from stallwatch.probes.files.results.patterns import MAX_FIGURE_CHARS, Key, OwnPattern, figures_in, read_figure
from stallwatch.probes.files.results.quantities import DIGITS, GAP, Figure, Unreadable
from stallwatch.probes.files.results.series import Notation

_MAX_FIGURES = 32
MARKS_BUT_POINT = bytes(set(range(256)) - set(b"0123456789.eE+-\n"))
_NUMBER = re.compile(DIGITS)
# Here the digits after a figure do matter: `x10` and `1/2` would change its value.
_MAY_BE_ARITHMETIC = re.compile(rf"{GAP}(?:x ?\d\d|\d/\d\b)")

Kind = tuple[str, str, bool]
"""A `Key` that only tells whether there is a progress bar, since the bar's total is not in the shape."""


class _Notations(NamedTuple):
    """Holds the notations of one figure in a line. `0.250` has only one reading, and `1.250` has two."""

    usual: Notation
    of_zero: Notation | None
    """The notation if its first digit is 0. None if it is then unreadable, as 0,123,456 is."""


def kind_of(key: Key) -> Kind:
    return key[0], key[1], bool(key[2])


class Figures(NamedTuple):
    """Says how the figures of one kind in a line are read, wherever they stand."""

    notations: tuple[_Notations, ...] = ()
    unreadable: int = 0
    is_regular: bool = True
    """Each is one number times a factor, unlike `1m10s`."""
    numbers: bytes = b""
    bars: bytes = b""
    """These two have a 1 for each field of the line that is a figure's number, or its bar's total, and else a 0."""


@dataclass
class _Found:
    """Collects the figures of one kind while a shape is learned."""

    notations: list[_Notations] = field(default_factory=list)
    numbers: list[tuple[int, int]] = field(default_factory=list)
    bars: list[tuple[int, int]] = field(default_factory=list)
    """These two give the start and end, in bytes, of each figure's number and of its bar's total."""
    unreadable: int = 0
    is_regular: bool = True


@dataclass(eq=False)
class Layout:
    """Holds the figures of each kind in a line. Shapes that differ only in where these stand share one layout."""

    figures: dict[Kind, Figures]
    no_figures: Figures
    """Stands for any other kind."""


@dataclass(eq=False, slots=True)
class Shape:
    """Holds where the figures stand in lines that differ only in their digits."""

    layout: Layout
    format: str
    """The format with which `struct` cuts the fields out of a line."""


def _format(spans: Sequence[tuple[int, int]], line_bytes: int) -> str:
    """Returns the format with which `struct` takes these spans out of a line, and passes its newline."""
    parts, at = [], 0
    for start, end in spans:
        parts.append(f"{start - at}x{end - start}s")
        at = end
    return f"{''.join(parts)}{line_bytes + 1 - at}x"


_notation = lru_cache(maxsize=1024)(Notation)


def _number_at(line: str, at: int) -> str:
    number = _NUMBER.match(line[at : at + MAX_FIGURE_CHARS].lower())
    return number[0] if number and "1" in number[0] else ""


def number_in(digits: bytes) -> float:
    """Returns the number that is left without the marks among these digits. A single point stays."""
    bare = digits.translate(None, MARKS_BUT_POINT)
    return float(bare.replace(b".", b"") if bare.count(b".") > 1 else bare)


def _reread(key: Key, match: re.Match[str], own: OwnPattern | None, at: int, digits: str) -> Figure:
    """Returns the match's figure with other digits at an offset. Raises `Unreadable` if it then is none."""
    line = match.string[:at] + digits + match.string[at + len(digits) :]
    other = match.re.match(line, match.start())
    if not (other and (figure := read_figure(key, other, own))):
        raise Unreadable
    return figure


def _of_one(figure: Figure, digits: str, *, is_inverse: bool) -> Notation:
    """Returns the notation in which these digits are this figure. It is rounded, so that equal ones are shared."""
    number = number_in(digits.encode())
    scaled = figure.times(number if is_inverse else 1 / number)
    with_point, with_comma = (None if value is None else float(f"{value:.14g}") for value in scaled[:2])
    return _notation(Figure(with_point, with_comma, figure.unit, is_unsure=figure.is_unsure), is_inverse)


def _notations(key: Key, match: re.Match[str], own: OwnPattern | None, figure: Figure, at: int) -> _Notations | None:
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
                if mantissa[0] != "1" or mantissa.count("1") == 1:
                    return _Notations(usual, usual)
                padded = f"0{ones[1:]}"
                try:
                    of_zero = _reread(key, match, own, at, padded)
                except Unreadable:
                    return _Notations(usual, None)
                return _Notations(usual, _of_one(of_zero, padded, is_inverse=is_inverse))
    return None


def _byte_span(line: str, start: int, end: int) -> tuple[int, int]:
    return len(line[:start].encode()), len(line[:end].encode())


def _place_among_colours(found: _Found, coloured: str) -> None:
    """Moves the spans to where they stand in the line that still has its escape sequences."""
    escapes = [_byte_span(coloured, *escape.span()) for escape in ESCAPE.finditer(coloured)]

    def moved(offset: int) -> int:
        for start, end in escapes:
            offset += end - start if start <= offset else 0
        return offset

    for spans in (found.numbers, found.bars):
        found.is_regular &= all(moved(end - 1) - moved(start) == end - 1 - start for start, end in spans)
        spans[:] = [(moved(start), moved(end - 1) + 1) for start, end in spans]


class ShapeLearner:
    """Finds where the figures stand in lines of a shape. Shapes that write a figure alike share its trials."""

    def __init__(self, own: OwnPattern | None) -> None:
        self._own = own
        self._trials: dict[object, _Notations | None] = {}
        self._layouts: dict[object, Layout] = {}

    def learn(self, text: bytes) -> Shape | None:
        """Returns the shape with this text, which may have colours, or None if it has no figure."""
        coloured, by_kind = text.decode(), defaultdict[Kind, _Found](_Found)
        line = ESCAPE.sub("", coloured)
        for key, match in figures_in(line, self._own):
            if (found := by_kind[kind_of(key)]).is_regular:
                self._add(found, key, match, line)
        if not by_kind:
            return None
        for found in by_kind.values() if line != coloured else ():
            _place_among_colours(found, coloured)
        return self._shape(by_kind, len(text))

    def _shape(self, by_kind: dict[Kind, _Found], line_bytes: int) -> Shape:
        """Returns the shape whose fields are these figures' spans. Several patterns may have found the same one."""
        spans = sorted({span for its in by_kind.values() for span in (*its.numbers, *its.bars)})
        fields = [span for at, span in enumerate(spans) if all(other[1] <= span[0] for other in spans[:at])]
        figures = {}
        for kind, its in by_kind.items():
            numbers, bars = (bytes(span in some for span in fields) for some in (its.numbers, its.bars))
            is_regular = its.is_regular and (sum(numbers), sum(bars)) == (len(its.numbers), len(its.bars))
            figures[kind] = Figures(tuple(its.notations), its.unreadable, is_regular, numbers, bars)
        layout = Layout(figures, Figures(numbers=bytes(len(fields)), bars=bytes(len(fields))))
        return Shape(self._layouts.setdefault(tuple(figures.items()), layout), _format(fields, line_bytes))

    def _add(self, figures: _Found, key: Key, match: re.Match[str], line: str) -> None:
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
