"""Reads the PCI tree in `/sys/bus/pci/devices`, and gives `Pci` samples.

It reads the tree's shape and each device's `config` rarely, and the links and AER counters more often.
"""

import msgspec
from msgspec.structs import replace

from stallwatch.probes import saved
from stallwatch.probes.counters import Counters
from stallwatch.probes.devices.accelerators import PCI
from stallwatch.probes.devices.pci_config import Capabilities
from stallwatch.probes.devices.pci_identity import is_emulated, relevant_devices
from stallwatch.probes.host import Host
from stallwatch.probes.pacing import FIRST_READS, spread
from stallwatch.probes.pci import sysfs
from stallwatch.probes.probe import ChangeFilter, Context, Probe, Unavailable
from stallwatch.samples.devices import Bar, Pci, PciDevice

LIST_EVERY_READS = 30
# Healthy devices are read in rotation, this many at a time. Suspect ones are read every time.
DEVICES_PER_READ = 20
SAVED_AS = "pci"


def save_capabilities(host: Host) -> None:
    """Saves the capabilities of the devices that matter, for a daemon that lacks the privilege to read them."""
    outlines = [sysfs.outline(host, address, *location) for address, location in sysfs.locations(host).items()]
    found = {device.address: sysfs.read_capabilities(host, device.source) for device in relevant_devices(outlines)}
    saved.save(SAVED_AS, msgspec.json.encode(found))


def _saved_capabilities() -> dict[str, Capabilities]:
    try:
        return msgspec.json.decode(saved.load(SAVED_AS) or b"{}", type=dict[str, Capabilities])
    except msgspec.DecodeError:
        return {}


