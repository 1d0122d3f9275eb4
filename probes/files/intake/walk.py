"""Walks the given paths, into folders and archives, and yields each file that was read, tree and recording."""

import io
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO

from stallwatch.errors import reason
from stallwatch.probes.files.intake import archives, streams, text
from stallwatch.probes.files.intake.memory_tree import MemoryTree, is_of_a_tree, tree_start
from stallwatch.probes.files.intake.streams import RawFile, ReadLimit, Refused, Stream, check_size
from stallwatch.probes.files.reader import HEAD_BYTES, BaseReader, ByteReader, Reading
from stallwatch.probes.host import MAX_FILE_BYTES, Tree
from stallwatch.schema.verdicts import Skipped
from stallwatch.text import size

STANDARD_INPUT = "standard input"
MAX_TREE_BYTES = 256 << 20
REFUSED = "refused: "
UNKNOWN = "it is of no kind that stallwatch reads"


@dataclass(frozen=True)
class FilePart:
    """Holds what the readers found in one file. A file with the lines of several hosts gives one for each."""

    name: str
    place: str
    """The folder or archive that it lies in. What lies together is taken to be of one node."""
    readings: list[tuple[type[BaseReader], Reading]]
    host: str | None = None
    """The host or set of hosts that its lines name."""
    label: str | None = None
    """The rank, pod or file that its lines are marked with, where the file has several."""
    is_wrapped: bool = False
    """Its lines are wrapped, and could not all be put together again."""
    is_host_presumed: bool = False
    """Only the files beside it say which host it is from."""

    @property
    def readers(self) -> list[type[BaseReader]]:
        return [reader for reader, _ in self.readings]


@dataclass(frozen=True)
class CopiedTree:
    """Points to a copy of `/proc` and `/sys`, on which the probes can run."""

    name: str
    tree: Tree


@dataclass(frozen=True)
class Recording:
    """Points to a history or recording, which is left for the caller to open."""

    name: str


Found = FilePart | CopiedTree | Recording | Skipped


Readers = Sequence[type[BaseReader]]


def walk(paths: Sequence[str], readers: Readers) -> Iterator[Found]:
    """Yields what lies under the paths, and a `Skipped` for all that cannot be used. `-` is standard input."""
    seen: set[tuple[int, int]] = set()
    for path in dict.fromkeys(paths):
        try:
            if path == "-":
                found = list(_read_opened(STANDARD_INPUT, "", sys.stdin.buffer, readers, is_file=False))
            else:
                found = list(
                    _read_folder(path, seen, readers) if os.path.isdir(path) else _read_file(path, "", readers)
                )
        except Refused as why:
            found = [Skipped(STANDARD_INPUT if path == "-" else path, f"{REFUSED}{why}")]
        for one in found or [Skipped(path, "it holds no files")]:
            yield Skipped(_as_text(one.path), one.reason) if isinstance(one, Skipped) else one


