"""Finds the node's accelerators, and the device files through which a process holds one."""

import os
import re

from stallwatch.probes.host import Host

PCI = "/sys/bus/pci/devices"
NVIDIA_PROC_DIR = "/proc/driver/nvidia/gpus"
_DEVICE_FILE = re.compile(r"/dev/(nvidia\d+|accel/accel\d+|hl\d+)")


def nvidia_gpus(host: Host) -> list[str]:
    """Returns the addresses of NVIDIA's display and 3D controllers on the PCI bus, with or without a driver."""
    nvidia = (address for address in host.names(PCI) if host.text(f"{PCI}/{address}/vendor") == "0x10de")
    return [address for address in nvidia if (host.text(f"{PCI}/{address}/class") or "").startswith("0x03")]


def device_addresses(host: Host) -> dict[str, str]:
    """Returns the PCI address of each accelerator, by the path of its device file."""
    addresses = {}
    for address in host.names(NVIDIA_PROC_DIR):
        if minor := re.search(r"Device Minor:\s*(\d+)", host.text(f"{NVIDIA_PROC_DIR}/{address}/information") or ""):
            addresses[f"/dev/nvidia{minor[1]}"] = address.lower()
    if not addresses and not host.live and len(gpus := nvidia_gpus(host)) == 1:
        addresses["/dev/nvidia0"] = gpus[0]  # a tree without the driver's files; with more, the order would be a guess
    for folder, files in (("/sys/class/accel", "/dev/accel"), ("/sys/class/habanalabs", "/dev")):
        for name in host.names(folder):
            device = f"{folder}/{name}/device"
            address = host.text(f"{device}/pci_addr") or os.path.basename(host.link(device) or "")
            if address and _DEVICE_FILE.fullmatch(f"{files}/{name}"):
                addresses[f"{files}/{name}"] = address.lower()
    return addresses


def held_devices(host: Host, pid: int) -> frozenset[str]:
    """Returns the accelerators' device files that a process has open."""
    targets = (host.link(f"/proc/{pid}/fd/{fd}") for fd in host.names(f"/proc/{pid}/fd"))
    return frozenset(target for target in targets if target and _DEVICE_FILE.fullmatch(target))
