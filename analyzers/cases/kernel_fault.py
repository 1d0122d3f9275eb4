"""Detects a kernel that locks up, crashes or leaves a task blocked. The signatures of the kernel's log raise it."""

from stallwatch.analyzers.case import Case, Limits, Outcome, Page
from stallwatch.analyzers.queries.kernel_log.matches import without_a_match
from stallwatch.analyzers.window import Window


def judge(window: Window, limits: Limits) -> Outcome:
    return without_a_match(window)


CASE = Case(
    "kernel-fault",
    Limits,
    judge,
    Page(
        title="The kernel locks up or crashes",
        raised="The kernel log shows a panic, an oops, a soft or hard lockup, an RCU stall or a hung task. If the"
        " stack points to a remote mount, a drive or the GPU driver, it is reported as `remote-storage`,"
        " `storage-latency` or `gpu-fault` instead."
        "\nThe daemon reports a lockup or an oops for ten minutes after the last message. It warrants no drain,"
        " because the other nodes have the same kernel bug.",
        quiet="A kernel warning with a stack trace raises nothing. A fault before the last boot is a note, unless it"
        " is a panic. A hung task is a note if the log has another fault that may explain it.",
        cost="It is a risk: the time that it costs is not measured.",
        fix="Reboot, and update or report the driver that the stack names.",
        proof="simulated",
        proof_detail="Log messages that we wrote from the kernel's source code and from public reports.",
    ),
    of_node=True,
    needs_load=False,
    breaks=("process",),
    cause=lambda _: "a fault in the kernel",
)
