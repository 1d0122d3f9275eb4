"""Detects an accelerator or a driver that is out of order."""

from collections import defaultdict
from collections.abc import Iterator

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact, lacks
from stallwatch.analyzers.findings.gpu_signs import Sign, signs_of_state
from stallwatch.analyzers.findings.xid_signs import signs_of_events
from stallwatch.analyzers.queries.gpus import gpu_at, selector, title
from stallwatch.analyzers.queries.kernel_log import xids
from stallwatch.analyzers.queries.kernel_log.xids import Action
from stallwatch.analyzers.window import Window
from stallwatch.config import Positive
from stallwatch.samples.devices import Gpu, Gpus, KernelLog, Pci
from stallwatch.text import count

# A GPU takes seconds to start where persistence mode is off, so such a call gets this many times as long.
START_ALLOWANCE = 4
MAX_EVIDENCE = 6
_RESET = "`stallwatch pause gpu --for 10m` and `sudo nvidia-smi --gpu-reset -i GPU`"
_IF_IT_RETURNS = "If it comes back, have the card, its riser and its power cables looked at."
REMEDIES: dict[Action, str] = {
    "reboot": f"Drain the node, save `sudo nvidia-bug-report.sh`, and power-cycle it. {_IF_IT_RETURNS}",
    "inspect": "Drain the node, and have the card looked at; `sudo dcgmi diag -r 3` gives the vendor what it asks for.",
    "reset": f"Drain the node, then {_RESET}, which needs every user of the GPU gone. If it comes back, have the card"
    " replaced.",
    "recover IMEX": "The IMEX daemon has ended abruptly, and no memory can be shared between nodes. End the jobs of its"
    " domain, then `sudo systemctl restart nvidia-imex`; `nvidia-imex-ctl -N` shows the domain. No reset is needed.",
    "end peer traffic": "End the jobs that use it for peer-to-peer traffic, and look again at the recovery action in"
    " `nvidia-smi -q -i GPU`. The driver asks for this during a change of the fabric, and then often needs no more.",
    "follow up": "Look for other Xids around it in the kernel's log, and at the recovery action in"
    " `nvidia-smi -q -i GPU`.",
    "reset later": f"When the node is next free: {_RESET}.",
    "restart the job": "Restart the job that was hit. If it comes again, reset the GPU.",
    "look up": "Look it up in NVIDIA's Xid catalogue, and see the recovery action in `nvidia-smi -q -i GPU`.",
    "watch": "It calls for no reset. Restart a job that failed then. If it keeps coming, report it to the vendor.",
    "debug the job": "Nothing is wrong with the node so far. If a job failed then, run it under `compute-sanitizer`.",
    "none": "Nothing is wrong with the node so far.",
}
# Collected files are what the vendor asks for, and may be the driver's bug report itself.
_REBOOT_WITH_FILES = f"Drain the node and power-cycle it, and keep these files for the vendor. {_IF_IT_RETURNS}"
_VERIFY = "`nvidia-smi -q` shows no errors, and `sudo dmesg` no new Xid."


class FaultLimits(Limits, frozen=True):
    """Sets how long a hang, an Xid or an unready fabric counts, and when it warrants a drain."""

    # A call that has not returned is a risk after the first, and warrants a drain after the second.
    hung_s: Positive = 4.0
    drain_hung_s: Positive = 15.0
    # A reset is not logged. So an older Xid is a note, unless the GPU is gone or reports a fault itself.
    xid_for_s: Positive = 3600.0
    # A fabric that has not started warrants a drain after this long. Fabric Manager may start late at boot.
    drain_fabric_s: Positive = 300.0


def judge(window: Window, limits: FaultLimits) -> Outcome:
    gpus, pci = window.latest(Gpus), window.latest(Pci)
    missing = window.missing(Gpus)
    if missing and missing.planned:
        return CannotTell(missing.reason, missing.enable)
    signs: defaultdict[str, list[Sign]] = defaultdict(list)
    for gpu in gpus.gpus if gpus else ():
        signs[gpu.address] += signs_of_state(window, gpu, gpus.gpus if gpus else (), limits.drain_fabric_s)
    for device in pci.devices if pci else ():
        if device.lost and device.role == "gpu":
            evidence = fact("its configuration space", "all ones", "", device.source)
            signs[device.address].append(Sign("has fallen off the bus", "reboot", evidence))
    faulty = {address for address, found in signs.items() if any(sign.drains for sign in found)}
    for address, sign in signs_of_events(window, faulty, limits.xid_for_s):
        signs[address].append(sign)
    findings = [_finding(window, address, gpu_at(gpus, address), found) for address, found in signs.items() if found]
    findings += _hang_findings(gpus, limits) if gpus else ()
    return findings or _without_a_fault(window)


