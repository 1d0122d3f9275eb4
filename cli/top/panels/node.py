"""Defines the panels of the node's CPUs, its hot kernel functions and its NUMA nodes."""

from collections.abc import Iterator
from functools import partial

from rich.text import Text

from stallwatch.cli.top.cells import indented, share_text
from stallwatch.cli.top.colours import GREEN
from stallwatch.cli.top.panels.panel import Panel, PanelData, only_a_note, remark, title_bar
from stallwatch.cli.top.panels.table import Column, Row, Table
from stallwatch.cli.top.sparklines import SPARKLINE_TICKS, bar_glyph
from stallwatch.schema.signals import ClockSignal, CpuSignal, NumaSignal
from stallwatch.text import count, percent, printable, size

NAME = Column("", 24, max_width=48)
NOW, SHARE = Column("now", 4), Column("CPU time")
HISTORY = Column("history", 10, max_width=SPARKLINE_TICKS, optional=1)
FREE, TOTAL, MISSES = Column("free", 8), Column("total", 8, optional=2), Column("missed allocations")
NUMA_CPUS = Column("CPUs", 16, max_width=32, optional=3)
CPU_CELL_WIDTH = 19
# The overview lists so many of the kernel's functions.
MAX_SYMBOLS = 8


def _mean(shares: tuple[float, ...]) -> float:
    return sum(shares) / len(shares) if shares else 0.0


def _cpu_strip(cpu: CpuSignal, width: int) -> Text:
    """Returns a bar for each CPU, or for the busiest of each group where they do not all fit."""
    group = max(1, -(-len(cpu.busy) // max(1, width)))
    return Text("".join(bar_glyph(max(cpu.busy[i : i + group])) for i in range(0, len(cpu.busy), group)), GREEN)


def _clock_text(clocks: ClockSignal) -> str:
    return f"{clocks.busy_mhz}{f' of {clocks.max_mhz}' if clocks.max_mhz else ''} MHz" if clocks.busy_mhz else "-"


def _cpu_table(data: PanelData) -> Table:
    cpu, clocks, rows = data.signals.cpu, data.signals.clocks, []
    if cpu:
        rows += [
            Row({NAME: "busy", NOW: share_text(_mean(cpu.busy)), HISTORY: data.history(("cpu", "busy"), 1.0)}),
            Row({NAME: f"each of {count(len(cpu.cpus), 'CPU')}, now", HISTORY: partial(_cpu_strip, cpu)}),
        ]
    else:
        rows.append(Row(note=data.missing("cpu", "load unknown")))
    if cpu and (data.full_screen or _mean(cpu.steal) >= 0.005):
        rows.append(Row({NAME: "stolen by the hypervisor", NOW: percent(_mean(cpu.steal))}))
    if clocks:
        history = data.history(("cpu", "mhz"), clocks.max_mhz)
        rows.append(Row({NAME: "clock of busy CPUs", NOW: _clock_text(clocks), HISTORY: history}))
    else:
        rows.append(Row(note=data.missing("clocks", "clock unknown")))
    return Table((NAME, NOW, HISTORY), rows)


def _cpu_summary(data: PanelData) -> Text:
    if not (cpu := data.signals.cpu):
        return data.missing("cpu")
    parts = [f"{count(len(cpu.cpus), 'CPU')}: {share_text(_mean(cpu.busy))} busy"]
    if _mean(cpu.steal) >= 0.005:
        parts.append(f"{percent(_mean(cpu.steal))} stolen")
    if (clocks := data.signals.clocks) and clocks.busy_mhz:
        parts.append(_clock_text(clocks))
    return Text(", ".join(parts))


def _cpu_page(data: PanelData) -> Iterator[Text]:
    signals, cpu, clocks = data.signals, data.signals.cpu, data.signals.clocks
    yield Text()
    for name, what, shares in (
        ("idle_states", "C-states", signals.idle_states),
        ("pressure", "pressure", signals.pressure),
    ):
        if shares is None:
            yield data.missing(name, f"{what} unknown")
        else:
            listed = ", ".join(f"{key} {share:.0%}" for key, share in shares.items())
            yield from indented(f"{what}: {listed}", data.width, 0)
    if not cpu:
        return
    mhz = dict(zip(clocks.cpus, clocks.mhz, strict=True)) if clocks else {}
    loads = zip(cpu.cpus, cpu.busy, strict=True)
    cells = [f"{number:>4} {bar_glyph(busy)}{busy:>5.0%} {mhz.get(number) or '-':>4}" for number, busy in loads]
    across = max(1, data.width // CPU_CELL_WIDTH)
    yield Text()
    yield title_bar(Text("   ".join([" CPU   busy  MHz"] * min(across, len(cells)))), data.width)
    for start in range(0, len(cells), across):
        yield Text("   ".join(cells[start : start + across]))


def _without_symbols(data: PanelData) -> Text:
    return data.missing("kernel") if data.signals.kernel is None else remark("no samples in the kernel")


def _kernel_table(data: PanelData) -> Table:
    if not (symbols := data.signals.kernel.symbols if data.signals.kernel else ()):
        return only_a_note(_without_symbols(data))
    rows = [
        Row(
            {
                NAME: one.symbol,
                SHARE: f"{one.share:.1%}",
                HISTORY: data.history(("symbol", one.symbol), symbols[0].share),
            },
            noun="function",
        )
        for one in symbols[: None if data.full_screen else MAX_SYMBOLS]
    ]
    return Table((NAME, SHARE, HISTORY), rows)


def _kernel_summary(data: PanelData) -> Text:
    if not ((kernel := data.signals.kernel) and kernel.symbols):
        return _without_symbols(data)
    hottest = kernel.symbols[0]
    return Text(f"{percent(kernel.share)} of busy CPU time; {percent(hottest.share)} in {printable(hottest.symbol)}")


def _size_text(size_bytes: int | None) -> str:
    return "-" if size_bytes is None else size(size_bytes)


def _numa_nodes(data: PanelData) -> list[NumaSignal]:
    return sorted(data.signals.numa or (), key=lambda node: (not node.cpus, -round(node.miss_share or 0, 1), node.node))


def _numa_table(data: PanelData) -> Table:
    rows = [
        Row(
            {
                NAME: f"node {node.node}",
                FREE: _size_text(node.free_bytes),
                TOTAL: _size_text(node.total_bytes),
                NUMA_CPUS: node.cpus or "none",
                MISSES: share_text(node.miss_share),
                HISTORY: data.history(("numa", node.node), 1.0),
            },
            noun="node",
        )
        for node in _numa_nodes(data)
    ]
    return Table((NAME, FREE, TOTAL, NUMA_CPUS, MISSES, HISTORY), rows) if rows else only_a_note(data.missing("numa"))


def _numa_summary(data: PanelData) -> Text:
    parts = [
        f"node {node.node}: {_size_text(node.free_bytes)} free"
        + (f", {share_text(node.miss_share)} of allocations miss it" if (node.miss_share or 0) >= 0.005 else "")
        for node in _numa_nodes(data)
    ]
    return Text("; ".join(parts)) if parts else data.missing("numa")


CPUS = Panel("c", "CPUs", _cpu_table, _cpu_summary, _cpu_page)
KERNEL = Panel("k", "Kernel", _kernel_table, _kernel_summary)
NUMA = Panel("n", "NUMA", _numa_table, _numa_summary)
