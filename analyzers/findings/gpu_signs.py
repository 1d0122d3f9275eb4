"""Finds the signs of a fault in what an accelerator reports of its own state, for the case `gpu-fault`."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stallwatch.analyzers.case import fact
from stallwatch.analyzers.queries.gpus import gpu_at
from stallwatch.analyzers.queries.kernel_log.xids import DRAINING, Action
from stallwatch.analyzers.window import Window
from stallwatch.samples.devices import Gpu, Gpus
from stallwatch.schema.verdicts import Evidence
from stallwatch.text import count, duration

# NVML's error numbers.
NO_POWER, BAD_INTERRUPTS, LOST, UNKNOWN_ERROR = 8, 11, 15, 999
_FABRIC_STARTING = ("not started", "in progress")
_FABRIC_MANAGER = (
    "See `systemctl status nvidia-fabricmanager`: it has to run, in the driver's very version. In an NVL72 rack it runs"
    " on the switch trays."
)
_RESET_LATER = "When the node is next free: `stallwatch pause gpu --for 10m` and `sudo nvidia-smi --gpu-reset -i GPU`."


class Sign(NamedTuple):
    """Describes one reason to think that a GPU is out of order. The most urgent sign words the GPU's verdict."""

    words: str
    action: Action
    evidence: Evidence
    remedy: str = ""
    """It replaces the action's usual remedy, where that does not fit."""
    inconclusive: bool = False
    of_switch: bool = False
    """It comes from an NVSwitch, and not from a GPU."""

    @property
    def drains(self) -> bool:
        return self.action in DRAINING and not self.inconclusive


def signs_of_state(window: Window, gpu: Gpu, all_gpus: Sequence[Gpu], drain_fabric_s: float) -> Iterator[Sign]:
    """Yields the signs in a GPU's status, memory, recovery action, fabric state and NVLinks."""
    if gpu.lost:
        yield _lost_sign(window, gpu, all_gpus)
    if gpu.status and gpu.make != "gaudi":
        yield Sign(f"is out of order: {gpu.status}", "reset", _evidence(gpu, "status", "status"))
    elif gpu.status:
        resetting = "reset" in gpu.status.lower() and "needs" not in gpu.status.lower()
        transient = resetting or not _lasts(window, gpu, lambda reading: bool(reading.status))
        remedy = "See `sudo dmesg | grep habanalabs`. If it stays so, drain the node and reload the driver."
        yield Sign(f"is out of order: {gpu.status}", "reset", _evidence(gpu, "status", "status"), remedy, transient)
    yield from _memory_signs(gpu)
    if gpu.recovery:
        yield _recovery_sign(gpu, gpu.recovery.lower())
    if gpu.fabric and gpu.fabric != "ready":
        yield _fabric_sign(gpu, gpu.fabric, drain_fabric_s)
    yield from _nvlink_signs(window, gpu, all_gpus)


def _evidence(gpu: Gpu, name: str, field: str) -> Evidence:
    return fact(name, getattr(gpu, field), "", gpu.cite(field))


def _lasts(window: Window, gpu: Gpu, holds: Callable[[Gpu], bool]) -> bool:
    """Tells whether a state holds in all the readings that confirm one. Calls that hung meanwhile say nothing."""
    readings = [gpu_at(sample, gpu.address) for sample in window.recent(Gpus) if not sample.hang]
    return bool(readings) and all(reading and holds(reading) for reading in readings)


def _lost_sign(window: Window, gpu: Gpu, all_gpus: Sequence[Gpu]) -> Sign:
    evidence, error = _evidence(gpu, "error", "lost"), gpu.lost or ""
    if gpu.lost_code == NO_POWER:  # NVML may give this for one GPU where another lacks the power
        remedy = "Drain the node, and have the power cables of all its GPUs looked at."
        return Sign(f"cannot be used: {error}", "inspect", evidence, remedy)
    if gpu.lost_code == BAD_INTERRUPTS:
        remedy = (
            "Its interrupts do not reach the driver. Drain the node, look for NVRM's messages in the kernel's log, and"
            " reboot. If it comes back, have the card and its slot looked at."
        )
        return Sign(f"cannot be used: {error}", "inspect", evidence, remedy)
    if gpu.lost_code not in (None, LOST, UNKNOWN_ERROR):
        return Sign(f"cannot be opened: {error}", "follow up", evidence)
    # All GPUs are lost in this way to a container that has lost its right to them, or when the driver is unloaded.
    vague = "Unknown" in error or gpu.make == "gaudi"
    all_are_lost = all(other.lost for other in all_gpus)
    unsure = vague and not window.snapshots and (all_are_lost or not _lasts(window, gpu, lambda one: bool(one.lost)))
    remedy = "Drain the node, save `sudo dmesg`, and power-cycle it." if gpu.make == "gaudi" else ""
    return Sign("is lost", "reboot", evidence, remedy, unsure)


