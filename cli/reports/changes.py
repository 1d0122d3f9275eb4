"""A comparison in words."""

import click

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
    parts = [
        side.name,
        *[side.host] * (side.host not in side.name),
        *(list(period_lines(side.period))[:1] if side.period else ()),
    ]
    return ", ".join([*parts, *[f"job {side.job}"] * bool(side.job)])


def sections(difference: Difference) -> dict[str, list[str]]:
    found = {label: [c.summary for c in difference.changes if c.kind == kind] for kind, label in HEADINGS.items()}
    found["Compared"] = [f"cases and settings: {len(difference.compared)}"]
    if difference.not_compared:
        found["Not compared"] = [f"seen on one side only: {some_of(difference.not_compared, 24)}"]
    return {label: lines for label, lines in found.items() if lines}


def changes_text(difference: Difference) -> str:
    rows = {"A": [side_line(difference.a)], "B": [side_line(difference.b)], **sections(difference)}
    return click.style(printable(f"{difference.summary}."), bold=True) + "\n\n" + labelled(rows, 16)