def _as_text(path: str) -> str:
    """Returns the path with the bytes that are not UTF-8 escaped, since JSON cannot hold them."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _read_file(path: str, place: str, readers: Readers) -> Iterator[Found]:
    try:
        with open(path, "rb") as file:
            yield from list(
                _read_opened(path, place, file, readers, is_file=stat.S_ISREG(os.fstat(file.fileno()).st_mode))
            )
    except OSError as error:
        yield Skipped(path, reason(error))
    except Refused as why:
        yield Skipped(path, f"{REFUSED}{why}")


def _read_opened(name: str, place: str, file: IO[bytes], readers: Readers, *, is_file: bool) -> Iterator[Found]:
    stream = Stream(file.read)
    if is_file and stream.peek(16) == b"SQLite format 3\0":
        yield Recording(name)
        return
    check_size(size_bytes := os.fstat(file.fileno()).st_size if is_file else 0)
    stream.count = lambda _: check_size(stream.pulled)
    zip_bytes = size_bytes if archives.is_zip(stream) else 0  # it is not read as a stream
    limit = ReadLimit(lambda: zip_bytes or stream.position)
    yield from _read_stream(_as_text(name), _as_text(place), stream, limit, readers, 0, file if is_file else None)


def _listing(top: str) -> Iterator[CopiedTree | Skipped | tuple[str, str]]:
    """Yields the copied trees below a folder, the folder and name of each other file, and what cannot be listed."""
    limit, roots, errors = ReadLimit(), set[str](), list[OSError]()
    for folder, folders, files in os.walk(top, onerror=errors.append):
        above, name = os.path.split(folder if folder != top else os.path.abspath(top))
        if any(is_of_a_tree(name, entry) for entry in (*folders, *files)):
            root = above if folder != top else os.path.normpath(f"{top}/..")
            if root not in roots:
                roots.add(root)
                yield CopiedTree(root, Tree(root))
            folders[:], files = ([one for one in some if not is_of_a_tree(name, one)] for some in (folders, files))
        limit.admit(len(folders) + len(files))
        folders[:] = sorted(one for one in folders if one != ".git")
        yield from ((folder, one) for one in sorted(files))
    yield from (Skipped(error.filename, reason(error)) for error in errors)


def _read_folder(top: str, seen: set[tuple[int, int]], readers: Readers) -> Iterator[Found]:
    """Reads the files below a folder. It is listed first, so that one with too many is refused at once."""
    for entry in list(_listing(os.path.normpath(top))):
        if not isinstance(entry, tuple):
            yield entry
        elif why := _why_not_read(path := os.path.join(*entry), seen):
            yield Skipped(path, why)
        elif why is None:
            yield from _read_file(path, entry[0], readers)


def _why_not_read(path: str, seen: set[tuple[int, int]]) -> str | None:
    """Returns why a file in a folder is skipped, or None if it is to be read. A pipe or device could block forever.

    The reason is empty for a file that has been read under another name, or that belongs to a database beside it.
    """
    try:
        found = os.stat(path)
    except OSError as error:
        return reason(error)
    if (found.st_dev, found.st_ino) in seen or (path.endswith(("-wal", "-shm")) and os.path.exists(path[:-4])):
        return ""
    seen.add((found.st_dev, found.st_ino))
    return "it is not a regular file" if not stat.S_ISREG(found.st_mode) else None if found.st_size else "it is empty"


def _read_stream(
    name: str,
    place: str,
    stream: Stream,
    limit: ReadLimit,
    readers: Readers,
    depth: int,
    file: IO[bytes] | None = None,
) -> Iterator[Found]:
    """Unpacks a stream as deep as it is packed, and reads what it holds. `depth` counts the layers so far."""
    if depth > streams.MAX_DEPTH:
        raise Refused(f"it is packed more than {streams.MAX_DEPTH} deep")
    if depth:
        stream.count = partial(limit.count, depth)
    if inner := streams.decompressed(stream):
        yield from _read_stream(name, place, inner, limit, readers, depth + 1)
        return
    if archives.is_zip(stream):
        yield from _read_archive(name, archives.zip_members(stream, limit, file), limit, readers, depth)
    elif archives.is_tar(stream):
        yield from _read_archive(name, archives.tar_members(stream, limit), limit, readers, depth)
    elif reader := _byte_reader_for(stream, readers):
        try:
            yield FilePart(name, place, [(reader, reader(name).read(io.BufferedReader(RawFile(stream))))])
        except ValueError as error:
            yield Skipped(name, f"it cannot be read: {stream.damage or error}")
            return
    elif why := text.why_not_text(stream):
        yield Skipped(name, why)
        return
    else:
        yield from _parts_of_text(name, place, text.read_text(name, stream, readers))
    if stream.damage:
        yield Skipped(name, f"the rest of it cannot be read: {stream.damage}")


def _byte_reader_for(stream: Stream, readers: Readers) -> type[ByteReader] | None:
    head = stream.peek(HEAD_BYTES)
    return next((one for one in readers if issubclass(one, ByteReader) and one.recognizes(head)), None)


def _parts_of_text(name: str, place: str, contents: text.Contents) -> Iterator[Found]:
    """Yields the parts of a text file, and a `Skipped` for whatever of it was not understood."""
    for part in contents.parts:
        yield FilePart(name, place, part.readings, part.host, part.label, contents.is_doubtful)
    wrapped = f"its lines are wrapped at about column {contents.wrapped_at}"
    if contents.unread and not contents.parts:
        yield Skipped(name, f"{UNKNOWN}; {contents.unread}")
    elif not contents.parts:
        yield Skipped(name, f"{UNKNOWN}, perhaps because {wrapped}" if contents.wrapped_at else UNKNOWN)
    elif contents.is_doubtful:
        yield Skipped(name, f"{wrapped}, so some of them may be misread; give it as the program wrote it")
    if contents.unread and contents.parts:
        yield Skipped(name, contents.unread)


def _read_archive(
    name: str, members: Iterator[archives.Member], limit: ReadLimit, readers: Readers, depth: int
) -> Iterator[Found]:
    """Reads each member of an archive. Those under `proc` and `sys` are gathered into trees."""
    trees: dict[str, MemoryTree] = {}
    for member in members:
        parts = [part for part in member.name.split("/") if part not in ("", ".", "..")]
        path, start = "/".join((name, *parts)), tree_start(parts)
        if member.problem:
            yield Skipped(path, member.problem)
        elif start is not None:
            root = "/".join((name, *parts[:start]))
            content = member.content.read(MAX_FILE_BYTES) if isinstance(member.content, Stream) else member.content
            limit.tree_bytes += len(content or "") + len(path) * len(parts)
            if limit.tree_bytes > MAX_TREE_BYTES:
                raise Refused(f"its copies of /proc and /sys take more than {size(MAX_TREE_BYTES)}")
            (trees.get(root) or trees.setdefault(root, MemoryTree(root))).add(parts[start:], content)
        elif isinstance(member.content, Stream):
            yield from _read_stream(path, path.rpartition("/")[0], member.content, limit, readers, depth + 1)
    yield from (CopiedTree(root, tree) for root, tree in trees.items())
