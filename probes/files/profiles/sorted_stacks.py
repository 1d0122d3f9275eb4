"""Sums the weights of folded stacks in bounded memory, by sorting those that do not fit into a temporary file."""

import heapq
import marshal
import os
import sys
import tempfile
import weakref
from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView
from functools import cached_property
from itertools import chain
from typing import IO

import zstandard

from stallwatch.errors import reason
from stallwatch.probes.files.intake.streams import Refused
from stallwatch.text import size

MAX_CHARS, MAX_STACKS = 1 << 30, 20_000_000
MEMORY_BYTES = 48 << 20
PAGES_PER_RUN = 256
# What a stack takes beside its text: its entry in a dict, and its weight.
_ENTRY_BYTES = 80

Weighted = tuple[str, int]


class SortedStacks(Mapping[str, int]):
    """Maps folded stacks to their summed weights, and iterates in the order of the stacks' text.

    When its memory is full, it writes the stacks out as one sorted run of compressed pages. Iterating merges the runs,
    with one page of each in memory. To look up a stack or to count them takes such a pass too.
    """

    def __init__(self) -> None:
        self._recent: dict[str, int] = {}
        self._recent_bytes = self._written_chars = self._written_stacks = 0
        self._runs: list[list[tuple[int, int]]] = []
        """The offset and the length of each page of each run."""
        self.total = 0

    def add(self, stacks: Iterable[Weighted]) -> None:
        """Adds positive weights to their stacks. Raises `Refused` past a limit, or if the file cannot be written."""
        recent = self._recent
        for stack, weight in stacks:
            self.total += weight
            if stack in recent:
                recent[stack] += weight
                continue
            recent[stack] = weight
            self._recent_bytes += sys.getsizeof(stack) + _ENTRY_BYTES
            if self._recent_bytes > MEMORY_BYTES:
                self._write_run()

    def finish(self) -> None:
        """Frees the memory of a profile that has outgrown it, so that a second one can be read beside it."""
        if self._runs and self._recent_bytes > MEMORY_BYTES // 4:
            self._write_run()

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _write_run(self) -> None:
        recent = self._recent
        self._written_chars += sum(map(len, recent))
        self._written_stacks += len(recent)
        if self._written_chars > MAX_CHARS or self._written_stacks > MAX_STACKS:
            raise Refused(f"it has over {MAX_STACKS:,} distinct stacks or {size(MAX_CHARS)} of them; record less")
        stacks, pages, compress = sorted(recent), [], zstandard.ZstdCompressor(level=1).compress
        per_page = len(stacks) // PAGES_PER_RUN + 1
        try:
            for start in range(0, len(stacks), per_page):
                page = stacks[start : start + per_page]
                packed = compress(marshal.dumps((page, [recent[stack] for stack in page]), 2))
                pages.append((self._file.tell(), self._file.write(packed)))
            self._file.flush()
        except OSError as error:
            raise Refused(f"its stacks cannot be sorted in a temporary file: {reason(error)}; set TMPDIR") from None
        self._runs.append(pages)
        recent.clear()
        self._recent_bytes = 0

    def _merged(self) -> Iterator[Weighted]:
        decompress = zstandard.ZstdDecompressor().decompress

        def read(page: tuple[int, int]) -> Iterator[Weighted]:
            offset, length = page
            return zip(*marshal.loads(decompress(os.pread(self._file.fileno(), length, offset))), strict=True)

        runs = (chain.from_iterable(map(read, pages)) for pages in self._runs)
        last, summed = "", 0
        for stack, weight in heapq.merge(*runs, sorted(self._recent.items())):
            if stack != last and summed:
                yield last, summed
                summed = 0
            last, summed = stack, summed + weight
        if summed:
            yield last, summed

    def items(self) -> ItemsView[str, int]:
        return _Items(self)

    def values(self) -> ValuesView[int]:
        return _Values(self)

    def __iter__(self) -> Iterator[str]:
        return (stack for stack, _ in self._merged())

    def __getitem__(self, wanted: str) -> int:
        for stack, weight in self._merged():
            if stack == wanted:
                return weight
        raise KeyError(wanted)

    def __len__(self) -> int:
        return sum(1 for _ in self._merged())

    def __bool__(self) -> bool:
        return self.total > 0


class _Items(ItemsView[str, int]):
    """Iterates in one pass, where the base class would look up each stack."""

    _mapping: SortedStacks

    def __iter__(self) -> Iterator[Weighted]:
        return self._mapping._merged()


class _Values(ValuesView[int]):
    """Iterates in one pass, where the base class would look up each stack."""

    _mapping: SortedStacks

    def __iter__(self) -> Iterator[int]:
        return (weight for _, weight in self._mapping.items())


def in_order(folded: Mapping[str, int]) -> Iterable[Weighted]:
    """Returns the stacks and weights of any profile in the order of the stacks' text."""
    return folded.items() if isinstance(folded, SortedStacks) else sorted(folded.items())


def total_weight(folded: Mapping[str, int]) -> int:
    return folded.total if isinstance(folded, SortedStacks) else sum(folded.values())
