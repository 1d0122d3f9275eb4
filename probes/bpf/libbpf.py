"""Loads the packaged CO-RE objects through libbpf: the system's, or else the copy in a platform wheel."""

import ctypes
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from ctypes import c_bool, c_char_p, c_int, c_uint32, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from stallwatch.probes.bpf.kernel import UPROBE_MULTI
from stallwatch.probes.bpf.program import BpfProgram, refusal
from stallwatch.probes.probe import Unavailable

BTF = "/sys/kernel/btf/vmlinux"
BUNDLE = Path(__file__).with_name("bundled")
# The kernel's numbers for an LRU hash map, and for the flag that gives each CPU its own part of one.
_LRU_HASH, _NO_COMMON_LRU = 9, 2
# A CPU takes this many entries of a common LRU list at once.
_LRU_BATCH = 128
# The least entries for each CPU in a map that is split. One Python stack can add 96 functions.
_LRU_PART, _LARGER_LRU_PARTS = 32, {"functions": 128, "groups": 128}

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "libbpf_set_print": (c_void_p, c_void_p),
    "libbpf_num_possible_cpus": (c_int,),
    "bpf_object__open_file": (c_void_p, c_char_p, c_void_p),
    "bpf_object__load": (c_int, c_void_p),
    "bpf_object__close": (None, c_void_p),
    "bpf_object__next_map": (c_void_p, c_void_p, c_void_p),
    "bpf_object__next_program": (c_void_p, c_void_p, c_void_p),
    "bpf_map__name": (c_char_p, c_void_p),
    "bpf_map__type": (c_int, c_void_p),
    "bpf_map__max_entries": (c_uint32, c_void_p),
    "bpf_map__set_map_flags": (c_int, c_void_p, c_uint32),
    "bpf_map__set_max_entries": (c_int, c_void_p, c_uint32),
    "bpf_map__fd": (c_int, c_void_p),
    "bpf_program__name": (c_char_p, c_void_p),
    "bpf_program__section_name": (c_char_p, c_void_p),
    "bpf_program__set_autoload": (c_int, c_void_p, c_bool),
    "bpf_program__set_attach_target": (c_int, c_void_p, c_int, c_char_p),
    "bpf_program__set_expected_attach_type": (c_int, c_void_p, c_int),
    "bpf_program__fd": (c_int, c_void_p),
}


def _open() -> ctypes.CDLL:
    """Opens the system's libbpf, or else the bundled one.

    The system's is preferred because it is updated with the kernel, whose BTF it has to understand.
    """
    with suppress(OSError):
        return ctypes.CDLL("libbpf.so.1")
    enable = "install libbpf 1.0 or newer, from the package libbpf1 or libbpf"
    if not BUNDLE.is_dir():
        wheel = "where there is none, as on Ubuntu 22.04, install stallwatch's platform wheel (docs/install.md)"
        raise Unavailable("libbpf.so.1 is not installed", f"{enable}; {wheel}")
    try:
        # libbpf comes last, and finds what it needs among the libraries that are already loaded.
        names = [line.partition(" ")[0] for line in (BUNDLE / "CONTENTS").read_text().splitlines()]
        return [ctypes.CDLL(str(BUNDLE / name)) for name in names][-1]
    except OSError as error:
        raise Unavailable(f"libbpf.so.1 is not installed, and the bundled one fails: {error}", enable) from None


@cache
def _libbpf() -> ctypes.CDLL:
    library = _open()
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    if not os.environ.get("STALLWATCH_DEBUG"):
        library.libbpf_set_print(None)
    return library


def _parts(handle: int, kind: str) -> Iterator[tuple[str, int]]:
    """Yields the name and the handle of each `map` or `program` in an object."""
    library, part = _libbpf(), None
    while part := getattr(library, f"bpf_object__next_{kind}")(handle, part):
        yield getattr(library, f"bpf_{kind}__name")(part).decode(), part


def _split_if_small(name: str, table: int) -> None:
    """Gives each CPU its own part of an LRU map that is too small for the node's CPUs to share.

    Before Linux 6.16, the first CPUs to add an entry reserve all of such a map. On the others, each new entry then
    evicts the last one, although the map is nearly empty.
    """
    library = _libbpf()
    entries = library.bpf_map__max_entries(table)
    if library.bpf_map__type(table) == _LRU_HASH and _LRU_BATCH * (os.cpu_count() or 1) > entries / 2:
        least = _LARGER_LRU_PARTS.get(name, _LRU_PART) * library.libbpf_num_possible_cpus()
        library.bpf_map__set_map_flags(table, _NO_COMMON_LRU)
        library.bpf_map__set_max_entries(table, max(entries, least))


def load(name: str, sizes: Mapping[str, int], only: Collection[str] = (), target: str | None = None) -> BpfProgram:
    """Loads `NAME.bpf.o`. `sizes` overrides the number of entries of maps, by name.

    If `only` is given, the other functions are not loaded. `target` is the kernel function that fentry and fexit
    programs trace.
    """
    if not os.path.exists(BTF):
        raise Unavailable("the kernel has no BTF", "boot a kernel built with CONFIG_DEBUG_INFO_BTF")
    library, path = _libbpf(), Path(__file__).with_name(f"{name}.bpf.o")
    handle = library.bpf_object__open_file(os.fsencode(path), None)
    if not handle:
        raise Unavailable(f"{path.name} is missing or damaged", "install stallwatch again")
    try:
        maps, functions = dict(_parts(handle, "map")), dict(_parts(handle, "program"))
        for map_name, entries in sizes.items():
            library.bpf_map__set_max_entries(maps[map_name], entries)
        for map_name in maps.keys() - sizes.keys():
            _split_if_small(map_name, maps[map_name])
        for unwanted in functions.keys() - only if only else ():
            library.bpf_program__set_autoload(functions.pop(unwanted), False)
        for function in functions.values() if target else ():
            library.bpf_program__set_attach_target(function, 0, os.fsencode(target or ""))
        for function in functions.values():
            if library.bpf_program__section_name(function) == b"uprobe":  # a kernel before 6.6 ignores this
                library.bpf_program__set_expected_attach_type(function, UPROBE_MULTI)
        if status := library.bpf_object__load(handle):
            raise refusal(f"the {name} program", -status)
        return BpfProgram(
            "ebpf, libbpf",
            {key: os.dup(library.bpf_program__fd(function)) for key, function in functions.items()},
            {key: library.bpf_program__section_name(function).decode() for key, function in functions.items()},
            {key: os.dup(library.bpf_map__fd(table)) for key, table in maps.items()},
        )
    finally:
        library.bpf_object__close(handle)
