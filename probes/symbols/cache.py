"""What is known of the code of the jobs' processes. It is kept for a while after they have gone."""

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
MAX_NAMED, NAMED_FOR_S = 4096, 60.0
_LIBC = re.compile(r"libc[.-]|ld-musl-")
_LIBPYTHON = re.compile(r"libpython\d\.\d")


# A process, the `start_stack` of the image that it ran at the time or 0 if that is unknown, and an address.
Place = tuple[int, int, int]


class Native(NamedTuple):
    library: str | None = None
    symbol: str | None = None


UNNAMED = Native()


@dataclass
class _Space:
    """The processes of one image."""

    image: Image
    born: float
    seen: float
    mappings: dict[int, tuple[float, list[Mapping]]] = field(default_factory=dict)
    """By PID, with the time of reading."""
    python: Python | None = None
    runtime: int = 0
    look_at: float = 0.0


class SymbolCache(SharedState):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._host, self._elves = context.host, ElfSymbolizer(context)
        self._spaces: dict[Image, _Space] = {}
        self._of_pid: dict[int, _Space] = {}
        self._by_stack: dict[int, _Space] = {}
        self._reads = 0
        self._named: dict[Place, Native] = {}
        self._named_until = 0.0
        self.dropped = 0
        """Each tick of a process for whose image there was no room."""
        self.settled = True
        """No file is still being read to tell whether it is a Python."""
        self.layouts: dict[Image, tuple[int, ...]] = {}
        """For each image of a job, as `struct layout`; empty if it is no Python that we know."""

    def follow(self, processes: Iterable[Process]) -> None:
        """Call it once a tick."""
        now, self._reads, due = time.monotonic(), 0, {}
        spaces = {image: space for image, space in self._spaces.items() if now - space.seen < KEEP_GONE_S}
        of_pid = {pid: space for pid, space in self._of_pid.items() if space.image in spaces and pid in space.mappings}
        for process in processes:
            if (image := process.stat.image) and (image in spaces or len(spaces) < MAX_IMAGES):
                space = of_pid[process.pid] = spaces.get(image) or spaces.setdefault(image, _Space(image, now, now))
                space.seen = now
                if process.alive and not space.python and now >= space.look_at:
                    due[image] = process.pid
            elif image:
                self.dropped += 1
        self._spaces, self._of_pid = spaces, of_pid
        self._by_stack = {image.start_stack: space for image, space in spaces.items()}
        for space in spaces.values():
            if len(space.mappings) > 1:
                kept = {pid: entry for pid, entry in space.mappings.items() if now - entry[0] < MAX_AGE_S}
                space.mappings = kept or dict([space.mappings.popitem()])
        self._find_pythons(due, now)
        self.layouts = {
            image: (space.runtime, *space.python.layout) if space.python and space.python.layout else ()
            for image, space in spaces.items()
        }

    @property
    def stuck_on(self) -> str | None:
        return self._elves.stuck_on

    def remark(self, pid: int) -> tuple[str, ...]:
        """Stands in for the frames of a Python that cannot be read."""
        space = self._of_pid.get(pid)
        return (
            (f"[{space.python.version}: frames not read]",)
            if space and space.python and not space.python.layout
            else ()
        )

    def name(self, places: Sequence[Place]) -> list[Native]:
        if len(self._named) > MAX_NAMED or time.monotonic() > self._named_until:
            self._named, self._named_until = {}, time.monotonic() + NAMED_FOR_S
        fresh = self._name(new) if (new := {place for place in places if place not in self._named}) else {}
        return [self._named.get(place) or fresh.get(place, UNNAMED) for place in places]

    def _name(self, places: Iterable[Place]) -> dict[Place, Native]:
        found = {place: mapping for place in places if (mapping := self._mapping(*place))}
        unknown: defaultdict[Mapping, set[int]] = defaultdict(set)
        users = {}
        for (pid, _, address), mapping in found.items():
            if self._symbol(address, mapping) is None:
                unknown[mapping].add(address - mapping.start + mapping.offset)
                users[mapping] = pid
        for mapping, offsets in unknown.items():
            self._elves.ask(users[mapping], mapping, offsets)
        self._elves.wait()
        natives = {}
        for place, mapping in found.items():
            symbol = self._symbol(place[2], mapping)
            natives[place] = Native(mapping.name or None, symbol or None)
            if symbol is not None and place[1]:
                self._named[place] = natives[place]
        return natives

    def environ_address(self, pid: int) -> int | None:
        """Returns where a process keeps its environment. A program that uses `environ` has its own copy of that."""
        stat, mappings = read_stat(self._host, pid), read_mappings(self._host, pid)
        program = mapping_at(mappings, stat.image.start_code) if stat and stat.image else None
        files = [one for one in (program, next((one for one in mappings if _LIBC.match(one.name)), None)) if one]
        for mapping in files:
            if not self._elves.file(mapping).identified:
                self._elves.ask(pid, mapping)
        self._elves.wait()
        for mapping in files:
            file = self._elves.file(mapping)
            if file.environ or not file.identified:
                return file.environ and mapping.start - mapping.offset + file.environ
        return None

    def close(self) -> None:
        self._elves.close()

    def _symbol(self, address: int, mapping: Mapping) -> str | None:
        return self._elves.file(mapping).function_at(address - mapping.start + mapping.offset)

    def _mapping(self, pid: int, start_stack: int, address: int) -> Mapping | None:
        space = self._of_pid.get(pid)
        if start_stack and (space is None or space.image.start_stack != start_stack):
            space = self._by_stack.get(start_stack)
        if space is None or not address:
            return None
        read_at, mappings = space.mappings.get(pid, (-MAX_AGE_S, []))
        found, age_s = mapping_at(mappings, address), time.monotonic() - read_at
        if age_s >= (MAX_AGE_S if found else REREAD_AFTER_S) and (fresh := self._read(space, pid)):
            return mapping_at(fresh, address)
        if mappings or not space.mappings:
            return found
        return mapping_at(next(iter(space.mappings.values()))[1], address)  # a fork that has gone

    def _read(self, space: _Space, pid: int) -> list[Mapping]:
        if self._reads >= MAX_READS or self._of_pid.get(pid) is not space:
            return []
        self._reads += 1
        mappings, stat = read_mappings(self._host, pid), read_stat(self._host, pid)
        if not (mappings and stat and stat.image == space.image):
            return []
        space.mappings[pid] = time.monotonic(), mappings
        return mappings

    def _find_pythons(self, due: dict[Image, int], now: float) -> None:
        """A program may load its Python late, so it is looked at again, ever more rarely."""
        asked = []
        for image, pid in due.items():
            space = self._spaces[image]
            mappings = self._read(space, pid)
            shared = next((one for one in mappings if _LIBPYTHON.match(one.name)), None)
            if mapping := shared or mapping_at(mappings, image.start_code):
                asked.append((space, mapping))
                if not self._elves.file(mapping).identified:
                    self._elves.ask(pid, mapping)
            space.look_at = now + min(MAX_AGE_S, now - space.born) if self._reads < MAX_READS else now
        self._elves.wait()
        self.settled = self._elves.idle or all(self._elves.file(mapping).identified for _, mapping in asked)
        for space, mapping in asked:
            if python := self._elves.file(mapping).python:
                space.python, space.runtime = python, mapping.start - mapping.offset + python.runtime
            elif not self.settled and now - space.born < REREAD_AFTER_S:
                space.look_at = now
