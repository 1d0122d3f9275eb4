"""Reads the stack of every Python thread in a process from `/proc/PID/mem`, while the process runs on.

All that it reads is a job's, and may change meanwhile or hold anything.
"""

import os
import platform
from contextlib import suppress
from typing import NamedTuple

from stallwatch.probes.bpf.stack_maps import TRUNCATED, python_text
from stallwatch.probes.symbols.interpreters import Layout
from stallwatch.probes.symbols.line_tables import LineTable
from stallwatch.probes.symbols.own_code import own_frame, python_frame

MAX_THREADS, MAX_STACKS, MAX_FRAMES, MAX_CODES = 1024, 64, 128, 2048
MAX_TEXT, MAX_TABLE_BYTES, MAX_DECODED_BYTES = 256, 64 << 10, 1 << 20
_NO_LINES = LineTable(b"", 0, True)
# As in `python.h`.
_FIRST_SHIM_OWNER, _GIL_BYTES, _STRING_LENGTH, _STRING_STATE, _IS_ASCII = 3, 200, 16, 32, 1 << 6
_BYTES_DATA = 32
BLOCK_BYTES, MAX_BLOCKS = 512, 2048
# Where glibc's descriptor of a thread holds the kernel's id of it.
_TID_OFFSET = {"x86_64": 0x2D0, "aarch64": 0xD0}.get(platform.machine(), 0)


class Memory:
    """Reads a process's memory, for one snapshot. What is not mapped reads as nothing, or as 0."""

    def __init__(self, pid: int) -> None:
        self._fd = os.open(f"/proc/{pid}/mem", os.O_RDONLY | os.O_CLOEXEC)
        self._blocks: dict[int, bytes] = {}

    def data(self, address: int, size: int) -> bytes:
        with suppress(OSError, OverflowError):
            return os.pread(self._fd, size, address)
        return b""

    def number(self, address: int, size: int = 8) -> int:
        """Reads a number. The fields of a struct lie together, so the block around it is read and kept."""
        offset = address % BLOCK_BYTES
        if offset + size > BLOCK_BYTES or len(self._blocks) >= MAX_BLOCKS:
            return int.from_bytes(self.data(address, size), "little")
        if (block := self._blocks.get(address - offset)) is None:
            block = self._blocks[address - offset] = self.data(address - offset, BLOCK_BYTES)
        return int.from_bytes(block[offset : offset + size], "little")

    def close(self) -> None:
        os.close(self._fd)


class PythonStack(NamedTuple):
    """Holds one thread's frames, outermost first, and the position of the job's own."""

    frames: tuple[str, ...]
    own: int | None


class _Code(NamedTuple):
    name: str
    path: str
    first_line: int
    lines: LineTable


class LineTables:
    """Decodes the line tables of one snapshot, each once. Beyond a budget, a frame gets its function's first line."""

    def __init__(self) -> None:
        self._known: dict[tuple[bytes, int, bool], LineTable] = {}
        self._left_bytes = MAX_DECODED_BYTES

    def of(self, data: bytes, first_line: int, has_columns: bool) -> LineTable:
        key = data, first_line, has_columns
        if key not in self._known:
            if len(data) > self._left_bytes:
                return _NO_LINES
            self._known[key], self._left_bytes = LineTable(*key), self._left_bytes - len(data)
        return self._known[key]


class PythonThreads:
    """Walks the threads of one interpreter once. Thread ids are those of the process's own PID namespace."""

    def __init__(self, memory: Memory, runtime: int, layout: Layout, tables: LineTables, *, only_main: bool) -> None:
        self._memory, self._layout, self._tables = memory, layout, tables
        self._codes: dict[int, _Code] = {}
        interpreter = memory.number(runtime + layout.main_interpreter)
        self._gil = (runtime if layout.gil_in_runtime else interpreter) + layout.gil_holder
        self.stacks: dict[int, PythonStack] = {}
        self.gil_holder: int | None = None
        state, holder = memory.number(interpreter + layout.first_thread), memory.number(self._gil)
        for _ in range(MAX_THREADS):
            if not state:
                break
            tid = memory.number(memory.number(state + layout.thread_id) + _TID_OFFSET, 4)
            following = memory.number(state + layout.next_thread)
            is_wanted = len(self.stacks) < MAX_STACKS and not only_main
            if (is_wanted or not following) and (stack := self._stack(state)).frames:  # the main thread is the last
                self.stacks[tid] = stack
            if state == holder:
                self.gil_holder = tid
            state = following

    def is_gil(self, futex: int) -> bool:
        return 0 <= futex - self._gil < _GIL_BYTES

    def _stack(self, state: int) -> PythonStack:
        layout, number = self._layout, self._memory.number
        frame, found = number(state + layout.frame), []
        frame = number(frame + layout.in_cframe - 1) if layout.in_cframe else frame
        for _ in range(MAX_FRAMES):
            if not frame:
                break
            address = number(frame + layout.code) & ~7
            is_shim = layout.owner and number(frame + layout.owner, 1) >= _FIRST_SHIM_OWNER
            if not is_shim and (code := self._code(address)).name:
                at = number(frame + layout.instruction, 4)
                instruction = (at - address - layout.bytecode) % 2**32 // 2 if layout.bytecode else at
                found.append((code, code.lines.line_of(instruction) or code.first_line))
            frame = number(frame + layout.caller)
        rows = [(python_frame(code.name, code.path, line), code.path) for code, line in found]
        rows += [(TRUNCATED, "")] if frame else []
        return PythonStack(tuple(text for text, _ in rows[::-1]), own_frame([path for _, path in rows[::-1]]))

    def _code(self, address: int) -> _Code:
        if address not in self._codes:
            if len(self._codes) >= MAX_CODES:
                return _Code("", "", 0, _NO_LINES)
            layout, number = self._layout, self._memory.number
            table, first_line = number(address + layout.line_table), number(address + layout.line, 4)
            data = self._memory.data(table + _BYTES_DATA, min(number(table + _STRING_LENGTH), MAX_TABLE_BYTES))
            name, path = (self._text(number(address + offset)) for offset in (layout.name, layout.file))
            self._codes[address] = _Code(
                name, path, first_line, self._tables.of(data, first_line, bool(layout.bytecode))
            )
        return self._codes[address]

    def _text(self, address: int) -> str:
        """Returns a Python string, or only its end if it is long."""
        state, length = self._memory.number(address + _STRING_STATE, 4), self._memory.number(address + _STRING_LENGTH)
        width, kept = state >> 2 & 7, min(length, MAX_TEXT)
        start = address + (self._layout.ascii_bytes if state & _IS_ASCII else self._layout.compact_bytes)
        return python_text(self._memory.data(start + (length - kept) * width, kept * width), kept * width, width)
