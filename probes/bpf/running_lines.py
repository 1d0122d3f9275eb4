"""Finds the line that a job's own function runs, from the maps of `own_code.h`."""

from functools import reduce

from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.program import BpfProgram
from stallwatch.probes.symbols.line_tables import LineTable
from stallwatch.probes.symbols.own_code import RULES

MAX_TABLES = 2048
MAX_CHUNKS = 2048


def _name_hash(name: str) -> int:
    """Hashes a name as `take_path_part` does."""
    return reduce(lambda total, byte: (total * 257 + byte) % 2**64, name.encode(), 0)


class RunningLines:
    """Tells BPF which code is a job's own, and keeps the line tables that it copies."""

    def __init__(self, program: BpfProgram) -> None:
        self._copied, self._functions = program.map(maps.LINE_TABLES), program.map(maps.FUNCTIONS)
        self._chunks: dict[tuple[int, int], maps.Chunk] = {}
        self._tables: dict[int, LineTable] = {}
        rules = program.map(maps.PATH_RULES)
        for (folder, name), origin in RULES.items():
            rules.set(maps.PathRule(_name_hash(folder), _name_hash(name)), origin)

    def collect(self) -> None:
        """Takes the tables that BPF has copied out of their map, which makes room for more."""
        if len(self._chunks) > MAX_CHUNKS:
            self._chunks = {}
        for key, chunk in self._copied.items(drain=True):
            if key.function not in self._tables:
                self._chunks[key.function, key.index] = chunk

    def table(self, function: int, first_line: int) -> LineTable | None:
        """Returns the line table of a function, by its key. If it was lost, BPF is made to copy it again."""
        if function not in self._tables and not self._decode(function, first_line):
            self.collect()
            if not self._decode(function, first_line):
                self._functions.delete(function)
        return self._tables.get(function)

    def _decode(self, function: int, first_line: int) -> bool:
        """Decodes a function's table if all of its chunks are here, and returns whether they were."""
        if (first := self._chunks.get((function, 0))) is None:
            return False
        keys = [(function, index) for index, _ in enumerate(range(0, first.table_bytes, maps.CHUNK_BYTES))]
        if not all(key in self._chunks for key in keys):
            return False
        if len(self._tables) >= MAX_TABLES:
            self._tables = {}
        table = b"".join(self._chunks.pop(key).data for key in keys)[: first.table_bytes]
        self._tables[function] = LineTable(table, first_line, bool(first.has_columns))
        return True
