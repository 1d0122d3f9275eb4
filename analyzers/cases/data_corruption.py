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
        raised="Only `stallwatch analyze` raises it. The output of nccl-tests or rccl-tests counts wrong values or"
        " ends with FAILED, or gpu-burn calls a GPU faulty."
        "\nBy itself it warrants no drain, because the cause can be a library or a setting that all nodes share.",
        quiet="The `error` column of old versions of nccl-tests shows only rounding errors. If a run had its check"
        " turned off, or was cut short, the case is unchecked.",
        cost="It is a risk. A job would go on training with wrong gradients, and report no error.",
        fix="Do not train on these nodes. Test them alone and in pairs, to find the one at fault.",
        proof="simulated",
        proof_detail="Real logs of healthy nccl-tests runs rule it out. The logs with wrong values were written from"
        " the program's source code.",
    ),
    of_node=True,
    needs_load=False,
    in_job_log=True,
    cause=lambda _: "wrong values in a test",
)
