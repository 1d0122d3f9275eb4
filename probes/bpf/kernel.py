"""Wraps the bpf() system call, to use maps and attach programs that either BPF loader has loaded."""

import ctypes
import errno
import os
import platform
import struct
from collections.abc import Iterable, Iterator
from ctypes import addressof, create_string_buffer
from functools import cached_property
from typing import Generic

from stallwatch.probes.bpf.maps import K, MapSpec, V
from stallwatch.probes.bpf.structs import Codec
from stallwatch.probes.probe import Unavailable

_SYSCALL_NUMBER = ctypes.c_long({"x86_64": 321, "aarch64": 280}.get(platform.machine(), -1))
_LOOKUP, _UPDATE, _DELETE, _INFO, _RAW_TRACEPOINT_OPEN = 1, 2, 3, 15, 17
_LOOKUP_BATCH, _LOOKUP_AND_DELETE_BATCH, _LINK_CREATE, _ITER_CREATE = 24, 25, 28, 33
_TRACE_ITER, _PERF_EVENT, UPROBE_MULTI = 28, 41, 48
# A batch has to hold all the entries of a hash bucket.
_BATCH_ENTRIES = 128
_BATCH_ATTR = struct.Struct("=4QII16x")
_RUN, _RUN_ON_CPU, _RUN_ATTR = 10, 1, struct.Struct("=I60xII")

_libc = ctypes.CDLL(None, use_errno=True)


def _bpf(command: int, attr: "bytes | ctypes.Array[ctypes.c_char]") -> int:
    """Calls bpf(), and returns its result or the negated error number."""
    result: int = _libc.syscall(_SYSCALL_NUMBER, command, attr, len(attr))
    return -ctypes.get_errno() if result < 0 else result


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


def is_supported() -> bool:
    return _SYSCALL_NUMBER.value >= 0


def open_tracepoint(program: int, name: str | None) -> int:
    """Attaches a program to a tracepoint until the returned descriptor is closed.

    A program that was loaded against BTF already knows its tracepoint, and needs no `name`.
    """
    text = create_string_buffer((name or "").encode())
    return _checked(_bpf(_RAW_TRACEPOINT_OPEN, struct.pack("=QI4x", addressof(text) if name else 0, program)))


def link_perf_event(program: int, event: int) -> int:
    """Attaches a program to a perf event, and returns the link's descriptor. It needs Linux 5.15.

    Unlike the ioctl, a link can be undone while the event stays open.
    """
    return _checked(_bpf(_LINK_CREATE, struct.pack("=4I", program, event, _PERF_EVENT, 0)))


def link_uprobe(program: int, path: str, offset: int, pid: int) -> int:
    """Attaches a program to an instruction of a file, in one process, and returns the link's descriptor.

    It needs Linux 6.6, and unlike a perf event it needs no CAP_SYS_ADMIN.
    """
    name, offsets = create_string_buffer(os.fsencode(path)), ctypes.c_uint64(offset)
    attr = struct.pack("=4I2Q16x3I4x", program, 0, UPROBE_MULTI, 0, addressof(name), addressof(offsets), 1, 0, pid)
    return _checked(_bpf(_LINK_CREATE, attr))


def run_iterator(program: int) -> None:
    """Runs an iterator program over all of its objects."""
    link = _checked(_bpf(_LINK_CREATE, struct.pack("=4I", program, 0, _TRACE_ITER, 0)))
    try:
        fd = _checked(_bpf(_ITER_CREATE, struct.pack("=II", link, 0)))
    finally:
        os.close(link)
    try:
        os.read(fd, 1)  # our iterators print nothing, so one read visits everything
    finally:
        os.close(fd)


def run_on_cpus(program: int, cpus: Iterable[int]) -> None:
    """Runs a raw tracepoint program once on each of these CPUs that is online, in an interrupt."""
    attr = create_string_buffer(_RUN_ATTR.size)
    for cpu in cpus:
        _RUN_ATTR.pack_into(attr, 0, program, _RUN_ON_CPU, cpu)
        _bpf(_RUN, attr)


