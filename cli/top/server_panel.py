"""Defines `top`'s panel of servers: each one's load and latency in the last seconds, and the history of its p99."""

import math
import textwrap
from collections.abc import Iterator

from msgspec.structs import replace
from rich.text import Text

from stallwatch.cli.top.colours import YELLOW
from stallwatch.cli.top.panels import SPARKLINE_COLOUR, Panel, PanelData, fitted_job_label, job_label, scaled
from stallwatch.schema.requests import RequestSignal
from stallwatch.schema.signals import JobSignal
from stallwatch.text import duration, figure, printable, step_time
from stallwatch.util.request_text import detail_lines, head_line, is_silent, own_line

LOAD_HEADINGS, LATENCY_HEADINGS = " req/s active", "      p50      p99 usual p99"
FIRST_BYTE_HEADINGS = " 1st byte p50      p99"
# The columns of the first byte need a screen of this width.
WIDE = 110
MIN_LABEL_WIDTH, MIN_SPARKLINE_CELLS = 19, 12
# A percentile that is this many times its baseline is marked.
MARKED_RATIO = 1.5


def _headings(data: PanelData) -> str:
    return LOAD_HEADINGS + LATENCY_HEADINGS + (FIRST_BYTE_HEADINGS if data.width >= WIDE else "")


def _label_width(data: PanelData) -> int:
    needed = max((len(job_label(job)) for job in data.signals.jobs or () if job.is_server), default=0)
    return max(MIN_LABEL_WIDTH, min(needed, data.width - len(_headings(data)) - MIN_SPARKLINE_CELLS))


def _time_cell(seconds: float | None, width: int = 9) -> str:
    return f"{step_time(seconds) if seconds else '-':>{width}}"


def _ratio(now_s: float | None, usual_s: float | None) -> float:
    return now_s / usual_s if now_s and usual_s else 1.0


def _figures(data: PanelData, requests: RequestSignal) -> Text:
    load = requests.arrived_per_s
    rate = figure(round(load, 1)) if load < 100 else scaled(load)
    line = Text(f"{rate:>6}{scaled(requests.in_flight):>7}")
    room = len(_headings(data)) - len(LOAD_HEADINGS)
    if is_silent(requests):
        return line.append(f"  no reply for {duration(requests.silent_s)}".ljust(room), f"bold {YELLOW}")
    if not (requests.count or requests.in_flight):
        return line.append(f"{'idle':>9}".ljust(room), "dim")
    for now_s, usual_s in ((requests.p50_s, requests.baseline_p50_s), (requests.p99_s, requests.baseline_p99_s)):
        line.append(_time_cell(now_s), f"bold {YELLOW}" if _ratio(now_s, usual_s) >= MARKED_RATIO else "bold")
    line.append(_time_cell(requests.baseline_p99_s, 10))
    if data.width >= WIDE:
        line.append(_time_cell(requests.first_byte_p50_s, 13) + _time_cell(requests.first_byte_p99_s))
    return line


def _job_row(data: PanelData, job: JobSignal) -> Text:
    width = _label_width(data)
    label = fitted_job_label(job if len(job_label(job)) <= width else replace(job, user=None), width)
    if not (requests := job.requests):
        return Text.assemble(label, (f" {printable(head_line(job))}", "italic dim"))
    line = Text.assemble(label, _figures(data, requests))
    history = data.sparklines.draw_rise(("p99", job.id), data.width - line.cell_len - 1, requests.baseline_p99_s)
    return Text.assemble(line, " ", (history, SPARKLINE_COLOUR))


def _wrapped(data: PanelData, line: str) -> Iterator[Text]:
    width = max(20, data.width)
    return map(Text, textwrap.wrap(printable(line), width, initial_indent="  ", subsequent_indent="      "))


def _order(job: JobSignal) -> tuple[bool, bool, int, bool]:
    """Sorts silent servers first, then slow ones, and idle ones last. Like ones keep their place from tick to tick."""
    if not (requests := job.requests):
        return True, True, 0, True
    is_slow = bool(job.lost_s) or _ratio(requests.p50_s, requests.baseline_p50_s) >= MARKED_RATIO
    magnitude = round(math.log10(requests.p50_s)) if is_slow and requests.p50_s else 0
    return not is_silent(requests), not is_slow, -magnitude, not requests.count


def _rows(data: PanelData) -> Iterator[Text]:
    servers = [job for job in data.signals.jobs or () if job.is_server]
    if not (servers or data.signals.servers):
        yield data.missing("jobs", "missing") if data.signals.jobs is None else Text("no job has had a request", "dim")
    for job in sorted(servers, key=_order):
        yield _job_row(data, job)
        for line in (head_line(job), *detail_lines(job)) if data.full_screen else ():
            yield from _wrapped(data, line)
    for server in data.signals.servers if data.full_screen else ():
        yield from _wrapped(data, f"{own_line(server)} ({server.source})")


SERVERS = Panel("v", "Servers", _rows, lambda data: " " * _label_width(data) + _headings(data))
