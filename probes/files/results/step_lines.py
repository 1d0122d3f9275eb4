"""Reads what one line of a running job's output says of its steps: their number, and how long one took."""

import re
from contextlib import suppress
from typing import NamedTuple

from stallwatch.probes.files.intake.terminal import ESCAPE
from stallwatch.probes.files.results.patterns import OwnPattern, figures_in, follows_training, read_figure
from stallwatch.probes.files.results.quantities import GAP, TIME_UNIT, Figure, Unreadable

HINT = re.compile(rb"step|iter|batch|it(?:\b|e?s\b|_| ?per)|/ ?\d")
"""Every line that the built-in patterns can use holds this, in lower case. It is far quicker to search for."""
SHORTEST_S, LONGEST_S = 1e-6, 86400.0

_NUMBER = (
    rf"(?P<number>\d{{1,3}}(?:[,_]\d{{3}}){{1,3}}|\d{{1,12}})(?!\d|[.e]\d|{GAP}(?![mhd]\b){TIME_UNIT}(?![ \t]*[:=/]))"
)
_BEFORE_NUMBER = r"[\"']?[ \t]*(?:[:=#][ \t]*)?(?:\[[ \t]*)?"
# In `ms/step: 250` and `time per step 412`, the number is a time.
_NAMED = [
    re.compile(rf"(?<![a-z])(?<!s/)(?<!sec/)(?<!per[ _])(?P<word>{words}){_BEFORE_NUMBER}{_NUMBER}")
    for words in ("step|iter(?:ation)?", "batch|it")
]
_BAR = re.compile(r"(?<![\d.])(?P<number>\d{1,12})(?:/(?P<total>\d{1,12})|it|batch|step|/\?) \[\d")
_FRACTION = re.compile(r"(?<![\d./])(?P<number>\d{1,12})/ *(?P<total>\d{1,12})(?![\d./])")
_PREPARATION = re.compile(r"tokeni[sz]|process|fetch|resolv|sanity|generat|predict|cach|scan|extract|convert|saving")
_WORD = re.compile(r"[a-z]+")


class StepLine(NamedTuple):
    """Holds what a line says. It has a number or a time, unless the user's pattern chose it."""

    kind: str
    """The same for all lines that one statement or progress bar prints."""
    number: int | None = None
    seconds: float | None = None
    is_last: bool = False
    """It shows a progress bar that is full."""


def _seconds(figure: Figure | None) -> float | None:
    """Returns a figure's time, unless it could be read in two ways."""
    if figure is None or figure.unit:
        return None
    values = {value for value in figure[:2] if value is not None}
    seconds = figure.with_point or figure.with_comma
    is_clear = not (figure.is_unsure and len(values) > 1)
    return seconds if seconds and is_clear and SHORTEST_S <= seconds <= LONGEST_S else None


def _numbered(text: str, *, has_figure: bool, is_chosen: bool) -> StepLine | None:
    """Finds the step's number in a line. A bare `5/100` is one only beside a time or a throughput."""
    if bar := _BAR.search(text):
        title = " ".join(_WORD.findall(text[: bar.start()].partition("|")[0]))[:40]
        if not is_chosen and (not has_figure or _PREPARATION.search(title)):
            return None
        return StepLine(f"bar {title} {bar['total']}", int(bar["number"]), is_last=bar["number"] == bar["total"])
    for match in (match for pattern in _NAMED for match in pattern.finditer(text)):
        if is_chosen or follows_training(text, match.start()):
            before = re.search(r"([a-z]*)[^a-z\d]*$", text[max(0, match.start() - 40) : match.start()])
            after = _WORD.search(text, match.end())
            kind = f"{before[1] if before else ''} {match['word']} {after[0][:40] if after else ''}"
            return StepLine(kind, int(re.sub("[,_]", "", match["number"])))
    if has_figure and (fractions := list(_FRACTION.finditer(text))):
        last = max(fractions, key=lambda one: int(one["total"]))  # an epoch's number may stand beside it
        return StepLine(f"of {last['total']}", int(last["number"]), is_last=last["number"] == last["total"])
    return None


def read_step_line(line: str, own: OwnPattern | None = None) -> StepLine | None:
    """Returns what a line says of a training step, if anything. With a pattern of the user's, only its lines count."""
    text, seconds, has_figure = ESCAPE.sub("", line), None, False
    for key, match in figures_in(text, own):
        name, has_figure = key[0], True
        with suppress(Unreadable):
            if "time" in name and (seconds := _seconds(read_figure(key, match, own))):
                break
    if own and not has_figure:
        return None
    text = text.lower()
    if numbered := _numbered(text, has_figure=has_figure, is_chosen=bool(own)):
        return numbered._replace(seconds=seconds)
    if seconds and (own or not _BAR.search(text)):
        return StepLine(name, seconds=seconds)
    return StepLine("throughput") if own and not own[1] else None
