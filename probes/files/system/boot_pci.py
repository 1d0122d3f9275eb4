"""Rebuilds the PCI tree from a boot's kernel messages: the devices, the host's windows, and the unassigned BARs."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from stallwatch.probes.devices.pci_identity import is_emulated, relevant_devices, role_of, with_parents
from stallwatch.samples.devices import Bar, PciDevice

MAX_DEVICES = 8192
# Up to 6.1 the outcome comes before the resource, and a BAR is first listed by its register; later, after it.
MESSAGE = re.compile(
    r" ([0-9a-f]{4,8}:[0-9a-f]{2}(?::[0-9a-f]{2}\.[0-7])?): (?:"
    r"BAR ([0-5])(?:: ([a-z' ]{1,30}))? \[mem ([^\]\n]{1,80})\](?:: ([a-z' ]{1,30}))?"
    r"|reg 0x(1[048c]|2[04]): \[mem ([^\]\n]{1,80})\]"
    r"|\[([0-9a-f]{4}):([0-9a-f]{4})\] type [0-9a-f]{2} class 0x([0-9a-f]{4})"
    r"|PCI bridge to \[bus ([0-9a-f]{2})"
    r"|root bus resource \[mem ([^\]\n]{1,80})\])"
)
_RANGE = re.compile(r"(?:size 0x([0-9a-f]{1,16})|0x([0-9a-f]{1,16})-0x([0-9a-f]{1,16}))")


def _size(resource: str) -> int | None:
    match = _RANGE.match(resource)
    return (int(match[1], 16) if match[1] else int(match[3], 16) - int(match[2], 16) + 1) if match else None


class BootPci:
    """Collects the PCI messages of one boot."""

    def __init__(self) -> None:
        self._identities: dict[str, tuple[int, int, int]] = {}
        self._bars: dict[str, dict[int, tuple[str, str | None]]] = {}
        """By address and index: the resource, and where its assignment failed, unless a later one succeeded."""
        self._bridges: dict[str, str] = {}
        self.host_windows: dict[str, int] = {}

    def note(self, match: re.Match[str], cite: Callable[[re.Match[str]], str]) -> None:
        """Takes one match of `MESSAGE`. `cite` gives its file and line."""
        (
            address,
            bar,
            outcome_before,
            resource,
            outcome_after,
            register,
            listed,
            vendor,
            device,
            pci_class,
            bus,
            window,
        ) = match.groups()
        if max(len(self._identities), len(self._bars), len(self._bridges), len(self.host_windows)) >= MAX_DEVICES:
            return
        if bar or register:
            outcome, bars = outcome_before or outcome_after or "assigned", self._bars.setdefault(address, {})
            index = int(bar) if bar else int(register, 16) // 4 - 4
            if outcome.startswith("assigned"):
                bars[index] = resource or listed, None
            elif outcome.startswith(("no space", "failed to assign", "can't assign")):
                bars[index] = resource, cite(match)
        elif vendor:
            self._identities[address] = int(vendor, 16), int(device, 16), int(pci_class, 16)
        elif bus:
            self._bridges[f"{address[:-7]}{bus}"] = address
        else:
            self.host_windows[address] = max(self.host_windows.get(address, 0), _size(window) or 0)

    def note_unassigned_bar(self, address: str, index: int, source: str) -> None:
        """Notes that NVIDIA's driver has found a BAR with no address."""
        bars = self._bars.setdefault(address, {})
        resource, failed_at = bars.get(index, ("pref", None))
        bars[index] = resource, failed_at or source
        self._identities.setdefault(address, (0x10DE, 0, 0x0302))

    def devices(self, source: str) -> tuple[tuple[PciDevice, ...], bool]:
        """Returns the devices that matter to the cases, and whether they are those of a virtual machine."""
        found = []
        for address in {*self._identities, *self._bars, *self._bridges.values()}:
            vendor, device, pci_class = self._identities.get(address, (None, None, None))
            bars = tuple(
                Bar(
                    index=index,
                    size_bytes=_size(resource),
                    assigned=not failed_at,
                    prefetchable="pref" in resource,
                    source=failed_at or source,
                )
                for index, (resource, failed_at) in sorted(self._bars.get(address, {}).items())
            )
            role = "bridge" if address in self._bridges.values() else role_of(address, pci_class, vendor)
            found.append(PciDevice(address=address, source=source, role=role, vendor=vendor, device=device, bars=bars))
        kept = relevant_devices(with_parents(found, self._bridges))
        return tuple(one if one.role == "gpu" else replace(one, bars=()) for one in kept), any(map(is_emulated, found))
