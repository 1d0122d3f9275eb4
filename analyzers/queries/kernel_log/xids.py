"""Explains NVIDIA's Xids. The codes and the action for each follow NVIDIA's Xid catalogue."""

import re
from typing import Literal, NamedTuple, get_args

from stallwatch.samples.devices import DeviceEvent

Action = Literal[
    "reboot",
    "inspect",
    "reset",
    "recover IMEX",
    "end peer traffic",
    "follow up",
    "reset later",
    "restart the job",
    "look up",
    "watch",
    "debug the job",
    "none",
]
URGENCY: tuple[Action, ...] = get_args(Action)
"""Most urgent first."""
DRAINING: tuple[Action, ...] = ("reboot", "inspect", "reset", "recover IMEX")
NOTES: tuple[Action, ...] = ("look up", "watch", "debug the job", "none")


class Meaning(NamedTuple):
    """Tells what an Xid means, and what to do about it."""

    words: str
    action: Action
    remedy: str = ""
    """A remedy for where the action's usual one does not fit."""


FATAL_OR_NOT = range(144, 151)
"""Only the text of these Xids says whether they are fatal."""
RECOVERY_CHANGED = 154
_COPY_ENGINES = (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136))
_MEDIA_ENGINES = (60, 68, 82, 83, 84, 86, 88, 89, *range(96, 106), 139)
_XIDS = {
    8: Meaning("a job's work stopped", "debug the job"),
    **dict.fromkeys((11, 25, 32, 69, 80), Meaning("a job's invalid commands to the GPU", "debug the job")),
    13: Meaning("an exception in a job's kernel", "debug the job"),
    31: Meaning("a job's bad memory access", "debug the job"),
    **dict.fromkeys((37, 38), Meaning("an error of the driver's firmware", "watch")),
    **dict.fromkeys(_COPY_ENGINES, Meaning("an error of a copy engine", "watch")),
    43: Meaning("a job stopped by its own fault", "debug the job"),
    44: Meaning("a fault during a context switch", "watch"),
    45: Meaning("a job torn down", "debug the job"),
    46: Meaning("a GPU that stopped processing", "reset"),
    48: Meaning("a double-bit memory error", "reset"),
    54: Meaning("auxiliary power that is not connected", "inspect"),
    **dict.fromkeys(_MEDIA_ENGINES, Meaning("an error of a video or image engine", "watch")),
    62: Meaning("a halted micro-controller", "reset"),
    63: Meaning("a memory row marked for remapping", "reset later"),
    64: Meaning("a memory row that could not be remapped", "reset"),
    **dict.fromkeys((66, 67), Meaning("an illegal access by the driver", "watch")),
    74: Meaning("an NVLink error", "reset"),
    78: Meaning(
        "a vGPU that failed to start",
        "follow up",
        "Update the driver and the firmware, so that the guest's vGPU driver is one that the host's supports.",
    ),
    79: Meaning("a GPU fallen off the bus", "reboot"),
    92: Meaning("many corrected memory errors", "watch"),
    93: Meaning("an InfoROM that is written too often", "watch"),
    94: Meaning("a contained memory error", "restart the job"),
    95: Meaning("an uncontained memory error", "reset"),
    **dict.fromkeys((106, 107), Meaning("a test message", "none")),
    109: Meaning("a context switch that timed out", "restart the job"),  # a job's own kernel can cause it
    110: Meaning("a security fault", "reset"),
    119: Meaning("a timeout of the GPU's firmware", "reset"),
    120: Meaning("an error of the GPU's firmware", "reset"),
    121: Meaning("corrected errors on the link to the CPU", "watch"),
    136: Meaning("a link that failed to train", "reset"),
    137: Meaning("a job's forbidden access over NVLink", "debug the job"),
    140: Meaning("a memory error that was not recovered", "reset"),
    141: Meaning("an error on CUDA's fast path", "watch"),
    142: Meaning(
        "an error of a video encoder",
        "follow up",
        "Report it to the vendor's support, with the kernel's log. The catalogue asks for no reset.",
    ),
    143: Meaning("a failed start of the GPU", "reset"),
    **dict.fromkeys(FATAL_OR_NOT, Meaning("an NVLink error", "reset")),
    151: Meaning("a failed rotation of its encryption keys", "reboot"),
    154: Meaning("the driver's call for a recovery", "reset"),
    155: Meaning("an NVLink error", "reset"),
    156: Meaning("a retired part of the GPU", "reset later"),
    157: Meaning("a part of the GPU that could not be retired", "watch"),
    158: Meaning("a fatal timeout", "reset"),
    159: Meaning(
        "an error on the coherent link to the CPU",
        "follow up",
        "Check the unified memory driver: look for nvidia-uvm's errors and for other Xids around it in the kernel's"
        " log, and follow those. If it came alone, report it to the vendor's support.",
    ),
    160: Meaning("a memory channel marked for repair", "none"),
    161: Meaning("a memory channel that could not be repaired", "watch"),
    # The catalogue gives these no action yet. 171 and 172 only add to a 48, and the driver logs 175 in place of a 119.
    167: Meaning("a fatal timeout on PCIe", "reset"),
    169: Meaning("a halted micro-controller", "reset"),
    171: Meaning("an uncorrectable error in DRAM", "reset"),
    172: Meaning("an uncorrectable error in SRAM", "reset"),
    173: Meaning("a failed link to the CPU", "reboot"),
    175: Meaning("a timeout of the GPU's memory system", "reset"),
}
_UNKNOWN = Meaning("an error that stallwatch does not know", "look up")
# By the number that Xid 154 gives for the new action.
_RECOVERIES: dict[str, Action] = {
    **dict.fromkeys(("1", "4", "6"), "reset"),
    **dict.fromkeys(("2", "7"), "reboot"),
    "3": "end peer traffic",
    "5": "recover IMEX",
}


def meaning(event: DeviceEvent) -> Meaning:
    if event.kind == "lost":
        return _XIDS[79]
    if event.kind == "start failed":
        return Meaning("a failed start of the driver", "reset later")
    if event.kind == "switch xid":
        return Meaning("an NVSwitch error", "watch" if event.nonfatal else "reboot")
    found = _XIDS.get(event.code or 0, _UNKNOWN)
    if event.nonfatal:
        if event.code == RECOVERY_CHANGED:
            return Meaning("a recovery that is done", "none")
        return Meaning(f"{found.words} that is not fatal", "watch")
    asked = re.search(r" to 0x([0-9a-f]+) \(", event.text) if event.code == RECOVERY_CHANGED else None
    return found._replace(action=_RECOVERIES.get(asked[1], "look up")) if asked else found


def urgency(event: DeviceEvent) -> tuple[int, bool, bool]:
    """Returns a sort key that puts the most urgent event first. Xid 154 only follows another, so it goes after it."""
    return URGENCY.index(meaning(event).action), event.code == RECOVERY_CHANGED, event.code is None
