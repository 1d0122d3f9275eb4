"""Rewords the remedies and hints of an answer that ask for a kind of file which the user has just given.

The cases are written for a live node, and do not know which files there were.
"""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from stallwatch.schema.verdicts import Answer, Unchecked, Verdict


class _Kind(NamedTuple):
    name: str
    asked_by: str
    """Matches where a hint asks for it."""
    fuller: str
    """What one that falls short would need."""
    command: str = ""
    """Matches the command that makes it, where a remedy has one."""


_SMI = _Kind("GPU query", r"`nvidia-smi -q`", "it has to be whole, and taken on the host while the job runs")
_PROFILE = _Kind("profile", r"perf script", "it has to be of all CPUs, with call graphs, and taken as root")
_KINDS = {
    "nvidia-bug-report": _Kind("bug report", "nvidia-bug-report", "it has to be whole", r"nvidia-bug-report\.sh"),
    "kernel log": _Kind("kernel log", r"dmesg", "it has to reach back to the boot", r"dmesg(?: -T)?"),
    "nvidia-smi -q": _SMI,
    "nvidia-smi -q -x": _SMI,
    "lspci": _Kind("PCI listing", r"lspci", "it has to be of the whole host, and taken as root with -vvv or -xxxx"),
    "NCCL log": _Kind(
        "NCCL log",
        r"NCCL_DEBUG=INFO|a job's NCCL log",
        "it has to be whole, from all ranks, and at level INFO with NCCL_DEBUG_SUBSYS=INIT,ENV,NET,GRAPH",
    ),
    "cufile.log": _Kind("cuFile log", r"cufile\.log", "it has to be at level INFO, which cufile.json sets"),
    "gdscheck": _Kind("GDS check", r"gdscheck", "it has to be whole", r"[\w/]*gdscheck -p"),
    "ibstat": _Kind("list of RDMA ports", r"`ibstat`", "it has to show an active port of one of the job's hosts"),
    "perf script": _PROFILE,
    "perf report": _PROFILE,
    "turbostat": _Kind("table of clocks", r"turbostat", "it has to be taken while the job runs"),
    "/proc/mdstat": _Kind("list of arrays", r"/proc/mdstat", "it has to be whole"),
    "NVMe SMART log": _Kind("SMART log", r"smartctl", "it has to be whole"),
}
# How to ask for those that a hint may name beside another.
_COMMANDS = {
    "GPU query": "`nvidia-smi -q`",
    "kernel log": "`sudo dmesg`",
    "PCI listing": "`sudo lspci -vvv`",
    "cuFile log": "`cat cufile.log`",
    "GDS check": "`gdscheck -p`",
}


@lru_cache(maxsize=256)
def _asked_for(hint: str) -> list[_Kind]:
    return [kind for kind in dict.fromkeys(_KINDS.values()) if re.search(kind.asked_by, hint)]


def _hint(entry: Unchecked, given: Collection[_Kind]) -> Unchecked:
    asked = _asked_for(entry.enable or "")
    if not any(kind in given for kind in asked):
        return entry
    if lacking := [_COMMANDS[kind.name] for kind in asked if kind not in given and kind.name in _COMMANDS]:
        return replace(entry, enable=f"add the output of {' and '.join(lacking)}")
    short = (f"the {kind.name} that was given falls short: {kind.fuller}" for kind in asked if kind in given)
    return replace(entry, enable="; ".join(short))


def _remedy(verdict: Verdict, given: Collection[_Kind]) -> Verdict:
    remedy = verdict.remedy
    for kind in (kind for kind in given if kind.command):
        at_hand = f"the {kind.name} that you have"
        remedy = re.sub(rf"`(?:sudo )?{kind.command}`", at_hand, remedy)
        remedy = re.sub(rf"`(?:sudo )?{kind.command} \| ([^`]+)`", rf"`\1` on {at_hand}", remedy)
    return replace(verdict, remedy=remedy)


def without_requests_for(kinds: Collection[str], answer: Answer) -> Answer:
    """Returns the answer with no request for files of these kinds. A check to be made after the fix is no request."""
    given = {_KINDS[kind] for kind in kinds if kind in _KINDS}
    return replace(
        answer,
        verdicts=tuple(_remedy(verdict, given) for verdict in answer.verdicts),
        unchecked=tuple(_hint(entry, given) for entry in answer.unchecked),
    )
