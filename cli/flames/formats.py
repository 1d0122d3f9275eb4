"""Writes profiles as folded stacks, as speedscope's JSON, and as pprof's protocol buffer."""

import gzip
import json
import re

from stallwatch.text import printable
from stallwatch.util.profiles import MICROSECONDS, Folded
from stallwatch.version import VERSION

_PYTHON_FRAME = re.compile(r"(.+) \(([^()]+):(\d{1,9})\)")


def _index_frames(folded: Folded) -> tuple[list[str], list[tuple[list[int], int]]]:
    """Returns the frames' names, and each stack as indexes into them, outermost first, with its weight."""
    numbers: dict[str, int] = {}
    stacks = [
        ([numbers.setdefault(name, len(numbers)) for name in printable(stack).split(";")], weight)
        for stack, weight in sorted(folded.items())
    ]
    return list(numbers), stacks


def _parse_frame(frame: str) -> tuple[str, str, int]:
    """Returns a frame's function, file and line. Only a Python frame has the last two."""
    return (match[1], match[2], int(match[3])) if (match := _PYTHON_FRAME.fullmatch(frame)) else (frame, "", 0)


def _is_clock(unit: str) -> bool:
    return unit in ("cpu-clock", "task-clock")


def folded_text(folded: Folded) -> str:
    return "".join(f"{printable(stack)} {weight}\n" for stack, weight in sorted(folded.items()))


def speedscope(folded: Folded, unit: str, title: str) -> str:
    names, stacks = _index_frames(folded)
    profile = {
        "type": "sampled",
        "name": printable(title),
        "unit": unit if unit == MICROSECONDS else "nanoseconds" if _is_clock(unit) else "none",
        "startValue": 0,
        "endValue": sum(folded.values()),
        "samples": [frames for frames, _ in stacks],
        "weights": [weight for _, weight in stacks],
    }
    frames = [
        {"name": name, **({"file": file, "line": line} if file else {})}
        for name, file, line in map(_parse_frame, names)
    ]
    document = {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "exporter": f"stallwatch@{VERSION}",
        "name": printable(title),
        "shared": {"frames": frames},
        "profiles": [profile],
    }
    return json.dumps(document, separators=(",", ":")) + "\n"


def _varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*out, number])


def _message(*fields: tuple[int, int | bytes]) -> bytes:
    """Encodes a protocol buffer message from its field numbers and values."""
    return b"".join(
        _varint(tag << 3) + _varint(value)
        if isinstance(value, int)
        else _varint(tag << 3 | 2) + _varint(len(value)) + value
        for tag, value in fields
    )


def pprof(folded: Folded, unit: str, *, off_cpu: bool) -> bytes:
    """Returns a gzipped pprof profile. The numbers below are the field numbers of pprof's `profile.proto`."""
    (names, stacks), strings = _index_frames(folded), {"": 0}

    def string_index(value: str) -> int:
        return strings.setdefault(value, len(strings))

    timed = unit == MICROSECONDS or _is_clock(unit)
    kind = ("delay" if off_cpu else "cpu") if timed else printable(unit)
    scale, fields = 1000 if unit == MICROSECONDS else 1, list[tuple[int, int | bytes]]()
    fields.append((1, _message((1, string_index(kind)), (2, string_index("nanoseconds" if timed else "count")))))
    for frames, weight in stacks:
        locations = b"".join(_varint(index + 1) for index in reversed(frames))
        fields.append((2, _message((1, locations), (2, _varint(min(weight * scale, 2**63 - 1))))))
    # One mapping that has its functions and lines, so that pprof looks for no binary.
    fields.append((3, _message((1, 1), (5, string_index("stallwatch")), (7, 1), (8, 1), (9, 1))))
    for number, (name, file, line) in enumerate(map(_parse_frame, names), 1):
        fields.append((4, _message((1, number), (2, 1), (4, _message((1, number), (2, line))))))
        fields.append((5, _message((1, number), (2, string_index(name)), (4, string_index(file)), (5, line))))
    return gzip.compress(_message(*fields, *((6, value.encode()) for value in strings)), mtime=0)
