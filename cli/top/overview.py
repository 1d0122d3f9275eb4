"""Shares the height of the first screen among the verdicts, the jobs and the node, in that order of importance.

A panel of the node shrinks from its table to one line, and then goes. On a wide screen those panels stand side by side.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from rich.text import Text

from stallwatch.cli.top.cells import fitted
from stallwatch.cli.top.chart import CHART_LINES, chart_lines
from stallwatch.cli.top.panels.devices import GPUS
from stallwatch.cli.top.panels.jobs import JOBS
from stallwatch.cli.top.panels.node import CPUS, KERNEL, NUMA
from stallwatch.cli.top.panels.panel import Panel, PanelData, summary_line, table_lines
from stallwatch.cli.top.panels.servers import SERVERS
from stallwatch.cli.top.panels.status import crashed_and_gone
from stallwatch.cli.top.panels.table import Table
from stallwatch.cli.top.panels.traffic import DISKS, FABRIC
from stallwatch.cli.top.verdict_list import calm_lines, listed_verdicts, status_line, verdict_lines
from stallwatch.schema.verdicts import Answer

VERDICT_SHARE, MIN_VERDICT_LINES, MIN_JOB_LINES = 0.38, 5, 2
# The node keeps this share of the height, however many jobs there are.
NODE_SHARE = 0.15
SIDE_BY_SIDE_WIDTH, GUTTER = 150, 3
# Each panel of the node gets so many rows before any gets more.
FIRST_ROWS = 4
# A screen of this height has lines of detail, and a blank line before each table.
ROOMY_HEIGHT = 40
# On a lower one, blank lines set the jobs apart if so many lines are left for them and the node.
SPACED_NODE_LINES = 8
# A chart is drawn only if it leaves so many lines to the node.
WHOLE_NODE_LINES = 20


def _is_in_trouble(table: Table) -> bool:
    return any(not row.optional for row in table.rows)


def _job_lines(data: PanelData, height: int, gap: int) -> list[Text]:
    """Returns the tables of servers and of other jobs, the one with trouble first, in at most `height` lines."""
    jobs = data.signals.jobs or ()
    has_others = not jobs or crashed_and_gone(data) or not all(job.is_server for job in jobs)
    panels = [SERVERS] * any(job.is_server for job in jobs) + [JOBS] * bool(has_others)
    tables = sorted(((panel, panel.table(data)) for panel in panels), key=lambda pair: not _is_in_trouble(pair[1]))
    # Each table has its headings, a row, and a line that counts the rest. Further rows compete by their importance.
    least = [1 + min(2, len(table.rows)) for _, table in tables]
    rest = sorted(
        (row.optional, place, index)
        for index, (_, table) in enumerate(tables)
        for place, row in enumerate(table.rows[2:])
    )
    granted = [index for _, _, index in rest[: max(0, height - gap * len(tables) - sum(least))]]
    lines: list[Text] = []
    for index, (panel, table) in enumerate(tables):
        is_last = index == len(tables) - 1
        own = height - len(lines) - gap if is_last else least[index] + granted.count(index)
        lines += [Text()] * gap + table_lines(panel.label, table, data.width, max(0, own), panel.key)
    return lines[:height]


def _stacked(panels: Sequence[Panel], data: PanelData, height: int, gap: int) -> list[Text]:
    """Returns panels one under the other in at most `height` lines. Those in trouble get their room first."""
    tables = {panel: panel.table(data) for panel in panels}
    by_need = sorted(panels, key=lambda panel: not _is_in_trouble(tables[panel]))
    heights = dict.fromkeys(by_need[:height], 1)
    gap = gap if height >= 3 * len(heights) else 0
    spare = height - (1 + gap) * len(heights)
    listing = [panel for panel in heights if any(row.cells for row in tables[panel].rows)]
    for panel in listing:
        rows = len(tables[panel].rows)
        # GPUs are compared with each other, so their one line says more than a few of their rows.
        first_rows = rows if panel is GPUS else min(rows, FIRST_ROWS)
        if first_rows > spare:
            break
        heights[panel], spare = 1 + first_rows, spare - first_rows
    for panel in (panel for panel in listing if heights[panel] > 1):
        more = min(spare, 1 + len(tables[panel].rows) - heights[panel])
        heights[panel], spare = heights[panel] + more, spare - more
    lines: list[Text] = []
    for panel in filter(heights.__contains__, panels):
        lines += [Text()] * gap
        if heights[panel] == 1:
            lines.append(summary_line(panel, data))
        else:
            lines += table_lines(panel.label, tables[panel], data.width, heights[panel], panel.key)
    return lines


def _node_lines(data: PanelData, height: int, gap: int) -> list[Text]:
    signals = data.signals
    has_gpus = signals.gpus is not None or any(device.role == "gpu" for device in signals.pci or ())
    if data.width < SIDE_BY_SIDE_WIDTH:
        return _stacked([GPUS] * has_gpus + [DISKS, CPUS, FABRIC, KERNEL, NUMA], data, height, gap)
    columns = ([GPUS, FABRIC, NUMA], [DISKS, CPUS, KERNEL]) if has_gpus else ([DISKS, FABRIC, NUMA], [CPUS, KERNEL])
    left_width = (data.width - GUTTER) * 11 // 20
    left, right = (
        _stacked(panels, replace(data, width=width), height, gap)
        for panels, width in zip(columns, (left_width, data.width - GUTTER - left_width), strict=True)
    )
    pairs = zip_longest(left, right, fillvalue=Text())
    return [Text.assemble(fitted(first, left_width), " " * GUTTER, second) for first, second in pairs]


def overview_lines(
    answer: Answer, data: PanelData, height: int, selected: int = 0, *, is_current: bool = True
) -> list[Text]:
    """Returns at most `height` lines. `selected` is the index of the verdict that is shown with its fix."""
    verdicts, is_roomy = listed_verdicts(answer), height >= ROOMY_HEIGHT
    data = replace(data, is_roomy=is_roomy, selected_job=verdicts[selected].job if verdicts else None)
    lines = [status_line(answer, data, is_current=is_current), *calm_lines(answer, data, is_current=is_current)]
    lines += verdict_lines(verdicts, selected, data.width, max(MIN_VERDICT_LINES, round(VERDICT_SHARE * height)))
    room = max(MIN_JOB_LINES, height - len(lines) - int(NODE_SHARE * height))
    jobs = _job_lines(data, room, int(is_roomy))
    is_spaced = is_roomy or len(lines) + len(jobs) + SPACED_NODE_LINES <= height
    lines += jobs if is_roomy or not is_spaced else [Text(), *jobs, Text()]
    if is_roomy and height - len(lines) > CHART_LINES + WHOLE_NODE_LINES and (chart := chart_lines(data)):
        lines += [Text(), *chart]
    lines += _node_lines(data, max(0, height - len(lines)), int(is_roomy))
    return lines[:height]
