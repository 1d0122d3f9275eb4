"""What sysfs tells of Gaudi cards."""

import os

from msgspec.structs import replace

from stallwatch.probes.devices.pci_identity import HABANA
from stallwatch.probes.host import Host, natural_order
from stallwatch.samples.devices import Gpu

# Each clock takes a message to the card's firmware.
WHOLE_EVERY_READS = 10
# A card is reset whenever a job lets go of it.
_IN_ORDER = ("operational", "in reset after device release", "in device creation")


def gaudi_folders(host: Host) -> list[str]:
    """Other makers use the accel class too."""
    accel = (f"/sys/class/accel/{name}/device" for name in host.names("/sys/class/accel") if name[5:].isdecimal())
    old = (f"/sys/class/habanalabs/{name}" for name in host.names("/sys/class/habanalabs") if name[2:].isdecimal())
    ours = (
        folder
        for folder in accel
        if host.hex(f"{folder}/vendor") == HABANA or "GAUDI" in (host.text(f"{folder}/device_type") or "").upper()
    )
    return sorted([*ours, *old], key=natural_order)


class Gaudi:
    def __init__(self, host: Host, folder: str, index: int) -> None:
        self._host, self._folder, self._index = host, folder, index
        self._reads = 0

    def read(self) -> Gpu:
        host, folder = self._host, self._folder
        if self._reads % WHOLE_EVERY_READS == 0 or not host.live:
            self._card = self._describe()
        self._reads += 1
        status = host.text(f"{folder}/status")
        return replace(
            self._card,
            status="" if (status or "").lower() in _IN_ORDER else status or None,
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
