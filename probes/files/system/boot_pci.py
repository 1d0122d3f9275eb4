"""Rebuilds the PCI tree from a boot's kernel messages: the devices, the host's windows, and the unassigned BARs."""

import re
from collections.abc import Callable, Collection

from stallwatch.probes.devices.pci_identity import is_emulated, listed_tree, role_of
from stallwatch.samples.devices import Bar, PciDevice

MAX_DEVICES = 8192
# Up to 6.1 the outcome comes before the resource, and a BAR is first listed by its register; later, after it.
MESSAGE = re.compile(
    r" (?P<address>[0-9a-f]{4,8}:[0-9a-f]{2}(?::[0-9a-f]{2}\.[0-7])?): (?:"
    r"BAR (?P<bar>[0-5])(?:: (?P<outcome_before>[a-z' ]{1,30}))? \[mem (?P<resource>[^\]\n]{1,80})\]"
    r"(?:: (?P<outcome_after>[a-z' ]{1,30}))?"
    r"|reg 0x(?P<register>1[048c]|2[04]): \[mem (?P<listed>[^\]\n]{1,80})\]"
    r"|\[(?P<vendor>[0-9a-f]{4}):(?P<device>[0-9a-f]{4})\] type [0-9a-f]{2} class 0x(?P<class>[0-9a-f]{4})"
    r"|PCI bridge to \[bus (?P<bus>[0-9a-f]{2})"
    r"|root bus resource \[mem (?P<window>[^\]\n]{1,80})\])"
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
        if max(len(self._identities), len(self._bars), len(self._bridges), len(self.host_windows)) >= MAX_DEVICES:
            return
        address = match["address"]
        if match["bar"] or match["register"]:
            outcome = match["outcome_before"] or match["outcome_after"] or "assigned"
            bars = self._bars.setdefault(address, {})
            index = int(match["bar"]) if match["bar"] else int(match["register"], 16) // 4 - 4
            if outcome.startswith("assigned"):
                bars[index] = match["resource"] or match["listed"], None
            elif outcome.startswith(("no space", "failed to assign", "can't assign")):
                bars[index] = match["resource"], cite(match)
        elif match["vendor"]:
            self._identities[address] = int(match["vendor"], 16), int(match["device"], 16), int(match["class"], 16)
        elif match["bus"]:
            self._bridges[address[:-7] + match["bus"]] = address
        else:
            self.host_windows[address] = max(self.host_windows.get(address, 0), _size(match["window"]) or 0)

    def note_unassigned_bar(self, address: str, index: int, source: str) -> None:
        """Notes that NVIDIA's driver has found a BAR with no address."""
        bars = self._bars.setdefault(address, {})
        resource, failed_at = bars.get(index, ("pref", None))
        bars[index] = resource, failed_at or source
        self._identities.setdefault(address, (0x10DE, 0, 0x0302))

    @property
    def addresses(self) -> Collection[str]:
        """Those of all the devices that the boot listed."""
        return self._identities.keys()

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
        return listed_tree(found, self._bridges), any(map(is_emulated, found))
