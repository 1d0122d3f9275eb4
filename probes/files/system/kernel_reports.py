"""Reads the lines around a kernel message that belongs to a longer report, to tell which fault it is."""

import re
from collections import defaultdict
from typing import NamedTuple

from stallwatch.probes.devices.pci_identity import full_address
from stallwatch.signatures.kernel.signature import KernelSignature
from stallwatch.signatures.kernel.table import SIGNATURES
from stallwatch.text import size

MAX_REPORT_CHARS = 6000
# The OOM killer lists every process before it names its victim.
MAX_OOM_REPORT_CHARS = 1 << 18
# No job that uses a GPU starts in less.
SERVICE_LIMIT_BYTES = 1 << 30
_BY_ID = {one.id: one for one in SIGNATURES}
_WITHIN: defaultdict[str, list[KernelSignature]] = defaultdict(list)
for _signature in SIGNATURES:
    for _head in _signature.within:
        _WITHIN[_head].append(_signature)

_LIMIT = re.compile(r"memory: usage \d+kB, limit (\d{1,15})kB")
_SLURM_JOB = re.compile(r"(?:task_memcg=|Task in )\S{0,300}?/job_(\d{1,12})")
_POD = re.compile(r"(?:task_memcg=|Task in )\S{0,300}?pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")


class Message(NamedTuple):
    """Holds the signature that a message turned out to be of, and the values for its sentences."""

    signature: KernelSignature
    values: dict[str, str]
    is_of_earlier_boot: bool = False


def values_of(match: re.Match[str] | None) -> dict[str, str]:
    """Returns the groups that matched, with a PCI address as sysfs writes it."""
    values = {name: value for name, value in match.groupdict().items() if value} if match else {}
    if address := values.get("address"):
        values["address"] = full_address(address.replace("0x", "")) or address
    return values


def message_at(signature: KernelSignature, match: re.Match[str]) -> Message | None:
    """Returns what a match of a signature's pattern shows, or None if another line of its report says it better."""
    text, values = match.string, values_of(match)
    if signature.id == "oom-kill":
        return _oom_kill(match, values)
    if not signature.report_end:
        return Message(signature, values)
    report = text[match.end() : match.end() + MAX_REPORT_CHARS]
    report = report[: end.start()] if (end := re.search(signature.report_end, report)) else report
    if signature.details:
        values |= values_of(re.search(signature.details, report))
    # The firmware hands over its record of a crash at the next boot, and some do at every boot.
    is_old = text.find("Error records from previous boot", max(0, match.start() - 500), match.start()) >= 0
    for other in _WITHIN[signature.id]:
        if found := other.regex.search(report):
            return Message(other, values | values_of(found), is_old)
    return Message(signature, values, is_old)


def _oom_kill(match: re.Match[str], values: dict[str, str]) -> Message | None:
    """Returns the kill, with the limit and the job from the report before it."""
    text, start = match.string, match.start()
    # Before Linux 5.1 a second line names the victim, which may be a child of the first line's.
    if "Kill process" in match[0] and "Killed process" in text[match.end() : match.end() + 400]:
        return None
    least = max(0, start - MAX_OOM_REPORT_CHARS)
    least = max(least, text.rfind("Killed process ", least, start))
    least = max(least, text.rfind("invoked oom-killer", least, start))
    report = text[least : match.end()]
    job, pod, limit = (pattern.search(report) for pattern in (_SLURM_JOB, _POD, _LIMIT))
    values["of_job"] = f" of job {job[1]}" if job else f" of pod {pod[1].replace('_', '-')}" if pod else ""
    if not _BY_ID["oom-kill-at-limit"].regex.search(report):
        return Message(_BY_ID["oom-kill"], values)
    limit_bytes = 1024 * int(limit[1]) if limit else None
    values["limit"] = f" of {size(limit_bytes)}" if limit_bytes else ""
    may_be_a_job = job or values["victim"].startswith(("python", "pt_"))
    is_service = limit_bytes and limit_bytes <= SERVICE_LIMIT_BYTES and not may_be_a_job
    return Message(_BY_ID["oom-kill-of-service" if is_service else "oom-kill-at-limit"], values)
