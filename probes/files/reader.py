"""Defines the base classes of the readers, which turn collected files into samples.

Each reader is shown every file, and recognizes its own kind by the content. To add one, subclass `Reader` for a log,
`CommandOutputReader` for a command's output, or `ByteReader` for a binary or very large file, and list it in
`registry.py`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, ClassVar, NamedTuple

from stallwatch.samples import AnySample
from stallwatch.samples.ranks import RankStates
from stallwatch.text import size

HEAD_CHARS = HEAD_BYTES = 1 << 16
MAX_OUTPUT_CHARS, MAX_OUTPUT_LINES = 32 << 20, 1_000_000
MAX_LINE_CHARS = 2000
MAX_REPEATS = 4096


@dataclass(eq=False)
class Block:
    """Holds whole lines of cleaned text, with their line numbers. Only a file's last line can lack its newline."""

    text: str
    numbers: Sequence[int] = ()
    """The place of each line in the file. By default, the text is the file's start."""
    found: Container[str] | None = None
    """Those of the readers' marks and words that the text holds, if it has been searched for them."""
    times: Sequence[str | None] | None = None
    """The timestamp that was removed from each line."""
    unknown_prefixes: Sequence[str | None] | None = None
    """What was removed from each line without being understood."""
    names_host: bool = False
    """All lines are labelled with one host's name."""
    has_syslog_headers: bool = False
    """The lines still begin with the header that has that name."""
    labels: Sequence[tuple[bool, Sequence[str | None]]] = ()
    """For each wrapper that was removed, the outermost first: whether it names hosts, and its label on each line."""

    def __post_init__(self) -> None:
        self.numbers = self.numbers or range(1, self.text.count("\n") + 2)
        self._found = self.text if self.found is None else self.found
        self._offset = self._row = 0

    @property
    def raw_text(self) -> str:
        """The text, which may still have its colours. Use it to look at every block of a long log."""
        return self.text

    def has(self, *words: str) -> bool:
        """Returns whether the text holds any of these words. A reader has to list them among its `marks` or `words`."""
        return any(map(self._found.__contains__, words))

    def row_at(self, offset: int) -> int:
        """Returns the index among the block's lines of the one at this offset."""
        if offset < self._offset:
            self._row -= self.text.count("\n", offset, self._offset)
        else:
            self._row += self.text.count("\n", self._offset, offset)
        self._offset = offset
        return self._row

    def line_at(self, offset: int) -> int:
        """Returns the number in the file of the line at this offset."""
        return self.numbers[self.row_at(offset)]

    def since(self, offset: int) -> "Block":
        """Returns the text from an offset on, with its line numbers."""
        return Block(self.text[offset:], self.numbers[self.row_at(offset) :])

    def removed_time(self, offset: int) -> str:
        """Returns the timestamp that was removed from the line at this offset, if any."""
        return (self.times[self.row_at(offset)] or "") if self.times else ""

    def unknown_prefix(self, offset: int) -> str:
        """Returns what was removed from the line at this offset without being understood, if anything."""
        return (self.unknown_prefixes[self.row_at(offset)] or "") if self.unknown_prefixes else ""

    def dated(self, offset: int) -> str:
        """Returns the start of the line, followed by what was removed from it that may hold a timestamp."""
        removed = self.removed_time(offset) or self.unknown_prefix(offset)
        return f"{self.before(offset)} {removed}" if removed else self.before(offset)

    def before(self, offset: int) -> str:
        """Returns the line's text up to this offset."""
        least = max(0, offset - MAX_LINE_CHARS)
        return self.text[max(least, self.text.rfind("\n", least, offset) + 1) : offset]


@dataclass
class Reading:
    """Holds what one reader found in one file."""

    facts: dict[str, float | str] = field(default_factory=dict)
    """Figures that show the user that the file was understood."""
    samples: list[AnySample] = field(default_factory=list)
    repeats: list[list[AnySample]] = field(default_factory=list)
    """The samples of each further run of the command in the file, on this node or on others."""
    records: list[object] = field(default_factory=list)
    """What no case reads, but a step that compares nodes and ranks does: see `cli/offline/cross_node.py`."""
    is_last_resort: bool = False
    """Only a label shows its kind, so it counts only if no other reader knows the file."""
    host: str | None = None
    label: str | None = None
    """These two say whose lines it was read from. They are set for `BaseReader.states_of`."""
    moments: dict[str, list[tuple[int, str]]] = field(default_factory=dict)
    """For a timeline: by the source that a fault's evidence cites, the `time_of` and source of each of its bouts."""

    def samples_among(self, readings: "Sequence[Reading]") -> list[AnySample]:
        """Returns its samples, given all the readings of its node. A subclass overrides it to use other files too."""
        return self.samples


