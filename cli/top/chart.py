"""Draws one job's step time, or a server's p99, as a chart, for an overview that has height to spare."""

from rich.text import Text

from stallwatch.cli.top.cells import time_text
from stallwatch.cli.top.colours import YELLOW
from stallwatch.cli.top.panels.panel import SPARKLINE_COLOUR, PanelData, title_bar
from stallwatch.cli.top.panels.status import SLOW_REQUEST_RATIO, SLOW_STEP_RATIO, ratio
from stallwatch.cli.top.sparklines import FULL_RISE, SPARKLINE_TICKS
from stallwatch.text import count, printable

CHART_LINES = 8
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_AXIS_WIDTH = 10


def chart_lines(data: PanelData) -> list[Text]:
    """Returns the chart of the node's only job, or of the selected verdict's. It is empty if there is none to draw."""
    jobs = data.signals.jobs or ()
    job = next((job for job in jobs if len(jobs) == 1 or job.id == data.selected_job), None)
    if job and job.requests:
        what, key, usual, slow_ratio = "p99 latency", "p99", job.requests.baseline_p99_s, SLOW_REQUEST_RATIO
    elif job and job.steps:
        what, key, usual, slow_ratio = "Step time", "step", job.steps.baseline_s, SLOW_STEP_RATIO
    else:
        return []
    cells = max(1, (data.width - _AXIS_WIDTH) // SPARKLINE_TICKS)
    values = data.sparklines.values((key, job.id), (data.width - _AXIS_WIDTH) // cells)
    if not any(values):
        return []
    top, rows = max(filter(None, (*values, (1 + FULL_RISE) * (usual or 0)))), CHART_LINES - 1
    about = f" of {printable(job.name)} in the last {count(len(values), 'sample')}"
    lines = [
        title_bar(Text.assemble(" ", (what, "bold"), about, f"; usually {time_text(usual)}" * bool(usual)), data.width)
    ]
    for row in reversed(range(rows)):
        label = time_text(top) if row == rows - 1 else "" if row else "0"
        line = Text.assemble((f"{label:>{_AXIS_WIDTH - 2}} │", "dim"))
        for value in values:
            eighths = max(0, min(8, round(8 * (rows * (value or 0) / top - row))))
            line.append(_EIGHTHS[eighths] * cells, YELLOW if ratio(value, usual) >= slow_ratio else SPARKLINE_COLOUR)
        lines.append(line)
    return lines
