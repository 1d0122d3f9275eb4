"""Tells what the device is for that a kernel message names only by its address."""

from stallwatch.analyzers.window import Window
from stallwatch.samples.devices import KernelLog, Pci, Role

UNKNOWN = "nothing shows whether jobs use that device, as `sudo lspci -vvv` would"
_NOUNS: dict[Role, str] = {"gpu": "GPU", "nic": "the NIC", "nvme": "the drive", "bridge": "the port"}


def role_at(window: Window, address: str) -> Role | None:
    """Returns the role of a device, or None if nothing shows it. A bridge is `other` unless it leads to one of ours."""
    pci, log = window.latest(Pci), window.latest(KernelLog)
    devices = (*(pci.devices if pci else ()), *(log.devices if log else ()))
    if listed := next((one.role for one in devices if one.address == address), None):
        return listed
    # A listing with no bridge is of a few chosen devices.
    is_whole = pci is not None and (not window.snapshots or any(one.role == "bridge" for one in pci.devices))
    return (log.roles.get(address) if log else None) or ("other" if is_whole else None)


def device_words(role: Role | None, address: str) -> str:
    return f"{_NOUNS.get(role or 'other', 'the device')} {address}"
