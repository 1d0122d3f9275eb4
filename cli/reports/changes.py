"""Formats the result of `diff` as text, and as the sections that its HTML page shows."""

import click

from stallwatch.analyzers.history.request_changes import request_rows
from stallwatch.analyzers.history.step_changes import step_rows
from stallwatch.cli.render import labelled, period_lines
from stallwatch.cli.reports.profiles import scaling_note
from stallwatch.schema.differences import Difference, Side
from stallwatch.text import printable, some_of
from stallwatch.util.profiles import Folded

HEADINGS = {
    "verdict": "Verdicts",
    "configuration": "Configuration",
    "signal": "Signals",
    "ledger": "Ledger",
    "frame": "Profile",
}
PAGE_HEADINGS = {"Ledger": "Where the job's time went", "Profile": "Functions", "Signals": "The host"}
# A wait whose time a second differs by less than this share is the same on both sides.
LEAST_CHANGE = 0.1


def side_line(side: Side) -> str:
    """Describes one side of the comparison: its name, host, period and job."""
    parts = [side.name] if side.host in side.name else [side.name, side.host]
    if side.period:
        parts.append(next(period_lines(side.period)))
    if side.job:
        parts.append(f"job {side.job}")
    return ", ".join(parts)


def scaled_sides(difference: Difference) -> str:
    """Says which sides' profiles are summed from only some of their minutes. It is empty if neither is."""
    return scaling_note({"A": difference.a.profile_stride, "B": difference.b.profile_stride})


def sections(difference: Difference) -> dict[str, list[str]]:
    """Returns the lines under each heading that has any."""
    found = {"Steps": [row.change.summary for row in step_rows(difference.a, difference.b)]}
    found["Requests"] = [row.change.summary for row in request_rows(difference.a, difference.b)]
    found |= {label: [c.summary for c in difference.changes if c.kind == kind] for kind, label in HEADINGS.items()}
    found["Compared"] = [f"cases and settings: {len(difference.compared)}"]
    if note := scaled_sides(difference):
        found["Compared"].append(note)
    if difference.not_compared:
        found["Not compared"] = [f"seen on one side only: {some_of(difference.not_compared, 24)}"]
    return {label: lines for label, lines in found.items() if lines}


def changed_waits(before: Folded, after: Folded, watched_s: tuple[float, float]) -> tuple[Folded, Folded]:
    """Returns both profiles without the stacks that wait as long in one as in the other, as idle threads do."""
    if not all(watched_s):
        return before, after
    rates = ((stack, weight / watched_s[0], after.get(stack, 0) / watched_s[1]) for stack, weight in before.items())
    same = {stack for stack, old, new in rates if abs(new - old) < LEAST_CHANGE * max(old, new)}
    old, new = ({stack: weight for stack, weight in side.items() if stack not in same} for side in (before, after))
    return old, new


def changes_text(difference: Difference) -> str:
    rows = {"A": [side_line(difference.a)], "B": [side_line(difference.b)], **sections(difference)}
    return click.style(printable(f"{difference.summary.removesuffix('.')}."), bold=True) + "\n\n" + labelled(rows, 16)
