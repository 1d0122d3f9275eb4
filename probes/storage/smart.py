"""Reads an NVMe controller's SMART log. That takes CAP_SYS_ADMIN, so the service gets it through `saved.py`."""

import ctypes
import fcntl
import struct

from stallwatch.probes.host import Host, natural_order
from stallwatch.samples import Smart

CONTROLLERS = "/sys/class/nvme"
LOG_BYTES = 512
HEAT_WARNING = 2
TIMEOUT_MS = 0  # the driver's own: a command that times out makes it reset the controller

_ADMIN_COMMAND = 0xC0484E41
_GET_LOG_PAGE, _SMART_LOG, _ALL_NAMESPACES = 2, 2, 0xFFFFFFFF
_KEEP_EVENT = 1 << 15  # reading must not clear the drive's pending alert for others


def local_controllers(host: Host) -> list[str]:
    """Returns the names of the controllers on PCIe, without those that are reached over a fabric."""
    names = sorted(host.names(CONTROLLERS), key=natural_order)
    return [name for name in names if host.text(f"{CONTROLLERS}/{name}/transport") in (None, "pcie")]


def read_log(controller: str) -> bytes:
    """Returns the raw SMART log, by the admin command Get Log Page. Raises `OSError` if that fails."""
    log = ctypes.create_string_buffer(LOG_BYTES)
    page = (LOG_BYTES // 4 - 1) << 16 | _SMART_LOG
    with open(f"/dev/{controller}", "rb", buffering=0) as fd:
        for request in (page | _KEEP_EVENT, page):  # drives before NVMe 1.3 may refuse the bit
            fields = (_GET_LOG_PAGE, _ALL_NAMESPACES, ctypes.addressof(log), LOG_BYTES, request, TIMEOUT_MS)
            if not (status := fcntl.ioctl(fd, _ADMIN_COMMAND, bytearray(struct.pack("=B3xI16xQ4xII20xI4x", *fields)))):
                return log.raw
    raise OSError(f"the drive answers with status {status:#x}")


def temperature_c(log: bytes) -> float:
    return round(int.from_bytes(log[1:3], "little") - 273.15, 2)


def parse_log(log: bytes) -> Smart | None:
    if len(log) != LOG_BYTES:
        return None
    return Smart(warnings=log[0], used_pct=log[5], media_errors=int.from_bytes(log[160:168], "little"))
