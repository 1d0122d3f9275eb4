"""Joins the tables of signatures."""

from stallwatch.signatures import jobs, tools
from stallwatch.signatures.kernel import table as kernel

SIGNATURES = {one.id: one for table in (kernel, tools, jobs) for one in table.SIGNATURES}
"""Of two that match for one subject and are equally severe, the earlier one words the verdict."""
