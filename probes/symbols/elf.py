"""Reads the symbols of a 64-bit ELF file. It runs only in `elf_child.py` and `find_child.py`.

pyelftools takes seconds and hundreds of MiB for a library the size of libtorch, so the tables are kept packed here.
"""

import os
import struct
from array import array
from bisect import bisect_right
from collections.abc import Collection, Iterator
from typing import NamedTuple

MAX_TABLE_BYTES = 64 << 20
MAX_SEARCHED_BYTES, _SEARCH_BYTES = 1 << 30, 1 << 20
MAX_NAME_BYTES = 2048
MAX_OCCURRENCES = 64  # occurrences of one name in a string table
_SYMBOL = struct.Struct("<IBxHQQ")
_CHUNK_BYTES = 4096 * _SYMBOL.size
_SORTED_RANGES = 256
_LOAD, _EXECUTABLE = 1, 1
_SYMTAB, _DYNSYM = 2, 11
_FUNCTIONS = (2, 10)


class _Segment(NamedTuple):
    flags: int
    offset: int
    address: int
    size: int


class _Table(NamedTuple):
    offset: int
    size: int
    names_offset: int
    names_size: int


class Elf:
    """Looks up symbols and data in an open ELF file.

    For a malformed file it raises ValueError, IndexError, OverflowError, OSError or struct.error.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        head = os.pread(fd, 64, 0)
        if not head.startswith(b"\x7fELF\x02\x01"):
            raise ValueError("not a 64-bit little-endian ELF file")
        programs_at, sections_at, programs, sections = struct.unpack("<32xQQ8xH2xH2x", head)
        rows = struct.iter_unpack("<IIQQ8xQ16x", os.pread(fd, 56 * programs, programs_at))
        self._segments = [_Segment(*rest) for kind, *rest in rows if kind == _LOAD]
        heads = list(struct.iter_unpack("<4xI16xQQI20x", os.pread(fd, 64 * sections, sections_at)))
        self._tables = {
            kind: _Table(offset, min(size, MAX_TABLE_BYTES), *heads[link][1:3])
            for kind, offset, size, link in heads
            if kind in (_SYMTAB, _DYNSYM)
        }
        self._index: tuple[array[int], array[int], array[int]] | None = None

    @property
    def code_shift(self) -> int:
        """The difference between an address in the file's code and its offset in the file."""
        return next((one.address - one.offset for one in self._segments if one.flags & _EXECUTABLE), 0)

    @property
    def indexed_functions(self) -> int:
        return len(self._index[0]) if self._index else 0

    def read(self, address: int, size: int) -> bytes:
        """Returns the bytes at an address, as they are before the program starts."""
        for one in self._segments:
            if one.address <= address < one.address + one.size:
                return os.pread(self.fd, size, one.offset + address - one.address)
        return b""

    def defined(self, names: Collection[str]) -> dict[str, int]:
        """Returns the addresses of those of the named symbols that the file defines."""
        found: dict[str, int] = {}
        for table in filter(None, map(self._tables.get, (_DYNSYM, _SYMTAB))):
            text = os.pread(self.fd, min(table.names_size, MAX_TABLE_BYTES), table.names_offset)
            wanted = {at: name for name in names for at in _occurrences(text, name.encode() + b"\0")}
            symbols = self._symbols(table) if wanted else ()
            found |= {wanted[name]: address for name, _, section, address, _ in symbols if section and name in wanted}
            if found:
                break
        return found

    def function_offsets(self, names: Collection[str]) -> dict[str, int]:
        """Returns where in the file each of the named functions starts, as far as it defines them.

        A mangled C++ name is given by how it starts. The pieces that a compiler splits off, like `.cold`, do not match.
        """
        found: dict[str, int] = {}
        for table in filter(None, map(self._tables.get, (_DYNSYM, _SYMTAB))):
            wanted = self._find_names(table, [name for name in names if name not in found])
            for at, info, section, address, _ in self._symbols(table) if wanted else ():
                if at in wanted and section and info & 15 == _FUNCTIONS[0]:
                    code = (one for one in self._segments if one.flags & _EXECUTABLE)
                    if segment := next((one for one in code if 0 <= address - one.address < one.size), None):
                        found.setdefault(wanted[at], address - segment.address + segment.offset)
        return found

    def _find_names(self, table: _Table, names: Collection[str]) -> dict[int, str]:
        """Returns the offsets in a string table at which these names stand. It reads the table piece by piece."""
        found: dict[int, str] = {}
        for start in range(0, min(table.names_size, MAX_SEARCHED_BYTES), _SEARCH_BYTES) if names else ():
            text = os.pread(self.fd, _SEARCH_BYTES + MAX_NAME_BYTES, table.names_offset + start)
            for name in names:
                for at in _occurrences(text, name.encode() + (b"" if name.startswith("_Z") else b"\0")):
                    if at < _SEARCH_BYTES and b"." not in text[at : at + MAX_NAME_BYTES].partition(b"\0")[0]:
                        found[start + at] = name
        return found

    def function_at(self, offset: int) -> tuple[int, int, bytes]:
        """Returns the start offset, the end offset and the name of the function at an offset.

        Between functions it returns the bounds of the gap, with an empty name.
        """
        segment = next((one for one in self._segments if one.offset <= offset < one.offset + one.size), None)
        table = self._tables.get(_SYMTAB) or self._tables.get(_DYNSYM)
        if segment is None:
            return offset, offset + 1, b""
        if table is None:
            return segment.offset, segment.offset + segment.size, b""
        starts, sizes, names = self._index = self._index or self._functions(table)
        shift = segment.address - segment.offset
        at = bisect_right(starts, offset + shift) - 1
        start, end = (starts[at] - shift, starts[at] + sizes[at] - shift) if at >= 0 else (0, segment.offset)
        following = starts[at + 1] - shift if at + 1 < len(starts) else segment.offset + segment.size
        if offset >= end:
            return end, following, b""
        name = os.pread(self.fd, MAX_NAME_BYTES, table.names_offset + names[at]).partition(b"\0")[0]
        return start, min(end, following), name

    def _symbols(self, table: _Table) -> Iterator[tuple[int, int, int, int, int]]:
        for at in range(0, table.size, _CHUNK_BYTES):
            data = os.pread(self.fd, min(_CHUNK_BYTES, table.size - at), table.offset + at)
            yield from _SYMBOL.iter_unpack(data[: len(data) - len(data) % _SYMBOL.size])

    def _functions(self, table: _Table) -> "tuple[array[int], array[int], array[int]]":
        """Returns the addresses, sizes and name offsets of a table's functions, sorted by address."""
        # Sorting takes Python objects, several times the size of these arrays. So it is done range by range.
        range_bytes = max((one.address + one.size for one in self._segments), default=0) // _SORTED_RANGES + 1
        ranges = [array("Q") for _ in range(_SORTED_RANGES + 1)]
        for name, info, section, address, size in self._symbols(table):
            if info & 15 in _FUNCTIONS and section and size:
                ranges[min(address // range_bytes, _SORTED_RANGES)].extend((address, (size & 0xFFFFFFFF) << 32 | name))
        starts, sizes, names = array("Q"), array("I"), array("I")
        while ranges:
            pairs = ranges.pop(0)
            packed = sorted(address << 64 | rest for address, rest in zip(pairs[::2], pairs[1::2], strict=True))
            starts.extend(one >> 64 for one in packed)
            sizes.extend(one >> 32 & 0xFFFFFFFF for one in packed)
            names.extend(one & 0xFFFFFFFF for one in packed)
        return starts, sizes, names


def _occurrences(text: bytes, word: bytes) -> Iterator[int]:
    at = -1
    for _ in range(MAX_OCCURRENCES):
        if (at := text.find(word, at + 1)) < 0:
            break
        yield at
