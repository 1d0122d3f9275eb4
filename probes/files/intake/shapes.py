"""Finds the readers' words in a long log by the shapes of its lines, so that its text need not be cleaned or searched.

A line's shape is its text with every digit made a 1. A training log has millions of lines but few shapes, and each
shape is searched only once.
"""

from collections import Counter, defaultdict
from functools import cache, cached_property, lru_cache

from ahocorasick_rs import BytesAhoCorasick

from stallwatch.probes.files.intake.lines import PADDED, SPELLED, Lines, all_words
from stallwatch.probes.files.intake.terminal import ESCAPE
from stallwatch.probes.files.reader import Block

AS_SHAPE = bytes.maketrans(b"0123456789", b"1" * 10)
_MAX_KNOWN_BYTES = 8 << 20
# Stands among a shape's words if only its cleaned text can tell what it holds.
_NEEDS_CLEANING = "\x1b"


def shapes_of(data: bytes) -> list[bytes]:
    """Returns the shape of each whole line."""
    return data.translate(AS_SHAPE).split(b"\n")[:-1]


def without_escapes(data: bytes) -> bytes:
    return ESCAPE.sub("", data.decode()).encode() if b"\x1b" in data else data


class ShapedBlock(Block):
    """Holds whole lines with their shapes. Their colours are removed only if a reader asks for `text`."""

    def __init__(self, lines: Lines, data: bytes, shapes: list[bytes], found: set[str]) -> None:
        self._lines, self.numbers, self.found = lines, lines.numbers, found
        self.data, self.shapes = data, shapes
        """These two still have their colours."""
        self.__post_init__()

    @property
    def raw_text(self) -> str:
        return self._lines.text

    @cached_property
    def text(self) -> str:  # type: ignore[override]
        return ESCAPE.sub("", self._lines.text) if b"\x1b" in self.data else self._lines.text


@cache
def _searcher() -> tuple[list[list[str]], BytesAhoCorasick]:
    """Returns the words that have each shape, and an automaton that finds those shapes."""
    by_shape = defaultdict[bytes, list[str]](list)
    for word in sorted(all_words().difference(PADDED)):
        by_shape[word.encode().translate(AS_SHAPE)].append(word)
    return list(by_shape.values()), BytesAhoCorasick(list(by_shape))


def _word_counts(shape: bytes) -> Counter[str]:
    words, searcher = _searcher()
    matches = searcher.find_matches_as_indexes(shape + b"\n", overlapping=True)
    return Counter(word for index, _, _ in matches for word in words[index])


@lru_cache(maxsize=1024)
def _shared(words: frozenset[str]) -> frozenset[str]:
    """Returns one object for all equal sets, which makes them quick to compare."""
    return words


def _possible_words(shape: bytes) -> frozenset[str]:
    """Returns the words that a line of this shape may hold, depending on its digits."""
    counts, bare = _word_counts(shape), without_escapes(shape)
    if b"\x1b" in bare or b"\r" in bare or (bare != shape and _word_counts(bare) != counts):
        return frozenset([_NEEDS_CLEANING])
    return _shared(frozenset(counts))


class KnownShapes:
    """Remembers the words in each shape of one file's lines."""

    def __init__(self, marks: set[str]) -> None:
        self._stop_words = {*marks, *SPELLED}
        self._words: dict[bytes, frozenset[str]] = {}
        self._bytes = 0

    def block(self, lines: Lines) -> ShapedBlock | None:
        """Returns the lines as a block, unless they hold a mark, need more cleaning, or are mostly of new shapes."""
        if not lines.text.endswith("\n"):
            return None
        if self._bytes > _MAX_KNOWN_BYTES:
            self._words, self._bytes = {}, 0
        data = lines.text.encode()
        shapes = shapes_of(data)
        of_shapes = set(map(self._words.get, shapes))
        if None in of_shapes:
            new = set(shapes).difference(self._words)
            if 2 * len(new) > len(shapes):
                return None
            learned = {shape: _possible_words(shape) for shape in new}
            self._words |= learned
            self._bytes += sum(len(shape) + 100 for shape in new)
            of_shapes.update(learned.values())
        possible = set[str]().union(*filter(None, of_shapes))
        found = {word for word in possible if word in lines.text}
        if _NEEDS_CLEANING in possible or not found.isdisjoint(self._stop_words):
            return None
        return ShapedBlock(lines, data, shapes, found)
