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
        raised="The kernel's log shows a panic, an oops, a soft or hard lockup, an RCU stall or a hung task. Where the"
        " stack shows a mount, a drive or the GPU's driver, the verdict is that case's. The daemon reports a lockup or"
        " an oops for ten minutes. A kernel's bug is shared by a fleet, so it warrants no drain.",
        quiet="Warnings with a stack. What came before a later boot is a note, except for a panic; so is a hung task"
        " beside a fault that may explain it.",
        cost="A risk.",
        fix="Reboot, and update or report the driver that the stack names.",
        proof="simulated",
        proof_detail="Messages in the wording of the kernel's source, and of public reports.",
    ),
    of_node=True,
    needs_load=False,
    breaks=("process",),
    cause=lambda _: "a fault in the kernel",
)
