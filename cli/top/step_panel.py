"""Defines `top`'s panel of training steps: each job's step time and its history, and in full, where that time goes."""

import textwrap
from collections.abc import Iterator

from rich.text import Text

from stallwatch.cli.step_text import phase_lines, steps_line
from stallwatch.cli.top.colours import YELLOW
from stallwatch.cli.top.panels import SPARKLINE_COLOUR, Panel, PanelData, fitted_job_label, job_label, phase_rows
from stallwatch.cli.top.phase_bars import time_cell
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.steps import StepSignal
from stallwatch.text import duration, printable
from stallwatch.util.step_figures import has_paused

HEADINGS = "     step baseline goodput"
MIN_LABEL_WIDTH, MIN_SPARKLINE_CELLS = 19, 20
# A job that is this much slower than its baseline has its step time marked.
MARKED_RISE = 0.1


def _label_width(data: PanelData) -> int:
    needed = max((len(job_label(job)) for job in data.signals.jobs or ()), default=0)
    return max(MIN_LABEL_WIDTH, min(needed, data.width - len(HEADINGS) - MIN_SPARKLINE_CELLS))


def _rise(steps: StepSignal | None) -> float:
    """Returns by what share the steps are slower than their baseline; 0 if that is unknown."""
    return steps.median_s / steps.baseline_s - 1 if steps and steps.median_s and steps.baseline_s else 0.0


def _job_row(data: PanelData, job: JobSignal, steps: StepSignal) -> Text:
    line = Text(fitted_job_label(job, _label_width(data)))
    if has_paused(steps):
        line.append(f"no step for {duration(steps.idle_s)}".rjust(len(HEADINGS)), YELLOW)
    else:
        line.append(time_cell(steps.median_s), f"bold {YELLOW}" if _rise(steps) >= MARKED_RISE else "bold")
        line.append(f"{time_cell(steps.baseline_s)}{'-' if job.goodput is None else f'{job.goodput:.0%}':>8}")
    history = data.sparklines.draw_rise(("step", job.id), data.width - line.cell_len - 1, steps.baseline_s)
    return Text.assemble(line, " ", (history, SPARKLINE_COLOUR))


def _details(data: PanelData, job: JobSignal) -> Iterator[Text]:
    """Yields what the full page has under a job: its figures, its phases with their lines, and its ranks' bars."""
    lines = [steps_line(job), *phase_lines(job.steps)] if job.steps else []
    if job.steps_unknown:
        lines.append(f"{'phases' if job.steps else 'steps'} unknown: {job.steps_unknown}")
    for line in filter(None, lines):
        yield from map(
            Text, textwrap.wrap(printable(line), max(20, data.width), initial_indent="  ", subsequent_indent="      ")
        )
    yield from phase_rows(job, data.width)


def _rows(data: PanelData) -> Iterator[Text]:
    """Yields a row for each job, those that have slowed down most first."""
    jobs = [job for job in data.signals.jobs or () if job.steps or (data.full_screen and job.steps_unknown)]
    if not jobs:
        yield data.missing("jobs", "missing") if data.signals.jobs is None else Text("no job's steps are known", "dim")
    for job in sorted(jobs, key=lambda job: (not job.steps, -_rise(job.steps) * (_rise(job.steps) >= MARKED_RISE))):
        yield _job_row(data, job, job.steps) if job.steps else Text(printable(job_label(job)))
        if data.full_screen:
            yield from _details(data, job)


STEPS = Panel("s", "Steps", _rows, lambda data: " " * _label_width(data) + HEADINGS)
