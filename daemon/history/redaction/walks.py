"""Visits the strings of stored records: to collect them by kind, or to copy the records with each one replaced.

A week's history has millions of strings, and few distinct ones. So fields with nothing to do are left out, a table of
simple records is looked up by its wording, and packed stacks are handled as whole arrays of frames.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from stallwatch.daemon.history.packed import NO_FRAMES, PackedStack, decode_frames
from stallwatch.daemon.history.redaction.fields import SETTINGS, Text
from stallwatch.daemon.history.redaction.layouts import Shape, text_fields, wording_of
from stallwatch.daemon.history.redaction.vocabulary import is_own_word
from stallwatch.samples import Stack
from stallwatch.schema.verdicts import Verdict

# How many distinct strings of one kind, arrays of frames, rows of tables, and configurations are remembered.
CACHED_TEXTS, CACHED_ARRAYS, CACHED_ROWS, CACHED_SETTINGS = 1 << 14, 1 << 12, 1 << 14, 16
# A shorter table is walked faster than it is looked up.
LEAST_ROWS = 3
_COLLECTIONS = (tuple, list, set, frozenset)
_NO_NAMES = frozenset((Text.SENTENCE, Text.DROPPED, Text.VERDICT_ID))
_STRING, _STRINGS, _SETTINGS, _RECORDS = Shape.STRING, Shape.STRINGS, Shape.SETTINGS, Shape.RECORDS

Plan = list[tuple[str, Any, Shape]]
"""The name, the rule and the shape of each field of a type that is to be visited."""
TableKey = tuple[object, ...]
Entries = tuple[tuple[str, str], ...]
"""The names and values of a `configuration`."""


def _settings(entries: Entries) -> Iterator[tuple[Text, str, Text, str]]:
    """Yields the name and the value of each entry of a `configuration`, each after its kind."""
    for name, value in entries:
        name_kind = Text.PUBLIC if all(map(is_own_word, re.split(r"[._]", name))) else Text.SENTENCE
        yield name_kind, name, SETTINGS.get(name, Text.SENTENCE), value


def _table_key(records: Sequence[Struct]) -> TableKey | None:
    """Returns a value that is equal for tables which differ only in their figures, or None if the type has no such."""
    if len(records) < LEAST_ROWS or not (wording := wording_of(kind := type(records[0]))):
        return None
    return (kind, *map(wording, records)) if len(set(map(type, records))) == 1 else None


class _Tables(dict[TableKey, Any]):
    """Remembers a result for each table's key. When they have too many rows in all, it starts anew."""

    _rows = 0

    def remember(self, key: TableKey, result: object = None) -> None:
        if self._rows > CACHED_ROWS:
            self.clear()
            self._rows = 0
        self[key] = result
        self._rows += len(key)


