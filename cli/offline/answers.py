"""Reads what `check --json` printed, with whatever a shell or an editor put around it."""

import re
from typing import Any

import msgspec
import webencodings

from stallwatch.schema.verdicts import Answer, unix_time

MAX_BYTES = 64 << 20
_START = re.compile(rf'\{{\s*"({"|".join(Answer.__struct_fields__)})"\s*:', re.ASCII)
_ESCAPE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# clush and pdsh put the node before each line.
_LABEL = re.compile(r"^[\w.-]+: ", re.MULTILINE | re.ASCII)
_DECODER = msgspec.json.Decoder(Answer)


class NoAnswer(ValueError):
    """Raised for text that is no answer at all."""


class MalformedAnswer(ValueError):
    """Raised for text that begins as an answer, but cannot be read."""


class _Header(msgspec.Struct):
    schema: Any = 1


def _body(data: bytes) -> str:
    """Returns the answer's JSON, without colours, node labels and the text around it."""
    text, _ = webencodings.decode(data, "utf-8")
    text = _ESCAPE.sub("", text) if "\x1b" in text else text
    text = _LABEL.sub("", text) if _LABEL.match(text) else text
    start = _START.search(text, 0, 1 << 16)
    if not start or not (start[1] in ("schema", "collect") or '"ruled_out"' in text):
        raise NoAnswer("it is empty" if not text.strip() else "it is no answer of `check --json`")
    return text[start.start() : text.rfind("}") + 1]


def _check_schema(schema: object) -> None:
    if type(schema) is not int:
        raise ValueError(f"its schema is {msgspec.json.encode(schema).decode()[:20]}, where the integer 1 belongs")
    if schema != 1:
        raise MalformedAnswer(f"its answer has schema {str(schema)[:20]}, and this version reads 1")


def decode_answer(data: bytes) -> Answer:
    """Returns the answer in the data. Raises `NoAnswer` or `MalformedAnswer`."""
    body = _body(data)
    try:
        try:
            answer = _DECODER.decode(body)
        except msgspec.ValidationError:  # another schema is the better reason
            _check_schema(msgspec.json.decode(body, type=_Header).schema)
            raise
        _check_schema(answer.schema)
        if '"verdicts"' not in body:
            raise ValueError("it has no verdicts field")
        for time in (answer.time, *(time for one in answer.verdicts for time in (one.since, one.until))):
            unix_time(time or "2000-01-01")
    except MalformedAnswer:
        raise
    except (ValueError, TypeError, OverflowError, RecursionError, msgspec.DecodeError) as error:
        raise MalformedAnswer(
            f"not a whole answer of `check --json` ({re.sub(r' .byte [0-9]+.', '', str(error))[:120]})"
        ) from None
    return answer
