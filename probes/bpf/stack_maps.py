"""Turns stack keys into frame names, from the maps of `stacks.h` and `python.h`.

The profile program and the ledger program each have their own copy of these maps.
"""

import struct
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.program import BpfProgram
from stallwatch.probes.bpf.running_lines import RunningLines
from stallwatch.probes.bpf.structs import addresses_in
from stallwatch.probes.host import Host
from stallwatch.probes.processes.table import Image
from stallwatch.probes.symbols.kallsyms import UNKNOWN, shared_symbols
from stallwatch.probes.symbols.own_code import python_frame
from stallwatch.util.caches import RecentCache, stack_cache

Frames = tuple[str, ...]

CACHED_FOR_S, MAX_CACHED = 60.0, 1024
RELOAD_SYMBOLS_AFTER_S = 30.0
TRUNCATED = "[outer frames not read]"
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
_NOT_PYTHON = (0,) * len(maps.PythonLayout.__struct_fields__)
_SCHEDULER = ("schedule", "__schedule", "__traceiter_", "bpf_", "__bpf_")


def kernel_addresses(program: BpfProgram) -> Callable[[int], Sequence[int]]:
    """Returns a function that looks up the addresses of a kernel stack by its key."""
    stacks = program.map(maps.STACKS)
    return lambda key: addresses_in(stack.address) if (stack := stacks.get(key)) else ()


class KernelFrames:
    """Names the frames of kernel stacks, and caches them by stack key."""

    def __init__(self, host: Host, addresses: Callable[[int], Sequence[int]]) -> None:
        """`addresses` returns the addresses for a stack key, innermost first."""
        self._host, self._addresses = host, addresses
        self._symbols, self._symbols_at = shared_symbols(host), time.monotonic()
        self._frames = RecentCache[int, Frames](CACHED_FOR_S, MAX_CACHED)
        self.missed = 0
        """Counts the stacks that were evicted from the map before they were read."""

    def refresh(self) -> bool:
        """Checks now and then for new kernel symbols, and returns whether they have changed. Call it in each tick."""
        self._frames.age(time.monotonic())
        if time.monotonic() > self._symbols_at + RELOAD_SYMBOLS_AFTER_S:
            symbols, self._symbols_at = shared_symbols(self._host), time.monotonic()
            if symbols is not self._symbols:
                self._symbols = symbols
                self._frames.clear()
                return True
        return False

    def of(self, key: int) -> Frames:
        """Returns the frames of a stack, outermost first. Key 0 stands for no stack."""
        if not key:
            return ()
        if (frames := self._frames.get(key)) is None:
            addresses = self._addresses(key)
            if not addresses:
                self.missed += 1
                return (UNKNOWN,)
            frames = self._frames.put(key, self._symbols.frames(addresses))
        return frames


@stack_cache
def without_scheduler(frames: Frames) -> Frames:
    """Cuts the frames of the scheduler, and of our BPF program in it, off a sleeping thread's stack."""
    end = next((at for at, frame in enumerate(frames) if frame.startswith(_SCHEDULER)), len(frames))
    return frames[:end]


class _Function(NamedTuple):
    frame: str
    name: str
    path: str
    line: int


class _Stack(NamedTuple):
    frames: Frames
    own: int
    """The key of the job's own function, or 0."""


class PythonFrames:
    """Tells BPF how to walk the frames of each Python, and names the stacks that it has taken."""

    def __init__(self, program: BpfProgram) -> None:
        self._images, self._stacks = program.map(maps.IMAGES), program.map(maps.PYTHON_STACKS)
        self._functions, self._lines = program.map(maps.FUNCTIONS), RunningLines(program)
        self._layouts: Mapping[Image, tuple[int, ...]] = {}
        self._known_stacks = RecentCache[int, _Stack](CACHED_FOR_S, MAX_CACHED)
        self._known_functions = RecentCache[int, _Function](CACHED_FOR_S, MAX_CACHED)
        self._own_lines = RecentCache[int, str](CACHED_FOR_S, MAX_CACHED)

    def set_layouts(self, layouts: Mapping[Image, tuple[int, ...]]) -> None:
        """Brings the `images` map up to date with the images of the jobs' processes. Call it in each tick."""
        self._lines.begin_tick()
        now = time.monotonic()
        for cache in (self._known_stacks, self._known_functions, self._own_lines):
            cache.age(now)
        if layouts == self._layouts:
            return
        for image in self._layouts.keys() - layouts.keys():
            self._images.delete(maps.ImageKey(*image))
        for image, layout in layouts.items() - self._layouts.items():
            with suppress(struct.error, TypeError):  # the offsets come from a job's file, and may be anything
                self._images.set(maps.ImageKey(*image), maps.PythonLayout(*layout or _NOT_PYTHON))
        self._layouts = layouts

    def of(self, key: int) -> Frames:
        """Returns the frames of a stack, outermost first. Key 0 stands for no stack."""
        return self._stack(key & ~maps.INSTRUCTION_BITS).frames if key else ()

    def own_line(self, key: int) -> str | None:
        """Returns the job's own frame in a stack, with the line that it runs."""
        if not (number := key & maps.INSTRUCTION_BITS):
            return None
        if (frame := self._own_lines.get(key)) is None:
            own = self._stack(key - number).own
            function = self._function(own) if own else None
            if not function or not (table := self._lines.table(own, function.line)):
                return None
            line = table.line_of(number - 1)
            frame = self._own_lines.put(key, python_frame(function.name, function.path, line) if line else "")
        return frame or None

    def _stack(self, key: int) -> _Stack:
        if (known := self._known_stacks.get(key)) is None:
            if (stack := self._stacks.get(key)) is None:
                return _Stack((), 0)
            functions = map(self._function, reversed(addresses_in(stack.function)))
            names = tuple(function.frame if function else UNKNOWN for function in functions)
            known = _Stack((TRUNCATED, *names) if len(names) == maps.PYTHON_FRAMES else names, stack.own)
            if UNKNOWN not in names:
                self._known_stacks.put(key, known)
        return known

    def _function(self, key: int) -> _Function | None:
        if known := self._known_functions.get(key):
            return known
        found = self._functions.get(key)
        if not (found and (name := python_text(found.name, found.name_bytes, found.name_width))):
            return None
        path = python_text(found.file, found.file_bytes, found.file_width)
        return self._known_functions.put(key, _Function(python_frame(name, path, found.line), name, path, found.line))


def python_text(data: bytes, size: int, width: int) -> str:
    """Decodes the data of a Python string, whose characters take `width` bytes each."""
    return data[:size].decode(_ENCODINGS[width], errors="replace") if width in _ENCODINGS else ""
