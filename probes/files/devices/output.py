"""Holds what the readers of diagnostic tools share: the command above the output, JSON's pairs, and matches."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from stallwatch.probes.files.reader import MAX_LINE_CHARS, Block, CommandOutputReader
from stallwatch.samples import AnySample
from stallwatch.samples.matches import Match, Matches
from stallwatch.signatures.signature import Signature

MAX_LEAD_CHARS, MAX_KEY_CHARS, MAX_TEXT_CHARS, MAX_MATCHES = 2000, 100, 300, 1024
# A string that is cut off ends with its line, so that no part of the line is searched twice.
_STRING = r'"([^"\\]*(?:\\.[^"\\]*)*)"?'
_JSON_ITEM = re.compile(rf"{_STRING}(?:\s*(:)\s*(?:{_STRING}|([\w.+-]{{1,40}}))?)?")

_JSON_ITEM_OR_BRACE = re.compile(rf"{_JSON_ITEM.pattern}|[{{}}]")
MAX_JSON_ITEMS, MAX_JSON_DEPTH = 300_000, 32

Pair = tuple[int, str, str]
"""The line, key and value of a pair in JSON."""


class PromptedOutputReader(CommandOutputReader):
    """Also keeps the lines above the output, since only the command may name the device."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._lead: str | None = None

    def feed(self, block: Block) -> None:
        if self._lead is None and (first := self.start.search(block.text)):
            self._lead = block.text[max(0, first.start() - MAX_LEAD_CHARS) : first.start()]
        super().feed(block)

    @property
    def lead(self) -> list[str]:
        """The lines just above the output."""
        return (self._lead or "").splitlines()


def json_pairs(lines: Iterable[tuple[int, str]]) -> Iterator[Pair]:
    """Yields the line, key and value of each pair. An object or list has no value, and a string in a list no key.

    A JSON parser would refuse a pasted fragment, and gives no line numbers.
    """
    for number, line in lines:
        for first, colon, quoted, bare in (item.groups("") for item in _JSON_ITEM.finditer(line)):
            yield (
                (number, first[:MAX_KEY_CHARS], (quoted or bare)[:MAX_LINE_CHARS])
                if colon
                else (number, "", first[:MAX_LINE_CHARS])
            )


def sorted_json_pairs(lines: Iterable[tuple[int, str]]) -> list[Pair]:
    """Returns what `json_pairs` yields, with the keys of each object in order. A key's value stays with it."""
    objects: list[list[list[Pair]]] = [[]]  # the members of each that is open, and the pairs of each member

    def close() -> None:
        members = sorted(objects.pop(), key=lambda member: member[0][1])
        add([pair for member in members for pair in member], is_member=False)

    def add(pairs: list[Pair], *, is_member: bool) -> None:
        if objects[-1] and not is_member:
            objects[-1][-1] += pairs
        elif pairs:
            objects[-1].append(pairs)

    items = ((number, item[0]) for number, line in lines for item in _JSON_ITEM_OR_BRACE.finditer(line))
    for number, item in islice(items, MAX_JSON_ITEMS):
        if item == "{" and len(objects) < MAX_JSON_DEPTH:
            objects.append([])
        elif item == "}" and len(objects) > 1:
            close()
        for pair in json_pairs([(number, item)]):
            add([pair], is_member=bool(pair[1]))
    while len(objects) > 1:
        close()
    return [pair for member in objects[0] for pair in member]


class MatchList:
    """Collects a tool's matches, one for each signature and subject."""

    def __init__(self) -> None:
        self._matches: dict[tuple[str, str], Match] = {}

    def add(self, signature: Signature, source: str, text: str, over: str | None = None, **values: str) -> None:
        """Adds a match. `values` must hold all that the signature's subject names."""
        key = signature.id, signature.subject.format_map(values)
        known = self._matches.get(key)
        if (known.over and not over) if known else len(self._matches) < MAX_MATCHES:
            text = " ".join(text.split())[:MAX_TEXT_CHARS]
            self._matches[key] = Match(signature=signature.id, source=source, text=text, values=values, over=over)

    def search(self, signatures: Iterable[Signature], source: str, line: str, **values: str) -> None:
        """Adds a match for each of these signatures that the line has."""
        for signature in signatures:
            if any(word in line for word in signature.words) and (found := signature.regex.search(line)):
                self.add(signature, source, line, **values | found.groupdict(""))

    def samples(self) -> list[AnySample]:
        return [Matches(matches=tuple(self._matches.values()))] if self._matches else []
