"""Temporary."""

from stallwatch.analyzers.case import Case, Limits, Page
from stallwatch.analyzers.pauses.crashes import rank_crashes

CASE = Case(
    "rank-crash",
    Limits,
    lambda window, _: rank_crashes(window),
    Page(title="x", raised="x", quiet="x", cost="x", fix="x", proof="lab", proof_detail="x"),
    needs_load=False,
    tenant_safe=True,
    lowers=(),
)
