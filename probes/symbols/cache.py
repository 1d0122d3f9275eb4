"""Names the addresses in the processes of jobs, and finds their Python interpreters."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stallwatch.probes.probe import Context, SharedState
from stallwatch.probes.processes.table import Image, Process, read_stat
from stallwatch.probes.symbols.mappings import Mapping, mapping_at, read_mappings
from stallwatch.probes.symbols.symbolizer import ElfSymbolizer, Python

# Reading `maps` takes the process's mmap lock, so a miss alone is no reason to read it again at once.
REREAD_AFTER_S = 5.0
MAX_AGE_S = 120.0
KEEP_GONE_S = 5.0
# These bound the work of one tick in a fork storm.
MAX_READS = 16
MAX_IMAGES = 1024
MAX_NAMED, NAMED_FOR_S = 2048, 60.0
_LIBC = re.compile(r"libc[.-]|ld-musl-")
_LIBPYTHON = re.compile(r"libpython\d\.\d")


# Locates code: a PID, the `start_stack` of the image that it ran at the time (0 if unknown), and an address.
CodeAddress = tuple[int, int, int]


class NativeFrame(NamedTuple):
    """Names the library and the function at an address, as far as they are known."""

    library: str | None = None
    symbol: str | None = None


UNNAMED = NativeFrame()


@dataclass
class _ImageInfo:
    """Holds what is known of the processes that run one image."""

    image: Image
    first_seen: float
    last_seen: float
    mappings: dict[int, tuple[float, list[Mapping]]] = field(default_factory=dict)
    """By PID, with the time of reading."""
    python: Python | None = None
    runtime: int = 0
    next_check: float = 0.0
    environ: int | None = None


class SymbolCache(SharedState):
    """Caches the mappings, symbols and Python layouts of the jobs' processes, until shortly after they exit."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._host, self._symbolizer = context.host, ElfSymbolizer(context)
        self._images: dict[Image, _ImageInfo] = {}
        self._of_pid: dict[int, _ImageInfo] = {}
        self._by_stack: dict[int, _ImageInfo] = {}
        self._reads = 0
        self._named: dict[CodeAddress, NativeFrame] = {}
        self._named_until = 0.0
        self.dropped = 0
        """Counts, in each tick, the processes for whose image there was no room."""
        self.settled = True
        """Whether no file is still being read to tell if it is a Python."""
        self.layouts: dict[Image, tuple[int, ...]] = {}
        """The values of `struct layout` for each image of a job; empty if it is no Python that we know."""

    def follow(self, processes: Iterable[Process]) -> None:
        """Tracks the images of these processes, and forgets those that are long gone. Call it once a tick."""
        now, self._reads, due = time.monotonic(), 0, {}
        images = {image: info for image, info in self._images.items() if now - info.last_seen < KEEP_GONE_S}
        of_pid = {pid: info for pid, info in self._of_pid.items() if info.image in images and pid in info.mappings}
        for process in processes:
            if (image := process.stat.image) and (image in images or len(images) < MAX_IMAGES):
                info = of_pid[process.pid] = images.get(image) or images.setdefault(image, _ImageInfo(image, now, now))
                info.last_seen = now
                if process.alive and not info.python and now >= info.next_check:
                    due[image] = process.pid
            elif image:
                self.dropped += 1
        self._images, self._of_pid = images, of_pid
        self._by_stack = {image.start_stack: info for image, info in images.items()}
        for info in images.values():
            if len(info.mappings) > 1:
                kept = {pid: entry for pid, entry in info.mappings.items() if now - entry[0] < MAX_AGE_S}
                info.mappings = kept or dict([info.mappings.popitem()])
        self._find_pythons(due, now)
        self.layouts = {
            image: (info.runtime, *info.python.layout) if info.python and info.python.layout else ()
            for image, info in images.items()
        }

    @property
    def stuck_on(self) -> str | None:
        """The name of a file whose reading hangs, if there is one."""
        return self._symbolizer.stuck_on

    def placeholder_frames(self, pid: int) -> tuple[str, ...]:
        """Returns a frame that stands in for those of a Python that cannot be read, or nothing."""
        python = info.python if (info := self._of_pid.get(pid)) else None
        return (f"[{python.version}: frames not read]",) if python and not python.layout else ()

    def name(self, codes: Sequence[CodeAddress]) -> list[NativeFrame]:
        """Returns the library and function at each address. A symbol that is not read in time is left out."""
        if len(self._named) > MAX_NAMED or time.monotonic() > self._named_until:
            self._named, self._named_until = {}, time.monotonic() + NAMED_FOR_S
        fresh = self._name(new) if (new := {code for code in codes if code not in self._named}) else {}
        return [self._named.get(code) or fresh.get(code, UNNAMED) for code in codes]

    def _name(self, codes: Iterable[CodeAddress]) -> dict[CodeAddress, NativeFrame]:
        by_mapping: defaultdict[Mapping, list[CodeAddress]] = defaultdict(list)
        for code in codes:
            if mapping := self._mapping(*code):
                by_mapping[mapping].append(code)
        natives: dict[CodeAddress, NativeFrame] = {}
        lacking = {
            mapping: rest for mapping, some in by_mapping.items() if (rest := self._look_up(mapping, some, natives))
        }
        for mapping, rest in lacking.items():
            self._symbolizer.ask(rest[-1][0], mapping, {code[2] - mapping.start + mapping.offset for code in rest})
        self._symbolizer.wait()
        for mapping, rest in lacking.items():
            self._look_up(mapping, rest, natives)
        return natives

    def _look_up(
        self, mapping: Mapping, codes: list[CodeAddress], natives: dict[CodeAddress, NativeFrame]
    ) -> list[CodeAddress]:
        """Puts what is known of some addresses in one mapping into `natives`. Returns those with no known function."""
        file, library, lacking = self._symbolizer.file(mapping), mapping.name or None, []
        for code in codes:
            symbol = file.function_at(code[2] - mapping.start + mapping.offset)
            natives[code] = NativeFrame(library, symbol or None)
            if symbol is None:
                lacking.append(code)
            elif code[1]:
                self._named[code] = natives[code]
        return lacking

    def environ_address(self, pid: int) -> int | None:
        """Returns the address of a process's `environ`. A program that uses it has its own copy, in place of libc's."""
        image = stat.image if (stat := read_stat(self._host, pid)) else None
        info = self._images.get(image) if image else None
        address = (info and info.environ) or self._find_environ(pid, image)
        if info:
            info.environ = address
        return address

    def _find_environ(self, pid: int, image: Image | None) -> int | None:
        mappings = read_mappings(self._host, pid)
        program = mapping_at(mappings, image.start_code) if image else None
        files = [one for one in (program, next((one for one in mappings if _LIBC.match(one.name)), None)) if one]
        for mapping in files:
            if not self._symbolizer.file(mapping).identified:
                self._symbolizer.ask(pid, mapping)
        self._symbolizer.wait()
        for mapping in files:
            file = self._symbolizer.file(mapping)
            if file.environ or not file.identified:
                return file.environ and mapping.start - mapping.offset + file.environ
        return None

    def close(self) -> None:
        self._symbolizer.close()

    def _mapping(self, pid: int, start_stack: int, address: int) -> Mapping | None:
        """Returns the mapping that holds an address, and reads `maps` again if what is known is too old."""
        info = self._of_pid.get(pid)
        if start_stack and (info is None or info.image.start_stack != start_stack):
            info = self._by_stack.get(start_stack)
        if info is None or not address:
            return None
        read_at, mappings = info.mappings.get(pid, (-MAX_AGE_S, []))
        found, age_s = mapping_at(mappings, address), time.monotonic() - read_at
        if age_s >= (MAX_AGE_S if found else REREAD_AFTER_S) and (fresh := self._read(info, pid)):
            return mapping_at(fresh, address)
        if mappings or not info.mappings:
            return found
        # For a fork that has exited, use a relative's mappings.
        return mapping_at(next(iter(info.mappings.values()))[1], address)

    def _read(self, info: _ImageInfo, pid: int) -> list[Mapping]:
        """Reads a process's mappings, unless this tick's reads are used up or it runs another image by now."""
        if self._reads >= MAX_READS or self._of_pid.get(pid) is not info:
            return []
        self._reads += 1
        mappings, stat = read_mappings(self._host, pid), read_stat(self._host, pid)
        if not (mappings and stat and stat.image == info.image):
            return []
        # The forks of a rank have its mappings, and share one list.
        mappings = next((known for _, known in info.mappings.values() if known == mappings), mappings)
        info.mappings[pid] = time.monotonic(), mappings
        return mappings

    def _find_pythons(self, due: dict[Image, int], now: float) -> None:
        """Looks for an interpreter in each image that is due.

        A program may load Python late, so this repeats, ever more rarely.
        """
        asked = []
        for image, pid in due.items():
            info = self._images[image]
            mappings = self._read(info, pid)
            shared = next((one for one in mappings if _LIBPYTHON.match(one.name)), None)
            if mapping := shared or mapping_at(mappings, image.start_code):
                asked.append((info, mapping))
                if not self._symbolizer.file(mapping).identified:
                    self._symbolizer.ask(pid, mapping)
            info.next_check = now + min(MAX_AGE_S, now - info.first_seen) if self._reads < MAX_READS else now
        self._symbolizer.wait()
        self.settled = self._symbolizer.idle or all(self._symbolizer.file(mapping).identified for _, mapping in asked)
        for info, mapping in asked:
            if python := self._symbolizer.file(mapping).python:
                info.python, info.runtime = python, mapping.start - mapping.offset + python.runtime
            elif not self.settled and now - info.first_seen < REREAD_AFTER_S:
                info.next_check = now
