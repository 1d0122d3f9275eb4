"""Joins the tables of signatures."""

from stallwatch.signatures import jobs, kernel, tools

SIGNATURES = {one.id: one for table in (kernel, tools, jobs) for one in table.SIGNATURES}
"""Of two that match for one subject and are equally severe, the earlier one words the verdict."""
