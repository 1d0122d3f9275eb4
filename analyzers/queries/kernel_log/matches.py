"""Weighs the matches of a kernel log against the node's devices, and against each other."""

from msgspec.structs import replace

from stallwatch.analyzers.case import CannotTell, Outcome
from stallwatch.analyzers.queries.kernel_log import xids
from stallwatch.analyzers.queries.kernel_log.device_roles import UNKNOWN, device_words, role_at
from stallwatch.analyzers.window import Window
from stallwatch.samples.devices import KernelLog, Role
from stallwatch.samples.matches import Match
from stallwatch.signatures.kernel.table import SIGNATURES

_BY_ID = {one.id: one for one in SIGNATURES}
_VENDORS: dict[str, Role] = {"10de": "gpu", "1002": "gpu", "15b3": "nic"}


def kernel_matches(window: Window, log: KernelLog) -> list[Match]:
    """Returns the matches that concern a job, with those that may only follow from another fault as notes."""
    known = (_of_device(window, match) for match in log.matches if match.signature in _BY_ID)
    matches = [match for match in known if match]
    if not any(_BY_ID[match.signature].is_secondary for match in matches):
        return matches
    alarms = [_BY_ID[one.signature] for one in matches if not one.over and _BY_ID[one.signature].severity != "note"]
    has_cause = any(not one.is_secondary for one in alarms) or any(
        one.kind in ("xid", "lost") and not one.before_restart and xids.meaning(one).action in xids.DRAINING
        for one in (log.events if window.snapshots else ())
    )

    def follows(match: Match) -> bool:
        signature = _BY_ID[match.signature]
        # A task that waits for a lock waits behind one whose stack shows more.
        is_explained = has_cause or any(signature.id in one.within for one in alarms)
        return signature.is_secondary and is_explained and not match.over

    return [
        replace(one, over="it may follow from another fault in the log") if follows(one) else one for one in matches
    ]


def _of_device(window: Window, match: Match) -> Match | None:
    """Returns the match with its device named, or None if that is of no use to a job."""
    signature = _BY_ID[match.signature]
    if not signature.of_device:
        return match
    address, below = match.values["address"], match.values.get("below")
    role = _VENDORS.get(match.values.get("vendor", "")) or role_at(window, address)
    device = device_words(role, address)
    if below and below[:-1] != address[:-1] and role in (None, "bridge") and (lower := role_at(window, below)):
        role, device = role or lower, f"the port {address} above {device_words(lower, below)}"
    if role == "other":
        return None
    match = replace(match, values=match.values | {"device": device})
    if role or match.over:
        return match
    least = signature.min_count_if_unknown
    return (
        replace(match, since=match.since or UNKNOWN) if least and match.count >= least else replace(match, over=UNKNOWN)
    )


def without_a_match(window: Window) -> Outcome:
    """Returns the outcome of a case that only signatures raise: ruled out, if the log covers the whole boot."""
    log = window.require_latest(KernelLog)
    if window.snapshots and not log.has_boot:
        return CannotTell("the kernel's log shows no such fault, but is only a part", "add a whole dmesg")
    return []
