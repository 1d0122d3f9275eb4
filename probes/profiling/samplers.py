"""Turns perf events into counted stacks: in BPF, or from the kernel's ring buffers where BPF is refused."""

import mmap
import os
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Protocol

import msgspec

from stallwatch.probes.bpf import maps, perf
from stallwatch.probes.bpf.loader import load
from stallwatch.probes.bpf.program import c_text
from stallwatch.probes.bpf.stack_maps import Frames, PythonFrames, kernel_addresses
from stallwatch.probes.probe import Context
from stallwatch.probes.processes.table import EXITED_NAME


class StackCount(msgspec.Struct, gc=False):
    """Counts the samples of one thread with one stack."""

    stack: int
    """A key for `addresses`; 0 in user code."""
    user_address: int
    pid_tgid: int
    name: str
    samples: int
    python: tuple[str, ...] = ()
    collection: int = 0
    start_stack: int = 0
    own_line: str | None = None


class Sampler(Protocol):
    """Collects the samples of perf events. `loader` names the backend for `status`."""

    loader: str
    dropped: int
    python: PythonFrames | None

    def attach(self, fd: int) -> None:
        """Takes over a sampling event, and starts it."""

    def detach(self) -> None: ...

    def drain(self) -> list[StackCount]: ...

    def addresses(self, stack: int, /) -> Sequence[int]:
        """Returns the kernel addresses of a stack from the last `drain`, innermost first."""

    def close(self) -> None: ...


class BpfSampler:
    """Counts stacks inside the kernel with `profile.bpf.c`, which also reads Python frames."""

    dropped = 0

    def __init__(self, context: Context) -> None:
        self._program = load(context, "profile", {"counts": max(1024, 128 * min(os.cpu_count() or 1, 64))})
        self._counts = self._program.map(maps.COUNTS)
        self.addresses = kernel_addresses(self._program)
        self.python = PythonFrames(self._program) if "images" in self._program.maps else None
        self.loader = self._program.loader

    def attach(self, fd: int) -> None:
        self._program.attach_perf_event("on_sample", fd)

    def detach(self) -> None:
        self._program.detach()

    def drain(self) -> list[StackCount]:
        self.dropped = self._program.dropped()
        counts, named = [], dict[int, tuple[Frames, str | None]]()
        for key, value in self._counts.items(drain=True):
            if (python := named.get(key.python_stack)) is None:
                python = named[key.python_stack] = self._name_python(key.python_stack)
            where = key.kernel_stack, key.user_address, key.pid_tgid, c_text(value.comm), value.count
            counts.append(StackCount(*where, python[0], key.collector_pass, key.start_stack, python[1]))
        return counts

    def _name_python(self, key: int) -> tuple[Frames, str | None]:
        """Returns the frames of a Python stack, and its line of the job's own code."""
        return (self.python.of(key), self.python.own_line(key)) if self.python else ((), None)

    def close(self) -> None:
        self._program.close()


RING_BYTES = 1 << 17  # a second of the deepest stacks at the burst rate
_HEAD, _TAIL = 1024, 1032
_RECORD_LOST, _RECORD_SAMPLE = 2, 9
_USER_CONTEXT = struct.pack("=q", -512)


class RingSampler:
    """Copies each sample out of the events' ring buffers. It sees no Python frames."""

    loader = "perf"
    python: PythonFrames | None = None
    dropped = 0

    def __init__(self, context: Context) -> None:
        context.require_loader("perf")
        self._context = context
        self._rings: list[tuple[int, mmap.mmap]] = []
        self._stacks: dict[int, bytes] = {}

    def attach(self, fd: int) -> None:
        try:
            self._rings.append((fd, mmap.mmap(fd, mmap.PAGESIZE + RING_BYTES)))
        except OSError:
            os.close(fd)
            raise
        perf.enable(fd)

    def detach(self) -> None:
        while self._rings:
            fd, ring = self._rings.pop()
            ring.close()
            os.close(fd)

    close = detach

    def drain(self) -> list[StackCount]:
        counts: Counter[tuple[int, int, int]] = Counter()
        self._stacks = {}
        for record in (record for _, ring in self._rings for record in self._samples(ring)):
            pid, tid = struct.unpack_from("=II", record)
            # The chain is a marker and the kernel's addresses, then a marker and the user's. Either may be missing.
            in_kernel, _, in_user = record[16:].partition(_USER_CONTEXT)
            stack = hash(in_kernel) if in_kernel[8:] else 0
            self._stacks[stack] = in_kernel[8:]
            counts[stack, int.from_bytes(in_user[:8], "little"), pid << 32 | tid] += 1
        paths = {ids: f"/proc/{ids >> 32}/task/{ids & 0xFFFFFFFF}/comm" for _, _, ids in counts if ids}
        names = {ids: self._context.host.text(path) for ids, path in paths.items()}
        return [StackCount(*key, names.get(key[2]) or EXITED_NAME, samples) for key, samples in counts.items()]

    def addresses(self, stack: int) -> Sequence[int]:
        return memoryview(self._stacks[stack]).cast("Q")

    def _samples(self, ring: mmap.mmap) -> Iterator[bytes]:
        """Yields the new sample records of a ring buffer, and counts the lost ones."""
        head, tail = struct.unpack_from("=QQ", ring, _HEAD)
        start, size = mmap.PAGESIZE + tail % RING_BYTES, head - tail
        data = ring[start : start + size]
        data += ring[mmap.PAGESIZE : mmap.PAGESIZE + size - len(data)]
        struct.pack_into("=Q", ring, _TAIL, head)
        at = 0
        while at + 8 <= len(data):
            kind, length = struct.unpack_from("=I2xH", data, at)
            if kind == _RECORD_SAMPLE:
                yield data[at + 8 : at + length]
            elif kind == _RECORD_LOST:
                self.dropped += struct.unpack_from("=Q", data, at + 16)[0]
            at += max(8, length)
