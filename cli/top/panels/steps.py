"""Defines the page of training steps: each job's step time and its history, its phases, and each rank's bar of them."""

from collections.abc import Iterator

from rich.text import Text

from stallwatch.cli.render import job_title
from stallwatch.cli.step_text import phase_lines, steps_line
from stallwatch.cli.top.cells import indented, share_text
from stallwatch.cli.top.colours import YELLOW
from stallwatch.cli.top.panels.jobs import (
    NAME,
    OPTIONAL_ID,
    PHASES,
    STATUS,
    STEP,
    STEP_HISTORY,
    USUAL_STEP,
    id_text,
    job_cells,
    rank_cells,
    ranks_in_order,
    step_cells,
)
from stallwatch.cli.top.panels.panel import Panel, PanelData, only_a_note, remark, table_lines
from stallwatch.cli.top.panels.phase_bars import phase_legend
from stallwatch.cli.top.panels.status import Status, jobs_with_status
from stallwatch.cli.top.panels.table import Cell, Column, Row, Table
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.steps import StepSignal
from stallwatch.text import duration, printable
from stallwatch.util.step_figures import has_paused

GOODPUT = Column("goodput")
RANK_PHASES = Column(PHASES.heading, 20, max_width=100)


def _job_row(data: PanelData, job: JobSignal, status: Status, steps: StepSignal) -> Row:
    cells = job_cells(job, status) | {OPTIONAL_ID: id_text(job.id)}
    if has_paused(steps):
        return Row(cells, Text(f"no step for {duration(steps.idle_s)}", f"bold {YELLOW}"))
    history = data.rise(("step", job.id), steps.baseline_s)
    return Row(cells | step_cells(steps) | {GOODPUT: share_text(job.goodput), STEP_HISTORY: history})


def _table(data: PanelData) -> Table:
    jobs = jobs_with_status(data)
    if rows := [_job_row(data, job, status, job.steps) for job, status in jobs if job.steps]:
        return Table((NAME, OPTIONAL_ID, STATUS, STEP, USUAL_STEP, GOODPUT, STEP_HISTORY), rows)
    return only_a_note(data.missing("jobs") if data.signals.jobs is None else remark("no job's steps are known"))


def _rank_table(job: JobSignal) -> Table:
    """Returns each rank's step time and bar of phases, one under the other so that the odd one shows."""
    rows = []
    for rank in ranks_in_order(job):
        if rank.steps:
            cells: dict[Column, Cell] = rank_cells(rank) | step_cells(rank.steps)
            rows.append(Row(cells | {RANK_PHASES: cells.get(PHASES) or remark("unknown")}))
    legend = phase_legend(rank.steps for rank in job.ranks if rank.steps and not has_paused(rank.steps))
    return Table((NAME, STEP, RANK_PHASES), rows, {RANK_PHASES: legend} if legend else {})


def _details(data: PanelData) -> Iterator[Text]:
    """Yields, for each job, its figures, its phases with their heaviest lines, and its ranks' bars."""
    for job, _ in jobs_with_status(data):
        lines = [steps_line(job) or "", *phase_lines(job.steps)] if job.steps else []
        if job.steps_unknown:
            lines.append(f"{'phases' if job.steps else 'steps'} unknown: {job.steps_unknown}")
        if lines:
            yield from (Text(), Text(printable(job_title(job)), "bold"))
        for line in lines:
            yield from indented(line, data.width)
        if (ranks := _rank_table(job)).rows:
            yield from table_lines(Text("  Ranks", "bold"), ranks, data.width)


STEPS = Panel("s", "Steps", _table, details=_details)
