"""Finds Gaudi cards under `/sys/class/accel` and `/sys/class/habanalabs`, and reads their attributes."""

import importlib.util
import os

from msgspec import to_builtins
from msgspec.structs import replace

from stallwatch.probes.devices.pci_identity import HABANA
from stallwatch.probes.gpu.backend import Backend, Readings
from stallwatch.probes.host import Host, natural_order
from stallwatch.probes.probe import Unavailable
from stallwatch.samples.devices import Gpu

# Reading a clock takes a message to the card's firmware.
DESCRIBE_EVERY_READS = 10
# A card is reset whenever a job releases it, so that is no fault.
_HEALTHY = ("operational", "in reset after device release", "in device creation")


class GaudiBackend(Backend):
    """Reads each card's status and clocks from sysfs. HLML adds utilisation, memory and power, if it is installed."""

    vendor, source, needs_library = "Gaudi", "HLML", False

    def detect(self) -> bool:
        host = self.host
        self._cards = [_Card(host, folder, index) for index, folder in enumerate(_card_folders(host))]
        if self._cards and host.live:
            if importlib.util.find_spec("pyhlml"):
                self.library_module, self.loader = "gaudi/hlml", "sysfs, hlml"
            else:
                self.limit = Unavailable("no utilisation, memory or power", "install Intel's habana-pyhlml")
        return bool(self._cards)

    def complete(self, readings: Readings) -> Readings:
        gpus = (card.read() for card in self._cards)
        return {gpu.address: readings.get(gpu.address, {}) | to_builtins(gpu) for gpu in gpus}


def _card_folders(host: Host) -> list[str]:
    """Returns the sysfs folder of each Gaudi card. Other vendors use the accel class too."""
    accel = (f"/sys/class/accel/{name}/device" for name in host.names("/sys/class/accel") if name[5:].isdecimal())
    legacy = (f"/sys/class/habanalabs/{name}" for name in host.names("/sys/class/habanalabs") if name[2:].isdecimal())
    return sorted([*(folder for folder in accel if _is_gaudi(host, folder)), *legacy], key=natural_order)


def _is_gaudi(host: Host, folder: str) -> bool:
    return host.hex(f"{folder}/vendor") == HABANA or "GAUDI" in (host.text(f"{folder}/device_type") or "").upper()


class _Card:
    """Reads one card's status each time, and its name and clocks less often."""

    def __init__(self, host: Host, folder: str, index: int) -> None:
        self._host, self._folder, self._index = host, folder, index
        self._reads = 0

    def read(self) -> Gpu:
        host, folder = self._host, self._folder
        if self._reads % DESCRIBE_EVERY_READS == 0 or not host.live:
            self._gpu = self._describe()
        self._reads += 1
        status = host.text(f"{folder}/status")
        return replace(
            self._gpu,
            status="" if (status or "").lower() in _HEALTHY else status or None,
            lost=None if status or host.exists(folder) else "it has left sysfs",
        )

    def _describe(self) -> Gpu:
        host, folder = self._host, self._folder
        address = host.text(f"{folder}/pci_addr") or os.path.basename(host.link(folder) or "")
        return Gpu(
            address=address.lower() or f"GPU {self._index}",
            source=folder,
            index=self._index,
            name=host.text(f"{folder}/device_type") or "Gaudi",
            make="gaudi",
            sm_mhz=host.number(f"{folder}/clk_cur_freq_mhz"),
            max_sm_mhz=host.number(f"{folder}/clk_max_freq_mhz"),
        )
