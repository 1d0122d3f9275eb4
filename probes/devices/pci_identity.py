"""Works out the addresses, roles and parents of PCI devices, for every source that lists them."""

import re
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from stallwatch.samples.devices import PciDevice, Role

NVIDIA, AMD, INTEL, HABANA = 0x10DE, 0x1002, 0x8086, 0x1DA3
# QEMU, VMware, Microsoft, Xen, Google, VirtualBox. A DPU offers virtio on bare metal too.
HYPERVISORS = (0x1B36, 0x15AD, 0x1414, 0x5853, 0x1AE0, 0x80EE)
# The host bridges that hypervisors emulate: 440FX, Q35, 440BX.
EMULATED = ((INTEL, 0x1237), (INTEL, 0x29C0), (INTEL, 0x7190), (INTEL, 0x7192))
# Only an accelerator maps so much of its own memory, whatever class it claims.
ACCELERATOR_BAR_BYTES = 4 << 30
_ROLES: dict[int, Role] = {0x0108: "nvme", 0x0604: "bridge", 0x0200: "nic", 0x0207: "nic", 0x0208: "nic", 0x0C06: "nic"}
_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(?:\.([0-7]))?")


def full_address(text: str) -> str | None:
    """Returns an address as sysfs writes it, or None if the text is no address.

    NVML pads the domain, lspci leaves it out, and an Xid message has no function number.
    """
    match = _ADDRESS.fullmatch(text.strip().lower())
    return f"{int(match[1] or '0', 16):04x}:{match[2]}.{match[3] or 0}" if match else None


def role_of(address: str, pci_class: int | None, vendor: int | None) -> Role:
    """Returns what a device is for. `pci_class` holds the base class and the subclass."""
    if pci_class is None:
        return "other"
    if pci_class >> 8 == 3:  # other display controllers are a BMC's, or built into the CPU
        return "gpu" if vendor in (NVIDIA, AMD) or (vendor == INTEL and address[-7:-5] != "00") else "other"
    if pci_class == 0x1200 or vendor == HABANA:
        return "gpu" if vendor != INTEL else "other"
    return _ROLES.get(pci_class, "other")


def is_emulated(device: PciDevice) -> bool:
    """Returns whether a hypervisor emulates the device, which shows that the node is a virtual machine."""
    return (device.vendor in HYPERVISORS and device.role != "nvme") or (device.vendor, device.device) in EMULATED


def listed_tree(devices: Iterable[PciDevice], bridges: Mapping[str, str]) -> tuple[PciDevice, ...]:
    """Returns the relevant devices of a listing with their parents. Only accelerators keep their BARs.

    `bridges` maps a bus such as `0000:03` to the bridge above it.
    """
    parents = ((one, bridges.get(one.address[:-5])) for one in devices)
    placed = [replace(one, parent=None if parent == one.address else parent) for one, parent in parents]
    return tuple(one if one.role == "gpu" else replace(one, bars=()) for one in relevant_devices(placed))


def relevant_devices(devices: Collection[PciDevice]) -> tuple[PciDevice, ...]:
    """Returns only the accelerators, NICs and drives, and the bridges above them."""
    by_address = {one.address: one for one in devices}
    kept: dict[str, PciDevice] = {}
    for device in devices:
        sizes = (max(bar.size_bytes or 0, bar.largest_bytes or 0) for bar in device.bars)
        if device.role == "other" and max(sizes, default=0) >= ACCELERATOR_BAR_BYTES and device.vendor != INTEL:
            device = replace(device, role="gpu")
        step = device if device.role in ("gpu", "nic", "nvme") else None
        while step and step.address not in kept:
            kept[step.address], step = step, by_address.get(step.parent or "")
    return tuple(kept[address] for address in sorted(kept))