def push(stack: int, numbers: Iterable[int]) -> None:
    """Puts 32-bit numbers on a map that is a stack, as far as it has room."""
    value = ctypes.c_uint32()
    attr = struct.pack("=I4xQQQ", stack, 0, addressof(value), 0)
    for value.value in numbers:
        _bpf(_UPDATE, attr)


class Map(Generic[K, V]):
    """Reads and writes a BPF map, with the key and value types that `maps.py` declares for it."""

    def __init__(self, fd: int, spec: MapSpec[K, V]) -> None:
        self._fd, info = fd, create_string_buffer(20)
        _checked(_bpf(_INFO, create_string_buffer(struct.pack("=IIQ", fd, len(info), addressof(info)), 16)))
        key_bytes, value_bytes = struct.unpack_from("=8x2I", info)
        self._key, self._value = Codec(spec.key, key_bytes), Codec(spec.value, value_bytes)
        if (key_bytes, value_bytes) != (self._key.size, self._value.size):
            raise Unavailable("the BPF programs are of another version", "install stallwatch again")
        self._key_buffer, self._value_buffer = create_string_buffer(key_bytes), create_string_buffer(value_bytes)
        self._with_value, self._without_value = (
            struct.pack("=I4xQQQ", fd, addressof(self._key_buffer), value, 0)
            for value in (addressof(self._value_buffer), 0)
        )

    @cached_property
    def _batch(self) -> "_Batch":
        return _Batch(self._fd, self._key.size, self._value.size)

    def get(self, key: K) -> V | None:
        missing = self._on_key(_LOOKUP, key, self._with_value)
        return None if missing else self._value.unpack(self._value_buffer.raw)

    def set(self, key: K, value: V) -> None:
        """Stores a value, unless the map is full."""
        self._value_buffer.raw = self._value.pack(value)
        self._on_key(_UPDATE, key, self._with_value)

    def delete(self, key: K) -> None:
        self._on_key(_DELETE, key, self._without_value)

    def items(self, *, drain: bool = False) -> Iterator[tuple[K, V]]:
        """Copies every entry of a hash map at once, and unpacks each as it is used. `drain` also removes them."""
        keys, values = self._batch.read(_LOOKUP_AND_DELETE_BATCH if drain else _LOOKUP_BATCH)
        return zip(self._key.unpack_all(keys), self._value.unpack_all(values), strict=True) if keys else iter(())

    def _on_key(self, command: int, key: K, attr: bytes) -> int:
        self._key_buffer.raw = self._key.pack(key)
        return _bpf(command, attr)


class _Batch:
    """Copies all entries out of one map, through buffers that it keeps."""

    def __init__(self, fd: int, key_bytes: int, value_bytes: int) -> None:
        self._key_bytes, self._value_bytes = key_bytes, value_bytes
        self._keys, self._values = (create_string_buffer(_BATCH_ENTRIES * size) for size in (key_bytes, value_bytes))
        self._position, self._attr = ctypes.c_uint64(), create_string_buffer(_BATCH_ATTR.size)
        rest = addressof(self._position), addressof(self._keys), addressof(self._values), _BATCH_ENTRIES, fd
        self._first, self._next = _BATCH_ATTR.pack(0, *rest), _BATCH_ATTR.pack(addressof(self._position), *rest)

    def read(self, command: int) -> tuple[bytes, bytes]:
        """Returns the packed keys and the packed values."""
        keys, values = [], []
        self._attr.raw = self._first
        while True:
            if (status := _bpf(command, self._attr)) != -errno.ENOENT:
                _checked(status)
            if count := _BATCH_ATTR.unpack(self._attr)[4]:
                keys.append(memoryview(self._keys)[: count * self._key_bytes].tobytes())
                values.append(memoryview(self._values)[: count * self._value_bytes].tobytes())
            if status:
                return b"".join(keys), b"".join(values)
            self._attr.raw = self._next
