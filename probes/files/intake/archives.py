"""Yields the members of tar and zip archives, one after another. Nothing is written to disk."""

import copy
import io
import stat
import struct
import tarfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from stallwatch.errors import reason
from stallwatch.probes.files.intake.streams import DAMAGE, ReadLimit, Refused, Stream, decompressed, from_zip_lzma
from stallwatch.text import size

# A zip has its index at the end, so one in a stream that cannot seek is held in memory.
MAX_HELD_BYTES = 256 << 20
MAX_HEADER_BYTES = 1 << 20
MAX_LINK_BYTES = 4096
_HAS_END_MARK = 2
_ZIP_DAMAGE = (*DAMAGE, RuntimeError, ValueError, OverflowError, struct.error)


class Member(NamedTuple):
    """Holds one entry of an archive, or the reason why it cannot be read."""

    name: str
    content: Stream | str | None
    """A file's bytes, a link's target, or None for a folder."""
    problem: str | None = None


def is_tar(stream: Stream) -> bool:
    head = stream.peek(512)
    try:
        return head[257:262] == b"ustar" or bool(tarfile.TarInfo.frombuf(head, "utf-8", "replace"))
    except tarfile.TarError:
        return False


def is_zip(stream: Stream) -> bool:
    return stream.peek(4) in (b"PK\x03\x04", b"PK\x05\x06")


class _TarSource:
    """Limits the size of a tar header.

    tarfile holds a member's long name, extended header and map of holes in memory, whatever size they claim.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.header_at: int | None = 0

    def read(self, count: int) -> bytes:
        if self.header_at is not None and self._stream.position > self.header_at + MAX_HEADER_BYTES:
            raise Refused(f"a header in it is over {size(MAX_HEADER_BYTES)}")
        return self._stream.read(count)


class _ZipSource:
    """Limits the size of a zip's index.

    zipfile reads the index at once, and makes an object of each entry, however many the zip claims.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.in_index = file, True
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, count: int = -1) -> bytes:
        if self.in_index and count > MAX_HELD_BYTES:
            raise Refused(f"its index is over {size(MAX_HELD_BYTES)}")
        data = self._file.read(count)
        if self.in_index:
            ReadLimit().admit(data.count(b"PK\1\2"))
        return data


def tar_members(stream: Stream, limit: ReadLimit) -> Iterator[Member]:
    """Yields the files, folders and symbolic links of a tar. Damage ends it, and is noted on the stream."""
    source: Any = _TarSource(stream)
    try:
        with tarfile.open(fileobj=source, mode="r|", errors="replace") as archive:
            while header := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
                limit.admit(1, max(0, header.size))
                source.header_at = None
                if header.isfile() and (file := archive.extractfile(header)):
                    yield Member(header.name, Stream(file.read))
                elif header.isdir() or header.issym():
                    yield Member(header.name, header.linkname if header.issym() else None)
                source.header_at = archive.offset
    except (*DAMAGE, ValueError, IndexError, OverflowError, RecursionError) as error:
        stream.damage = stream.damage or ("it is cut off" if "unexpected end" in str(error) else reason(error))


def zip_members(stream: Stream, limit: ReadLimit, file: IO[bytes] | None) -> Iterator[Member]:
    """Yields the entries of a zip. It is read into memory unless `file` is the same zip and can seek."""
    held = b""
    if file is None or not file.seekable():
        file = io.BytesIO(held := stream.read(MAX_HELD_BYTES - limit.zip_bytes))
        if stream.peek(1):
            raise Refused(f"a zip over {size(MAX_HELD_BYTES)} has to be given as a file of its own")
    source: Any = _ZipSource(file)
    try:
        archive = zipfile.ZipFile(source)
    except _ZIP_DAMAGE:
        stream.damage = "the zip's index is missing or damaged"
        return
    source.in_index = False
    limit.zip_bytes += len(held)
    with archive:
        limit.admit(len(archive.infolist()), sum(entry.file_size for entry in archive.infolist()))
        for entry in archive.infolist():
            if entry.filename.endswith("/"):
                yield Member(entry.filename, None)
                continue
            try:
                content = _unzipped(archive, entry)
            except _ZIP_DAMAGE as error:
                yield Member(entry.filename, None, "it is encrypted" if entry.flag_bits & 1 else reason(error))
                continue
            is_link = stat.S_ISLNK(entry.external_attr >> 16)
            yield Member(entry.filename, content.read(MAX_LINK_BYTES).decode(errors="replace") if is_link else content)
    limit.zip_bytes -= len(held)


def _unzipped(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Stream:
    """Returns the unpacked bytes of an entry.

    zipfile bounds what one read gives only for deflate, so entries packed in other ways are unpacked here.
    """
    opened: Any
    if entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        opened = archive.open(entry)
        return Stream(opened.read1)
    as_stored = copy.copy(entry)
    as_stored.compress_type, as_stored.file_size = zipfile.ZIP_STORED, entry.compress_size
    del as_stored.CRC  # it is of the unpacked bytes
    opened = archive.open(as_stored)
    packed = Stream(opened.read1)
    if entry.compress_type == zipfile.ZIP_LZMA:
        return from_zip_lzma(packed, None if entry.flag_bits & _HAS_END_MARK else entry.file_size)
    if content := decompressed(packed):
        return content
    raise NotImplementedError("its method of compression is not read; unpack it first")
