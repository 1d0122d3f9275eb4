"""Loads the packaged CO-RE objects through the system's libbpf."""

import ctypes
import errno
import os
import struct
from collections.abc import Mapping
from ctypes import POINTER, byref, c_char_p, c_int, c_uint32, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from stallwatch.probes.jobs.processes import status_field
from stallwatch.probes.probe import Context, Unavailable

BTF = "/sys/kernel/btf/vmlinux"
AS_ROOT = "run as root, or have root run `stallwatch service install`"

CAP_SYS_ADMIN, _CAP_PERFMON, _CAP_BPF = 1 << 21, 1 << 38, 1 << 39
_FIRST_PID_NAMESPACE = "pid:[4026531836]"
_BATCH = 1024

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "libbpf_set_print": (c_void_p, c_void_p),
    "libbpf_num_possible_cpus": (c_int,),
    "bpf_object__open_file": (c_void_p, c_char_p, c_void_p),
    "bpf_object__load": (c_int, c_void_p),
    "bpf_object__close": (None, c_void_p),
    "bpf_object__find_map_by_name": (c_void_p, c_void_p, c_char_p),
    "bpf_object__find_program_by_name": (c_void_p, c_void_p, c_char_p),
    "bpf_map__set_max_entries": (c_int, c_void_p, c_uint32),
    "bpf_map__fd": (c_int, c_void_p),
    "bpf_map__key_size": (c_uint32, c_void_p),
    "bpf_map__value_size": (c_uint32, c_void_p),
    "bpf_program__attach": (c_void_p, c_void_p),
    "bpf_program__attach_perf_event": (c_void_p, c_void_p, c_int),
    "bpf_link__fd": (c_int, c_void_p),
    "bpf_link__destroy": (c_int, c_void_p),
    "bpf_iter_create": (c_int, c_int),
    "bpf_map_lookup_elem": (c_int, c_int, c_char_p, c_void_p),
    "bpf_map_delete_elem": (c_int, c_int, c_char_p),
    "bpf_map_lookup_batch": (c_int, c_int, *[c_void_p] * 4, POINTER(c_uint32), c_void_p),
    "bpf_map_lookup_and_delete_batch": (c_int, c_int, *[c_void_p] * 4, POINTER(c_uint32), c_void_p),
}


@cache
def _libbpf() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libbpf.so.1", use_errno=True)
    except OSError:
        raise Unavailable("libbpf.so.1 is not installed", "install the package libbpf1 or libbpf") from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    if not os.environ.get("STALLWATCH_DEBUG"):
        library.libbpf_set_print(None)
    return library


def _require_bpf(context: Context) -> None:
    host = context.host
    if not host.live:
        raise Unavailable("a copied tree has no kernel events", "run stallwatch on the node itself")
    if not context.config.ebpf:
        raise Unavailable("eBPF is turned off in the config", "set ebpf = true")
    held = int(status_field(host.text("/proc/self/status"), "CapEff") or "0", 16)
    if not (held & CAP_SYS_ADMIN or (held & _CAP_BPF and held & _CAP_PERFMON)):
        raise Unavailable("eBPF needs CAP_BPF and CAP_PERFMON", AS_ROOT)
    if not host.exists(BTF):
        raise Unavailable("the kernel has no BTF", "boot a kernel built with CONFIG_DEBUG_INFO_BTF")
    if host.link("/proc/self/ns/pid") not in (None, _FIRST_PID_NAMESPACE):
        raise Unavailable("eBPF reports the host's PIDs, not this container's", "run in the host's PID namespace")


def _refusal(what: str, code: int) -> Unavailable:
    denied = code == errno.EPERM
    enable = "allow bpf() in this container or lockdown mode" if denied else "set STALLWATCH_DEBUG=1 to see why"
    return Unavailable(f"the kernel refused {what}: {os.strerror(code).lower()}", enable)


def possible_cpus() -> int:
    return int(_libbpf().libbpf_num_possible_cpus())


def c_text(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="backslashreplace")


