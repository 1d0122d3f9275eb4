"""Parses the ELF files of jobs with no privileges, as the child process of `symbolizer.py`.

It imports little, to stay small.
"""

import ctypes
import json
import os
import re
import socket
import struct
import sys
import time
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stallwatch.probes.sandbox import unprivileged
    from stallwatch.probes.symbols import elf, interpreters
else:  # import the neighbours by path, without the rest of the package
    sys.path += [os.path.dirname(__file__), os.path.join(os.path.dirname(__file__), "..", "sandbox")]
    import elf
    import interpreters
    import unprivileged

MAX_NAME, MAX_DEMANGLED = 120, 1 << 17
# An open file keeps its mount busy, so it is closed this soon after its last use.
KEEP_S = 20.0
# Each sorted function takes 16 bytes.
LARGE_FILE_FUNCTIONS, MAX_CLOSED_FUNCTIONS = 2000, 750_000
MALFORMED_FILE_ERRORS = (ValueError, IndexError, OverflowError, OSError, struct.error)

_libc = ctypes.CDLL(None)


@cache
def _demangler() -> Any:
    with suppress(OSError):
        function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
        function.restype = ctypes.c_void_p
        return function
    return None


def readable(name: bytes) -> str:
    """Demangles and shortens a symbol. A C++ name loses its parameters and template arguments."""
    pointer = _demangler()(name, None, None, None) if name.startswith(b"_Z") and _demangler() else None
    if not pointer:
        return name.decode(errors="replace")[:MAX_NAME]
    text = ctypes.string_at(pointer).decode(errors="replace").replace("(anonymous namespace)::", "")
    _libc.free(ctypes.c_void_p(pointer))
    if len(text) > MAX_DEMANGLED:  # every few bytes of a mangled name can double its length
        return name.decode(errors="replace")[:MAX_NAME]
    text, found = re.sub(r"(?<=operator)[<>]+", lambda sign: sign[0].translate({60: 1, 62: 2}), text), 1
    while found:
        text, found = re.subn(r"<[^<>]*>", "", text)
    text = re.split(r"(?<!operator)\(", text)[0].translate({1: "<", 2: ">"}).strip()
    return (text if "operator" in text else text.rpartition(" ")[2])[-MAX_NAME:]


def answer(file: elf.Elf, offsets: list[int] | None) -> dict[str, Any]:
    """Returns the functions at these offsets. With None, it returns the file's Python and its `environ`."""
    if offsets is None:
        environ = file.defined(("environ",)).get("environ")
        return {"python": interpreters.identify(file), "environ": environ and environ - file.code_shift}
    return {"functions": [(start, end, readable(name)) for start, end, name in map(file.function_at, offsets)]}


class Files:
    """Holds the files that were asked about. A closed one keeps its sorted symbols, which take a second to make."""

    def __init__(self) -> None:
        self._open: dict[str, tuple[float, elf.Elf]] = {}
        self._closed: dict[str, elf.Elf] = {}
        """The one that was used longest ago is first."""

    def get(self, key: str, fds: list[int]) -> elf.Elf:
        """Returns a file. If that is not open, it takes its descriptor out of `fds`."""
        if key in self._open:
            file = self._open[key][1]
        else:
            fd = fds[0]
            file = self._closed.pop(key) if key in self._closed else elf.Elf(fd)
            file.fd = fds.pop(0)
        self._open[key] = time.monotonic(), file
        return file

    def close_unused(self) -> None:
        for key in [key for key, (used, _) in self._open.items() if time.monotonic() - used > KEEP_S]:
            file = self._open.pop(key)[1]
            os.close(file.fd)
            if file.indexed_functions >= LARGE_FILE_FUNCTIONS:
                self._closed[key] = file
        while sum(file.indexed_functions for file in self._closed.values()) > MAX_CLOSED_FUNCTIONS:
            del self._closed[next(iter(self._closed))]


def serve(channel: socket.socket) -> None:
    """Answers requests until the channel closes.

    Running out of memory ends the process, and the next one starts with none of the tables that it held.
    """
    files = Files()
    channel.settimeout(KEEP_S)
    while True:
        files.close_unused()
        try:
            message, fds, _, _ = socket.recv_fds(channel, 1 << 16, 1)
        except TimeoutError:
            continue
        if not message:
            return
        key, offsets = json.loads(message)
        try:
            reply = answer(files.get(key, fds), offsets)
        except MALFORMED_FILE_ERRORS:
            reply = {}
        for fd in fds:
            os.close(fd)
        channel.send(json.dumps(reply).encode())


if __name__ == "__main__":
    unprivileged.give_up_privileges()
    serve(socket.socket(fileno=0))
