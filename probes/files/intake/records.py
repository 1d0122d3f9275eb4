"""Takes the messages out of structured logs: Docker's json-file, the journal's formats, and log shippers' JSON."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec

from stallwatch.probes.files.intake.lines import Lines, Wrapper

_MESSAGE_KEYS = ("MESSAGE", "log", "message", "msg", "textPayload", "line", "data")
_HOST_KEYS = ("_HOSTNAME", "hostname", "host", "host.name", "node", "nodename", "node_name")
_TIME_KEYS = ("time", "timestamp", "@timestamp")
_KEYS_OF_NO_HOST = frozenset((*_MESSAGE_KEYS, *_TIME_KEYS, "stream", "level", "severity", "priority", "PRIORITY"))
_SAMPLED_ROWS = 50
# Where a record of Docker's or the journal's begins, which may itself have a prefix.
RECORD_START = re.compile(r'\{ ?"(?:log" ?:|(?=[^\n]{0,4000}"(?:__REALTIME_TIMESTAMP|__CURSOR|_HOSTNAME)" ?:))')
# A field of `journalctl -o json-pretty`, `-o export` or `-o verbose`.
_FIELD = re.compile(r'[ \t]*(?:"([A-Z_][A-Z0-9_]*)" ?: (.*?),?|([A-Z_][A-Z0-9_]*)=(.*))$')


class _Entry(NamedTuple):
    row: int
    message: str
    host: str | None = None
    time: str | None = None
    other_fields: str | None = None
    """Of a record with no known key for its host."""


def _decoded(text: str) -> Any:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text)
    return None


def _fields(row: str) -> dict[str, Any]:
    """Returns the JSON object on a row, which may be an item of an array, or else no fields."""
    bare = row.strip(" \t\x1e[],")
    return (_decoded(bare) or {}) if bare.startswith("{") else {}


def _first_text(fields: Mapping[str, Any], keys: Sequence[str]) -> str | None:
    return next((fields[key] for key in keys if isinstance(fields.get(key), str)), None)


def _host(fields: Mapping[str, Any]) -> str | None:
    if isinstance(host := fields.get("host"), dict):  # the Elastic Common Schema
        return _first_text(host, ("name", "hostname"))
    return _first_text(fields, _HOST_KEYS)


def _entry(row: int, fields: Mapping[str, Any]) -> _Entry | None:
    """Returns the message, host and time in a record's fields, or None if it has no message."""
    message = _first_text(fields, _MESSAGE_KEYS)
    if isinstance(fields.get("MESSAGE"), list):  # the journal gives a message with control characters as its bytes
        with suppress(TypeError, ValueError):
            message = bytes(fields["MESSAGE"]).decode(errors="replace")
    if message is None:
        return None
    if "kernel" in (fields.get("_TRANSPORT"), fields.get("SYSLOG_IDENTIFIER")):
        message = f"kernel: {message}"
    microseconds = str(fields.get("__REALTIME_TIMESTAMP", ""))
    time = f"{microseconds[:-6]}.{microseconds[-6:]}" if microseconds else _first_text(fields, _TIME_KEYS)
    if fields.keys() <= _KEYS_OF_NO_HOST:
        return _Entry(row, message, None, time)
    if host := _host(fields):
        return _Entry(row, message, host, time)
    others = {key: value for key, value in fields.items() if key not in _KEYS_OF_NO_HOST and not key.startswith("__")}
    return _Entry(row, message, None, time, msgspec.json.encode(others).decode())


def _as_lines(lines: Lines, entries: Sequence[_Entry]) -> Lines:
    """Returns the entries' messages as lines, each with the number, host and time of its record."""
    rows = [(entry, row.rstrip("\r")) for entry in entries for row in entry.message.removesuffix("\n").split("\n")]
    if entries[-1].message not in ("", lines.rows[-1]):
        rows.append((_Entry(len(lines.rows) - 1, ""), ""))
    messages = lines.rearranged([entry.row for entry, _ in rows], (row for _, row in rows))
    messages = messages.with_unknown_prefixes([entry.other_fields for entry, _ in rows])
    return messages.with_labels(True, [entry.host for entry, _ in rows]).with_times([entry.time for entry, _ in rows])


def _from_json_lines(lines: Lines, *, keeps_newlines: bool) -> Lines:
    """Unwraps a log that has one JSON object on each line.

    With `keeps_newlines`, as in Docker's logs, a message that ends in no newline goes on in the next record.
    """
    entries: list[_Entry] = []
    pieces: list[_Entry] = []
    for at, row in enumerate(lines.rows):
        entry = _entry(at, _fields(row))
        pieces += [entry] if entry else []
        if pieces and (not entry or not keeps_newlines or entry.message.endswith("\n")):
            entries.append(pieces[0]._replace(message="".join(piece.message for piece in pieces)))
            pieces = []
        entries += [] if entry else [_Entry(at, row)]
    return _as_lines(lines, [*entries, *pieces])


def _from_journal_fields(lines: Lines) -> Lines:
    """Unwraps a journal that has one field on each line."""
    return _as_lines(lines, [*_journal_entries(lines.rows), _Entry(len(lines.rows) - 1, "")])


def _journal_entries(rows: Sequence[str]) -> Iterator[_Entry]:
    fields: dict[str, Any] = {}
    message_row = 0
    for at, row in enumerate([*rows, ""]):
        if field := _FIELD.match(row):
            name = field[1] or field[3]
            fields[name] = _decoded(field[2]) if field[1] else field[4]
            message_row = at if name == "MESSAGE" else message_row
            continue
        if entry := _entry(message_row, fields):
            yield entry
        fields = {}
        if row.strip("{} \t"):
            yield _Entry(at, row)


def find_records(head: Sequence[str], known_lines: Sequence[str]) -> Wrapper | None:
    """Returns the kind of record that the rows are, if any.

    A training script may log JSON whose other fields matter, so a record that is neither Docker's nor the journal's
    counts only if it is among the `known_lines`, which hold something that a reader knows.
    """
    sampled = [_fields(row) for row in head[:_SAMPLED_ROWS]]
    records = [fields for fields in sampled if "MESSAGE" in fields or {"log", "stream"} <= fields.keys()]
    records += map(_fields, known_lines)
    if any(_entry(0, fields) for fields in records):
        keeps_newlines = any(str(one.get("log")).endswith("\n") for one in (*sampled, *records))
        return partial(_from_json_lines, keeps_newlines=keeps_newlines)
    names = {field[1] or field[3] for field in map(_FIELD.match, head) if field}
    return _from_journal_fields if "MESSAGE" in names and names & {"_HOSTNAME", "_BOOT_ID", "__CURSOR"} else None
