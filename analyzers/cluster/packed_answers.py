"""Keeps a node's answer in a few kilobytes, so that those of thousands of nodes fit in memory.

Most of an answer is its figures for each CPU, device and rank. Those are kept compressed. What is compared between all
nodes is taken from them first.
"""

import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeVar

import msgspec
import zstandard
from msgspec.structs import astuple, replace

from stallwatch.analyzers.cluster.peers import Figures, figures_of
from stallwatch.schema.signals import Signals
from stallwatch.schema.verdicts import Answer

T = TypeVar("T")
_COMPRESSOR, _DECOMPRESSOR = zstandard.ZstdCompressor(level=1), zstandard.ZstdDecompressor()
_DECODER = msgspec.msgpack.Decoder(Signals)


class PackedAnswer(NamedTuple):
    """Holds one node's answer."""

    brief: Answer
    """Of the signals it has only `missing`, and the jobs without their ranks and steps."""
    figures: Figures
    coverage: int
    """How many of the signals are known. The cases that it rules out are no measure, as an idle node has few."""
    signals: bytes

    def unpacked(self) -> Answer:
        return replace(self.brief, signals=_DECODER.decode(_DECOMPRESSOR.decompress(self.signals)))


@lru_cache(maxsize=1024)
def _shared(value: T) -> T:
    """Returns an equal value that was seen before, since most nodes list the same cases."""
    return value


def _shared_texts(table: Mapping[str, str]) -> dict[str, str]:
    return {sys.intern(name): sys.intern(text) for name, text in table.items()}


def pack(answer: Answer) -> PackedAnswer:
    """Packs an answer, without the PCI tree, which no comparison uses. Raises `OverflowError` for a huge integer."""
    signals = replace(answer.signals, pci=None)
    jobs = signals.jobs and tuple(replace(job, ranks=(), details=(), steps=None, pause=None) for job in signals.jobs)
    brief = replace(
        answer,
        signals=Signals(jobs=jobs, missing=_shared_texts(signals.missing)),
        configuration=_shared_texts(answer.configuration),
        ruled_out=_shared(answer.ruled_out),
        not_applicable=_shared(answer.not_applicable),
        unchecked=_shared(answer.unchecked),
    )
    coverage = sum(value is not None for value in astuple(signals))
    # It is copied, since the compressor's own result takes as much memory as its input.
    compressed = bytes(memoryview(_COMPRESSOR.compress(msgspec.msgpack.encode(signals))))
    return PackedAnswer(brief, figures_of(signals), coverage, compressed)


class Unpacked(Mapping[str, Answer]):
    """Gives each node's whole answer. It is unpacked anew each time, which takes about 0.2 ms."""

    def __init__(self, packed: Mapping[str, PackedAnswer]) -> None:
        self._packed = packed

    def __getitem__(self, node: str) -> Answer:
        return self._packed[node].unpacked()

    def __contains__(self, node: object) -> bool:
        return node in self._packed

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed)

    def __len__(self) -> int:
        return len(self._packed)
