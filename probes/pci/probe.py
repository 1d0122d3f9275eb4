"""The PCI tree: its shape now and then, and its links and errors more often."""

import msgspec
from msgspec.structs import replace

from stallwatch.probes import saved
from stallwatch.probes.counters import Counters
from stallwatch.probes.devices.accelerators import PCI
from stallwatch.probes.devices.pci_config import Capabilities
from stallwatch.probes.devices.pci_identity import is_emulated, pruned
from stallwatch.probes.host import Host
from stallwatch.probes.pacing import FIRST_READS, spread
from stallwatch.probes.pci import sysfs
from stallwatch.probes.probe import ChangeFilter, Context, Probe, Unavailable
from stallwatch.samples.devices import Bar, Pci, PciDevice

LIST_EVERY_READS = 30
# Devices that are in order take turns. The others are read each time.
DEVICES_A_TURN = 20
SAVED_AS = "pci"


def save_capabilities(host: Host) -> None:
    outlines = [sysfs.outline(host, address, *place) for address, place in sysfs.places(host).items()]
    found = {device.address: sysfs.read_capabilities(host, device.source) for device in pruned(outlines)}
    saved.save(SAVED_AS, msgspec.json.encode(found))


def _saved_capabilities() -> dict[str, Capabilities]:
    try:
        return msgspec.json.decode(saved.load(SAVED_AS) or b"{}", type=dict[str, Capabilities])
    except msgspec.DecodeError:
        return {}


class PciProbe(Probe):
    name = "pci"
    yields = Pci
    ticks = 4  # a link's state is read from the device
    deadline_s = 2.0

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._errors: dict[str, Counters[str]] = {}
        self._outlines: dict[str, PciDevice] = {}
        self._latest: dict[str, PciDevice] = {}
        self._silent: set[str] = set()
        self._suspects: set[str] = set()
        self._repeats, self._reads = ChangeFilter(self.host), 0
        self._list()

    def read(self, span_s: float | None) -> Pci | None:
        self._reads += 1
        changed = self.host.names(PCI) != self._listed if self.host.live else self._reads > 1
        if changed:
            self._outlines = {}
        if changed or self._reads % LIST_EVERY_READS == 0:
            self._list()
        in_turn = {one.address for one in spread(self._devices, DEVICES_A_TURN, self._reads)} | self._suspects
        due = [
            one
            for one in self._devices
            if one.address in in_turn or one.address not in self._latest or self._reads <= FIRST_READS
        ]
        self._latest |= {one.address: self._now(one) for one in due}
        self._suspects = {one.address for one in due if self._is_suspect(self._latest[one.address])}
        devices = tuple(self._latest.values())
        rising = any(device.errors for device in devices)
        news = self._repeats.changed((devices, self._others)) or rising
        return Pci(source=PCI, devices=devices, others=self._others, virtual=self._virtual) if news else None

    def _list(self) -> None:
        self._listed = self.host.names(PCI)
        host = self.host
        # Most functions are parts of the CPU, and stay what they are.
        settled = {address: one for address, one in self._outlines.items() if one.role == "other" and not one.parent}
        self._outlines = {
            address: settled.get(address) or sysfs.outline(host, address, *place)
            for address, place in sysfs.places(host).items()
        }
        outlines = list(self._outlines.values())
        if outlines and all(device.vendor is None and device.role == "other" for device in outlines):
            raise Unavailable(f"the links in {PCI} lead nowhere", "copy /sys/devices too")
        if not outlines:
            raise self.lacking("PCI devices", PCI)
        by_root = _saved_capabilities() if host.live else {}
        self._devices = [self._whole(device, by_root.get(device.address)) for device in pruned(outlines)]
        self._latest = {}
        self._errors = {
            one.address: self._errors.get(one.address) or Counters()
            for one in self._devices
            if host.exists(f"{one.source}/aer_dev_correctable")
        }
        self._others = tuple(sorted(one.address for one in outlines if one.role == "other" and one.parent))
        self._virtual = any(map(is_emulated, outlines)) or sysfs.in_a_guest(host)
        bridges = [device for device in self._devices if device.role == "bridge"]
        blind = host.live and bridges and all(bridge.port is None for bridge in bridges)
        self.limit = Unavailable("no ACS settings", saved.ENABLE) if blind else None

    def _whole(self, device: PciDevice, by_root: Capabilities | None) -> PciDevice:
        host, folder = self.host, device.source
        found, node = sysfs.read_capabilities(host, folder), host.number(f"{folder}/numa_node")
        found = by_root if by_root and found == Capabilities() else found
        bars = {bar.index: bar for bar in device.bars}
        largest = {index: (most, f"{folder}/config") for index, (_, most) in found.resizable.items()}
        for index in range(6) if device.role == "gpu" else ():
            if sizes := host.hex(f"{folder}/resource{index}_resize"):
                largest[index] = 1 << 19 + sizes.bit_length(), f"{folder}/resource{index}_resize"
        for index, (most, source) in largest.items():
            # In `resource`, a BAR that got no address looks like one that does not exist.
            size = found.resizable[index][0] if index in found.resizable else None
            bar = bars.get(index) or Bar(index=index, size_bytes=size, assigned=not host.text(f"{folder}/resource"))
            bars[index] = replace(bar, largest_bytes=most, source=source)
        return replace(
            device,
            name=sysfs.known_as(host, folder) if device.role in ("nic", "nvme") else "",
            driver=(host.link(f"{folder}/driver") or "").rpartition("/")[2],
            port=found.port,
            numa_node=node if node is not None and node >= 0 else None,
            link=replace(found.link, source=f"{folder}/config") if found.link and not host.live else None,
            bars=tuple(bars[index] for index in sorted(bars)) if device.role == "gpu" else (),
            redirects=found.redirects,
            acs_source=f"{folder}/config" if found.redirects else "",
        )

    def _now(self, device: PciDevice) -> PciDevice:
        host, folder, counters = self.host, device.source, self._errors.get(device.address)
        rises = counters.advance(sysfs.error_totals(host, folder)) if counters else {}
        errors = {kind: rise for kind, rise in rises.items() if rise} or None
        if host.text(f"{folder}/power/runtime_status") == "suspended":  # asking would wake it
            return replace(device, link=None, errors=errors)
        if device.role != "bridge" and sysfs.is_lost(host, folder):
            # A device also reads as all ones for the moment of a reset.
            lost = device.address in self._silent or self._reads == 1 or not host.live
            self._silent.add(device.address)
            return replace(device, link=None, errors=errors, lost=lost)
        self._silent.discard(device.address)
        known = self._latest.get(device.address, device).link if host.live else None
        return replace(device, link=sysfs.read_link(host, folder, known) or device.link, errors=errors)

    def _is_suspect(self, device: PciDevice) -> bool:
        """An idle GPU's slow link must not be believed once it works."""
        if device.errors or device.address in self._silent:
            return True
        link, above = device.link, self._latest.get(device.parent or "")
        if not (link and above and above.link) or device.port in ("root", "downstream"):
            return False
        speed, width = (
            min(link.max_speed_gts or 0, above.link.max_speed_gts or 0),
            min(link.max_width or 0, above.link.max_width or 0),
        )
        return (link.speed_gts or speed) < speed or (link.width or width) < width
