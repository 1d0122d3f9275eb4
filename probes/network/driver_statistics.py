"""Reads the counters that `ethtool -S` prints, through pyroute2's binding of the ethtool ioctl."""

import ctypes
import importlib.util
import mmap
import sys
from collections.abc import Callable
from functools import cache
from importlib.machinery import PathFinder
from typing import Any

# The kernel writes as many counters as the driver has at that moment, whatever the size of the buffer. pyroute2's
# `get_statistics` and `get_stringset` size theirs by an earlier count, so `ethtool -L` would make them overrun the
# heap. Ours have room for this many, and only the pages that the kernel writes take memory.
MAX_COUNTERS = 1 << 19


@cache
def _load_pyroute2() -> tuple[Any, Any, Any]:
    """Returns the module `pyroute2.ethtool.ioctl`, and its structures for the counters' names and values.

    A plain import would run the package's `__init__`, which loads all of pyroute2 and takes 18 MiB instead of 0.2.
    """
    package = importlib.util.find_spec("pyroute2")
    folders = [f"{folder}/ethtool" for folder in (package and package.submodule_search_locations) or ()]
    for name in ("pyroute2.ethtool.common", "pyroute2.ethtool.ioctl"):
        if name not in sys.modules and (spec := PathFinder.find_spec(name, folders)) and spec.loader:
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
    ioctl = importlib.import_module("pyroute2.ethtool.ioctl")
    return ioctl, ioctl.generate_EthtoolGstrings(MAX_COUNTERS), ioctl.generate_EthtoolGStats(MAX_COUNTERS)


class DriverStatistics:
    """Reads the wanted counters of one interface. A driver has thousands, so it remembers where those are."""

    def __init__(self, interface: str, is_wanted: Callable[[str], object]) -> None:
        self._interface, self._is_wanted = interface, is_wanted
        self._ioctl, self._names_type, self._values_type = _load_pyroute2()
        self._count: int | None = None
        self._indices: dict[str, int] = {}

    def read(self) -> dict[str, int]:
        """Returns the counters by name, or none if their number changes during the call. Raises `OSError`."""
        values = self._request(self._values_type, cmd=self._ioctl.ETHTOOL_GSTATS)
        if values.size != self._count:  # as after `ethtool -L`
            table = self._request(
                self._names_type, cmd=self._ioctl.ETHTOOL_GSTRINGS, string_set=self._ioctl.ETH_SS_STATS
            )
            names = (bytes(row).partition(b"\0")[0].decode(errors="replace") for row in table.strings[: table.len])
            self._count, self._indices = table.len, {name: i for i, name in enumerate(names) if self._is_wanted(name)}
        return {name: values.data[i] for name, i in self._indices.items()} if values.size == self._count else {}

    def _request(self, structure: Any, **fields: int) -> Any:
        """Sends a `structure` with these fields, and returns it as the kernel has filled it."""
        message = structure.from_buffer(mmap.mmap(-1, ctypes.sizeof(structure), mmap.MAP_PRIVATE))
        message.__init__(**fields)
        # A name that is not UTF-8 comes with escapes, which can make it longer than pyroute2 accepts.
        ethtool = self._ioctl.IoctlEthtool(self._interface.encode()[: self._ioctl.IFNAMSIZ].decode(errors="ignore"))
        ethtool.ifreq.gstats = ctypes.addressof(message)  # in a union with `gstrings`
        try:
            with ethtool.sock:
                ethtool.ioctl()
        except self._ioctl.EthtoolError as error:  # it has only the interface's name, and hides the `OSError`
            raise error.__context__ or OSError(error) from None
        return message
