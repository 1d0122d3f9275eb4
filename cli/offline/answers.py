"""Reads what `check --json` printed, in this version or another, with whatever a shell or an editor put around it."""

import codecs
import re
from typing import Any

import msgspec

from stallwatch.schema.signals import Signals
from stallwatch.schema.verdicts import Answer, unix_time

MAX_BYTES = 64 << 20
_START = re.compile(rf'\{{\s*"({"|".join(Answer.__struct_fields__)})"\s*:'.encode())
_ESCAPE = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")
# clush and pdsh put the node before each line.
_LABEL = re.compile(rb"^[\w.-]+: ", re.MULTILINE)
_DECODER = msgspec.json.Decoder(Answer)


class NoAnswer(ValueError):
    """The text is of another kind."""


class MalformedAnswer(ValueError):
    """It begins as an answer, and cannot be read."""


def _body(data: bytes) -> bytes:
    if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        data = data.decode("utf-16", "replace").encode()
    data = _ESCAPE.sub(b"", data) if b"\x1b" in data else data
    data = _LABEL.sub(b"", data) if _LABEL.match(data) else data
    start = _START.search(data, 0, 1 << 16)
    if not start or not (start[1] in (b"schema", b"collect") or b'"ruled_out"' in data):
        raise NoAnswer("it is empty" if not data.strip() else "it is no answer of `check --json`")
    return data[start.start() : data.rfind(b"}") + 1]


def _filled(value: Any, kind: msgspec.inspect.Type) -> Any:
    """Gives null to the fields that an older version did not have."""
    for one in kind.types if isinstance(kind, msgspec.inspect.UnionType) else (kind,):
        if isinstance(one, msgspec.inspect.StructType) and isinstance(value, dict):
            known = (field for field in one.fields if field.name in value or field.required)
            return {field.name: _filled(value.get(field.name), field.type) for field in known}
        if isinstance(one, msgspec.inspect.VarTupleType) and isinstance(value, list):
            return [_filled(item, one.item_type) for item in value]
    return value


def _lenient(body: bytes) -> tuple[Answer, list[str]]:
    fields = msgspec.json.decode(body, type=dict[str, Any])
    if type(schema := fields.get("schema")) is not int:
        raise ValueError(f"its schema is {msgspec.json.encode(schema).decode()[:20]}, where the integer 1 belongs")
    if schema != 1:
        raise MalformedAnswer(f"its answer has schema {str(schema)[:20]}, and this version reads 1")
    for verdict in (one for one in fields.get("verdicts") or () if isinstance(one, dict)):
        if isinstance(lost := verdict.get("lost"), dict):
            lost.setdefault("recent_share", lost.get("share"))
    given, unread = fields.pop("signals", None), list[str]()
    if not isinstance(given, dict | None):
        raise ValueError("its signals are no object")
    signals, shape = dict[str, Any](), msgspec.inspect.type_info(Signals)
    for name, value in given.items() if isinstance(given, dict) else ():
        try:
            signals[name] = getattr(msgspec.convert(_filled({name: value}, shape), Signals), name, None)
        except msgspec.ValidationError:
            unread.append(name)
    answer = msgspec.convert({"time": ""} | fields, Answer)
    known = {name: value for name, value in signals.items() if name in Signals.__struct_fields__}
    return msgspec.structs.replace(answer, signals=Signals(**known)), unread


def decode_answer(data: bytes) -> tuple[Answer, list[str]]:
    """With the signals that had to be left out."""
    body = _body(data)
    try:
        try:
            answer, unread = _DECODER.decode(body), list[str]()
        except msgspec.ValidationError:
            answer, unread = _lenient(body)
        if answer.schema != 1:
            answer, unread = _lenient(body)
        if b'"verdicts"' not in body:
            raise ValueError("it has no verdicts field")
        for time in (answer.time, *(time for one in answer.verdicts for time in (one.since, one.until))):
            unix_time(time or "2000-01-01")
    except MalformedAnswer:
        raise
    except (ValueError, TypeError, OverflowError, RecursionError, msgspec.DecodeError) as error:
        raise MalformedAnswer(
            f"not a whole answer of `check --json` ({re.sub(r' .byte [0-9]+.', '', str(error))[:120]})"
        ) from None
    return answer, unread
