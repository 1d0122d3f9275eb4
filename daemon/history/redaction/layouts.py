"""Works out, once for each stored type, which of its fields may hold text, and in what shape."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import cache
from operator import attrgetter
from typing import Any, Literal, NamedTuple, get_args, get_origin

import msgspec
from msgspec import Struct

from stallwatch.daemon.history.redaction.fields import FIELDS, Rule, Text


class Shape(Enum):
    """Tells how the strings of a field are reached."""

    STRING = auto()
    STRINGS = auto()
    """A tuple of strings, or a dict whose only strings are its keys."""
    SETTINGS = auto()
    """A `configuration`, in which each entry has a rule of its own."""
    RECORDS = auto()
    """A tuple of structs."""
    OTHER = auto()


class Field(NamedTuple):
    """Describes a field that may hold text."""

    name: str
    rule: Rule
    shape: Shape
    only_text: bool
    """It holds no struct."""


def _types_in(kind: object) -> Iterator[object]:
    """Yields the types that a field's type is made of, but for numbers and fixed words."""
    if kind in (int, float, bool, type(None), ...) or get_origin(kind) is Literal:
        return
    if not get_args(kind):
        yield kind
    for argument in get_args(kind):
        yield from _types_in(argument)


def _can_hold_text(kind: object, outer: frozenset[object] = frozenset()) -> bool:
    """Tells whether a type admits any text, itself or in the structs inside it."""
    for one in set(_types_in(kind)) - outer:
        if not (isinstance(one, type) and issubclass(one, Struct)):
            return True
        if any(_can_hold_text(field.type, outer | {one}) for field in msgspec.structs.fields(one)):
            return True
    return False


def _shape(field: msgspec.structs.FieldInfo, rule: Rule) -> Shape:
    def is_one_of(*kinds: Any) -> bool:
        return any(field.type in (kind, kind | None) for kind in kinds)

    if field.name == "configuration" and rule is Text.SENTENCE:
        return Shape.SETTINGS
    if is_one_of(str):
        return Shape.STRING
    if is_one_of(tuple[str, ...], dict[str, int], dict[str, float], dict[str, tuple[int, ...]]):
        return Shape.STRINGS
    inner: list[Any] = [one for one in _types_in(field.type) if isinstance(one, type) and issubclass(one, Struct)]
    return Shape.RECORDS if len(inner) == 1 and is_one_of(tuple[inner[0], ...]) else Shape.OTHER  # type: ignore[valid-type]


@cache
def text_fields(kind: type[Struct]) -> tuple[Field, ...]:
    """Returns the fields of a type that may hold text. One that `FIELDS` does not list is taken for a secret."""
    tables = (FIELDS.get(base, {}) for base in kind.__mro__)
    listed = {name: rule for table in tables for rule, names in table.items() for name in names.split()}
    ruled = ((one, listed.get(one.name, Text.UNKNOWN)) for one in msgspec.structs.fields(kind))
    return tuple(
        Field(one.name, rule, _shape(one, rule), set(_types_in(one.type)) == {str})
        for one, rule in ruled
        if _can_hold_text(one.type)
    )


@cache
def wording_of(kind: type[Struct]) -> Callable[[Any], object] | None:
    """Returns a function that gives all that decides how a struct of this type is redacted, as a hashable value.

    It leaves the figures out, so the value recurs from one minute to the next. None if the type holds more than plain
    strings, or if a rule of it looks at other fields.
    """
    fields = text_fields(kind)
    if fields and all(one.shape is Shape.STRING and isinstance(one.rule, Text) for one in fields):
        return attrgetter(*(one.name for one in fields))
    return None
