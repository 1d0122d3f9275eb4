"""Defines the panel of jobs: for each job and rank, its status, its step time and what it waits for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from rich.text import Text

from stallwatch.cli.render import job_title, ledger_lines, rank_title
from stallwatch.cli.step_text import phase_lines
from stallwatch.cli.top.cells import indented, share_text, time_text
from stallwatch.cli.top.colours import RED, YELLOW
from stallwatch.cli.top.panels.ledgers import LEDGER_COLUMNS, ledger_bar, ledger_cells, waits_text
from stallwatch.cli.top.panels.panel import Panel, PanelData, only_a_note, remark, table_lines
from stallwatch.cli.top.panels.phase_bars import phase_bar, phase_legend
from stallwatch.cli.top.panels.status import SLOW_STEP_RATIO, State, Status, crashed_and_gone, jobs_with_status, ratio
from stallwatch.cli.top.panels.table import Cell, Column, Row, Table
from stallwatch.cli.top.sparklines import SPARKLINE_TICKS
from stallwatch.schema.signals import JobSignal, RankSignal
from stallwatch.schema.stacks import RankPause
from stallwatch.schema.steps import StepSignal
from stallwatch.text import count, duration, printable, size
from stallwatch.util.step_figures import has_paused

NAME = Column("", 16, max_width=56)
ID = Column("id", 18, max_width=32)
USER = Column("user", 8, max_width=12, optional=4)
STATUS = Column("status", 9, max_width=9)
STEP, USUAL_STEP = Column("step", 7), Column("usual", 7, optional=1)
GOODPUT = Column("goodput", optional=6)
GPU_BUSY = Column("GPU busy", optional=2)
RUNNING = Column("running", optional=2)
BAR = Column("", 10, max_width=10, optional=5)
WAITS = Column("waiting", 16, max_width=40)
PHASES = Column("phases of a step", 20, max_width=36, optional=7)
STEP_HISTORY = Column("step time history", 17, max_width=SPARKLINE_TICKS, optional=3)
WAIT_HISTORY = Column("waiting history", 15, max_width=SPARKLINE_TICKS, optional=3)
COLUMNS = (NAME, ID, USER, STATUS, STEP, USUAL_STEP, GOODPUT, GPU_BUSY, RUNNING, BAR, WAITS, PHASES)
OPTIONAL_ID = replace(ID, optional=4)
LEDGER_NOTE = "The columns from GPU to thread are waits. CPU is the wait for a free one."

# The values of `Row.optional`: the overview's height goes to these in turn.
IN_TROUBLE, OTHER_JOB, SELECTED_RANK, DETAIL = 0, 1, 2, 3
# With more rows of ranks than this, the overview lists only the ranks of jobs that are in trouble.
MAX_RANK_ROWS = 16


def id_text(job_id: str) -> str:
    """Returns a job's id, with a pod's UID cut to its first group of digits."""
    return f"{job_id.partition('-')[0]}…" if job_id.startswith("pod:") and "-" in job_id else job_id


def job_cells(job: JobSignal, status: Status) -> dict[Column, Cell]:
    """Returns the cells that name a job and tell how it is doing."""
    cells: dict[Column, Cell] = {NAME: job.name, ID: id_text(job.id), STATUS: _padded(status.cell())}
    return cells | ({USER: job.user} if job.user else {})


def _padded(status: Text) -> Text:
    """Pads a status to its column's full width, so that the table does not move when a stall opens."""
    return Text.assemble(status, " " * (STATUS.width - status.cell_len))


def rank_cells(rank: RankSignal) -> dict[Column, Cell]:
    return {NAME: f"  {rank.name if rank.rank is None else f'rank {rank.rank}'}", ID: Text(f"pid:{rank.pid}", "dim")}


def ranks_in_order(job: JobSignal) -> list[RankSignal]:
    return sorted(job.ranks, key=lambda rank: (rank.rank is None, rank.rank, rank.pid))


