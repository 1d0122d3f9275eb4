"""Finds the line that a job's own function runs, from the maps of `own_code.h`."""

from functools import reduce

from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.program import BpfProgram
from stallwatch.probes.symbols.line_tables import LineTable
from stallwatch.probes.symbols.own_code import RULES

# A job decides how many tables there are, and how long. These limits bound the memory and the time that they take.
MAX_KEPT_CHUNKS, MAX_WAITING_CHUNKS, MAX_CHUNKS_IN_TICK = 4096, 2048, 256
# Once no table has come for so many ticks, they are collected only that often, and when one is asked for.
QUIET_EVERY_TICKS = 8


def _name_hash(name: str) -> int:
    """Hashes a name as `take_path_part` does."""
    return reduce(lambda total, byte: (total * 257 + byte) % 2**64, name.encode(), 0)


class RunningLines:
    """Tells BPF which code is a job's own, and keeps the line tables that it copies."""

    def __init__(self, program: BpfProgram) -> None:
        self._copied, self._functions = program.map(maps.LINE_TABLES), program.map(maps.FUNCTIONS)
        self._chunks: dict[tuple[int, int], maps.Chunk] = {}
        self._tables: dict[int, LineTable] = {}
        self._kept_chunks, self._allowance = 0, MAX_CHUNKS_IN_TICK
        self._quiet_ticks = 0
        rules = program.map(maps.PATH_RULES)
        for (folder, name), origin in RULES.items():
            rules.set(maps.PathRule(_name_hash(folder), _name_hash(name)), origin)

    def begin_tick(self) -> None:
        self._allowance, self._quiet_ticks = MAX_CHUNKS_IN_TICK, self._quiet_ticks + 1
        if self._quiet_ticks <= QUIET_EVERY_TICKS or self._quiet_ticks % QUIET_EVERY_TICKS == 0:
            self._collect()

    def _collect(self) -> None:
        """Takes the tables that BPF has copied out of their map, which makes room for more."""
        if len(self._chunks) > MAX_WAITING_CHUNKS:
            self._chunks = {}
        for key, chunk in self._copied.items(drain=True):
            self._quiet_ticks = 0
            if key.function not in self._tables:
                self._chunks[key.function, key.index] = chunk

    def table(self, function: int, first_line: int) -> LineTable | None:
        """Returns the line table of a function, by its key. If it was lost, BPF is made to copy it again."""
        if function not in self._tables and self._allowance > 0 and not self._decode(function, first_line):
            self._collect()
            if not self._decode(function, first_line):
                self._functions.delete(function)
                self._allowance -= 1
        return self._tables.get(function)

    def _decode(self, function: int, first_line: int) -> bool:
        """Decodes a function's table if all of its chunks are here, and returns whether they were."""
        if (first := self._chunks.get((function, 0))) is None:
            return False
        keys = [(function, index) for index, _ in enumerate(range(0, first.table_bytes, maps.CHUNK_BYTES))]
        if not all(key in self._chunks for key in keys):
            return False
        if self._kept_chunks >= MAX_KEPT_CHUNKS:
            self._tables, self._kept_chunks = {}, 0
        self._kept_chunks += len(keys)
        self._allowance -= len(keys)
        table = b"".join(self._chunks.pop(key).data for key in keys)[: first.table_bytes]
        self._tables[function] = LineTable(table, first_line, bool(first.has_columns))
        return True
