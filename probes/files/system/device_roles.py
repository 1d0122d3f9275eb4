"""Learns from a kernel log what the PCI devices are for, by the drivers that speak of them."""

import re
from collections.abc import Collection, Iterable

from stallwatch.probes.devices.pci_identity import full_address
from stallwatch.samples.devices import Role

MAX_DEVICES = 8192
_CARD = r"([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}(?:\.[0-7])?)"
_TAG = re.compile(rf"(?<![\w-])([a-z][\w-]{{1,31}}) {_CARD}[: ](?: +device \[([0-9a-f]{{4}}):)?")
_NAMED = re.compile(rf"(?:(NVRM): (?:GPU (?:at )?|Xid \()(?:PCI:)?|(nvme)\d{{1,4}}: pci function ){_CARD}")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("nvidia", "NVRM", "amdgpu", "habanalabs", "10de"), "gpu"),
    **dict.fromkeys(("mlx5_core", "mlx4_core", "efa", "bnxt_en", "ice", "ionic", "hfi1", "15b3"), "nic"),
    "nvme": "nvme",
}
# These take any device, so they tell nothing of it.
_NO_DRIVERS = ("pci", "pcieport", "vfio-pci", "pci-stub", "pciehp", "dpc")


class DeviceRoles:
    """Collects the roles of the devices that a log names."""

    def __init__(self) -> None:
        self._roles: dict[str, Role] = {}
        self._ports: set[str] = set()

    def read(self, text: str) -> None:
        tagged = set(_TAG.findall(text)) | {(one or other, card, "") for one, other, card in _NAMED.findall(text)}
        for driver, card, vendor in sorted(tagged):
            address = full_address(card)
            if not address or len(self._roles) + len(self._ports) >= MAX_DEVICES:
                continue
            if role := _ROLES.get(driver) or (driver != "pcieport" and _ROLES.get(vendor)):
                self._roles[address] = role
            elif driver in _NO_DRIVERS:
                self._ports.add(address)
            elif f"{driver} {card}: " in text:  # other words stand before an address in the middle of a sentence
                self._roles.setdefault(address, "other")

    def of(self, addresses: Iterable[str], listed: Collection[str]) -> dict[str, Role]:
        """Returns the roles that are known of these. `listed` are the devices that the boot found."""
        roles = {address: self._role(address, listed) for address in addresses}
        return {address: role for address, role in roles.items() if role}

    def _role(self, address: str, listed: Collection[str]) -> Role | None:
        # A GPU's sound function shares its link.
        if (of_card := self._roles.get(f"{address[:-1]}0", "other")) != "other":
            return of_card
        is_built_in = address.startswith("0000:00:") and address not in self._ports
        return self._roles.get(address) or ("other" if is_built_in or address in listed else None)
