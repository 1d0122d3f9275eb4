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
SERVICE_KIB = 1 << 20
_BY_ID = {one.id: one for one in SIGNATURES}
_WITHIN: defaultdict[str, list[KernelSignature]] = defaultdict(list)
for _signature in SIGNATURES:
    for _head in _signature.within:
        _WITHIN[_head].append(_signature)

_OOM_LINES = ("Killed process ", "Kill process ", "oom-kill:constraint=")
_RESIDENT = re.compile(r",? total-vm:\d+kB(?:, anon-rss:(\d{1,15})kB)?")
_JOB_NAME = re.compile(r"(?i)python|^pt_|^ray::|torch|vllm|sglang|triton|train|deepspeed|jupyter")
_LIMIT = re.compile(r"memory: usage \d+kB, limit (\d{1,15})kB")
_SLURM_JOB = re.compile(r"(?:task_memcg=|Task in )\S{0,300}?/job_(\d{1,12})")
_POD = re.compile(r"(?:task_memcg=|Task in )\S{0,300}?pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")
OOM_WORDS = (*_OOM_LINES, "memory: usage ", "Task in ")
OOM_DETAILS = (r"anon-rss:\d+kB", *(one.pattern for one in (_RESIDENT, _LIMIT, _SLURM_JOB, _POD)))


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


def _oom_kill(match: re.Match[str], groups: dict[str, str]) -> Message | None:
    """Returns the kill, with the limit and the job from the report before it."""
    text, start = match.string, match.start()
    marker = next(words for words in _OOM_LINES if words in match[0])
    # Another line announces the kill. On old kernels it may name the victim's parent.
    if marker != _OOM_LINES[0] and text.find(_OOM_LINES[0], match.end(), match.end() + 400) >= 0:
        return None
    least = max(0, start - MAX_OOM_REPORT_CHARS)
    for words in (marker, _OOM_LINES[0], "invoked oom-killer"):
        least = max(least, text.rfind(words, least, start))
    report = text[least : match.end()]
    job, pod, limit = (pattern.search(report) for pattern in (_SLURM_JOB, _POD, _LIMIT))
    values = {
        "pid": groups.get("pid") or groups["task_pid"],
        "victim": groups.get("victim") or groups["task"],
        "of_job": f" of job {job[1]}" if job else f" of pod {pod[1].replace('_', '-')}" if pod else "",
    }
    is_at_limit = bool(_BY_ID["oom-kill-at-limit"].regex.search(report))
    if is_at_limit:
        values["limit"] = f" of {size(1024 * int(limit[1]))}" if limit else ""
    resident = _RESIDENT.match(text, match.end())
    kib = int(found[1] or 0) if (found := limit or resident) else 0
    # A node that runs out threatens every job, however small the victim.
    matters = kib > SERVICE_KIB or (resident and not is_at_limit) or job or _JOB_NAME.search(values["victim"])
    name = "oom-kill-at-limit" if is_at_limit else "oom-kill"
    return Message(_BY_ID[name if matters else "oom-kill-of-service"], values)
