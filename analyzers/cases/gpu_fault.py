"""An accelerator or its driver is out of order."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stallwatch.analyzers import xids
from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact, lacks
from stallwatch.analyzers.gpus import gpu_at, selector, title
from stallwatch.analyzers.window import Window
from stallwatch.analyzers.xids import Action
from stallwatch.config import Positive
from stallwatch.devices import DeviceEvent, Gpu, Gpus, KernelLog, Pci
from stallwatch.text import count, duration
from stallwatch.verdicts import Evidence

# The library takes seconds for each GPU to start, where persistence mode is off.
START_ALLOWANCE = 4
MAX_EVIDENCE = 6
_PAUSE = "`stallwatch pause gpu --for 10m`"
REMEDIES: dict[Action, str] = {
    "reboot": "Drain the node, save `sudo nvidia-bug-report.sh`, and power-cycle it. If it comes back, have the card,"
    " its riser and its power cables looked at.",
    "inspect": "Drain the node, and have the card looked at; `sudo dcgmi diag -r 3` gives the vendor what it asks for.",
    "reset": f"Drain the node, then {_PAUSE} and `sudo nvidia-smi --gpu-reset -i GPU`, which needs every user of the"
    " GPU gone. If it comes back, have the card replaced.",
    "recover IMEX": "The IMEX daemon has ended abruptly, and no memory can be shared between nodes. End the jobs of its"
    " domain, then `sudo systemctl restart nvidia-imex`; `nvidia-imex-ctl -N` shows the domain. No reset is needed.",
    "reset later": f"When the node is next free: {_PAUSE} and `sudo nvidia-smi --gpu-reset -i GPU`.",
    "restart the job": "Restart the job that was hit. If it comes again, reset the GPU.",
    "none": "Nothing is wrong with the node so far. If a job failed then, run it under `compute-sanitizer`.",
}


class FaultLimits(Limits, frozen=True):
    # A call that has not returned is a risk after the first, and warrants a drain after the second.
    hung_s: Positive = 4.0
    drain_hung_s: Positive = 15.0
    # A reset is not logged. So an older Xid is a note, unless the GPU is gone or reports a fault itself.
    xid_for_s: Positive = 3600.0


class Sign(NamedTuple):
    words: str
    action: Action
    evidence: Evidence
    remedy: str = ""
    inconclusive: bool = False


def judge(window: Window, limits: FaultLimits) -> Outcome:
    gpus, log, pci = window.latest(Gpus), window.latest(KernelLog), window.latest(Pci)
    missing = window.missing(Gpus)
    if missing and missing.planned:
        return CannotTell(missing.reason, missing.enable)
    signs: defaultdict[str, list[Sign]] = defaultdict(list)
    for gpu in gpus.gpus if gpus else ():
        signs[gpu.address] += _of_card(window, gpu, gpus.gpus if gpus else ())
    for device in pci.devices if pci else ():
        if device.lost and device.role == "gpu":
            evidence = fact("its configuration space", "all ones", "", device.source)
            signs[device.address].append(Sign("has fallen off the bus", "reboot", evidence))
    events = (
        [event for event in log.events if event.kind in ("xid", "switch xid", "lost", "start failed")] if log else []
    )
    faulty = {address for address, found in signs.items() if any(sign.action != "none" for sign in found)}
    for event in sorted(events, key=xids.urgency):
        over = _is_over(window, event, gpus, limits) and event.address not in faulty
        signs[event.address] += _of_event(window, event, log, over)
    findings = [_finding(address, gpu_at(gpus, address), found) for address, found in signs.items() if found]
    findings += _hung(gpus, limits) if gpus else ()
    if findings:
        return findings
    if gpus and gpus.hang:
        return CannotTell("the driver has not answered yet", "watch for longer", blinded=True)
    if gpus and (unseen := gpus.unlisted or _unlisted(gpus, pci)):
        return CannotTell(f"{count(unseen, 'GPU')} of the node cannot be seen", "run `nvidia-smi -q` on the host")
    if gpus and all(gpu.status is not None or gpu.reasons is not None or gpu.memory_bytes for gpu in gpus.gpus):
        return []
    if window.snapshots and log and log.has_driver_start:
        return []
    if gpus or (window.snapshots and log):
        return CannotTell("no fault is shown, but not all that could show one", "add `nvidia-smi -q` and a whole dmesg")
    return lacks(window, Gpus)


def _unlisted(gpus: Gpus, pci: Pci | None) -> int:
    """Those that the bus has for the driver. A cgroup may hide them."""
    return sum(
        one.role == "gpu" and one.driver == "nvidia" and not gpu_at(gpus, one.address)
        for one in (pci.devices if pci else ())
    )


def _hung(gpus: Gpus, limits: FaultLimits) -> Iterator[Finding]:
    hang = gpus.hang
    waited_s = hang.seconds / (1 if hang.address else START_ALLOWANCE) if hang else 0.0
    if hang and waited_s >= limits.hung_s:
        yield Finding(
            subject="driver",
            owner="node",
            culprit=hang.address,
            inconclusive=waited_s < limits.drain_hung_s,
            what="The GPU driver hangs" + (f", in a call on {hang.address}" if hang.address else ""),
            evidence=(fact("no answer for", hang.seconds, "s", gpus.source),),
            remedy="Look for an Xid in `sudo dmesg`, and start no more nvidia-smi: each would hang too. If it lasts,"
            " drain the node and reboot it.",
            verify="`timeout 10 nvidia-smi` answers.",
        )


def _of_card(window: Window, gpu: Gpu, all_gpus: Sequence[Gpu]) -> Iterator[Sign]:
    def shown(name: str, field: str, value: float | str) -> Evidence:
        return fact(name, value, "", gpu.cite(field))

    if gpu.lost:  # a container that has lost its right to the devices gets this error for all of them
        unsure = "Unknown" in gpu.lost and not window.snapshots and all(other.lost for other in all_gpus)
        remedy = "Drain the node, save `sudo dmesg`, and power-cycle it." if gpu.make == "gaudi" else ""
        yield Sign("is lost", "reboot", shown("error", "lost", gpu.lost), remedy, unsure)
    if gpu.status:
        passing = "reset" in gpu.status.lower() and "needs" not in gpu.status.lower()
        remedy = "See `sudo dmesg | grep habanalabs`. If it stays so, drain the node and reload the driver."
        yield Sign(f"is out of order: {gpu.status}", "reset", shown("status", "status", gpu.status), remedy, passing)
    if gpu.beyond_repair:
        evidence = shown("its memory", "beyond_repair", gpu.beyond_repair)
        yield Sign(f"has memory beyond repair: {gpu.beyond_repair}", "inspect", evidence)
    if errors := gpu.uncorrected_errors:
        words = f"has had {count(errors, 'uncorrectable memory error')}"
        yield Sign(words, "reset", shown("uncorrectable errors", "uncorrected_errors", errors))
    if gpu.recovery:
        action: Action = (
            "reboot" if "reboot" in gpu.recovery else "recover IMEX" if "imex" in gpu.recovery.lower() else "reset"
        )
        yield Sign("needs a recovery, by its driver's word", action, shown("recovery action", "recovery", gpu.recovery))
    if gpu.remap_pending:
        remedy, evidence = REMEDIES["reset later"], shown("remapping pending", "remap_pending", "yes")
        yield Sign("has a memory row to remap at its next reset", "none", evidence, remedy)
    if gpu.fabric not in (None, "ready"):
        past = [gpu_at(sample, gpu.address) for sample in window.series(Gpus)]
        watched_s = sum(sample.span_s or 0.0 for sample in window.series(Gpus))
        lasting = watched_s >= 55 and all(then and then.fabric != "ready" for then in past)
        # A degraded fabric may be the rack's.
        starting = "error" not in (gpu.fabric or "") and not lasting
        remedy = (
            "See `systemctl status nvidia-fabricmanager`: it has to run, in the driver's very version. In an NVL72 rack"
            " it runs on the switch trays."
        )
        evidence = shown("fabric", "fabric", gpu.fabric or "")
        yield Sign("is not part of a ready NVSwitch fabric", "reset", evidence, remedy, starting)
    if (usual := _usual_nvlinks(gpu, all_gpus)) and gpu.nvlinks is not None and gpu.nvlinks < usual:
        words = f"has {gpu.nvlinks} of {usual} NVLinks up"
        by_design = _is_a_card(gpu) and usual > (gpu.most_nvlinks or 0)
        yield Sign(words, "reset", shown("NVLinks up", "nvlinks", gpu.nvlinks), inconclusive=by_design)


def _is_a_card(gpu: Gpu) -> bool:
    """Cards are linked by bridges, which some of them may lack. Modules are wired alike."""
    return " NVL" in gpu.name or not any(word in gpu.name for word in ("SXM", "HBM", "H20", "B200", "B300"))


def _usual_nvlinks(gpu: Gpu, all_gpus: Sequence[Gpu]) -> int:
    if gpu.slices is not None:  # MIG turns them off
        return 0
    # Eight of these form a mesh, and a guest with fewer has only the links among its own.
    if len(all_gpus) < 8 and any(model in gpu.name for model in ("P100", "V100")):
        return gpu.most_nvlinks or 0
    counts = Counter(one.nvlinks or 0 for one in all_gpus if one.name == gpu.name and one.slices is None)
    siblings = max(counts) if gpu.nvlinks or not _is_a_card(gpu) else 0
    return max(siblings, gpu.most_nvlinks or 0)


def _is_over(window: Window, event: DeviceEvent, gpus: Gpus | None, limits: FaultLimits) -> bool:
    log = window.latest(KernelLog)
    if window.snapshots or not log or event.age_s is None:
        return False
    if _is_absent(event, gpus) and not event.before_restart:
        return False
    age_s = event.age_s + max(0.0, gpus.clock - log.clock if gpus else 0.0)
    mended = gpus is not None and gpus.resumed_s is not None and age_s > gpus.resumed_s
    return event.before_restart or mended or age_s > limits.xid_for_s


def _is_absent(event: DeviceEvent, gpus: Gpus | None) -> bool:
    """It was logged as lost, and the driver lists only others."""
    listed = gpus is not None and bool(gpus.gpus) and not gpu_at(gpus, event.address)
    return listed and (event.kind in ("lost", "start failed") or event.code == 79)


def _of_event(window: Window, event: DeviceEvent, log: KernelLog | None, over: bool) -> Iterator[Sign]:
    words, action = xids.meaning(event)
    if over and action == "none":
        return
    if (
        event.kind == "start failed"
        and log
        and any(not bar.assigned for device in log.devices if device.address == event.address for bar in device.bars)
    ):
        return  # small-bar names the cause
    name = {"xid": f"Xid {event.code}", "switch xid": f"SXid {event.code}"}.get(event.kind, "message")
    times = f", {event.count} times" if event.count > 1 else ""
    when = " before the last restart" if event.before_restart else ""
    when = when or (f" {duration(event.age_s)} ago" if event.age_s and event.age_s >= 120 else "")
    told = f"logged {words}{when}" if event.code is None else f"logged {name}{when}: {words}"
    remedy = "The GPU shows no fault now, and may have been reset since. Watch for its return." if over else ""
    evidence = fact(name + times, event.text or words, "", event.source)
    gpus = window.latest(Gpus)
    # Two files may be of different times.
    is_back = window.snapshots and action == "reboot" and bool((gpu := gpu_at(gpus, event.address)) and not gpu.lost)
    action = "reset" if event.kind == "start failed" and _is_absent(event, gpus) else action
    yield Sign(told, "none" if over else action, evidence, remedy, event.before_restart or is_back)


def _finding(address: str, gpu: Gpu | None, signs: list[Sign]) -> Finding:
    signs.sort(key=lambda sign: (sign.action == "none", sign.inconclusive, xids.URGENCY.index(sign.action)))
    worst, is_switch = signs[0], signs[0].evidence.name.startswith("SXid")
    gaudi = gpu is not None and gpu.make == "gaudi"
    return Finding(
        subject=address,
        owner="job" if worst.action == "none" and "job" in worst.words else "node",
        culprit=(gpu and gpu.uuid) or None,
        advice=worst.action == "none",
        inconclusive=worst.inconclusive or worst.action not in xids.DRAINING,
        what=f"{title(gpu) if gpu else f'NVSwitch {address}' if is_switch else f'GPU {address}'} {worst.words}",
        evidence=tuple(sign.evidence for sign in signs[:MAX_EVIDENCE]),
        remedy=(worst.remedy or REMEDIES[worst.action]).replace("-i GPU", f"-i {selector(address)}"),
        verify="`hl-smi` lists it." if gaudi else "`nvidia-smi -q` shows no errors, and `sudo dmesg` no new Xid.",
        folds=() if worst.action != "reboot" else (("pcie-link", address),),
    )


CASE = Case(
    "gpu-fault",
    FaultLimits,
    judge,
    Page(
        title="An accelerator is out of order",
        raised="A hardware Xid or a fatal SXid; an uncorrectable memory error or a failed row remap; an NVSwitch fabric"
        " that is not ready; a lost GPU; a driver call that does not return; fewer NVLinks up than its siblings have,"
        " or than before; a Gaudi that is not operational. It warrants a drain unless a job's restart or a later reset"
        " will do, or the node has restarted since.",
        quiet="Xids that a job causes or that say they are not fatal are notes, and so is an Xid of over an hour ago on"
        " a GPU that now reports nothing. A remap that is only pending is a note. Links that are unused by design, a"
        " library that differs from the driver during an upgrade, and all that happens during `stallwatch pause gpu`"
        " raise nothing.",
        cost="A risk.",
        fix="A reset or a reboot, by the Xid.",
        proof="real file",
        proof_detail="Kernel logs with Xids 13, 43, 48, 63, 79, 94, 119 and 154. In the lab, such lines are written to"
        " a guest's kernel log. All that comes from NVML is simulated, by a stand-in library, and Gaudi by a tree.",
    ),
    of_node=True,
)
