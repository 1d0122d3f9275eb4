"""Finds the signs of a fault in the driver's messages, from the kernel's log or NVML's events, for `gpu-fault`."""

from collections.abc import Collection, Iterator

from stallwatch.analyzers.case import fact
from stallwatch.analyzers.findings.gpu_signs import Sign
from stallwatch.analyzers.queries.gpus import gpu_at
from stallwatch.analyzers.queries.kernel_log import xids
from stallwatch.analyzers.queries.kernel_log.xids import Meaning
from stallwatch.analyzers.window import Window
from stallwatch.samples.devices import DeviceEvent, Gpu, Gpus, KernelLog
from stallwatch.text import duration

# An event of NVML's is the same as a line of the log with its code, unless the line is this much older.
SAME_WITHIN_S = 60.0
# NVML gives this for an Xid that it does not know itself.
UNNUMBERED = 999
_KINDS = ("xid", "switch xid", "lost", "start failed")
_REMEDY_IF_OVER = "The GPU shows no fault now, and may have been reset since. Watch for its return."


def signs_of_events(window: Window, faulty: Collection[str], xid_for_s: float) -> Iterator[tuple[str, Sign]]:
    """Yields a GPU's address and a sign for each message. Old ones still count on the GPUs that are `faulty` now."""
    gpus, log = window.latest(Gpus), window.latest(KernelLog)
    log_age_s = max(0.0, gpus.clock - log.clock) if gpus and log else 0.0
    logged = [
        (event, None if event.age_s is None else event.age_s + log_age_s)
        for event in sorted(log.events if log else (), key=xids.urgency)
        if event.kind in _KINDS and not _lacks_a_bar(event, log)
    ]
    messages = [(event, age_s, xids.meaning(event)) for event, age_s in logged]
    for event in sorted(gpus.xids if gpus else (), key=xids.urgency):
        if not any(_is_same(event, line, age_s) for line, age_s in logged):
            meaning = _meaning_without_text(event, gpu_at(gpus, event.address))
            messages += [(event, event.age_s, meaning)] if meaning else []
    for event, age_s, meaning in messages:
        over = event.address not in faulty and _is_over(window, event, meaning, age_s, xid_for_s)
        if not (over and meaning.action in xids.NOTES):
            yield event.address, _sign(window, event, meaning, over)


def _lacks_a_bar(event: DeviceEvent, log: KernelLog | None) -> bool:
    """Tells whether it is a failed start whose cause `small-bar` names."""
    devices = log.devices if log and event.kind == "start failed" else ()
    return any(not bar.assigned for device in devices if device.address == event.address for bar in device.bars)


def _is_same(event: DeviceEvent, line: DeviceEvent, line_age_s: float | None) -> bool:
    """Tells whether an event of NVML's and a line of the log report the same Xid."""
    alike = line.kind == "xid" and line.address == event.address and event.code in (line.code, UNNUMBERED)
    return alike and (line_age_s or 0.0) <= (event.age_s or 0.0) + SAME_WITHIN_S


def _meaning_without_text(event: DeviceEvent, gpu: Gpu | None) -> Meaning | None:
    """Returns the meaning of an event of NVML's. Where only its text would tell, the GPU's recovery action does."""
    meaning = xids.meaning(event)
    if event.code != xids.RECOVERY_CHANGED and event.code not in xids.FATAL_OR_NOT:
        return meaning
    if gpu is None or gpu.recovery is None:
        return meaning._replace(action="follow up")
    return None if event.code == xids.RECOVERY_CHANGED else meaning._replace(action="watch")


def _is_over(window: Window, event: DeviceEvent, meaning: Meaning, age_s: float | None, xid_for_s: float) -> bool:
    """Tells whether an event's fault is over: by a restart, a pause for a reset, its age, or the driver's own doing."""
    gpus = window.latest(Gpus)
    if window.snapshots or age_s is None or (_is_absent(event, gpus) and not event.before_restart):
        return False
    gpu = gpu_at(gpus, event.address)
    # The driver ends these two by itself, and does not always log that.
    if meaning.action in ("end peer traffic", "recover IMEX") and gpu and gpu.recovery == "":
        return True
    maybe_reset = gpus is not None and gpus.resumed_s is not None and age_s > gpus.resumed_s
    return event.before_restart or maybe_reset or age_s > xid_for_s


def _is_absent(event: DeviceEvent, gpus: Gpus | None) -> bool:
    """Tells whether the GPU was logged as lost, and the driver lists only others."""
    listed = gpus is not None and bool(gpus.gpus) and not gpu_at(gpus, event.address)
    return listed and (event.kind in ("lost", "start failed") or event.code == 79)


def _sign(window: Window, event: DeviceEvent, meaning: Meaning, over: bool) -> Sign:
    words, action, remedy = meaning
    name = {"xid": f"Xid {event.code}", "switch xid": f"SXid {event.code}"}.get(event.kind, "message")
    times = f", {event.count} times" if event.count > 1 else ""
    when = " before the last restart" if event.before_restart else ""
    when = when or (f" {duration(event.age_s)} ago" if event.age_s and event.age_s >= 120 else "")
    text = f"logged {words}{when}" if event.code is None else f"logged {name}{when}: {words}"
    evidence = fact(name + times, event.text or words, "", event.source)
    of_switch = event.kind == "switch xid"
    if over:
        return Sign(text, "watch", evidence, _REMEDY_IF_OVER, of_switch=of_switch)
    gpus = window.latest(Gpus)
    # Two files may be of different times.
    is_back = window.snapshots and action == "reboot" and bool((gpu := gpu_at(gpus, event.address)) and not gpu.lost)
    action = "reset" if event.kind == "start failed" and _is_absent(event, gpus) else action
    return Sign(text, action, evidence, remedy, event.before_restart or is_back, of_switch)
