"""Decodes CPython's `co_linetable`, which tells the source line of each instruction of a function.

CPython describes the formats in `Objects/lnotab_notes.txt` (3.10) and `InternalDocs/code_objects.md` (from 3.11).
A table comes from a job's memory, so it may be cut short or hold anything.
"""

import re
import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterator

_NO_LINE_310 = -128
_FIRST_ONE_LINE_FORM, _NO_COLUMNS_FORM, _NO_LINE_FORM = 10, 13, 15
# Only the first byte of an entry has its top bit set. The group is the varint, if any, that follows that byte.
_ENTRY = re.compile(rb"([\x80-\xff])([\x40-\x7f]{0,4}[\x00-\x3f])?")
_MAX_LINE = 2**31 - 1

_Ranges = Iterator[tuple[int, int | None]]
"""Each range's number of instructions, and its distance in lines from the last range that has a line."""


def _ranges_310(table: bytes) -> _Ranges:
    for size, step in struct.iter_unpack("Bb", table[: len(table) & ~1]):
        yield size // 2, None if step == _NO_LINE_310 else step


def _ranges_with_columns(table: bytes) -> _Ranges:
    for (head,), varint in _ENTRY.findall(table):
        form, instructions = head >> 3 & 15, (head & 7) + 1
        if form == _NO_LINE_FORM:
            yield instructions, None
        elif form < _NO_COLUMNS_FORM:
            yield instructions, max(0, form - _FIRST_ONE_LINE_FORM)
        elif varint:
            value = sum((byte & 63) << 6 * at for at, byte in enumerate(varint))
            yield instructions, -(value >> 1) if value & 1 else value >> 1
        else:
            return


class LineTable:
    """Gives the line of each instruction of one function. Instructions are counted in code units of two bytes."""

    def __init__(self, table: bytes, first_line: int, has_columns: bool) -> None:
        """`has_columns` tells the format of 3.11 and later from that of 3.10."""
        self._ends, self._lines = array("I"), array("I")
        end, line = 0, first_line
        for instructions, step in _ranges_with_columns(table) if has_columns else _ranges_310(table):
            end, line = end + instructions, line + (step or 0)
            known = line if step is not None and 0 < line <= _MAX_LINE else 0
            if self._lines and self._lines[-1] == known:
                self._ends[-1] = end
            else:
                self._ends.append(end)
                self._lines.append(known)

    def line_of(self, instruction: int) -> int | None:
        """Returns None for an instruction that has no line, or that lies beyond the table."""
        at = bisect_right(self._ends, instruction)
        return (self._lines[at] or None) if at < len(self._lines) else None
