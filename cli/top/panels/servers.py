"""Defines the panel of servers: each one's load and latency in the last seconds, and the history of its p99."""

from collections.abc import Iterator

from rich.text import Text

from stallwatch.cli.render import job_title, ledger_lines
from stallwatch.cli.top.cells import indented, scaled, time_text
from stallwatch.cli.top.colours import YELLOW
from stallwatch.cli.top.panels.jobs import DETAIL, ID, IN_TROUBLE, NAME, OTHER_JOB, STATUS, USER, job_cells
from stallwatch.cli.top.panels.panel import Panel, PanelData, only_a_note, remark
from stallwatch.cli.top.panels.status import SLOW_REQUEST_RATIO, Status, jobs_with_status, ratio
from stallwatch.cli.top.panels.table import Cell, Column, Row, Table
from stallwatch.cli.top.sparklines import SPARKLINE_TICKS
from stallwatch.schema.requests import RequestSignal
from stallwatch.schema.signals import JobSignal
from stallwatch.text import count, duration, figure, printable
from stallwatch.util.request_text import detail_lines, head_line, idle_text, is_silent, own_line, start_line

RATE, IN_FLIGHT = Column("req/s"), Column("in flight", optional=2)
P50, P99 = Column("p50", 7), Column("p99", 7)
USUAL_P50, USUAL_P99 = Column("usual p50", optional=5), Column("usual p99", optional=1)
FIRST_BYTE_P50, FIRST_BYTE_P99 = Column("first byte p50", optional=6), Column("first byte p99", optional=7)
HISTORY = Column("p99 history", 11, max_width=SPARKLINE_TICKS, optional=3)
LATENCIES = (P50, P99, USUAL_P50, USUAL_P99, FIRST_BYTE_P50, FIRST_BYTE_P99)
# With more servers than this, the overview gives each only its row.
MAX_DESCRIBED = 2


def _latency(now_s: float | None, usual_s: float | None) -> Text:
    return Text(time_text(now_s), f"bold {YELLOW}" if ratio(now_s, usual_s) >= SLOW_REQUEST_RATIO else "bold")


def _figures(requests: RequestSignal) -> dict[Column, Cell]:
    load = requests.arrived_per_s
    return {
        RATE: figure(round(load, 1)) if load < 100 else scaled(load),
        IN_FLIGHT: scaled(requests.in_flight),
        P50: _latency(requests.p50_s, requests.baseline_p50_s),
        P99: _latency(requests.p99_s, requests.baseline_p99_s),
        USUAL_P50: time_text(requests.baseline_p50_s),
        USUAL_P99: time_text(requests.baseline_p99_s),
        FIRST_BYTE_P50: time_text(requests.first_byte_p50_s),
        FIRST_BYTE_P99: time_text(requests.first_byte_p99_s),
    }


def _row(data: PanelData, job: JobSignal, status: Status) -> Row:
    cells, requests, note = job_cells(job, status), job.requests, None
    if not requests:
        note = remark(head_line(job))
    elif is_silent(requests):
        silence = f"no reply for {duration(requests.silent_s)}"
        note = Text.assemble((silence, f"bold {YELLOW}"), f" to {count(requests.in_flight, 'request')}")
    elif not (requests.count or requests.in_flight):
        note = remark("idle")
    else:
        cells |= _figures(requests) | {HISTORY: data.rise(("p99", job.id), requests.baseline_p99_s)}
    return Row(cells, note, "server", IN_TROUBLE if status.is_in_trouble else OTHER_JOB)


def _time_line(job: JobSignal) -> str:
    return f"its time{idle_text(job)}: {', '.join(ledger_lines(job.ledger, ()))}" if job.ledger else ""


def _servers(data: PanelData) -> list[tuple[JobSignal, Status]]:
    return [(job, status) for job, status in jobs_with_status(data) if job.is_server]


def _table(data: PanelData) -> Table:
    servers = _servers(data)
    if not servers:
        return only_a_note(data.missing("jobs") if data.signals.jobs is None else remark("no job has had a request"))
    rows = []
    for job, status in servers:
        rows.append(_row(data, job, status))
        if not data.full_screen and len(servers) <= MAX_DESCRIBED:
            facts = (job.server and own_line(job.server), _time_line(job), job.start and start_line(job.start))
            lines = (line for fact in facts if fact for line in indented(fact, data.width))
            rows += (Row(note=Text(line.plain, "dim"), optional=DETAIL) for line in lines)
    return Table((NAME, ID, USER, STATUS, RATE, IN_FLIGHT, *LATENCIES, HISTORY), rows)


def _details(data: PanelData) -> Iterator[Text]:
    for job, _ in _servers(data):
        yield from (Text(), Text(printable(job_title(job)), "bold"))
        for line in (head_line(job), *detail_lines(job), _time_line(job)):
            yield from indented(line, data.width)
    for server in data.signals.servers:
        yield Text()
        yield from indented(f"{own_line(server)} ({server.source})", data.width, 0)


SERVERS = Panel("v", "Servers", _table, details=_details)