def known(**facts: float | str | None) -> dict[str, float | str]:
    """Returns the facts that are neither None nor empty."""
    return {name: value for name, value in facts.items() if value is not None and value != ""}


class Hint(NamedTuple):
    """Describes how the cases' hints and remedies ask for one kind of file, so that none asks for a file at hand."""

    noun: str
    """What a sentence calls such a file."""
    asked_by: str
    """A pattern that matches where a hint asks for it."""
    requirement: str
    """What a file that falls short would need."""
    in_remedy: str = ""
    """A pattern that matches the command that makes it, where a remedy has one."""
    short_command: str = ""
    """How to ask for it, where a hint names it beside a kind that was given."""
    order: int = 0
    """Its place in a sentence that names several kinds. Equal ones keep the order of the registry."""


class MessagePattern(NamedTuple):
    """Describes a message, or a part of one, on which a reader's result depends."""

    words: tuple[str, ...]
    """Its line holds one of these."""
    pattern: str
    is_detail: bool = False
    """It matters only in a file that holds another of the messages."""


class BaseReader:
    """Declares all that `analyze` knows about one kind of file. Subclass `Reader` or `ByteReader`, not this."""

    kind: ClassVar[str]
    """The name that users see. Nothing in `cli/offline` decides by it."""
    command: ClassVar[str] = ""
    """How to collect such a file, as it reads after "the output of"."""
    source_of: ClassVar[type[AnySample] | None] = None
    """Where a case lacks a sample of this type, its hint asks for `command`."""
    hint: ClassVar[Hint | None] = None
    priority: ClassVar[int | None] = None
    """If no file shows a cause, `analyze` asks for the missing kind with the lowest number. None is never asked for."""
    follow_up: ClassVar["type[BaseReader] | None"] = None
    """The kind that adds most to this one. It is asked for before those that have a `priority`."""
    needs_live_check: ClassVar[bool] = False
    """What adds most to this kind is a check on the node itself."""
    shows_boots: ClassVar[bool] = False
    """It is a kernel log. A boot in it makes earlier faults seem over, so two machines' logs must stay apart."""
    lists_gpus: ClassVar[bool] = False
    """It lists a node's GPUs, which can also make a fault seem over."""
    marks_node_report: ClassVar[bool] = False
    """A file that holds this kind and two others is a whole node's report, apart from the files beside it."""
    shared_with: ClassVar["type[BaseReader] | None"] = None
    """A job's log of that kind is judged with one file of this kind, from any of the hosts."""

    def __init__(self, name: str) -> None:
        self.name = name

    @classmethod
    def needs_another_run(cls, readings: Sequence[Reading]) -> bool:
        """Returns whether these readings, which are all of this kind, show nothing until `command` is run again."""
        return False

    @classmethod
    def states_of(cls, readings: Sequence[Reading]) -> list[RankStates]:
        """Returns what these readings, which are all of this kind and from any node, show of the ranks of jobs."""
        return [one for reading in readings for one in reading.records if isinstance(one, RankStates)]


class ByteReader(BaseReader, ABC):
    """Reads a file's bytes as a stream of any size, after decompression and before any decoding or cleaning.

    The first one in the registry that recognizes a file gets it, and no other reader sees that file.
    """

    @classmethod
    @abstractmethod
    def recognizes(cls, head: bytes) -> bool:
        """Returns whether a file that begins with these bytes, at most `HEAD_BYTES` of them, is of this kind."""

    @abstractmethod
    def read(self, file: BinaryIO) -> Reading:
        """Reads the file, which cannot seek, from its first byte. Raises `ValueError` with the reason if it is bad."""


