"""Cuts the figures out of many log lines at once, by their shapes. No Python code runs for each line."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, compress
from operator import attrgetter, getitem, itemgetter
from typing import cast

import msgspec

from stallwatch.probes.files.results.line_shapes import MARKS_BUT_POINT, Figures, Kind, Layout, Shape, number_in
from stallwatch.probes.files.results.series import Notation

_IS_ZERO = bytes(byte == ord("0") for byte in range(256))
_FLOATS = msgspec.json.Decoder(list[float])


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
    fields = struct.Struct("".join(map(attrgetter("format"), shapes))).unpack(data)
    layouts = list(map(attrgetter("layout"), shapes))
    distinct = dict.fromkeys(layouts)
    for kind in dict.fromkeys(kind for layout in distinct for kind in layout.figures):
        of_layout = {layout: layout.figures.get(kind, layout.no_figures) for layout in distinct}
        if not all(figures.is_regular for figures in of_layout.values()):
            yield kind, None
            continue
        texts = _chosen(fields, layouts, {layout: figures.numbers for layout, figures in of_layout.items()})
        bars = _chosen(fields, layouts, {layout: figures.bars for layout, figures in of_layout.items()})
        notations = _notation_of_each(texts, layouts, of_layout)
        unreadable = {layout: figures.unreadable for layout, figures in of_layout.items()}
        count = sum(map(unreadable.__getitem__, layouts)) if any(unreadable.values()) else 0
        yield kind, None if notations is None else Column(_numbers(texts), notations, bars, count)


def _chosen(fields: Sequence[bytes], layouts: Sequence[Layout], masks: dict[Layout, bytes]) -> Sequence[bytes]:
    """Returns those fields of many lines that the mask of each line's layout marks."""
    mask, *others = set(masks.values())
    if not others and sum(mask) <= 1:
        return fields[mask.index(1) :: len(mask)] if any(mask) else ()
    return list(compress(fields, b"".join(map(masks.__getitem__, layouts))))


def _notation_of_each(
    texts: Sequence[bytes], layouts: Sequence[Layout], of_layout: dict[Layout, Figures]
) -> list[Notation] | None:
    """Returns the notation of each number, given the layout of each line. Returns None if one is unreadable."""
    pairs = {layout: figures.notations for layout, figures in of_layout.items()}
    possible = {notation for some in pairs.values() for pair in some for notation in pair}
    if len(possible) == 1:
        notations = [*possible] * len(texts)
    else:
        are_zero = bytes(map(itemgetter(0), texts)).translate(_IS_ZERO)
        notations = list(map(getitem, chain.from_iterable(map(pairs.__getitem__, layouts)), are_zero))
    return None if None in possible and None in notations else cast(list[Notation], notations)


def _numbers(texts: Sequence[bytes]) -> list[float]:
    """Returns the number in each text, by the quickest parser that takes them all."""
    bare = b"\n".join(texts).translate(None, MARKS_BUT_POINT)
    with suppress(msgspec.DecodeError):  # JSON has no leading zeros
        return _FLOATS.decode(b"[%b]" % bare.replace(b"\n", b","))
    with suppress(ValueError):
        return list(map(float, bare.split()))
    return list(map(number_in, texts))
