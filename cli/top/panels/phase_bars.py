"""Draws the phases of a rank's steps as a bar of letters, which can be read with no colour and in plain ASCII."""

from collections.abc import Iterable

from rich.text import Text

from stallwatch.cli.step_text import phase_shares
from stallwatch.cli.top.colours import BLUE, GREEN, GREY, ORANGE, PURPLE, TEAL, YELLOW
from stallwatch.schema.steps import StepSignal

# By field of `PhaseShares`, its letter and its colour.
PHASES = {
    "input": ("i", YELLOW),
    "forward": ("f", GREEN),
    "backward": ("b", BLUE),
    "optimizer": ("o", PURPLE),
    "checkpoint": ("c", ORANGE),
    "evaluation": ("e", TEAL),
    "other": (".", GREY),
}


def _letters(phase: str, cells: int) -> Text:
    letter, colour = PHASES[phase]
    return Text(letter * cells, f"#101010 on {colour}")


def phase_bar(steps: StepSignal, cells: int) -> Text:
    """Returns the bar of a step's phases, in so many cells."""
    line, shares = Text(), phase_shares(steps)
    whole = sum(shares.values())
    cumulative, drawn = 0.0, 0
    for phase, share in shares.items():
        cumulative += share
        end = round(cells * cumulative / whole)
        line.append_text(_letters(phase, end - drawn))
        drawn = end
    return line


def phase_legend(ranks: Iterable[StepSignal]) -> Text | None:
    """Returns the letters and names of the phases that these ranks have, or None if they have none."""
    seen = {phase for steps in ranks for phase in phase_shares(steps)}
    entries = (Text.assemble(_letters(phase, 1), (f" {phase}", "dim")) for phase in PHASES if phase in seen)
    return Text(" ").join(entries) if seen else None