def step_cells(steps: StepSignal) -> dict[Column, Cell]:
    """Returns the step time, its baseline and the bar of its phases. The time of a job that has stopped is unknown."""
    if has_paused(steps):
        return {STEP: "-", USUAL_STEP: time_text(steps.baseline_s)}
    is_slow = ratio(steps.median_s, steps.baseline_s) >= SLOW_STEP_RATIO
    cells: dict[Column, Cell] = {
        STEP: Text(time_text(steps.median_s), f"bold {YELLOW}" if is_slow else "bold"),
        USUAL_STEP: time_text(steps.baseline_s),
    }
    return cells | ({PHASES: partial(phase_bar, steps)} if steps.phases else {})


def _figures(data: PanelData, one: JobSignal | RankSignal, ranks: Sequence[RankSignal]) -> dict[Column, Cell]:
    cells = step_cells(one.steps) if one.steps else {}
    held = {address for rank in ranks for address in rank.accelerators}
    busy = [gpu.utilisation for gpu in data.signals.gpus or () if gpu.address in held and gpu.utilisation is not None]
    if busy:
        cells[GPU_BUSY] = share_text(sum(busy) / len(busy))
    if one.ledger:
        cells[RUNNING], cells[BAR] = share_text(one.ledger.running), partial(ledger_bar, one.ledger)
        cells[WAITS] = partial(waits_text, one.ledger, one.details)
    return cells


def _stopped_s(job: JobSignal, status: Status) -> float | None:
    """Returns for how long a job has stood still, or None if it has not."""
    if job.steps and has_paused(job.steps):
        return job.steps.idle_s
    return job.pause.stopped_s if job.pause and status.state in (State.HUNG, State.PAUSED) else None


def _job_row(data: PanelData, job: JobSignal, status: Status, history: Column) -> Row:
    cells, optional = job_cells(job, status), IN_TROUBLE if status.is_in_trouble else OTHER_JOB
    if (stopped_s := _stopped_s(job, status)) is not None:
        words = f"no {'step' if job.steps else 'progress'} for {duration(stopped_s)}"
        usual = f", usually {time_text(job.steps.baseline_s)}" if job.steps and job.steps.baseline_s else ""
        return Row(
            cells, Text.assemble((words, f"bold {YELLOW}" if status.is_in_trouble else ""), usual), "job", optional
        )
    cells |= _figures(data, job, job.ranks)
    if job.goodput is not None:
        cells[GOODPUT] = share_text(job.goodput)
    if history is STEP_HISTORY and job.steps:
        cells[history] = data.rise(("step", job.id), job.steps.baseline_s)
    elif history is WAIT_HISTORY and job.ledger:
        cells[history] = data.history(("job", job.id), 1.0)
    return Row(cells, None, "job", optional)


def _gone_row(data: PanelData, job_id: str) -> Row:
    name, status = data.past_names.get(job_id, "-"), Status(State.CRASHED)
    return Row({NAME: name, ID: id_text(job_id), STATUS: status.cell()}, remark("it has ended"), "job", IN_TROUBLE)


def _pause_text(pause: RankPause) -> str:
    if pause.state == "waiting" and pause.collective:
        return f"waits in {pause.collective}" + (f" {pause.number}" if pause.number is not None else "")
    return pause.what


def _rank_rows(data: PanelData, job: JobSignal, status: Status, optional: int) -> Iterator[Row]:
    """Yields a row for each rank. Where the job stands still, it says what the rank does, in place of its figures."""
    is_still = status.is_in_trouble and _stopped_s(job, status) is not None
    pauses = {one.pid: one for one in job.pause.ranks} if job.pause and is_still else {}
    for rank in ranks_in_order(job):
        is_at_fault = rank.rank in status.ranks_at_fault
        cells = rank_cells(rank) | {STATUS: Text("at fault" if is_at_fault else "", f"bold {RED}")}
        need = IN_TROUBLE if is_at_fault else optional
        if pause := pauses.get(rank.pid):
            yield Row(cells, Text(printable(_pause_text(pause)), "bold" if is_at_fault else ""), "rank", need)
            continue
        if rank.steps:
            cells[STEP_HISTORY] = data.rise(("rank", rank.pid), rank.steps.baseline_s)
        yield Row(cells | _figures(data, rank, [rank]), None, "rank", need)


