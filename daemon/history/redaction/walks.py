"""Visits the strings of stored records: to collect them by kind, or to copy the records with each one replaced.

A week's history has millions of strings, and few distinct ones. So each type's fields are looked up once, those with
nothing to do are left out, and packed stacks are handled as whole arrays of frames.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import starmap
from operator import attrgetter
from typing import Any, Literal, NamedTuple, get_args, get_origin

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from stallwatch.daemon.history.packed import NO_FRAMES, PackedStack, decode_frames
from stallwatch.daemon.history.redaction.fields import FIELDS, SETTINGS, Rule, Text
from stallwatch.daemon.history.redaction.vocabulary import is_own_word
from stallwatch.schema.verdicts import Verdict

# How many distinct strings of one kind, and how many arrays of frames, are remembered.
CACHED_TEXTS, CACHED_ARRAYS = 1 << 14, 1 << 12
_FLAT_TYPES = (tuple[str, ...], dict[str, int], dict[str, float])
_FLAT = (*_FLAT_TYPES, *(kind | None for kind in _FLAT_TYPES))
_NAMES_OF_STACK = attrgetter("name", "library", "symbol", "own_line")
_PYTHON, _KERNEL = attrgetter("python"), attrgetter("frames")
_COLLECTIONS = (tuple, list, set, frozenset)
_NO_NAMES = frozenset((Text.SENTENCE, Text.DROPPED, Text.VERDICT_ID))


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


class _Field(NamedTuple):
    """Describes a field that may hold text."""

    name: str
    rule: Rule
    only_text: bool
    """It holds no struct."""
    is_flat: bool
    """It is a tuple of strings, or a dict from strings to numbers."""


@cache
def _fields(kind: type[Struct]) -> tuple[_Field, ...]:
    tables = (FIELDS.get(base, {}) for base in kind.__mro__)
    listed = {name: rule for table in tables for rule, names in table.items() for name in names.split()}
    return tuple(
        _Field(one.name, listed.get(one.name, Text.UNKNOWN), set(_types_in(one.type)) == {str}, one.type in _FLAT)
        for one in msgspec.structs.fields(kind)
        if _can_hold_text(one.type)
    )


def _settings(settings: Mapping[str, str]) -> Iterator[tuple[Text, str, Text, str]]:
    """Yields the name and the value of each entry of a `configuration`, each after its kind."""
    for name, value in settings.items():
        yield _kind_of_setting_name(name), name, SETTINGS.get(name, Text.SENTENCE), value


@lru_cache(CACHED_TEXTS)
def _kind_of_setting_name(name: str) -> Text:
    return Text.PUBLIC if all(map(is_own_word, re.split(r"[._]", name))) else Text.SENTENCE


class Collector:
    """Collects the strings of records that are names, or that are known to be public."""

    def __init__(self) -> None:
        self.seen: defaultdict[Text, dict[str, None]] = defaultdict(dict)
        """By kind, in the order in which they were met."""
        self._plans: dict[type, list[tuple[str, Any, bool]]] = {}
        self._add_names = lru_cache(CACHED_TEXTS)(self._add_names_of_stack)
        self._add_python = lru_cache(CACHED_ARRAYS)(partial(self._add_frames, Text.PYTHON_FRAME))
        self._add_kernel = lru_cache(CACHED_ARRAYS)(partial(self._add_frames, Text.PUBLIC))

    def add(self, value: Any, kind: Text) -> None:
        """Collects all strings in a value. Those inside a struct have the kinds of their fields."""
        if isinstance(value, Struct):
            self._add_struct(value)
        elif isinstance(value, str):
            if value and kind not in _NO_NAMES:
                self.seen[kind][value] = None
        elif isinstance(value, dict):
            for key, one in value.items():
                self.add(key, kind)
                self.add(one, kind)
        elif isinstance(value, tuple) and value and type(value[0]) is PackedStack:
            self._add_stacks(value)
        elif isinstance(value, _COLLECTIONS):
            for one in value:
                if type(one) in self._plans:
                    self._add_struct(one)
                else:
                    self.add(one, kind)

    def _add_struct(self, value: Struct) -> None:
        if (plan := self._plans.get(type(value))) is None:
            plan = self._plans[type(value)] = [
                (name, rule, is_flat)
                for name, rule, only_text, is_flat in _fields(type(value))
                if name == "configuration" or not (only_text and rule in _NO_NAMES)
            ]
        for name, rule, is_flat in plan:
            if held := getattr(value, name):
                kind = rule if type(rule) is Text else rule(value)
                if type(held) is str and kind not in _NO_NAMES:
                    self.seen[kind][held] = None
                elif is_flat and kind not in _NO_NAMES:
                    self.seen[kind].update(dict.fromkeys(filter(None, held)))
                elif name == "configuration" and kind is Text.SENTENCE:
                    for _, _, value_kind, text in _settings(held):
                        self.add(text, value_kind)
                else:
                    self.add(held, kind)

    def _add_stacks(self, stacks: Sequence[PackedStack]) -> None:
        for names in dict.fromkeys(map(_NAMES_OF_STACK, stacks)):
            self._add_names(*names)
        for field, add in ((_PYTHON, self._add_python), (_KERNEL, self._add_kernel)):
            for frames in dict.fromkeys(map(bytes, map(field, stacks))):
                add(frames)

    def _add_names_of_stack(self, name: str, library: str | None, symbol: str | None, own_line: str | None) -> None:
        self._add_struct(PackedStack(0, 0, name, NO_FRAMES, 0, library, symbol, own_line=own_line))

    def _add_frames(self, kind: Text, frames: bytes) -> None:
        self.seen[kind].update(dict.fromkeys(filter(None, decode_frames(frames))))


class Rewriter:
    """Copies records with every string replaced by what `change` makes of it and its kind. Public strings stay."""

    def __init__(
        self, change: Callable[[Text, str], str], for_verdict: Callable[[Verdict], "Rewriter"] | None = None
    ) -> None:
        """`for_verdict` may give another rewriter for a verdict and all that is inside it."""
        self._changes = {kind: lru_cache(CACHED_TEXTS)(partial(change, kind)) for kind in Text}
        self._for_verdict = for_verdict
        self._plans: dict[type, list[tuple[str, Any]]] = {}
        self._names = lru_cache(CACHED_TEXTS)(self._names_of_stack)
        self._python = lru_cache(CACHED_ARRAYS)(self._python_frames)

    def copy(self, value: Any, kind: Text) -> Any:
        """Returns a copy of a value. What is neither text, a number nor a container of those is dropped."""
        if isinstance(value, Struct):
            return self._copy_struct(value)
        if isinstance(value, str):
            return self._changes[kind](value) if value else value
        if isinstance(value, tuple) and value and type(value[0]) is PackedStack:
            return self._copy_stacks(value)
        if isinstance(value, _COLLECTIONS):
            items = [self._copy_struct(one) if type(one) in self._plans else self.copy(one, kind) for one in value]
            return tuple(items) if isinstance(value, tuple) else type(value)(items)
        if isinstance(value, dict):
            pairs = () if kind is Text.DROPPED else value.items()
            return {self.copy(key, kind): self.copy(one, kind) for key, one in pairs}
        if value is None or isinstance(value, int | float):
            return value
        return b"" if isinstance(value, bytes) else None

    def _copy_struct(self, value: Struct) -> Struct:
        if self._for_verdict and isinstance(value, Verdict):
            return self._for_verdict(value)._copy_struct(value)
        if (plan := self._plans.get(type(value))) is None:
            plan = self._plans[type(value)] = [
                (name, rule)
                for name, rule, only_text, _ in _fields(type(value))
                if not (only_text and rule is Text.PUBLIC)
            ]
        changed: dict[str, object] = {}
        for name, rule in plan:
            if held := getattr(value, name):
                kind = rule if type(rule) is Text else rule(value)
                if type(held) is str:
                    if (text := self._changes[kind](held)) != held:
                        changed[name] = text
                elif name == "configuration" and kind is Text.SENTENCE:
                    changed[name] = {
                        self.copy(key, key_kind): self.copy(text, value_kind)
                        for key_kind, key, value_kind, text in _settings(held)
                    }
                else:
                    changed[name] = self.copy(held, kind)
        return replace(value, **changed) if changed else value

    def _copy_stacks(self, stacks: Sequence[PackedStack]) -> tuple[PackedStack, ...]:
        """Copies only the fields that are named here, so one that is added to `Stack` cannot leak."""
        names = starmap(self._names, map(_NAMES_OF_STACK, stacks))
        pythons = map(self._python, map(bytes, map(_PYTHON, stacks)))
        return tuple(
            PackedStack(s.pid, s.tid, name, s.frames, s.count, library, symbol, python, s.line, s.collection, own_line)
            for s, (name, library, symbol, own_line), python in zip(stacks, names, pythons, strict=True)
        )

    def _names_of_stack(self, name: str, library: str | None, symbol: str | None, own_line: str | None) -> Any:
        stack = PackedStack(0, 0, name, NO_FRAMES, 0, library, symbol, own_line=own_line)
        return _NAMES_OF_STACK(self._copy_struct(stack))

    def _python_frames(self, packed: bytes) -> Raw:
        frames = self.copy(decode_frames(packed), Text.PYTHON_FRAME)
        return Raw(msgspec.json.encode(frames)) if frames else NO_FRAMES
