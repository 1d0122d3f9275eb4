"""Goes through the given paths, into folders and archives, and tells what each thing in them is."""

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
from stallwatch.probes.files.intake.streams import RawFile, ReadLimit, Refused, Stream
from stallwatch.probes.files.reader import HEAD_BYTES, BaseReader, ByteReader, Reading
from stallwatch.probes.host import MAX_FILE_BYTES, Tree
from stallwatch.schema.verdicts import Skipped
from stallwatch.text import size

STANDARD_INPUT = "standard input"
MAX_TREE_BYTES = 256 << 20
UNKNOWN = "it is of no kind that stallwatch reads"


@dataclass(frozen=True)
class FilePart:
    name: str
    place: str
    """The folder or archive that it lies in. What lies together is taken to be of one node."""
    readings: list[tuple[type[BaseReader], Reading]]
    host: str | None = None
    """The host or set of hosts that its lines name. A file gives one `Text` for each."""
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
    name: str
    tree: Tree


@dataclass(frozen=True)
class Recording:
    name: str


Found = FilePart | CopiedTree | Recording | Skipped


Readers = Sequence[type[BaseReader]]


def walk(paths: Sequence[str], readers: Readers) -> Iterator[Found]:
    seen: set[tuple[int, int]] = set()
    for path in dict.fromkeys(paths):
        try:
            if path == "-":
                found = list(_open(STANDARD_INPUT, "", sys.stdin.buffer, readers, is_file=False))
            else:
                found = list(_folder(path, seen, readers) if os.path.isdir(path) else _file(path, "", readers))
        except Refused as why:
            found = [Skipped(STANDARD_INPUT if path == "-" else path, f"refused: {why}")]
        for one in found or [Skipped(path, "it holds no files")]:
            yield Skipped(_as_text(one.path), one.reason) if isinstance(one, Skipped) else one


def _as_text(path: str) -> str:
    """A name need not be UTF-8, and JSON has to be."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _file(path: str, place: str, readers: Readers) -> Iterator[Found]:
    try:
        with open(path, "rb") as file:
            yield from list(_open(path, place, file, readers, is_file=stat.S_ISREG(os.fstat(file.fileno()).st_mode)))
    except OSError as error:
        yield Skipped(path, reason(error))
    except Refused as why:
        yield Skipped(path, f"refused: {why}")


def _open(name: str, place: str, file: IO[bytes], readers: Readers, *, is_file: bool) -> Iterator[Found]:
    stream = Stream(file.read)
    if is_file and stream.peek(16) == b"SQLite format 3\0":
        yield Recording(name)
        return
    zip_bytes = os.fstat(file.fileno()).st_size if is_file and archives.is_zip(stream) else 0  # not read as a stream
    budget = ReadLimit(lambda: zip_bytes or stream.position)
    yield from _content(_as_text(name), _as_text(place), stream, budget, readers, 0, file if is_file else None)


def _folder(top: str, seen: set[tuple[int, int]], readers: Readers) -> Iterator[Found]:
    top, budget, roots = os.path.normpath(top), ReadLimit(), list[str]()

    def refuse(error: OSError) -> None:
        unread.append(Skipped(error.filename, reason(error)))

    unread: list[Skipped] = []
    for folder, folders, files in os.walk(top, onerror=refuse):
        above, name = os.path.split(folder if folder != top else os.path.abspath(top))
        if any(is_of_a_tree(name, entry) for entry in (*folders, *files)):
            root = above if folder != top else os.path.normpath(f"{top}/..")
            if root not in roots:
                roots.append(root)
                yield CopiedTree(root, Tree(root))
            folders[:], files = ([one for one in some if not is_of_a_tree(name, one)] for some in (folders, files))
        budget.admit(len(folders) + len(files))
        folders[:] = sorted(one for one in folders if one != ".git")
        for path in (os.path.join(folder, one) for one in sorted(files)):
            if why := _why_not_read(path, seen):
                yield Skipped(path, why)
            elif why is None:
                yield from _file(path, folder, readers)
    yield from unread


def _why_not_read(path: str, seen: set[tuple[int, int]]) -> str | None:
    """Empty for a file that has been read under another name. A pipe or a device could block for good."""
    try:
        found = os.stat(path)
    except OSError as error:
        return reason(error)
    if (found.st_dev, found.st_ino) in seen or (path.endswith(("-wal", "-shm")) and os.path.exists(path[:-4])):
        return ""
    seen.add((found.st_dev, found.st_ino))
    return "it is not a regular file" if not stat.S_ISREG(found.st_mode) else None if found.st_size else "it is empty"


def _content(
    name: str,
    place: str,
    stream: Stream,
    budget: ReadLimit,
    readers: Readers,
    depth: int,
    file: IO[bytes] | None = None,
) -> Iterator[Found]:
    if depth > streams.MAX_DEPTH:
        raise Refused(f"it is packed more than {streams.MAX_DEPTH} deep")
    stream.count = partial(budget.count, depth) if depth else None
    if inner := streams.decompressed(stream):
        yield from _content(name, place, inner, budget, readers, depth + 1)
        return
    if archives.is_zip(stream):
        yield from _archive(name, archives.zip_members(stream, budget, file), budget, readers, depth)
    elif archives.is_tar(stream):
        yield from _archive(name, archives.tar_members(stream, budget), budget, readers, depth)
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
        yield from _texts(name, place, text.read_text(name, stream, readers))
    if stream.damage:
        yield Skipped(name, f"the rest of it cannot be read: {stream.damage}")


def _byte_reader_for(stream: Stream, readers: Readers) -> type[ByteReader] | None:
    head = stream.peek(HEAD_BYTES)
    return next((one for one in readers if issubclass(one, ByteReader) and one.recognizes(head)), None)


def _texts(name: str, place: str, contents: text.Contents) -> Iterator[Found]:
    for part in contents.parts:
        yield FilePart(name, place, part.readings, part.host, part.label, contents.is_doubtful)
    wrapped = f"its lines are wrapped at about column {contents.wrapped_at}"
    if not contents.parts:
        yield Skipped(name, f"{UNKNOWN}, perhaps because {wrapped}" if contents.wrapped_at else UNKNOWN)
    elif contents.is_doubtful:
        yield Skipped(name, f"{wrapped}, so some of them may be misread; give it as the program wrote it")
    if contents.unread and contents.parts:
        yield Skipped(name, contents.unread)


def _archive(
    name: str, members: Iterator[archives.Member], budget: ReadLimit, readers: Readers, depth: int
) -> Iterator[Found]:
    trees: dict[str, MemoryTree] = {}
    for member in members:
        parts = [part for part in member.name.split("/") if part not in ("", ".", "..")]
        path, start = "/".join((name, *parts)), tree_start(parts)
        if member.problem:
            yield Skipped(path, member.problem)
        elif start is not None:
            root = "/".join((name, *parts[:start]))
            content = member.content.read(MAX_FILE_BYTES) if isinstance(member.content, Stream) else member.content
            budget.tree_bytes += len(content or "") + len(path) * len(parts)
            if budget.tree_bytes > MAX_TREE_BYTES:
                raise Refused(f"its copies of /proc and /sys take more than {size(MAX_TREE_BYTES)}")
            (trees.get(root) or trees.setdefault(root, MemoryTree(root))).add(parts[start:], content)
        elif isinstance(member.content, Stream):
            yield from _content(path, path.rpartition("/")[0], member.content, budget, readers, depth + 1)
    yield from (CopiedTree(root, tree) for root, tree in trees.items())