def _memory_signs(gpu: Gpu) -> Iterator[Sign]:
    if gpu.beyond_repair:
        evidence = _evidence(gpu, "its memory", "beyond_repair")
        yield Sign(f"has memory beyond repair: {gpu.beyond_repair}", "inspect", evidence)
    if gpu.uncorrected_errors:
        words = f"has had {count(gpu.uncorrected_errors, 'uncorrectable memory error')}"
        evidence = _evidence(gpu, "uncorrectable errors", "uncorrected_errors")
        if gpu.recovery == "" and not gpu.beyond_repair:
            remedy = f"The driver needs no recovery, so new jobs can use it. Restart one that was hit. {_RESET_LATER}"
            yield Sign(words, "reset later", evidence, remedy)
        else:
            yield Sign(words, "reset", evidence)
    if gpu.remap_pending:
        evidence = fact("remapping pending", "yes", "", gpu.cite("remap_pending"))
        yield Sign("has a memory row to remap at its next reset", "watch", evidence, _RESET_LATER)


def _recovery_sign(gpu: Gpu, asked: str) -> Sign:
    evidence = _evidence(gpu, "recovery action", "recovery")
    if "p2p" in asked and "reset" not in asked:
        return Sign("needs its peer-to-peer traffic ended, by its driver's word", "end peer traffic", evidence)
    action: Action = "reboot" if "reboot" in asked else "recover IMEX" if "imex" in asked else "reset"
    return Sign("needs a recovery, by its driver's word", action, evidence)


def _fabric_sign(gpu: Gpu, state: str, drain_fabric_s: float) -> Sign:
    evidence, words = _evidence(gpu, "fabric", "fabric"), "is not part of a ready NVSwitch fabric"
    if state == "in progress":
        remedy = (
            "That is normal while Fabric Manager starts, and with its FABRIC_MODE=1 until the GPU's partition is"
            f" activated. Otherwise CUDA cannot start on it. {_FABRIC_MANAGER}"
        )
        return Sign(words, "follow up", evidence, remedy)
    if state == "not started":
        if gpu.fabric_s and gpu.fabric_s >= drain_fabric_s:
            return Sign(f"{words} after {duration(gpu.fabric_s)}", "reset", evidence, _FABRIC_MANAGER)
        return Sign(words, "follow up", evidence, _FABRIC_MANAGER)
    if state.startswith("error"):
        return Sign(words, "reset", evidence, _FABRIC_MANAGER)
    remedy = (
        "The cause may be the rack's. Compare Fabric Health in `nvidia-smi -q` with other nodes of the NVLink domain,"
        " and send this to whoever runs its switches."
    )
    return Sign(f"is in an NVSwitch fabric that is {state}", "follow up", evidence, remedy)


def _nvlink_signs(window: Window, gpu: Gpu, all_gpus: Sequence[Gpu]) -> Iterator[Sign]:
    usual = _usual_nvlinks(gpu, all_gpus)

    def is_short(reading: Gpu) -> bool:
        return reading.nvlinks is not None and reading.nvlinks < usual

    if not is_short(gpu) or _awaits_fabric(gpu, all_gpus) or not _lasts(window, gpu, is_short):
        return
    words, evidence = f"has {gpu.nvlinks} of {usual} NVLinks up", _evidence(gpu, "NVLinks up", "nvlinks")
    in_a_rack = any(model in gpu.name for model in ("GB200", "GB300"))
    if in_a_rack and len(all_gpus) > 1 and all(other.nvlinks == gpu.nvlinks for other in all_gpus):
        remedy = "Every GPU of the tray has lost as many, so send this to whoever runs the rack's NVLink switches."
        yield Sign(words, "follow up", evidence, remedy)
    else:
        by_design = _is_a_card(gpu) and usual > (gpu.most_nvlinks or 0)
        yield Sign(words, "reset", evidence, inconclusive=by_design)


def _awaits_fabric(gpu: Gpu, all_gpus: Sequence[Gpu]) -> bool:
    """Tells whether Fabric Manager may not have brought its links up, as outside a partition that spans GPUs."""
    none_up_while_others_wait = gpu.nvlinks == 0 and any(other.fabric in _FABRIC_STARTING for other in all_gpus)
    return gpu.fabric in _FABRIC_STARTING or none_up_while_others_wait


def _is_a_card(gpu: Gpu) -> bool:
    """Tells a PCIe card, which may have no NVLink bridge, from a module. Modules are all wired alike."""
    return " NVL" in gpu.name or not any(word in gpu.name for word in ("SXM", "HBM", "H20", "B200", "B300"))


def _usual_nvlinks(gpu: Gpu, all_gpus: Sequence[Gpu]) -> int:
    """Returns how many links it should have up: as many as it has had, or as a GPU of its model has."""
    if gpu.slices is not None:  # MIG turns them off
        return 0
    # Eight of these form a mesh, and a guest with fewer has only the links among its own.
    if len(all_gpus) < 8 and any(model in gpu.name for model in ("P100", "V100")):
        return gpu.most_nvlinks or 0
    counts = [one.nvlinks or 0 for one in all_gpus if one.name == gpu.name and one.slices is None]
    siblings = max(counts) if gpu.nvlinks or not _is_a_card(gpu) else 0
    return max(siblings, gpu.most_nvlinks or 0)
