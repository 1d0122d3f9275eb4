"""Writes profiles as folded stacks, as speedscope's JSON, and as pprof's protocol buffer.

Each writer streams the stacks into a file, so a profile may be larger than memory.
"""

import gzip
import io
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import IO

from stallwatch.probes.files.profiles.sorted_stacks import in_order
from stallwatch.text import printable
from stallwatch.util.profiles import MICROSECONDS, Folded
from stallwatch.version import VERSION

_PYTHON_FRAME = re.compile(r"(.+) \(([^()]+):(\d{1,9})\)")
# The memory for the names of frames, which is enough for about 400,000.
MAX_NAME_BYTES = 80 << 20
_ENTRY_BYTES = 160
_BUFFER_BYTES = 1 << 20


class _FrameTable(dict[str, bytes]):
    """Maps a frame's name to its encoded number, and has `define` write each new frame and encode its number.

    Where the names outgrow `MAX_NAME_BYTES`, the later half is forgotten, and one that comes again is defined again.
    The current stack's are kept. Stacks come sorted, so a caller has one number for all its callees.
    """

    def __init__(self, define: Callable[[int, str], bytes]) -> None:
        super().__init__()
        self._define = define
        self._count = self._size_bytes = 0
        self._later: list[str] = []

    def __missing__(self, name: str) -> bytes:
        self[name] = encoded = self._define(self._count, printable(name))
        self._count += 1
        self._size_bytes += _ENTRY_BYTES + len(name)
        if self._size_bytes > MAX_NAME_BYTES // 2:
            self._later.append(name)
        return encoded

    def stacks(self, folded: Folded) -> Iterator[tuple[list[bytes], int]]:
        """Yields each stack as the encoded numbers of its frames, outermost first, with its weight."""
        for stack, weight in in_order(folded):
            names = stack.split(";")
            yield list(map(self.__getitem__, names)), weight
            if self._size_bytes > MAX_NAME_BYTES:
                forgotten = set(self._later).difference(names)
                for name in forgotten:
                    del self[name]
                self._later, self._size_bytes = [name for name in self._later if name in self], MAX_NAME_BYTES // 2


def _parse_frame(frame: str) -> tuple[str, str, int]:
    """Returns a frame's function, file and line. Only a Python frame has the last two."""
    match = _PYTHON_FRAME.fullmatch(frame) if frame.endswith(")") else None
    return (match[1], match[2], int(match[3])) if match else (frame, "", 0)


def _is_clock(unit: str) -> bool:
    return unit in ("cpu-clock", "task-clock")


def write_folded(file: IO[bytes], folded: Folded) -> None:
    file.writelines(f"{printable(stack)} {weight}\n".encode() for stack, weight in in_order(folded))


def write_speedscope(file: IO[bytes], folded: Folded, unit: str, title: str) -> None:
    """Writes speedscope's JSON. The weights and the frames wait in temporary files until the samples are written."""
    name, total = json.dumps(printable(title)), 0
    its_unit = unit if unit == MICROSECONDS else "nanoseconds" if _is_clock(unit) else "none"
    with tempfile.TemporaryFile() as weights, tempfile.TemporaryFile() as frames:

        def define(number: int, frame: str) -> bytes:
            function, source, line = _parse_frame(frame)
            place = f',"file":{json.dumps(source)},"line":{line}' if source else ""
            frames.write(f'{"," if number else ""}{{"name":{json.dumps(function)}{place}}}'.encode())
            return b"%d" % number

        file.write(
            f'{{"$schema":"https://www.speedscope.app/file-format-schema.json","exporter":"stallwatch@{VERSION}",'
            f'"name":{name},"profiles":[{{"type":"sampled","name":{name},"unit":"{its_unit}","samples":['.encode()
        )
        comma = b""
        for numbers, weight in _FrameTable(define).stacks(folded):
            file.write(b"%b[%b]" % (comma, b",".join(numbers)))
            weights.write(b"%b%d" % (comma, weight))
            comma, total = b",", total + weight
        for before, part in (
            (b'],"startValue":0,"endValue":%d,"weights":[' % total, weights),
            (b']}],"shared":{"frames":[', frames),
        ):
            file.write(before)
            part.seek(0)
            shutil.copyfileobj(part, file)
        file.write(b"]}}\n")


_BYTES = [bytes([number]) for number in range(0x80)]


def _varint(number: int) -> bytes:
    if number < 0x80:
        return _BYTES[number]
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def _message(*fields: tuple[int, int | bytes]) -> bytes:
    """Encodes a protocol buffer message from its field numbers, which are below 16, and values."""
    encoded = b""
    for tag, value in fields:
        if isinstance(value, int):
            encoded += _BYTES[tag << 3] + _varint(value)
        else:
            encoded += _BYTES[tag << 3 | 2] + _varint(len(value)) + value
    return encoded


_FIELD_1, _IN_MAPPING_1 = _varint(1 << 3), _message((2, 1))


def write_pprof(file: IO[bytes], folded: Folded, unit: str, *, off_cpu: bool) -> None:
    """Writes a gzipped pprof profile. The numbers below are the field numbers of pprof's `profile.proto`.

    A message's fields may come in any order, so each string, function and location is written when it is first met.
    """
    timed = unit == MICROSECONDS or _is_clock(unit)
    kind = ("delay" if off_cpu else "cpu") if timed else printable(unit)
    scale, indexes = 1000 if unit == MICROSECONDS else 1, itertools.count()
    with gzip.GzipFile("", "wb", 4, file, mtime=0) as packed, io.BufferedWriter(packed, _BUFFER_BYTES) as out:

        def string_index(value: str) -> int:
            out.write(_message((6, value.encode())))
            return next(indexes)

        source_index = lru_cache(maxsize=1024)(string_index)

        def define(index: int, frame: str) -> bytes:
            (name, source, line), number = _parse_frame(frame), _varint(index + 1)
            # A location, its line and its function all begin with this number, in field 1.
            own_id = _FIELD_1 + number
            in_function, function = own_id, own_id + _message((2, string_index(name)))
            if source:
                in_function += _message((2, line))
                function += _message((4, source_index(source)), (5, line))
            out.write(_message((4, own_id + _IN_MAPPING_1 + _message((4, in_function))), (5, function)))
            return number

        string_index("")
        out.write(
            _message((1, _message((1, string_index(kind)), (2, string_index("nanoseconds" if timed else "count")))))
        )
        # One mapping that has its functions and lines, so that pprof looks for no binary.
        out.write(_message((3, _message((1, 1), (5, string_index("stallwatch")), (7, 1), (8, 1), (9, 1)))))
        for numbers, weight in _FrameTable(define).stacks(folded):
            value = _varint(min(weight * scale, 2**63 - 1))
            out.write(_message((2, _message((1, b"".join(reversed(numbers))), (2, value)))))