def _without_a_fault(window: Window) -> Outcome:
    """Rules the case out if all that could show a fault was seen, and else says what was not."""
    gpus, log = window.latest(Gpus), window.latest(KernelLog)
    if gpus and gpus.hang:
        return CannotTell("the driver has not answered yet", "watch for longer", probe_down=True)
    if gpus and (unseen := gpus.unlisted or _count_unlisted(gpus, window.latest(Pci))):
        return CannotTell(f"{count(unseen, 'GPU')} of the node cannot be seen", "run `nvidia-smi -q` on the host")
    if gpus and all(gpu.status is not None or gpu.reasons is not None or gpu.memory_bytes for gpu in gpus.gpus):
        no_log = window.missing(KernelLog)
        if no_log and not gpus.sees_xids and any(gpu.make == "nvidia" for gpu in gpus.gpus):
            reason = "the GPUs report no fault, but their Xids cannot be seen"
            return CannotTell(reason, no_log.enable, probe_down=no_log.passing)
        return []
    if window.snapshots and log and log.has_driver_start:
        return []
    if gpus or (window.snapshots and log):
        return CannotTell("no fault is shown, but not all that could show one", "add `nvidia-smi -q` and a whole dmesg")
    return lacks(window, Gpus)


def _count_unlisted(gpus: Gpus, pci: Pci | None) -> int:
    """Counts the GPUs that are bound to NVIDIA's driver, but that it does not list. A cgroup may hide them."""
    devices = pci.devices if pci else ()
    return sum(one.role == "gpu" and one.driver == "nvidia" and not gpu_at(gpus, one.address) for one in devices)


def _hang_findings(gpus: Gpus, limits: FaultLimits) -> Iterator[Finding]:
    hang = gpus.hang
    waited_s = hang.seconds / (START_ALLOWANCE if hang.starting or not hang.address else 1) if hang else 0.0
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


def _finding(window: Window, address: str, gpu: Gpu | None, signs: list[Sign]) -> Finding:
    signs.sort(key=lambda sign: (sign.action in xids.NOTES, not sign.drains, xids.URGENCY.index(sign.action)))
    worst = signs[0]
    device = title(gpu) if gpu else f"{'NVSwitch' if worst.of_switch else 'GPU'} {address}"
    gaudi = gpu is not None and gpu.make == "gaudi"
    usual_remedy = _REBOOT_WITH_FILES if worst.action == "reboot" and window.snapshots else REMEDIES[worst.action]
    return Finding(
        subject=address,
        owner="job" if worst.action == "debug the job" else "node",
        culprit=(gpu and gpu.uuid) or None,
        advice=worst.action in xids.NOTES,
        inconclusive=not worst.drains,
        what=f"{device} {worst.words}",
        evidence=tuple(sign.evidence for sign in signs[:MAX_EVIDENCE]),
        remedy=(worst.remedy or usual_remedy).replace("-i GPU", f"-i {selector(address)}"),
        verify="`hl-smi` lists it." if gaudi else _VERIFY,
        symptoms=() if worst.action != "reboot" else (("pcie-link", address),),
    )


CASE = Case(
    "gpu-fault",
    FaultLimits,
    judge,
    Page(
        title="An accelerator is out of order",
        raised="The kernel log or NVML reports a hardware Xid, or the log has a fatal SXid from an NVSwitch. Or a GPU"
        " has an uncorrectable memory error or a failed row remap, or its driver asks for a recovery. Or a GPU is lost"
        " or cannot be opened, a call to the driver does not return, or a Gaudi is not operational. Or the NVSwitch"
        " fabric is not ready or not healthy, or a GPU has fewer NVLinks up than before or than the node's other GPUs."
        "\nIn a kernel log, it is also raised for amdgpu's uncorrectable errors, failed resets and lost devices, and"
        " for a task that is stuck in the GPU driver. In the output of tools, it is raised for DCGM's hardware"
        " failures, ERR! or a missing device in nvidia-smi's table, a corrupt InfoROM, and uncorrectable errors in"
        " AMD's tools. In a job's log, it is raised for an ECC error, an NVLink error or a lost GPU, and names the"
        " rank."
        "\nOnly a lasting fault of this node warrants a drain. A job's log alone never does, and neither does a fault"
        " before the node's last restart. There is no drain if it is enough to restart the job, to end peer-to-peer"
        " traffic or to reset the GPU later, as after a memory error for which the driver needs no recovery. There is"
        " none while the fabric is starting or degraded, or has been waiting to start for under five minutes. There is"
        " none either if every GPU in a rack's tray has lost the same number of links.",
        quiet="An Xid is only a note if a job caused it, if it needs no reset, or if stallwatch does not know it. So"
        " is an Xid from over an hour ago on a GPU that now reports no fault, and a row remap that is only pending."
        "\nNothing is raised for NVLinks that sleep or are unused by design, for a GPU that is slow to start, or for a"
        " library that does not match the driver during an upgrade. Whatever happens during `stallwatch pause gpu` is"
        " ignored. If neither the kernel log nor NVML's events can be read, and no fault is found, the case is"
        " unchecked.",
        cost="It is a risk: the time that it costs is not measured.",
        fix="Reset the GPU or reboot the node, as the verdict says.",
        proof="real file",
        proof_detail="Real kernel logs with Xids 13, 43, 48, 63, 79, 94, 119 and 154. In the lab, such lines are"
        " written to the kernel log of a virtual machine. An Xid 43 was caused on an H100. NVML's faults are"
        " simulated by a stand-in library, and Gaudi by a sysfs tree.",
    ),
    of_node=True,
    idles_gpus=True,
    breaks=("gpu",),
    cause=lambda one: f"a GPU fault ({one.subject})",
)
