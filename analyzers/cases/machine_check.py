"""Detects an error of the host's CPUs or memory. The signatures of the kernel's log raise it."""

from stallwatch.analyzers.case import Case, Limits, Outcome, Page
from stallwatch.analyzers.queries.kernel_log.matches import without_a_match
from stallwatch.analyzers.window import Window


def judge(window: Window, limits: Limits) -> Outcome:
    return without_a_match(window)


CASE = Case(
    "machine-check",
    Limits,
    judge,
    Page(
        title="The host's CPU or memory has errors",
        raised="The kernel log shows an uncorrected hardware error, reported by a machine check, by EDAC or by the"
        " firmware. An error in the memory or a CPU warrants a drain, unless the node has restarted since. The daemon"
        " reports it for an hour after the last message.",
        quiet="Corrected errors are notes. So is an error that the firmware has recorded during an earlier boot.",
        cost="It is a risk. The kernel kills the process that reads the damaged data, or panics.",
        fix="Replace the memory module or the CPU that the BMC's event log names.",
        proof="simulated",
        proof_detail="Log messages that we wrote from the kernel's source code and from public reports.",
    ),
    of_node=True,
    needs_load=False,
    breaks=("process",),
    cause=lambda _: "hardware errors in the CPU or the memory",
)
