"""Decodes a text file, cleans it block by block, and feeds each host's lines to the readers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat

import webencodings

from stallwatch.probes.files.intake.lines import Lines
from stallwatch.probes.files.intake.shapes import KnownShapes
from stallwatch.probes.files.intake.sources import MAX_SOURCES, Source, Sources
from stallwatch.probes.files.intake.streams import CHUNK_BYTES, Stream
from stallwatch.probes.files.intake.terminal import without_controls
from stallwatch.probes.files.intake.unwrap import Unwrapper
from stallwatch.probes.files.reader import BaseReader, Block, CommandOutputReader, Reader, Reading
from stallwatch.text import size

SNIFF_BYTES = 4096
_MANY_REDRAWS = 200
# The limit on the command output that is kept for all the hosts of a file together.
MAX_HELD_CHARS = 256 << 20
_CONTROL = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_BINARIES = {
    b"PERFILE2": "it is perf's binary data; give the output of `perf script`",
    b"LPKSHHRH": "it is a binary journal; give the output of `journalctl -k`",
    b"SQLite format 3\0": "it is a database; a recording has to be given as a file of its own",
    b"7z\xbc\xaf": "7z archives are not read; unpack it first",
    b"Rar!\x1a": "rar archives are not read; unpack it first",
}


def why_not_text(stream: Stream) -> str | None:
    """Returns why the stream cannot be read as text, or None if it can."""
    head = stream.peek(SNIFF_BYTES)
    if not head:
        return f"it cannot be read: {stream.damage}" if stream.damage else "it is empty"
    if known := next((why for magic, why in _BINARIES.items() if head.startswith(magic)), None):
        return known
    if len(head) - len(head.translate(None, _CONTROL)) > len(head) / 20:
        return "it is not text"
    return None if head.strip(b"\0") or stream.peek(CHUNK_BYTES).strip(b"\0") else "it is not text"


def _normalized(text: str) -> str:
    """Returns the text with ordinary line endings and spaces."""
    if "\0" in text:  # also UTF-16 with no mark
        text = text.replace("\0", "")
    if "\r" in text:
        text = re.sub(r"\r{1,9}\n", "\n", text) if "\r\r\n" in text else text.replace("\r\n", "\n")
        # Among few lines it is a line ending itself; among many, it redraws a progress bar.
        text = text if text.count("\n") > 1 else text.replace("\r", "\n")
    return text if text.isascii() else text.replace("\xa0", " ").replace("\ufeff", "")


def _with_redraws_apart(lines: Lines) -> Lines:
    """Makes a row of each redrawing of a progress bar. It keeps the number of its line."""
    redraws = (repeat(number, row.count("\r") + 1) for number, row in zip(lines.numbers, lines.rows, strict=True))
    return Lines(lines.text.replace("\r", "\n"), list(chain.from_iterable(redraws)))


def _pieces(stream: Stream) -> Iterator[Lines]:
    """Yields the decoded text in pieces that end with a whole line, unless one line is longer than a piece."""
    decoder, rest, line = webencodings.IncrementalDecoder("utf-8"), "", 1
    while True:
        data = stream.read(CHUNK_BYTES)
        last = not stream.peek(1)
        text = rest + decoder.decode(data, final=last)
        end = len(text) if last else text.rfind("\n") + 1 or text.rfind("\r", 0, -1) + 1 or len(text)
        text, rest = _normalized(text[:end]), text[end:]
        next_line = line + text.count("\n")
        yield Lines(text, range(line, next_line + 1))
        if last:
            return
        line = next_line


def blocks(stream: Stream) -> Iterator[Block]:
    """Yields the text without its control characters, but with any prefixes."""
    return (without_controls(lines).block() for lines in _pieces(stream))


@dataclass
class HostReadings:
    """Holds what the readers found in the lines of one host, or of a whole file."""

    readings: list[tuple[type[BaseReader], Reading]]
    """Each reading, with the class of its reader."""
    host: str | None = None
    label: str | None = None
    """The rank, pod or file that its lines are marked with."""


@dataclass
class Contents:
    """Holds what was read from one text file, and what could not be."""

    parts: list[HostReadings] = field(default_factory=list)
    wrapped_at: int | None = None
    """The column at which its lines were wrapped."""
    is_doubtful: bool = False
    """The wrapped lines could not all be joined again for certain."""
    unread: str | None = None
    """What was left out, and why."""


class _Readers:
    """Runs one reader of each kind over the same lines."""

    def __init__(self, name: str, kinds: Sequence[type[Reader]]) -> None:
        self._name, self._kinds, self._is_first = name, kinds, True
        self._made: dict[type[Reader], Reader] = {}
        self._fed = set[Reader]()

    @property
    def _readers(self) -> list[Reader]:
        return [self._made[kind] for kind in self._kinds if kind in self._made]

    def _make_readers(self, block: Block) -> None:
        """Makes the readers that may want this block. A job's log has thousands of sources, and most need none."""
        for kind in self._kinds:
            if kind not in self._made and kind.may_want(block, is_first=self._is_first):
                self._made[kind] = kind(self._name)
                self._made[kind].has_seen_head = not self._is_first
        self._is_first = False

    @property
    def are_under_way(self) -> bool:
        return any(reader.is_under_way and reader.needs_line_starts for reader in self._fed)

    def feed(self, block: Block, *, keep_output: bool = True) -> int:
        """Feeds the block to the readers that want it. Returns how many of its characters they keep in memory."""
        self._make_readers(block)
        wanting = [
            one
            for one in self._readers
            if (keep_output or not isinstance(one, CommandOutputReader)) and one.wants(block)
        ]
        for reader in wanting:
            reader.feed(block)
        self._fed.update(wanting)
        return len(block.text) if any(isinstance(reader, CommandOutputReader) for reader in wanting) else 0

    @property
    def unread(self) -> list[str]:
        """What the readers have left out."""
        return [reader.unread for reader in self._readers if reader.unread]

    def finish(self) -> list[tuple[type[BaseReader], Reading]]:
        return [(type(one), reading) for one in self._readers if one in self._fed and (reading := one.finish())]


