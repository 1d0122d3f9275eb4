"""Temporary."""

from stallwatch.analyzers.case import Case, Limits, Page
from stallwatch.analyzers.pauses.hangs import job_hangs

CASE = Case(
    "job-hang",
    Limits,
    lambda window, _: job_hangs(window),
    Page(title="x", raised="x", quiet="x", cost="x", fix="x", proof="lab", proof_detail="x"),
    needs_load=False,
    tenant_safe=True,
    lowers=(),
)
