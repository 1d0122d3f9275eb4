"""Plays faults again with a lesser loader. It has to give the same verdict, or say that the case is unchecked."""

from dataclasses import replace

from lab.scenarios import SCENARIOS

_ONE_OF_EACH = (
    *("quota", "hogs", "workers-on-one-core", "page-faults", "packet-flood", "mapping-outgrows-limit"),
    *("loop-turns-slow", "loop-queue-filled", "read-iops-limit", "raid1-eager-scrub", "eager-balancing", "smmu-strict"),
    *("slow-transform", "slow-fuse", "slow-object-store", "full-collections", "late-rank"),
)


def plan():
    """Rows of `(machine, scenario, loader)`. bcc needs a kernel's headers, so it always takes a guest."""
    rows = [(SCENARIOS[name].machine, name, loader) for name in _ONE_OF_EACH for loader in ("perf", "procfs")]
    with_bcc = replace(SCENARIOS["nvme-turns-slow"].machine, kernel=0, bcc=True, node_mib=2048)
    return [*rows, (with_bcc, "nvme-turns-slow", "bcc")]


def outcome(result):
    if result.false_alarms:
        return f"WRONG: {', '.join(result.false_alarms)}"
    if result.named:
        return "same case"
    ends = ", ".join(result.ends.values())
    return "unchecked" if ends.startswith("unchecked") else f"WRONG: {ends}"