class PciProbe(Probe):
    """Reports accelerators, NICs, drives and the bridges above them, whenever one changes or its errors rise."""

    name = "pci"
    yields = Pci
    ticks = 4  # a link's state is read from the device
    deadline_s = 2.0

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._errors: dict[str, Counters[str]] = {}
        self._outlines: dict[str, PciDevice] = {}
        self._latest: dict[str, PciDevice] = {}
        self._unresponsive: set[str] = set()
        self._suspects: set[str] = set()
        self._changes, self._reads = ChangeFilter(self.host), 0
        self._list_devices()

    def read(self, span_s: float | None) -> Pci | None:
        self._reads += 1
        changed = self.host.names(PCI) != self._listed if self.host.live else self._reads > 1
        if changed:
            self._outlines = {}
        if changed or self._reads % LIST_EVERY_READS == 0:
            self._list_devices()
        selected = {one.address for one in spread(self._devices, DEVICES_PER_READ, self._reads)} | self._suspects
        reads_all = self._reads <= FIRST_READS
        due = [one for one in self._devices if reads_all or one.address in selected or one.address not in self._latest]
        self._latest |= {one.address: self._refresh(one) for one in due}
        self._suspects = {one.address for one in due if self._is_suspect(self._latest[one.address])}
        devices = tuple(self._latest.values())
        rising = any(device.errors for device in devices)
        is_new = self._changes.changed((devices, self._others)) or rising
        return Pci(source=PCI, devices=devices, others=self._others, virtual=self._virtual) if is_new else None

    def _list_devices(self) -> None:
        self._listed = self.host.names(PCI)
        host = self.host
        # Most functions are parts of the CPU, and never change.
        settled = {address: one for address, one in self._outlines.items() if one.role == "other" and not one.parent}
        self._outlines = {
            address: settled.get(address) or sysfs.outline(host, address, *location)
            for address, location in sysfs.locations(host).items()
        }
        outlines = list(self._outlines.values())
        if outlines and all(device.vendor is None and device.role == "other" for device in outlines):
            raise Unavailable(f"the links in {PCI} lead nowhere", "copy /sys/devices too")
        if not outlines:
            raise self.lacking("PCI devices", PCI)
        saved_by_root = _saved_capabilities() if host.live else {}
        self._devices = [
            self._describe(device, saved_by_root.get(device.address)) for device in relevant_devices(outlines)
        ]
        self._latest = {}
        with_aer = (one.address for one in self._devices if host.exists(f"{one.source}/aer_dev_correctable"))
        self._errors = {address: self._errors.get(address) or Counters() for address in with_aer}
        self._others = tuple(sorted(one.address for one in outlines if one.role == "other" and one.parent))
        self._virtual = any(map(is_emulated, outlines)) or sysfs.is_virtual_machine(host)
        bridges = [device for device in self._devices if device.role == "bridge"]
        lacks_acs = host.live and bridges and all(bridge.port is None for bridge in bridges)
        self.limit = Unavailable("no ACS settings", saved.ENABLE) if lacks_acs else None

    def _describe(self, device: PciDevice, saved_by_root: Capabilities | None) -> PciDevice:
        """Adds to an outline what rarely changes: name, driver, NUMA node, port type, BARs and ACS."""
        host, folder = self.host, device.source
        found, node = sysfs.read_capabilities(host, folder), host.number(f"{folder}/numa_node")
        found = saved_by_root if saved_by_root and found == Capabilities() else found
        bars = {bar.index: bar for bar in device.bars}
        largest = {index: (max_bytes, f"{folder}/config") for index, (_, max_bytes) in found.resizable.items()}
        for index in range(6) if device.role == "gpu" else ():
            if sizes := host.hex(f"{folder}/resource{index}_resize"):
                largest[index] = 1 << 19 + sizes.bit_length(), f"{folder}/resource{index}_resize"
        for index, (max_bytes, source) in largest.items():
            # In `resource`, a BAR that got no address looks like one that does not exist.
            size = found.resizable[index][0] if index in found.resizable else None
            bar = bars.get(index) or Bar(index=index, size_bytes=size, assigned=not host.text(f"{folder}/resource"))
            bars[index] = replace(bar, largest_bytes=max_bytes, source=source)
        return replace(
            device,
            name=sysfs.device_name(host, folder) if device.role in ("nic", "nvme") else "",
            driver=(host.link(f"{folder}/driver") or "").rpartition("/")[2],
            port=found.port,
            numa_node=node if node is not None and node >= 0 else None,
            link=replace(found.link, source=f"{folder}/config") if found.link and not host.live else None,
            bars=tuple(bars[index] for index in sorted(bars)) if device.role == "gpu" else (),
            redirects=found.redirects,
            acs_source=f"{folder}/config" if found.redirects else "",
        )

    def _refresh(self, device: PciDevice) -> PciDevice:
        """Returns the device with its present link, its new errors, and whether it has fallen off the bus."""
        host, folder, counters = self.host, device.source, self._errors.get(device.address)
        rises = counters.advance(sysfs.error_totals(host, folder)) if counters else {}
        errors = {kind: rise for kind, rise in rises.items() if rise} or None
        if host.text(f"{folder}/power/runtime_status") == "suspended":  # reading its link would wake it
            return replace(device, link=None, errors=errors)
        if device.role != "bridge" and sysfs.is_lost(host, folder):
            # A device also reads as all ones for the moment of a reset.
            lost = device.address in self._unresponsive or self._reads == 1 or not host.live
            self._unresponsive.add(device.address)
            return replace(device, link=None, errors=errors, lost=lost)
        self._unresponsive.discard(device.address)
        known = self._latest.get(device.address, device).link if host.live else None
        return replace(device, link=sysfs.read_link(host, folder, known) or device.link, errors=errors)

    def _is_suspect(self, device: PciDevice) -> bool:
        """Returns whether to read the device every time: it has errors, does not respond, or has a slow link.

        An idle GPU slows its link, and that reading must not outlast the start of its work.
        """
        if device.errors or device.address in self._unresponsive:
            return True
        link, above = device.link, self._latest.get(device.parent or "")
        if not (link and above and above.link) or device.port in ("root", "downstream"):
            return False
        speed = min(link.max_speed_gts or 0, above.link.max_speed_gts or 0)
        width = min(link.max_width or 0, above.link.max_width or 0)
        return (link.speed_gts or speed) < speed or (link.width or width) < width
