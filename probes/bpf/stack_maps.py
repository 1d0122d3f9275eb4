"""Reads the maps of `stacks.h` and `python.h`, which the profile and the ledger each have."""

import struct
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.program import Program
from stallwatch.probes.bpf.structs import addresses_in
from stallwatch.probes.host import Host
from stallwatch.probes.processes.table import Image
from stallwatch.probes.symbols.kallsyms import UNKNOWN, shared_symbols

Frames = tuple[str, ...]

CACHED = 4096
RELOAD_SYMBOLS_AFTER_S = 30.0
CUT = "[outer frames not read]"
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
_SCHEDULER = ("schedule", "__schedule", "__traceiter_", "bpf_", "__bpf_")


def kernel_addresses(program: Program) -> Callable[[int], Sequence[int]]:
    stacks = program.map(maps.STACKS)
    return lambda key: addresses_in(stack.address) if (stack := stacks.get(key)) else ()


class KernelFrames:
    def __init__(self, host: Host, addresses: Callable[[int], Sequence[int]]) -> None:
        """`addresses` gives those of a stack's key, innermost first."""
        self._host, self._addresses = host, addresses
        self._symbols, self._symbols_at = shared_symbols(host), time.monotonic()
        self._frames: dict[int, Frames] = {}
        self.missed = 0
        """Stacks that had to make room before they were read."""

    def refresh(self) -> bool:
        """Whether the symbols have changed."""
        if time.monotonic() > self._symbols_at + RELOAD_SYMBOLS_AFTER_S:
            symbols, self._symbols_at = shared_symbols(self._host), time.monotonic()
            if symbols is not self._symbols:
                self._symbols, self._frames = symbols, {}
                return True
        return False

    def of(self, key: int) -> Frames:
        if not key:
            return ()
        if (frames := self._frames.get(key)) is None:
            addresses = self._addresses(key)
            if not addresses:
                self.missed += 1
                return (UNKNOWN,)
            if len(self._frames) >= CACHED:
                self._frames.clear()
            frames = self._frames[key] = self._symbols.frames(addresses)
        return frames


@lru_cache(maxsize=CACHED)
def own_frames(frames: Frames) -> Frames:
    """Of a sleeping thread: without the scheduler's frames, and those of our program in it."""
    end = next((at for at, frame in enumerate(frames) if frame.startswith(_SCHEDULER)), len(frames))
    return frames[:end]


def python_frame(name: str, path: str, line: int) -> str:
    return f"{name} ({'/'.join(path.split('/')[-2:]).lstrip('/')}:{line})"


class PythonFrames:
    def __init__(self, program: Program) -> None:
        self._images, self._stacks = program.map(maps.IMAGES), program.map(maps.PYTHON_STACKS)
        self._functions = program.map(maps.FUNCTIONS)
        self._layouts: Mapping[Image, tuple[int, ...]] = {}
        self._frames: dict[int, Frames] = {}
        self._names: dict[int, str] = {}

    def follow(self, layouts: Mapping[Image, tuple[int, ...]]) -> None:
        if layouts == self._layouts:
            return
        for image in self._layouts.keys() - layouts.keys():
            self._images.delete(maps.ImageKey(*image))
        for image, layout in layouts.items() - self._layouts.items():
            with suppress(struct.error):  # the offsets come from a job's file, and may be out of range
                self._images.set(maps.ImageKey(*image), maps.PythonLayout(*layout))
        self._layouts = layouts

    def of(self, key: int) -> Frames:
        if not key:
            return ()
        if (frames := self._frames.get(key)) is None:
            if len(self._frames) >= CACHED:
                self._frames, self._names = {}, {}
            functions = addresses_in(stack.function) if (stack := self._stacks.get(key)) else []
            names = tuple(map(self._name, reversed(functions)))
            frames = (CUT, *names) if len(names) == maps.PYTHON_FRAMES else names
            if frames and UNKNOWN not in frames:
                self._frames[key] = frames
        return frames

    def _name(self, key: int) -> str:
        function = None if key in self._names else self._functions.get(key)
        if function and (name := _text(function.name, function.name_bytes, function.name_width)):
            path = _text(function.file, function.file_bytes, function.file_width)
            self._names[key] = python_frame(name, path, function.line)
        return self._names.get(key, UNKNOWN)


def _text(data: bytes, size: int, width: int) -> str:
    return data[:size].decode(_ENCODINGS[width], errors="replace") if width in _ENCODINGS else ""