class Reader(BaseReader, ABC):
    """Reads a log block by block. It keeps a summary of bounded size, and leaves the scanning to `str` and `re`."""

    marks: ClassVar[tuple[str, ...]] = ()
    """The reader is fed each block that holds one of these strings."""
    words: ClassVar[tuple[str, ...]] = ()
    """Further strings that it passes to `Block.has`. One pass over a block finds those of all readers."""
    shape: ClassVar[re.Pattern[str] | None] = None
    """If this matches near the start of a file, the reader is fed all of that file."""
    start: ClassVar[re.Pattern[str] | None] = None
    """Matches where one of the program's own lines begins. What stands before it is removed from every line."""
    start_begins_line: ClassVar[bool] = False
    """A row that begins with `start` is never the rest of a wrapped line."""
    messages: ClassVar[tuple[MessagePattern, ...]] = ()
    """Two rows are one wrapped line if they match these differently together than apart."""
    needs_line_starts: ClassVar[bool] = True
    """False if it finds its lines behind any prefix, which then need not be removed from a long log."""
    splits_redraws: ClassVar[bool] = False
    """It reads each redrawing of a progress bar, so in a log with many, each is given to the readers as a line."""
    reads_shapes: ClassVar[bool] = False
    """It reads lines by their shapes, so the pieces of a long log that have no marks come as a `ShapedBlock`."""
    of_node: ClassVar[bool] = False
    """The file describes one node, so each host in a file gets a reader of its own."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.claimed = self.has_seen_head = False
        self.unread: str | None = None
        """What it has left out because the file is past a limit, as a sentence for the user."""

    @property
    def is_under_way(self) -> bool:
        """Whether it wants the next block, even one with none of its marks."""
        return self.claimed

    @classmethod
    def may_want(cls, block: Block, *, is_first: bool) -> bool:
        """Returns whether to make a reader of this kind now. One that describes a node waits for its marks or shape."""
        if not (cls.of_node and cls.marks) or block.has(*cls.marks):
            return True
        return bool(is_first and cls.shape and cls.shape.search(block.text, 0, HEAD_CHARS))

    def wants(self, block: Block) -> bool:
        """Returns whether the reader is to be fed this block. It is asked once for each block, in order."""
        if not self.has_seen_head and self.shape and self.shape.search(block.text, 0, HEAD_CHARS):
            self.claimed = True
        self.has_seen_head = True
        return self.claimed or block.has(*self.marks)

    def cite(self, line: int) -> str:
        """Returns `FILE:LINE`, as the source of a piece of evidence."""
        return f"{self.name}:{line}"

    @abstractmethod
    def feed(self, block: Block) -> None: ...

    @abstractmethod
    def finish(self) -> Reading | None:
        """Returns what was read, or None if the file held nothing of this kind after all."""


class CommandOutputReader(Reader):
    """Keeps a command's output and parses it at the end. It is small, but may lie anywhere in a large report."""

    start: ClassVar[re.Pattern[str]]
    """Matches where the command's own first line begins."""
    start_begins_line = of_node = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._parts: list[Block] = []
        self._chars, self._lines, self._wants_next = 0, 0, False

    @property
    def is_under_way(self) -> bool:
        return self._wants_next

    def wants(self, block: Block) -> bool:
        has_room = self._chars < MAX_OUTPUT_CHARS and self._lines < MAX_OUTPUT_LINES
        wanted_last, self._wants_next = self._wants_next, has_room and super().wants(block)
        if not (has_room or wanted_last or self.unread) and super().wants(block):
            self.unread = f"only the first {size(MAX_OUTPUT_CHARS)} or million lines were read of: {self.kind}"
        return self._wants_next or wanted_last

    def feed(self, block: Block) -> None:
        begin = 0
        if not self._parts:
            if not (match := self.start.search(block.text)):
                return
            begin = match.start()
        self._parts.append(part := block.since(begin))
        self._chars += len(part.text)
        self._lines += len(part.numbers)

    @property
    def cut_line(self) -> int | None:
        """The number of the last line if that has no newline, and so may be cut off."""
        last = self._parts[-1]
        return None if last.text.endswith("\n") else last.numbers[-1]

    def lines(self, *, whole: bool = False) -> Iterator[tuple[int, str]]:
        """Yields each line with its number. Long ones are cut, unless the format may stand on one line."""
        for part in self._parts:
            for number, line in zip(part.numbers, part.text.removesuffix("\n").split("\n"), strict=False):
                yield number, line[: None if whole else MAX_LINE_CHARS].rstrip()

    def whole_text(self) -> str:
        """Returns the lines, uncut, as one text."""
        return "\n".join(line for _, line in self.lines(whole=True))

    def finish(self) -> Reading | None:
        return self.parse() if self._parts else None

    @abstractmethod
    def parse(self) -> Reading | None:
        """Returns what `lines` hold, or None if they are not of this kind after all."""
