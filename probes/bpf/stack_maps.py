"""Turns stack keys into frame names, from the maps of `stacks.h` and `python.h`.

The profile program and the ledger program each have their own copy of these maps.
"""

import struct
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.program import BpfProgram
from stallwatch.probes.bpf.structs import addresses_in
from stallwatch.probes.host import Host
from stallwatch.probes.processes.table import Image
from stallwatch.probes.symbols.kallsyms import UNKNOWN, shared_symbols

Frames = tuple[str, ...]

MAX_CACHED = 4096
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
        self._frames: dict[int, Frames] = {}
        self.missed = 0
        """Counts the stacks that were evicted from the map before they were read."""

    def refresh(self) -> bool:
        """Checks now and then for new kernel symbols, and returns whether they have changed."""
        if time.monotonic() > self._symbols_at + RELOAD_SYMBOLS_AFTER_S:
            symbols, self._symbols_at = shared_symbols(self._host), time.monotonic()
            if symbols is not self._symbols:
                self._symbols, self._frames = symbols, {}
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
            if len(self._frames) >= MAX_CACHED:
                self._frames.clear()
            frames = self._frames[key] = self._symbols.frames(addresses)
        return frames


@lru_cache(maxsize=MAX_CACHED)
def without_scheduler(frames: Frames) -> Frames:
    """Cuts the frames of the scheduler, and of our BPF program in it, off a sleeping thread's stack."""
    end = next((at for at, frame in enumerate(frames) if frame.startswith(_SCHEDULER)), len(frames))
    return frames[:end]


def python_frame(name: str, path: str, line: int) -> str:
    """Formats a Python frame as `name (folder/file:line)`."""
    return f"{name} ({'/'.join(path.split('/')[-2:]).lstrip('/')}:{line})"


class PythonFrames:
    """Tells BPF how to walk the frames of each Python, and names the stacks that it has taken."""

    def __init__(self, program: BpfProgram) -> None:
        self._images, self._stacks = program.map(maps.IMAGES), program.map(maps.PYTHON_STACKS)
        self._functions = program.map(maps.FUNCTIONS)
        self._layouts: Mapping[Image, tuple[int, ...]] = {}
        self._frames: dict[int, Frames] = {}
        self._names: dict[int, str] = {}

    def set_layouts(self, layouts: Mapping[Image, tuple[int, ...]]) -> None:
        """Brings the `images` map up to date with the images of the jobs' processes."""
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
        if not key:
            return ()
        if (frames := self._frames.get(key)) is None:
            if len(self._frames) >= MAX_CACHED:
                self._frames, self._names = {}, {}
            functions = addresses_in(stack.function) if (stack := self._stacks.get(key)) else []
            names = tuple(map(self._name, reversed(functions)))
            frames = (TRUNCATED, *names) if len(names) == maps.PYTHON_FRAMES else names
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
    """Decodes the data of a Python string, whose characters take `width` bytes each."""
    return data[:size].decode(_ENCODINGS[width], errors="replace") if width in _ENCODINGS else ""
