"""Classifies block devices by their names and sysfs attributes."""

import re

from stallwatch.probes.host import Host
from stallwatch.samples import DiskClass

_PARTITION = re.compile(r"((?:sd|vd|hd|xvd)[a-z]+)\d+|(.*\d)p\d+")
_NVME_PATH = re.compile(r"(nvme\d+)c\d+(n\d+)")
_NO_REQUESTS = ("md", "dm-", "zram", "ram", "bcache", "drbd", "sr", "fd")
_VIRTUAL_NAMES = ("vd", "xvd", "loop", "nbd", "rbd", "ublk", "nullb")
# Cloud volumes pose as NVMe or SCSI drives, but cross a network.
_VIRTUAL_MODELS = re.compile(
    r"Elastic Block|nvme_card-pd|PersistentDisk|BlockVolume|NVMe Accelerator|Virtual|QEMU HARDDISK", re.IGNORECASE
)


def whole_disk(name: str) -> str:
    """Returns the disk that a partition is on, or the name itself if it is no partition."""
    match = _PARTITION.fullmatch(name)
    return (match[1] or match[2]) if match else name


def namespace_of(name: str) -> str:
    """Returns the name that users know, such as nvme0n1, for a hidden NVMe multipath device such as nvme0c1n1."""
    match = _NVME_PATH.fullmatch(name)
    return match[1] + match[2] if match else name


def takes_requests(name: str) -> bool:
    """Returns whether a device serves requests itself. Partitions and stacked devices only pass their I/O on."""
    return whole_disk(name) == name and not name.startswith(_NO_REQUESTS)


def classify_disk(host: Host, name: str) -> tuple[DiskClass, str]:
    """Returns a disk's class and model. In doubt it chooses the class that is allowed more latency."""
    folder = f"/sys/block/{name}"
    model = host.text(f"{folder}/device/model") or ""
    if name.startswith(_VIRTUAL_NAMES) or _VIRTUAL_MODELS.search(model):
        return "virtual", model
    if name.startswith("nvme"):
        controllers = [f"device/{entry}" for entry in host.names(f"{folder}/device") if re.fullmatch(r"nvme\d+", entry)]
        transports = {host.text(f"{folder}/{device}/transport") for device in ("device", *controllers)}
        return ("nvme" if transports <= {None, "pcie"} else "virtual"), model
    return ("ssd" if host.number(f"{folder}/queue/rotational") == 0 else "hdd"), model
