"""Describes a test that returned wrong values. Its findings come from the signatures of the tests' output."""

from stallwatch.analyzers.case import CannotTell, Case, Limits, NotApplicable, Outcome, Page
from stallwatch.analyzers.window import Window
from stallwatch.samples.matches import Matches
from stallwatch.schema.verdicts import NO_FILE
from stallwatch.signatures.tools import VALUES_WERE_RIGHT


def judge(window: Window, limits: Limits) -> Outcome:
    if not window.snapshots:
        return NotApplicable()  # only a test knows which values are right, and the daemon runs none
    tools = window.latest(Matches)
    if tools and any(match.signature == VALUES_WERE_RIGHT for match in tools.matches):
        return []
    return CannotTell(NO_FILE, "add the output of a whole run of nccl-tests, with `-c 1`")


CASE = Case(
    "data-corruption",
    Limits,
    judge,
    Page(
        title="A test returned wrong values",
        raised="By `stallwatch analyze` alone: nccl-tests or rccl-tests counts wrong values or ends with FAILED, or"
        " gpu-burn calls a GPU faulty. It warrants no drain by itself: a library or a setting that all nodes share can"
        " be the cause.",
        quiet="The rounding errors in the `error` column of old versions. A run with its check off, or one that is cut"
        " short, leaves the case unchecked.",
        cost="A risk: a job would go on with wrong gradients, and report nothing.",
        fix="Do not train on these nodes. Test them alone and in pairs, to find the one at fault.",
        proof="simulated",
        proof_detail="Real logs of nccl-tests rule it out. Those with wrong values follow the program's source.",
    ),
    of_node=True,
    needs_load=False,
    in_job_log=True,
    cause=lambda _: "wrong values in a test",
)
