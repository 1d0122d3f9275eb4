"""Streams bytes from a file, a pipe or a decompressor, and limits how much an input may unpack to."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import zstandard

from stallwatch.errors import reason
from stallwatch.text import size

CHUNK_BYTES = 1 << 20
# For a file as it is given, or a pipe. So much of a log takes about ten minutes.
MAX_INPUT_BYTES = 64 << 30
# For what one compressed file or archive unpacks to, with all that is nested in it.
MAX_UNPACKED_BYTES = 4 << 30
MAX_MEMBERS = 200_000
MAX_DEPTH = 6
# gzip's best ratio, on one repeated byte, is 1,030 to 1. No log comes near.
MAX_RATIO, RATIO_FROM_BYTES = 1000, 256 << 20
# `xz -9` needs 65 MiB. A header may ask for 4 GiB.
MAX_WINDOW_BYTES = 256 << 20
_PIECE_BYTES = 1 << 13
_XZ = b"\xfd7zXZ\0"
# A frame, or a skippable frame, with which pzstd begins.
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")

DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError, tarfile.TarError, zipfile.BadZipFile)


class Refused(Exception):
    """Raised when an input is past a limit. Nothing of that input is used."""


def check_size(size_bytes: int) -> None:
    if size_bytes > MAX_INPUT_BYTES:
        raise Refused(f"it is over {size(MAX_INPUT_BYTES)}, the limit for one file or pipe")


class ReadLimit:
    """Counts what one file unpacks to, with all that is nested in it, and raises `Refused` past a limit."""

    def __init__(self, packed_bytes: Callable[[], int] = int) -> None:
        """`packed_bytes` tells how much of the file it took to get this far."""
        self.members = self.declared_bytes = self.tree_bytes = self.zip_bytes = 0
        self._packed_bytes, self._unpacked = packed_bytes, Counter[int]()

    def count(self, depth: int, unpacked_bytes: int) -> None:
        """Counts unpacked bytes. Each layer of packing is summed by itself, so the bytes of a `.tar.gz` count once."""
        self._unpacked[depth] += unpacked_bytes
        if self._unpacked[depth] > MAX_UNPACKED_BYTES:
            raise Refused(f"it unpacks to more than {size(MAX_UNPACKED_BYTES)}")
        if self._unpacked[depth] > max(RATIO_FROM_BYTES, MAX_RATIO * self._packed_bytes()):
            raise Refused(f"it unpacks to more than {MAX_RATIO:,} times its size")

    def admit(self, members: int, declared_bytes: int = 0) -> None:
        """Counts an archive's members and the sizes that they declare, before they are read."""
        self.members += members
        self.declared_bytes += declared_bytes
        if self.members > MAX_MEMBERS:
            raise Refused(f"it has more than {MAX_MEMBERS:,} members")
        if self.declared_bytes > MAX_UNPACKED_BYTES:
            raise Refused(f"it unpacks to more than {size(MAX_UNPACKED_BYTES)}")


class Stream:
    """Buffers bytes so that they can be peeked at.

    Damage ends the stream early and is noted in `damage`, so that what came before is still read.
    """

    def __init__(self, pull: Callable[[int], bytes]) -> None:
        self._pull = pull
        self.count: Callable[[int], None] | None = None
        """It is called with the size of each chunk, and may raise `Refused`."""
        self._buffer, self._at, self._ended = b"", 0, False
        self.pulled = 0
        self.damage: str | None = None

    def _fill(self, wanted: int) -> None:
        chunks = [self._buffer[self._at :]]
        have = len(chunks[0])
        while have < wanted and not self._ended:
            try:
                chunk = self._pull(CHUNK_BYTES)
            except DAMAGE as error:
                cut = isinstance(error, EOFError) or "unexpected end" in str(error)
                chunk, self.damage = b"", "it is cut off" if cut else reason(error)
            chunks.append(chunk)
            have, self.pulled, self._ended = have + len(chunk), self.pulled + len(chunk), not chunk
            if self.count:
                self.count(len(chunk))
        self._buffer, self._at = b"".join(chunks), 0

    def peek(self, count: int) -> bytes:
        if len(self._buffer) - self._at < count and not self._ended:
            self._fill(count)
        return self._buffer[self._at : self._at + count]

    def read(self, count: int) -> bytes:
        data = self.peek(count)
        self._at += len(data)
        return data

    @property
    def position(self) -> int:
        return self.pulled - (len(self._buffer) - self._at)


class RawFile(io.RawIOBase):
    """Presents a `Stream` as a file, for `io.BufferedReader` and the libraries that parse from one."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._stream.position

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(min(len(buffer), CHUNK_BYTES))
        buffer[: len(data)] = data
        return len(data)


class _Lzma:
    """Decompresses xz and lzma with a limit on memory, which `lzma.LZMAFile` lacks."""

    def __init__(self, packed: Stream, head: bytes = b"") -> None:
        self._packed, self._unused = packed, head
        self._new = partial(lzma.LZMADecompressor, memlimit=MAX_WINDOW_BYTES)
        self._decoder = self._new()

    def read(self, count: int) -> bytes:
        while True:
            if self._decoder.eof:  # another stream may follow, after padding
                rest = (self._decoder.unused_data + self._packed.read(_PIECE_BYTES)).lstrip(b"\0")
                if not (rest and _XZ.startswith(rest[: len(_XZ)])):
                    return b""
                self._decoder, self._unused = self._new(), rest
            data, self._unused = self._unused, b""
            if self._decoder.needs_input and not (data := data or self._packed.read(_PIECE_BYTES)):
                raise EOFError
            if unpacked := self._decoder.decompress(data, count):
                return unpacked


def from_zip_lzma(stream: Stream, size_bytes: int | None) -> Stream:
    """Returns the unpacked bytes of a zip's LZMA entry.

    A zip has a header of its own before the same five bytes of settings as a `.lzma` file.
    """
    size_field = (-1 if size_bytes is None else min(size_bytes, MAX_UNPACKED_BYTES)).to_bytes(8, "little", signed=True)
    return Stream(_Lzma(stream, stream.read(9)[4:] + size_field).read)


def decompressed(stream: Stream) -> Stream | None:
    """Returns the unpacked stream, or None if it is not compressed with gzip, bzip2, xz or zstd."""
    head = stream.peek(6)
    source: Any = stream  # the libraries call only `read`, whatever their annotations ask for
    if head.startswith(b"\x1f\x8b"):
        return Stream(gzip.GzipFile(fileobj=source).read1)
    if head.startswith(b"BZh") and head[4:] == b"1A":
        return Stream(bz2.BZ2File(source).read1)
    if head == _XZ:
        return Stream(_Lzma(stream).read)
    if _ZSTD.match(head):
        return Stream(zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True).read1)
    return None