def read_text(name: str, stream: Stream, readers: Sequence[type[BaseReader]]) -> Contents:
    """Reads a file with the text readers among these. Those that describe a node see each host's lines apart."""
    kinds = [kind for kind in readers if issubclass(kind, Reader)]
    unwrapper, sources = Unwrapper(kinds), Sources()
    node_kinds = [kind for kind in kinds if kind.of_node]
    node_marks = {mark for kind in node_kinds for mark in kind.marks}
    of_file = _Readers(name, [kind for kind in kinds if not kind.of_node])
    of_source: dict[Source, _Readers] = {}
    held_chars, splits_redraws = 0, any(kind.splits_redraws for kind in kinds)
    reads_shapes, marks = any(kind.reads_shapes for kind in kinds), {mark for kind in kinds for mark in kind.marks}
    known_shapes, tries_shapes = KnownShapes(marks), False
    for piece in _pieces(stream):
        if splits_redraws and "\r" in piece.text and piece.text.count("\r") >= _MANY_REDRAWS:
            piece = _with_redraws_apart(piece)
        are_under_way = any(one.are_under_way for one in of_source.values())
        is_wanted = are_under_way or of_file.are_under_way
        if tries_shapes and not is_wanted and unwrapper.may_keep_prefixes and (shaped := known_shapes.block(piece)):
            of_file.feed(shaped)
            continue
        lines = unwrapper.unwrap(piece, is_wanted=is_wanted)
        tries_shapes = reads_shapes and lines.words.isdisjoint(marks)
        of_file.feed(lines.block())
        if not of_source or lines.words & node_marks or are_under_way:
            for source, own in sources.split(lines):
                if source not in of_source:
                    of_source[source] = _Readers(name, node_kinds)
                block = own.block(names_host=source.names_host)
                held_chars += of_source[source].feed(block, keep_output=held_chars < MAX_HELD_CHARS)
    names = sources.names()
    parts = [HostReadings(its.finish(), *names[source]) for source, its in of_source.items()]
    of_whole_file = of_file.finish()
    if any(not one.is_last_resort for its in (of_whole_file, *(part.readings for part in parts)) for _, one in its):
        of_whole_file = [(kind, reading) for kind, reading in of_whole_file if not reading.is_last_resort]
    if len(read := [part for part in parts if part.readings]) == 1 and not any(part.label for part in parts):
        parts = read
    if len(parts) == 1:
        readings = sorted(parts[0].readings + of_whole_file, key=lambda reading: readers.index(reading[0]))
        parts = [HostReadings(readings, parts[0].host if parts[0].readings else None)]
    else:
        parts.insert(0, HostReadings(of_whole_file))
    contents = Contents([part for part in parts if part.readings])
    if wrapping := unwrapper.wrapping:
        contents.wrapped_at, contents.is_doubtful = wrapping.width, wrapping.is_doubtful
    if width := unwrapper.cut_messages.width:
        contents.wrapped_at, contents.is_doubtful = contents.wrapped_at or width, True
    if sources.are_too_many:
        contents.unread = f"only the lines of its first {MAX_SOURCES:,} hosts or ranks were read"
    elif held_chars >= MAX_HELD_CHARS:
        contents.unread = f"only the first {size(MAX_HELD_CHARS)} of its hosts' command output were read"
    elif unread := dict.fromkeys(words for its in (of_file, *of_source.values()) for words in its.unread):
        contents.unread = "; ".join(list(unread)[:3])
    return contents
