"""Formats the result of `diff` as text, and as the sections that its HTML page shows."""

import click

from stallwatch.analyzers.history.request_changes import request_rows
from stallwatch.analyzers.history.step_changes import step_rows
from stallwatch.cli.render import labelled, period_lines
from stallwatch.schema.differences import Difference, Side
from stallwatch.text import printable, some_of

HEADINGS = {
    "verdict": "Verdicts",
    "configuration": "Configuration",
    "signal": "Signals",
    "ledger": "Ledger",
    "frame": "Profile",
}


def side_line(side: Side) -> str:
    """Describes one side of the comparison: its name, host, period and job."""
    parts = [side.name] if side.host in side.name else [side.name, side.host]
    if side.period:
        parts.append(next(period_lines(side.period)))
    if side.job:
        parts.append(f"job {side.job}")
    return ", ".join(parts)


def sections(difference: Difference) -> dict[str, list[str]]:
    """Returns the lines under each heading that has any."""
    found = {"Steps": [row.change.summary for row in step_rows(difference.a, difference.b)]}
    found["Requests"] = [row.change.summary for row in request_rows(difference.a, difference.b)]
    found |= {label: [c.summary for c in difference.changes if c.kind == kind] for kind, label in HEADINGS.items()}
    found["Compared"] = [f"cases and settings: {len(difference.compared)}"]
    if difference.not_compared:
        found["Not compared"] = [f"seen on one side only: {some_of(difference.not_compared, 24)}"]
    return {label: lines for label, lines in found.items() if lines}


def changes_text(difference: Difference) -> str:
    rows = {"A": [side_line(difference.a)], "B": [side_line(difference.b)], **sections(difference)}
    return click.style(printable(f"{difference.summary.removesuffix('.')}."), bold=True) + "\n\n" + labelled(rows, 16)
