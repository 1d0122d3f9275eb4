"""Finds the JSON documents in a command's output, which may have been run several times into one file."""

import json
import re
from collections.abc import Iterator
from typing import TypeVar

import msgspec

T = TypeVar("T")
MAX_DAMAGED = 16


def documents(text: str, start: re.Pattern[str], shape: type[T]) -> Iterator[tuple[int, T]]:
    """Yields each document of this shape that begins where `start` matches, with its offset. Damaged ones are left."""
    decoder, at, damaged = json.JSONDecoder(), 0, 0
    while damaged < MAX_DAMAGED and (match := start.search(text, at)):
        try:
            value, at = decoder.raw_decode(text, match.start())
            yield match.start(), msgspec.convert(value, shape)
        except (ValueError, RecursionError, msgspec.ValidationError):
            at, damaged = max(at, match.end()), damaged + 1
