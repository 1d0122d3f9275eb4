"""Defines what the `gpu` probe needs from each vendor.

To add a vendor, list its `Backend` in `BACKENDS` in `probe.py`, and give it a folder with two modules:

- `backend.py` holds the subclass. It runs in the daemon, and never calls the vendor's library.
- The library module runs only in `child.py`, and holds a class `Reader`. Its `read(on_progress)` returns a list with
  the fields of each `Gpu`, and calls `on_progress(address, starting)` before each card, so that a hang can be located.
  Its `driver` is the driver's version, and its `unlisted` counts the cards that it may not read. An exception ends
  the child, and reaches `Backend.explain` with its `value` as the code.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from stallwatch.probes.host import Host
from stallwatch.probes.probe import Unavailable

Readings = dict[str, dict[str, Any]]
"""The fields of each `Gpu`, by its PCI address."""


class Backend(ABC):
    """Finds one vendor's accelerators, and interprets the answers of that vendor's library."""

    vendor: ClassVar[str]
    source: ClassVar[str]
    """The library's name, as samples and messages show it."""
    needs_library: ClassVar[bool] = True
    """If false, the probe keeps giving samples while the library fails, with what `complete` reads."""
    library_module: str | None = None
    """The module for the child to load, such as `nvidia/nvml`. With None, no child is started."""
    loader = "sysfs"
    limit: Unavailable | None = None
    """The probe starts with this `loader` and `limit`."""

    def __init__(self, host: Host) -> None:
        self.host = host

    @abstractmethod
    def detect(self) -> bool:
        """Returns whether this backend serves the node. Raises `Unavailable` if it finds cards that it cannot read."""

    def explain(self, error: str, code: int | None) -> Unavailable | None:
        """Returns what to tell the user about the library's error, or None if it means that the node has no cards."""
        return Unavailable(f"{self.source}: {error}")

    def complete(self, readings: Readings) -> Readings:
        """Returns the library's readings, with what the backend reads from other sources."""
        return readings
