"""Finds paths through the PCI tree."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

from stallwatch.analyzers.window import Window
from stallwatch.samples.devices import Pci, PciDevice
from stallwatch.text import printable

PATHS = ("PIX", "PXB", "PHB", "NODE", "SYS")
"""Nearest first: through one switch, several, one host bridge, one NUMA node, or between nodes."""
_KINDS = {"gpu": "GPU", "nic": "NIC", "nvme": "NVMe drive"}


class Topology:
    """Holds the PCI tree, and answers how its devices are connected."""

    def __init__(self, devices: Iterable[PciDevice]) -> None:
        self.by_address = {device.address: device for device in devices}
        self._chains: dict[str, list[PciDevice]] = {}

    def having(self, *roles: str) -> list[PciDevice]:
        return [device for device in self.by_address.values() if device.role in roles]

    def chain(self, device: PciDevice) -> list[PciDevice]:
        """Returns the devices from the root port down to this one."""
        if device.address not in self._chains:
            chain = [device]
            while (parent := self.by_address.get(chain[-1].parent or "")) and len(chain) < 64:
                chain.append(parent)
            self._chains[device.address] = chain[::-1]
        return self._chains[device.address]

    def hops(self, device: PciDevice) -> Iterator[tuple[PciDevice, PciDevice]]:
        """Yields the links above a device, each as a port and its far end.

        A switch's upstream and downstream ports alternate in the chain, and no link lies between them.
        """
        pairs = list(pairwise(self.chain(device)))
        for depth, (port, far) in enumerate(pairs):
            faces_down = port.port in ("root", "downstream") if port.port else (len(pairs) - depth) % 2 == 1
            if faces_down and far.port != "downstream":
                yield port, far

    def between(self, one: PciDevice, other: PciDevice) -> list[PciDevice] | None:
        """Returns the bridges that two devices' traffic enters, or None if it has to go through the root complex."""
        ours, theirs = self.chain(one)[:-1], self.chain(other)[:-1]
        shared = sum(a is b for a, b in zip(ours, theirs, strict=False))
        return [*ours[shared:], *theirs[shared:]] if shared else None

    def path(self, one: PciDevice, other: PciDevice) -> str:
        """Returns how far apart two devices are, as one of `PATHS`."""
        if (bridges := self.between(one, other)) is not None:
            return "PIX" if len(bridges) <= 2 else "PXB"
        if self.root_bus(one) == self.root_bus(other):
            return "PHB"
        return "NODE" if one.numa_node == other.numa_node else "SYS"

    def nearest(self, device: PciDevice, role: str) -> tuple[PciDevice, str] | None:
        """Returns the nearest device of a role, and the path to it.

        Of equally near ones it picks that with the widest link, since a node also has slow NICs for its management.
        """

        def distance(other: PciDevice) -> tuple[int, float]:
            link = other.link
            bandwidth = (link.max_speed_gts or 0) * (link.max_width or 0) if link else 0
            return PATHS.index(self.path(device, other)), -bandwidth

        found = min(self.having(role), key=distance, default=None)
        return (found, self.path(device, found)) if found else None

    def root_bus(self, device: PciDevice) -> str:
        return self.chain(device)[0].address[:-5]


def topology_of(window: Window, sample: Pci) -> Topology:
    return window.per_latest(sample, "topology", lambda: Topology(sample.devices))


def name_of(device: PciDevice) -> str:
    """Names a device for a sentence, as in `NIC 0000:1a:00.0 (mlx5_0)`."""
    short = f" ({printable(device.name)})" if device.name and " " not in device.name else ""
    return f"{_KINDS.get(device.role, 'bridge')} {device.address}{short}"
