"""Defines `Lines`, a piece of a file on its way to the readers, and `Wrapper`, the type of each cleaning step."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from operator import itemgetter
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick, Implementation

from stallwatch.probes.files.reader import Block, Reader
from stallwatch.probes.files.registry import READERS

# How `cat -v`, rsyslog and web pages spell an escape, a carriage return, a tab and an angle bracket.
SPELLED = ("^[[", "#033[", "\u241b[", "^M\n", "#011", "#015", "&gt;", "&lt;")
PADDED = (" \n", "  \n", "\t \n", "\t\n")


# A log may have these on every line, and the search would list each of them.
_FREQUENT = ("NCCL INFO", "] via NET/", "Init COMPLETE")
_LONG_CHARS, _SAMPLE_CHARS = 1 << 19, 1 << 14


def all_words() -> set[str]:
    """Returns the readers' marks and words, and the strings of `SPELLED` and `PADDED`."""
    readers = [reader for reader in READERS if issubclass(reader, Reader)]
    return {*SPELLED, *PADDED, *(word for reader in readers for word in (*reader.marks, *reader.words))}


@cache
def _searcher(without: tuple[str, ...]) -> tuple[list[str], BytesAhoCorasick]:
    """Returns all the words that are looked for but these, and an automaton that finds them in one pass."""
    words = sorted(all_words().difference(without))
    return words, BytesAhoCorasick([word.encode() for word in words], implementation=Implementation.DFA)


class Labels(NamedTuple):
    """Says who wrote each line, according to one wrapper. A line that it does not label has None."""

    are_hosts: bool
    """Otherwise they are ranks, pods or files."""
    names: Sequence[str | None]


@dataclass(frozen=True)
class Lines:
    """Holds a piece of a file's text, and sequences that have one item for each of its `rows`."""

    text: str
    numbers: Sequence[int]
    """The line of the file on which each row begins."""
    labels: tuple[Labels, ...] = ()
    """The outermost wrapper's come first."""
    times: Sequence[str | None] | None = None
    """The timestamps that have been removed."""
    unknown_prefixes: Sequence[str | None] | None = None
    """What has been removed without being understood, and so may have named a host."""
    has_syslog_headers: bool = False
    """It is one host's kernel log with its headers left in place, and has no further wrapper."""

    @cached_property
    def rows(self) -> list[str]:
        """The text split at newlines. The last row is empty, unless the text ends in the middle of a line."""
        return self.text.split("\n")

    @cached_property
    def words(self) -> set[str]:
        """Those of `all_words` that the text holds."""
        sample = self.text[:_SAMPLE_CHARS] if len(self.text) > _LONG_CHARS else ""
        seen = tuple(word for word in _FREQUENT if word in sample)
        words, searcher = _searcher(seen)
        matches = searcher.find_matches_as_indexes(self.text.encode(), overlapping=True)
        return {*seen, *(words[index] for index in set(map(itemgetter(0), matches)))}

    def shortened(self, text: str) -> "Lines":
        """Returns the same lines with less at their ends, which need not be searched for words again."""
        shorter = replace(self, text=text)
        vars(shorter)["words"] = self.words - set(PADDED)
        return shorter

    def rearranged(self, origins: Sequence[int], rows: Iterable[str]) -> "Lines":
        """Returns other rows, each with the number, labels and time of the row at its index in `origins`."""
        return Lines(
            "\n".join(rows),
            [self.numbers[at] for at in origins],
            tuple(Labels(are_hosts, [names[at] for at in origins]) for are_hosts, names in self.labels),
            self.times and [self.times[at] for at in origins],
            self.unknown_prefixes and [self.unknown_prefixes[at] for at in origins],
        )

    def joined(self, rows: Sequence[str], continued: Sequence[bool]) -> "Lines":
        """Returns `rows` in place of its own, with no line break after those that are `continued`."""
        origins = [at for at in range(len(rows)) if not (at and continued[at - 1])]
        ends = [*origins[1:], len(rows)]
        return self.rearranged(origins, ("".join(rows[at:end]) for at, end in zip(origins, ends, strict=True)))

    def with_labels(self, are_hosts: bool, names: Sequence[str | None]) -> "Lines":
        return replace(self, labels=(*self.labels, Labels(are_hosts, names)))

    def with_times(self, times: Sequence[str | None]) -> "Lines":
        """Adds an inner wrapper's timestamps, which are nearer to the events than an outer one's."""
        if self.times:
            times = [inner or outer for inner, outer in zip(times, self.times, strict=True)]
        return replace(self, times=times)

    def with_unknown_prefixes(self, prefixes: Sequence[str | None]) -> "Lines":
        if not any(prefixes):
            return self
        if self.unknown_prefixes:
            pairs = zip(self.unknown_prefixes, prefixes, strict=True)
            prefixes = [f"{outer or ''} {inner or ''}" for outer, inner in pairs]
        return replace(self, unknown_prefixes=prefixes)

    def block(self, *, names_host: bool = False) -> Block:
        """Returns the lines in the form that readers take."""
        return Block(
            self.text,
            self.numbers,
            self.words,
            self.times,
            self.unknown_prefixes,
            names_host=names_host,
            has_syslog_headers=self.has_syslog_headers,
            labels=self.labels,
        )


Wrapper = Callable[[Lines], Lines]
"""Undoes something that was done to a program's output on its way into the file. Other lines stay as they are."""
