"""Chooses which file to ask the user for next, and rewords remedies and hints that ask for a file already given.

The cases are written for a live node, and do not know which files there were. Each reader declares what is used here.
"""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from msgspec.structs import replace

from stallwatch.probes.files.reader import BaseReader, Hint, Reading
from stallwatch.probes.files.registry import READERS
from stallwatch.schema.verdicts import Answer, Unchecked, Verdict

ON_THE_NODE = "`stallwatch check` on the node, while the job runs"


def most_helpful(readings: Sequence[tuple[type[BaseReader], Reading]], *, has_recording: bool) -> str:
    """Returns the output that would add most to these readings, for an answer that shows no cause."""
    given = dict.fromkeys(reader for reader, _ in readings)
    wanted = [one.command for one in given if one.needs_another_run([its for reader, its in readings if reader is one])]
    commands, follow_ups = {reader.command for reader in given}, {reader.follow_up for reader in given}
    missing = [reader for reader in READERS if reader.command not in commands]
    wanted += [reader.command for reader in missing if reader in follow_ups]
    if not has_recording and any(reader.needs_live_check for reader in given):
        wanted.append(ON_THE_NODE)
    by_priority = sorted((reader.priority, reader.command) for reader in missing if reader.priority is not None)
    wanted += [command for _, command in by_priority]
    return f"the output of {wanted[0] if wanted else ON_THE_NODE}"


@lru_cache(maxsize=256)
def _asked_for(text: str) -> list[Hint]:
    """Returns the kinds of file that the text of a hint asks for."""
    hints = dict.fromkeys(reader.hint for reader in READERS if reader.hint)
    return sorted((hint for hint in hints if re.search(hint.asked_by, text)), key=lambda hint: hint.order)


def _hint(entry: Unchecked, given: Collection[Hint]) -> Unchecked:
    """Returns the entry with a hint that asks only for what is missing, or says how a given file falls short."""
    asked = _asked_for(entry.enable or "")
    if not any(kind in given for kind in asked):
        return entry
    if lacking := [kind.short_command for kind in asked if kind not in given and kind.short_command]:
        return replace(entry, enable=f"add the output of {' and '.join(lacking)}")
    short = (f"the {kind.noun} that was given falls short: {kind.requirement}" for kind in asked if kind in given)
    return replace(entry, enable="; ".join(short))


def _remedy(verdict: Verdict, given: Collection[Hint]) -> Verdict:
    """Returns the verdict with a remedy that points to the given files, not to the commands that made them."""
    remedy = verdict.remedy
    for kind in (kind for kind in given if kind.in_remedy):
        at_hand = f"the {kind.noun} that you have"
        remedy = re.sub(rf"`(?:sudo )?{kind.in_remedy}`", at_hand, remedy)
        remedy = re.sub(rf"`(?:sudo )?{kind.in_remedy} \| ([^`]+)`", rf"`\1` on {at_hand}", remedy)
    return replace(verdict, remedy=remedy)


def without_requests_for(readers: Collection[type[BaseReader]], answer: Answer) -> Answer:
    """Returns the answer with no request for files of these kinds. A check to be made after the fix is no request."""
    given = {reader.hint for reader in readers if reader.hint}
    return replace(
        answer,
        verdicts=tuple(_remedy(verdict, given) for verdict in answer.verdicts),
        unchecked=tuple(_hint(entry, given) for entry in answer.unchecked),
    )
