"""Reads Gaudi cards through pyhlml into the fields of `devices.Gpu`. It runs only in `child.py`."""

from collections.abc import Callable
from typing import Any


class Hlml:
    driver = ""
    unlisted = 0

    def __init__(self) -> None:
        import pyhlml

        self._api, self._started = pyhlml, False

    def _ask(self, name: str, *arguments: Any) -> Any:
        try:
            return getattr(self._api, f"hlmlDeviceGet{name}")(*arguments)
        except Exception:  # its errors have no public base class; sysfs tells whether the card is out of order
            return None

    def read(self, turn_to: Callable[[str | None, bool], None]) -> list[dict[str, Any]]:
        found, starting = [], not self._started
        if starting:
            turn_to(None, True)
            self._api.hlmlInit()
            self._started = True
        for index in range(self._api.hlmlDeviceGetCount()):
            turn_to(f"GPU {index}", starting)
            handle = self._ask("HandleByIndex", index)
            if handle is None or (pci := self._ask("PCIInfo", handle)) is None:
                continue
            use, memory = self._ask("UtilizationRates", handle), self._ask("MemoryInfo", handle)
            watts = {
                field: milliwatts / 1000
                for field, call in (
                    ("power_w", "PowerUsage"),
                    ("limit_w", "PowerManagementLimit"),
                    ("default_limit_w", "PowerManagementDefaultLimit"),
                )
                if (milliwatts := self._ask(call, handle))
            }
            found.append(
                {
                    "address": pci.bus_id.decode() if isinstance(pci.bus_id, bytes) else pci.bus_id,
                    "utilisation": None if use is None else getattr(use, "aip", use) / 100,  # once a bare number
                    "memory_bytes": memory and memory.total,
                    "used_bytes": memory and memory.used,
                    "free_bytes": memory and memory.free,
                    "temperature_c": self._ask("Temperature", handle, 0),
                    **watts,
                }
            )
        return found
