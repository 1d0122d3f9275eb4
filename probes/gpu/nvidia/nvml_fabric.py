"""Reads a GPU's state and health in the NVSwitch fabric from NVML. It runs only in `child.py`."""

import ctypes
from collections.abc import Callable
from typing import Any

STATES = {1: "not started", 2: "in progress"}
SUMMARIES = {2: "unhealthy", 3: "degraded"}
# Each takes two bits of the health mask, from the lowest on, and is present if their value is 1.
CONDITIONS = ("reduced bandwidth", "routes in recovery", "an unhealthy route", "recovery from an access timeout")
CONFIGURATION_SHIFT, CONFIGURATION_MASK, CONFIGURED_WELL = 8, 0xF, 1
# Each has the version in its top byte, and the structure's size below. Version 2 lacks the summary.
VERSIONS = (0x03000028, 0x02000024)
_REGISTRATION = (
    ("cluster", ctypes.c_ubyte * 16),
    ("status", ctypes.c_uint),
    ("clique", ctypes.c_uint),
    ("state", ctypes.c_ubyte),
)


# The structures are declared here because pynvml's differ from one of its releases to the next.
class _FirstInfo(ctypes.Structure):
    _fields_ = _REGISTRATION


class _VersionedInfo(ctypes.Structure):
    _fields_ = (("version", ctypes.c_uint), *_REGISTRATION, ("mask", ctypes.c_uint), ("summary", ctypes.c_ubyte))


def read(query: Callable[[str, Any], Any]) -> str | None:
    """Returns the value for `Gpu.fabric`, by the newest call that the driver has. `query` makes a call on the GPU."""
    for version in VERSIONS:
        info = _VersionedInfo(version=version)
        if query("GetGpuFabricInfoV", ctypes.byref(info)) is not None:
            return _describe(info.state, info.status, info.mask, info.summary)
    first = _FirstInfo()
    return (
        None if query("GetGpuFabricInfo", ctypes.byref(first)) is None else _describe(first.state, first.status, 0, 0)
    )


def _describe(state: int, status: int, mask: int, summary: int) -> str | None:
    if not state:
        return None
    if state in STATES:  # the status and the health mean nothing yet
        return STATES[state]
    if status:
        return f"error {status}"
    conditions = [words for position, words in enumerate(CONDITIONS) if (mask >> 2 * position) & 0x3 == 1]
    if (mask >> CONFIGURATION_SHIFT) & CONFIGURATION_MASK > CONFIGURED_WELL:
        conditions.append("a wrong configuration")
    if conditions:
        return f"{SUMMARIES.get(summary, 'degraded')}: {', '.join(conditions)}"
    return SUMMARIES.get(summary, "ready")
