"""Reads the entries of threads from the array that `threads.h` keeps them in, and hands its free slots to BPF."""

import mmap

from stallwatch.probes.bpf import kernel, maps
from stallwatch.probes.bpf.program import BpfProgram
from stallwatch.probes.bpf.structs import Codec

_ENTRY = Codec(maps.Thread)


class ThreadSlots:
    """Maps the array into memory, up to the last slot in use. BPF takes the lowest slots first."""

    def __init__(self, program: BpfProgram, slots: int) -> None:
        self._array_fd, self._free_fd = program.maps[maps.THREADS.name], program.maps["free_slots"]
        self._slots = program.map(maps.SLOTS)
        self._memory = mmap.mmap(self._array_fd, mmap.PAGESIZE)
        self._slot_of: dict[int, int] = {}
        self._freed: list[int] = []
        kernel.push(self._free_fd, reversed(range(slots)))

    def read(self) -> list[maps.Thread]:
        """Returns a copy of each entry."""
        # A slot is handed back only now, since BPF may still have been writing to it when it was freed.
        if self._freed:
            kernel.push(self._free_fd, sorted(self._freed, reverse=True))
            self._freed = []
        self._slot_of, size = dict(self._slots.items()), _ENTRY.size
        if (end := size * (1 + max(self._slot_of.values(), default=0))) > len(self._memory):
            smaller, self._memory = self._memory, mmap.mmap(self._array_fd, end + -end % mmap.PAGESIZE)
            smaller.close()
        memory = self._memory
        copies = b"".join([memory[size * slot : size * slot + size] for slot in self._slot_of.values()])
        return [entry for entry in _ENTRY.unpack_all(copies) if entry.tid and entry.tgid]  # else BPF is filling it in

    def get(self, tid: int) -> maps.Thread:
        """Returns the current entry of a thread that the last `read` gave."""
        start = _ENTRY.size * self._slot_of[tid]
        return _ENTRY.unpack(self._memory[start : start + _ENTRY.size])

    def delete(self, tid: int) -> None:
        """Frees the slot of a thread that the last `read` gave."""
        slot = self._slot_of.pop(tid)
        self._slots.delete(tid)
        self._memory[_ENTRY.size * slot : _ENTRY.size * (slot + 1)] = bytes(_ENTRY.size)
        self._freed.append(slot)

    def close(self) -> None:
        self._memory.close()
