"""Reads Gaudi cards through pyhlml into the fields of `devices.Gpu`. It runs only in `child.py`."""

from collections.abc import Callable
from typing import Any

_POWER = {"power_w": "PowerUsage", "limit_w": "PowerManagementLimit", "default_limit_w": "PowerManagementDefaultLimit"}


class Reader:
    """Reads the utilisation, memory, temperature and power of every card."""

    driver, unlisted = "", 0

    def __init__(self) -> None:
        import pyhlml

        self._api, self._started = pyhlml, False

    def _get(self, name: str, *arguments: Any) -> Any:
        """Calls `hlmlDeviceGet<name>`, and returns None if that fails."""
        try:
            return getattr(self._api, f"hlmlDeviceGet{name}")(*arguments)
        except Exception:  # its errors have no public base class; sysfs tells whether the card has failed
            return None

    def read(self, on_progress: Callable[[str | None, bool], None]) -> list[dict[str, Any]]:
        gpus, starting = [], not self._started
        if starting:
            on_progress(None, True)
            self._api.hlmlInit()
            self._started = True
        for index in range(self._api.hlmlDeviceGetCount()):
            on_progress(f"GPU {index}", starting)
            handle = self._get("HandleByIndex", index)
            if handle is None or (pci := self._get("PCIInfo", handle)) is None:
                continue
            use, memory = self._get("UtilizationRates", handle), self._get("MemoryInfo", handle)
            milliwatts = {field: self._get(name, handle) for field, name in _POWER.items()}
            fields = {
                "address": pci.bus_id.decode() if isinstance(pci.bus_id, bytes) else pci.bus_id,
                "utilisation": None if use is None else getattr(use, "aip", use) / 100,  # an old pyhlml gives a number
                "memory_bytes": memory and memory.total,
                "used_bytes": memory and memory.used,
                "free_bytes": memory and memory.free,
                "temperature_c": self._get("Temperature", handle, 0),
            }
            gpus.append(fields | {field: value / 1000 for field, value in milliwatts.items() if value})
        return gpus