class Map:
    """A BPF map whose keys and values are unpacked by `struct` formats."""

    def __init__(self, handle: int, key: str, value: str) -> None:
        self._lib = _libbpf()
        self._fd = self._lib.bpf_map__fd(handle)
        self._key, self._value = struct.Struct("=" + key), struct.Struct("=" + value)
        sizes = self._lib.bpf_map__key_size(handle), self._lib.bpf_map__value_size(handle)
        if sizes != (self._key.size, self._value.size):
            raise Unavailable("the BPF objects are of another version", "install stallwatch again")
        self._keys = ctypes.create_string_buffer(self._key.size * _BATCH)
        self._values = ctypes.create_string_buffer(self._value.size * _BATCH)

    def get(self, *key: int) -> tuple[Any, ...] | None:
        if self._lib.bpf_map_lookup_elem(self._fd, self._key.pack(*key), self._values):
            return None
        return self._value.unpack_from(self._values)

    def delete(self, *key: int) -> None:
        self._lib.bpf_map_delete_elem(self._fd, self._key.pack(*key))

    def items(self, *, drain: bool = False) -> list[tuple[tuple[Any, ...], tuple[Any, ...]]]:
        """Every entry of a hash map. `drain` removes them too."""
        call = self._lib.bpf_map_lookup_and_delete_batch if drain else self._lib.bpf_map_lookup_batch
        entries: list[tuple[tuple[Any, ...], tuple[Any, ...]]] = []
        position, start = ctypes.c_uint64(), None
        while True:
            got = c_uint32(_BATCH)
            status = call(self._fd, start, byref(position), self._keys, self._values, byref(got), None)
            if status not in (0, -errno.ENOENT):
                raise OSError(-status, os.strerror(-status))
            keys = self._key.iter_unpack(memoryview(self._keys)[: got.value * self._key.size])
            values = self._value.iter_unpack(memoryview(self._values)[: got.value * self._value.size])
            entries += zip(keys, values, strict=True)
            if status:
                return entries
            start = byref(position)


class Program:
    """One loaded object. Nothing is pinned, so the kernel frees it when the process ends."""

    def __init__(self, context: Context, name: str, sizes: Mapping[str, int] | None = None) -> None:
        _require_bpf(context)
        self._lib = _libbpf()
        self._links: list[int] = []
        path = Path(__file__).with_name(f"{name}.bpf.o")
        self._object = self._lib.bpf_object__open_file(os.fsencode(path), None)
        if not self._object:
            raise Unavailable(f"{path.name} is missing or damaged", "install stallwatch again")
        for map_name, entries in (sizes or {}).items():
            self._lib.bpf_map__set_max_entries(self._map_handle(map_name), entries)
        if status := self._lib.bpf_object__load(self._object):
            self.close()
            raise _refusal(f"the {name} program", -status)
        self._dropped = self.map("dropped", "I", "Q")

    def __del__(self) -> None:
        self.close()

    def map(self, name: str, key: str, value: str) -> Map:
        return Map(self._map_handle(name), key, value)

    def dropped(self) -> int:
        return int((self._dropped.get(0) or (0,))[0])

    def attach(self, *choices: str) -> None:
        """Attaches the first of the functions that the kernel accepts."""
        for name in choices:
            if link := self._lib.bpf_program__attach(self._function(name)):
                self._links.append(link)
                return
        raise _refusal(f"to attach {choices[-1]}", ctypes.get_errno())

    def attach_perf_event(self, name: str, fd: int) -> None:
        """Takes over `fd`, and closes it on `detach`."""
        link = self._lib.bpf_program__attach_perf_event(self._function(name), fd)
        if not link:
            code = ctypes.get_errno()
            os.close(fd)
            raise _refusal(f"to attach {name}", code)
        self._links.append(link)

    def iterate(self, name: str) -> None:
        """Runs an iterator program to its end."""
        self.attach(name)
        link = self._links.pop()
        fd = self._lib.bpf_iter_create(self._lib.bpf_link__fd(link))
        self._lib.bpf_link__destroy(link)
        if fd < 0:
            raise _refusal(f"to run {name}", -fd)
        try:
            os.read(fd, 1)  # it prints nothing, so one read visits every task
        finally:
            os.close(fd)

    def detach(self) -> None:
        while self._links:
            self._lib.bpf_link__destroy(self._links.pop())

    def close(self) -> None:
        if getattr(self, "_object", None):
            self.detach()
            self._lib.bpf_object__close(self._object)
            self._object = None

    def _map_handle(self, name: str) -> int:
        return int(self._lib.bpf_object__find_map_by_name(self._object, name.encode()))

    def _function(self, name: str) -> int:
        return int(self._lib.bpf_object__find_program_by_name(self._object, name.encode()))