def _table(data: PanelData) -> Table:
    """Returns a row for each job, the worst first, and for its ranks. The overview has servers in their own panel."""
    listed = [(job, status) for job, status in jobs_with_status(data) if data.full_screen or not job.is_server]
    jobs = [job for job, _ in listed]
    rows = [_gone_row(data, job_id) for job_id in crashed_and_gone(data)]
    if not (jobs or rows):
        return only_a_note(data.missing("jobs") if data.signals.jobs is None else remark("no job is running"))
    history = STEP_HISTORY if any(job.steps for job in jobs) else WAIT_HISTORY
    shows_all = (
        data.full_screen or len(jobs) == 1 or sum(len(job.ranks) for job in jobs if job.ranks[1:]) <= MAX_RANK_ROWS
    )
    for job, status in listed:
        rows.append(_job_row(data, job, status, history))
        if (len(job.ranks) > 1 or status.ranks_at_fault) and (shows_all or status.verdicts):
            is_selected = len(jobs) == 1 or job.id == data.selected_job
            rows += _rank_rows(data, job, status, SELECTED_RANK if is_selected else DETAIL)
        if data.is_roomy and len(jobs) == 1 and job.steps and not has_paused(job.steps):
            lines = (line for phase in phase_lines(job.steps) for line in indented(phase, data.width))
            rows += (Row(note=line, optional=DETAIL) for line in lines)
    all_steps = [job.steps for job in jobs] + [rank.steps for job in jobs for rank in job.ranks]
    legend = phase_legend(filter(None, all_steps))
    return Table((*COLUMNS, history), rows, {PHASES: legend} if legend else {})


def _ledger_table(jobs: Sequence[JobSignal]) -> Table:
    rows = []
    for job in jobs:
        rows.append(Row({NAME: job.name, OPTIONAL_ID: id_text(job.id)} | ledger_cells(job.ledger)))
        for rank in ranks_in_order(job) if len(job.ranks) > 1 else ():
            rows.append(Row({NAME: rank_cells(rank)[NAME]} | ledger_cells(rank.ledger)))
    return Table((NAME, OPTIONAL_ID, *LEDGER_COLUMNS.values()), rows)


def _details(data: PanelData) -> Iterator[Text]:
    """Yields the table of each job's and rank's whole ledger, and then where each rank runs and what it waits for."""
    jobs = [job for job, _ in jobs_with_status(data)]
    if not jobs:
        return
    yield Text()
    yield from table_lines(Text("Share of time", "bold"), _ledger_table(jobs), data.width)
    yield from (Text(line.plain, "dim") for line in indented(LEDGER_NOTE, data.width, 0))
    for job in jobs:
        yield Text()
        gpus = f", {count(job.gpus, 'GPU')}" if job.gpus else ""
        title = f"{job_title(job)}: {count(len(job.ranks), 'rank')}{gpus}"
        yield from (Text(line.plain, "bold") for line in indented(title, data.width, 0))
        pauses = {one.pid: one.what for one in job.pause.ranks} if job.pause else {}
        for rank in ranks_in_order(job):
            places = [f"CPUs {rank.allowed_cpus}", *(f"GPU {address}" for address in rank.accelerators)]
            places += [f"{size(amount)} on NUMA node {node}" for node, amount in (rank.bytes_by_node or {}).items()]
            yield from indented(f"{rank_title(rank)}: {', '.join(places)}", data.width)
            yield from indented(pauses.get(rank.pid, ""), data.width, 4)
            for line in ledger_lines(rank.ledger, rank.details) if rank.ledger else ():
                yield from (Text(part.plain, "dim") for part in indented(line, data.width, 4))


JOBS = Panel("j", "Jobs", _table, details=_details)