class Collector:
    """Collects the strings of records that are names, or that are known to be public."""

    def __init__(self) -> None:
        self.seen: defaultdict[Text, dict[str, None]] = defaultdict(dict)
        """By kind. Names are in the order in which they were met."""
        self._plans: dict[type, Plan] = {}
        self._tables = _Tables()
        self._add_settings = lru_cache(CACHED_SETTINGS)(self._add_entries)
        self._add_names = lru_cache(CACHED_TEXTS)(self._add_names_of_stack)
        self._add_python = lru_cache(CACHED_ARRAYS)(partial(self._add_frames, Text.PYTHON_FRAME))
        self._add_kernel = lru_cache(CACHED_ARRAYS)(partial(self._add_frames, Text.PUBLIC))

    def add(self, value: Any, kind: Text) -> None:
        """Collects all strings in a value. Those inside a struct have the kinds of their fields."""
        if type(value) in self._plans or isinstance(value, Struct):
            self._add_structs((value,))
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
                self.add(one, kind)

    def _plan(self, kind: type[Struct]) -> Plan:
        self._plans[kind] = [
            (name, rule, shape)
            for name, rule, shape, only_text in text_fields(kind)
            if shape is _SETTINGS or not (only_text and rule in _NO_NAMES)
        ]
        return self._plans[kind]

    def _add_structs(self, values: Iterable[Struct]) -> None:
        plans, seen = self._plans, self.seen
        for value in values:
            if (plan := plans.get(type(value))) is None:
                plan = self._plan(type(value))
            for name, rule, shape in plan:
                if not (held := getattr(value, name)):
                    continue
                kind = rule if type(rule) is Text else rule(value)
                if shape is _STRING:
                    if kind not in _NO_NAMES:
                        seen[kind][held] = None
                elif shape is _RECORDS:
                    self._add_records(held)
                elif shape is _STRINGS and kind not in _NO_NAMES:
                    seen[kind].update(dict.fromkeys(filter(None, held)))
                elif shape is _SETTINGS:
                    self._add_settings(tuple(held.items()))
                else:
                    self.add(held, kind)

    def _add_records(self, records: Sequence[Any]) -> None:
        if type(records[0]) is PackedStack:
            self._add_stacks(records)
        elif (key := _table_key(records)) not in self._tables:
            self._add_structs(records)
            if key:
                self._tables.remember(key)

    def _add_entries(self, entries: Entries) -> None:
        for _, _, kind, text in _settings(entries):
            self.add(text, kind)

    def _add_stacks(self, stacks: Sequence[PackedStack]) -> None:
        for names in {(one.name, one.library, one.symbol, one.own_line): None for one in stacks}:
            self._add_names(*names)
        for frames in {b"" + one.python for one in stacks}:  # faster than `bytes()`
            self._add_python(frames)
        for frames in {b"" + one.frames for one in stacks}:
            self._add_kernel(frames)

    def _add_names_of_stack(self, name: str, library: str | None, symbol: str | None, own_line: str | None) -> None:
        stack = Stack(0, 0, name, (), 0, library, symbol, own_line=own_line)
        self._add_structs((stack,))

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
        self._plans: dict[type, Plan] = {}
        self._tables = _Tables()
        """By a table's key, the rows that change, each with its new fields."""
        self._settings = lru_cache(CACHED_SETTINGS)(self._copy_entries)
        self._tuples = lru_cache(CACHED_ARRAYS)(self.copy)
        self._names = lru_cache(CACHED_TEXTS)(self._names_of_stack)
        self._python = lru_cache(CACHED_ARRAYS)(self._python_frames)

    def copy(self, value: Any, kind: Text) -> Any:
        """Returns a copy of a value. What is neither text, a number nor a container of those is dropped."""
        if type(value) in self._plans or isinstance(value, Struct):
            return self._copy_struct(value)
        if isinstance(value, str):
            return self._changes[kind](value) if value else value
        if isinstance(value, tuple) and value and type(value[0]) is PackedStack:
            return self._copy_stacks(value)
        if isinstance(value, _COLLECTIONS):
            items = [self.copy(one, kind) for one in value]
            return tuple(items) if isinstance(value, tuple) else type(value)(items)
        if isinstance(value, dict):
            pairs = () if kind is Text.DROPPED else value.items()
            return {self.copy(key, kind): self.copy(one, kind) for key, one in pairs}
        if value is None or isinstance(value, (int, float)):
            return value
        return b"" if isinstance(value, bytes) else None

    def _plan(self, kind: type[Struct]) -> Plan:
        self._plans[kind] = [
            (name, rule, shape)
            for name, rule, shape, only_text in text_fields(kind)
            if not (only_text and rule is Text.PUBLIC)
        ]
        return self._plans[kind]

    def _copy_struct(self, value: Struct) -> Struct:
        if self._for_verdict and isinstance(value, Verdict):
            return self._for_verdict(value)._copy_struct(value)
        return replace(value, **changed) if (changed := self._new_fields(value)) else value

    def _new_fields(self, value: Struct) -> dict[str, Any]:
        if (plan := self._plans.get(type(value))) is None:
            plan = self._plan(type(value))
        changed: dict[str, Any] = {}
        for name, rule, shape in plan:
            if not (held := getattr(value, name)):
                continue
            kind = rule if type(rule) is Text else rule(value)
            if shape is _STRING:
                if (text := self._changes[kind](held)) != held:
                    changed[name] = text
            elif shape is _RECORDS:
                changed[name] = self._copy_records(held)
            elif shape is _STRINGS and type(held) is tuple:
                changed[name] = self._tuples(held, kind)
            elif shape is _STRINGS and type(held) is dict and kind is not Text.DROPPED:
                changed[name] = dict(zip(self._tuples(tuple(held), kind), held.values(), strict=True))
            elif shape is _SETTINGS:
                changed[name] = dict(self._settings(tuple(held.items())))
            else:
                changed[name] = self.copy(held, kind)
        return changed

    def _copy_records(self, records: Sequence[Any]) -> tuple[Struct, ...]:
        if type(records[0]) is PackedStack:
            return self._copy_stacks(records)
        if not (key := _table_key(records)):
            return tuple(map(self._copy_struct, records))
        if (changes := self._tables.get(key)) is None:
            changes = [(row, changed) for row, one in enumerate(records) if (changed := self._new_fields(one))]
            self._tables.remember(key, changes)
        copies = list(records)
        for row, changed in changes:
            copies[row] = replace(copies[row], **changed)
        return tuple(copies)

    def _copy_entries(self, entries: Entries) -> Entries:
        ruled = _settings(entries)
        return tuple((self.copy(name, name_kind), self.copy(text, kind)) for name_kind, name, kind, text in ruled)

    def _copy_stacks(self, stacks: Sequence[PackedStack]) -> tuple[PackedStack, ...]:
        """Copies only the fields that are named here, so one that is added to `Stack` cannot leak."""
        names_of, python_of, copies = self._names, self._python, []
        for s in stacks:
            name, library, symbol, own_line = names_of(s.name, s.library, s.symbol, s.own_line)
            python = python_of(b"" + s.python)
            copies.append(
                PackedStack(
                    s.pid, s.tid, name, s.frames, s.count, library, symbol, python, s.line, s.collection, own_line
                )
            )
        return tuple(copies)

    def _names_of_stack(self, name: str, library: str | None, symbol: str | None, own_line: str | None) -> Any:
        stack = self.copy(Stack(0, 0, name, (), 0, library, symbol, own_line=own_line), Text.UNKNOWN)
        return stack.name, stack.library, stack.symbol, stack.own_line

    def _python_frames(self, packed: bytes) -> Raw:
        frames = self.copy(decode_frames(packed), Text.PYTHON_FRAME)
        return Raw(msgspec.json.encode(frames)) if frames else NO_FRAMES
