"""Reads PCI devices from sysfs: their place in the tree, BARs, capabilities, links and error counts."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

from stallwatch.probes.devices.accelerators import PCI
from stallwatch.probes.devices.pci_config import Capabilities, Read, capabilities
from stallwatch.probes.devices.pci_identity import role_of
from stallwatch.probes.host import Host
from stallwatch.samples.devices import Bar, PciDevice, PcieLink

T = TypeVar("T")

_FUNCTION = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_MEMORY, _PREFETCHABLE, _UNSET = 0x200, 0x2000, 0x20000000
_OWN_BARS = 6
MAX_DEPTH = 32


def _walk(host: Host, folder: str, parent: str | None, depth: int = 0) -> Iterator[tuple[str, str, str | None]]:
    for name in host.folders(folder) if depth < MAX_DEPTH else ():
        if _FUNCTION.fullmatch(name):
            yield name, f"{folder}/{name}", parent
            yield from _walk(host, f"{folder}/{name}", name, depth + 1)
        elif re.match(r"pci[0-9a-f]{4}", name):
            yield from _walk(host, f"{folder}/{name}", None, depth + 1)


def locations(host: Host) -> dict[str, tuple[str, str | None]]:
    """Returns each function's folder and parent. A copy is also walked, as it may lack `/sys/bus` or its links."""
    found: dict[str, tuple[str, str | None]] = {}
    for address in filter(_FUNCTION.fullmatch, host.names(PCI)):
        above = os.path.basename(os.path.dirname(host.link(f"{PCI}/{address}") or ""))
        found[address] = f"{PCI}/{address}", above if _FUNCTION.fullmatch(above) else None
    if not host.live:
        found |= {address: (folder, parent) for address, folder, parent in _walk(host, "/sys/devices", None)}
    return found


def outline(host: Host, address: str, folder: str, parent: str | None) -> PciDevice:
    """Returns enough of a device to tell whether it matters, without any access to the device itself."""
    pci_class, vendor = host.hex(f"{folder}/class"), host.hex(f"{folder}/vendor")
    role = role_of(address, None if pci_class is None else pci_class >> 8, vendor)
    if role != "gpu" and host.link(f"{folder}/physfn"):
        role = "other"  # a virtual function has no link of its own
    rows = [line.split() for line in (host.text(f"{folder}/resource") or "").splitlines()]
    try:
        resources = [(int(start, 16), int(end, 16), int(flags, 16)) for start, end, flags in rows]
    except ValueError:
        resources = []
    bars = [
        Bar(
            index=index,
            size_bytes=end - start + 1,
            assigned=bool(start) and not flags & _UNSET,
            prefetchable=bool(flags & _PREFETCHABLE),
            source=f"{folder}/resource:{index + 1}",
        )
        for index, (start, end, flags) in enumerate(resources[:_OWN_BARS])
        if flags & _MEMORY and end > start
    ]
    windows = [end - start + 1 for start, end, flags in resources[-4:] if flags & _PREFETCHABLE and end > start > 0]
    return PciDevice(
        address=address,
        source=folder,
        role=role,
        vendor=vendor,
        device=host.hex(f"{folder}/device"),
        parent=parent,
        bars=tuple(bars),
        window_bytes=max(windows, default=0) if role == "bridge" and len(resources) > _OWN_BARS + 4 else None,
    )


def read_capabilities(host: Host, folder: str) -> Capabilities:
    """Reads a device's capabilities. On a live node each register costs a bus transaction, so it reads few."""
    return _parse(host, f"{folder}/config", capabilities) or Capabilities()


def _parse(host: Host, path: str, parser: Callable[[Read], T]) -> T | None:
    """Runs a parser on a file, or returns None if that fails. On a live node only what the parser asks for is read."""
    if not host.live:
        data = host.data(path) or b""
        return parser(lambda offset, size: data[offset : offset + size])
    with suppress(OSError), open(host.resolve(path), "rb", buffering=0) as file:
        return parser(lambda offset, size: os.pread(file.fileno(), size, offset))
    return None


def is_lost(host: Host, folder: str) -> bool:
    """Returns whether the configuration space reads as all ones, as that of a device that has left the bus does."""
    return _parse(host, f"{folder}/config", lambda read: read(0, 16)) == b"\xff" * 16


def read_link(host: Host, folder: str, known: PcieLink | None = None) -> PcieLink | None:
    """Reads a device's link. The highest speed and width are taken from the `known` link, if that has them."""

    def speed(name: str) -> float | None:
        match = re.match(r"(\d{1,3}(?:\.\d)?) ?GT/s", host.text(f"{folder}/{name}_link_speed") or "")
        return float(match[1]) if match else None

    def width(name: str) -> int | None:
        lanes = host.number(f"{folder}/{name}_link_width")
        return lanes if lanes and 0 < lanes <= 32 else None

    current, fastest = speed("current"), (known and known.max_speed_gts) or speed("max")
    if not (current or fastest):
        return None
    widest = (known and known.max_width) or width("max")
    return PcieLink(speed_gts=current, width=width("current"), max_speed_gts=fastest, max_width=widest, source=folder)


def error_totals(host: Host, folder: str) -> dict[str, int | None]:
    names = {"correctable": "COR", "nonfatal": "NONFATAL", "fatal": "FATAL"}
    return {kind: host.table(f"{folder}/aer_dev_{kind}").get(f"TOTAL_ERR_{name}") for kind, name in names.items()}


def device_name(host: Host, folder: str) -> str:
    """Returns the name by which users know the device, such as `mlx5_0`, `nvme0` or `eth0`."""
    return next((min(names) for kind in ("infiniband", "nvme", "net") if (names := host.names(f"{folder}/{kind}"))), "")


def is_virtual_machine(host: Host) -> bool:
    vendor = f"{host.text('/sys/class/dmi/id/sys_vendor')} {host.text('/sys/class/dmi/id/product_name')}"
    if re.search(r"QEMU|KVM|VMware|Virtual|Xen|OpenStack|Google Compute|Amazon EC2 (?!.*metal)", vendor):
        return True
    if host.exists("/sys/hypervisor/type"):
        return True
    if host.live:  # reading the whole file takes long on a large node
        return b" hypervisor" in (_parse(host, "/proc/cpuinfo", lambda read: read(0, 4096)) or b"")
    return " hypervisor" in (host.text("/proc/cpuinfo") or "")
