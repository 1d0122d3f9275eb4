"""Removes the blank line that some mail programs, web pages and conversions of line endings put after every line."""

import re
from itertools import groupby

from stallwatch.probes.files.intake.lines import Lines

_SAMPLED_CHARS = 1 << 14
# The share of line breaks that must be doubled. A ticket's own sentences around the pasted lines have single ones.
_MIN_DOUBLED_SHARE = 0.8
_DOUBLE_BREAK = re.compile(r"\n[ \t]*\n")


def is_double_spaced(lines: Lines) -> bool:
    head = lines.text[:_SAMPLED_CHARS].lstrip()
    doubled = len(_DOUBLE_BREAK.findall(head))
    return doubled > 1 and 2 * doubled >= _MIN_DOUBLED_SHARE * head.count("\n")


def single_spaced(lines: Lines) -> Lines:
    """Keeps every second row of each run of blank ones."""
    rows, kept = lines.rows, list[int]()
    for is_blank, run in groupby(range(len(rows) - 1), key=lambda at: not rows[at].strip()):
        indexes = list(run)
        kept += indexes[1::2] if is_blank else indexes
    kept.append(len(rows) - 1)
    return lines.rearranged(kept, (rows[at] for at in kept))
