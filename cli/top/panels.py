"""Defines the rows and columns of `top`'s panels: jobs, kernel symbols, CPUs, disks, NUMA nodes and the fabric.

Each `Panel` at the end of this module pairs a `_..._rows` function with its column headings. To add a column, add the
cell to that function and the heading to the `Panel`. Rows are text for a given width, the worst first, and nothing here
knows of widgets. The GPU and PCI panels are in `device_panels.py`, and those of steps and servers have
files of their own.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rich.cells import set_cell_size
from rich.text import Text

from stallwatch.cli.render import ledger_lines
from stallwatch.cli.top.colours import BLUE, DARK, GREEN, GREY, ORANGE, PINK, PURPLE, RED, TEAL, YELLOW
from stallwatch.cli.top.phase_bars import phase_legend, rank_phases
from stallwatch.cli.top.sparklines import Sparklines, bar_glyph, latency_ms, waiting_share
from stallwatch.schema.signals import CpuSignal, DiskSignal, JobSignal, LedgerShares, RankSignal, Signals
from stallwatch.text import count, figure, printable

# The columns of the jobs panel: a field of `LedgerShares`, with its heading and colour.
LEDGER_COLUMNS = {
    "running": ("run", GREEN),
    "accelerator": ("gpu", TEAL),
    "cpu_wait": ("cpu", RED),
    "quota": ("quota", PURPLE),
    "disk": ("disk", YELLOW),
    "network": ("net", ORANGE),
    "memory": ("mem", BLUE),
    "thread": ("thread", PINK),
    "asleep": ("sleep", GREY),
    "other": ("", DARK),
}
# The bar shrinks where the jobs' names need the room.
BAR_CELLS, MIN_BAR_CELLS = 12, 5
FIGURES_WIDTH = sum(len(heading) + 1 for heading, _ in LEDGER_COLUMNS.values())
MIN_LABEL_WIDTH = 19
SPARKLINE_COLOUR = "#4a86b5"


@dataclass(frozen=True)
class PanelData:
    """Holds what a panel is drawn from: one answer's signals, their recent values, and the room that it has."""

    signals: Signals
    sparklines: Sparklines
    width: int
    full_screen: bool = False
    """Whether the panel has the screen to itself, and so shows its details too."""

    def missing(self, name: str, what: str) -> Text:
        """Returns the row that says why the signal `name` could not be read, under the label `what`."""
        return Text(f"{what}: {printable(self.signals.missing.get(name, 'missing'))}", "italic dim")

    def with_sparkline(self, left: str | Text, key: tuple[str, object], full: float | None = None) -> Text:
        """Returns a row's cells, followed by the sparkline of `key` in the room that is left."""
        line = Text(left) if isinstance(left, str) else left
        return Text.assemble(
            line, " ", (self.sparklines.draw(key, self.width - line.cell_len - 1, full), SPARKLINE_COLOUR)
        )


@dataclass(frozen=True)
class Panel:
    """Describes a panel: the key that opens it in full, its title, and the functions for its rows and headings."""

    key: str
    title: str
    rows: Callable[[PanelData], Iterator[Text]]
    headings: Callable[[PanelData], str] = lambda data: ""


def fit(name: str, width: int) -> str:
    """Pads or cuts a name to exactly this many cells."""
    name = printable(name)
    return set_cell_size(name if len(name) <= width else name[: width - 1] + "…", width)


def share_cell(share: float | None) -> str:
    return "    -" if share is None else f"{share:>5.0%}"


def scaled(value: float | None, base: int = 1000) -> str:
    """Formats a number with a prefix, as in `1.5k` or `12M`."""
    if value is None:
        return "-"
    for prefix in ("", "k", "M", "G", "T"):
        if value < 999.5 or prefix == "T":
            break
        value /= base
    return f"{value:.1f}{prefix}" if prefix and value < 9.95 else f"{value:.0f}{prefix}"


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}" if value < 1 else figure(value)


def _ledger_cells(ledger: LedgerShares | None, bar_cells: int) -> Text:
    """Returns a cell for each of `LEDGER_COLUMNS`, and then the same shares as a stacked bar."""
    if ledger is None:
        return Text(f"{'not measured yet':>{FIGURES_WIDTH + bar_cells}}", "italic dim")
    line, stacked, cumulative, drawn = Text(), Text(), 0.0, 0
    for part, (heading, colour) in LEDGER_COLUMNS.items():
        share = getattr(ledger, part)
        if heading:
            cell = "-" if share is None else round(100 * share)
            line.append(f"{cell:>{len(heading) + 1}}", colour if share and share >= 0.05 else "")
        cumulative += share or 0
        cells = min(bar_cells, round(bar_cells * cumulative)) - drawn
        stacked.append("▆" * cells, colour)
        drawn += cells
    stacked.pad_right(bar_cells - drawn)
    return Text.assemble(line, " ", stacked)


def job_label(job: JobSignal) -> str:
    return f"{job.id} {job.name} ({job.user})" if job.user else f"{job.id} {job.name}"


def rank_label(rank: RankSignal) -> str:
    return f"  {rank.pid} {rank.name}" if rank.rank is None else f"  {rank.pid} rank {rank.rank} {rank.name}"


def _shown_ranks(data: PanelData, job: JobSignal) -> tuple[RankSignal, ...]:
    """Returns the ranks that get a row. The overview has room for them only where the node has one job."""
    return job.ranks if data.full_screen or (len(data.signals.jobs or ()) == 1 and len(job.ranks) > 1) else ()


def _label_width(data: PanelData) -> int:
    """Returns the width of the labels: what a wide screen has to spare, or else what the longest one needs."""
    jobs = data.signals.jobs or ()
    labels = [*map(job_label, jobs), *(rank_label(rank) for job in jobs for rank in _shown_ranks(data, job))]
    needed = min(max(map(len, labels), default=0), data.width - FIGURES_WIDTH - MIN_BAR_CELLS - 1)
    return max(MIN_LABEL_WIDTH, needed, min(44, data.width - FIGURES_WIDTH - BAR_CELLS - 20))


def fitted_job_label(job: JobSignal, width: int) -> str:
    """Cuts a long id, such as a pod's, before it cuts the job's name and user."""
    label = job_label(job)
    id_width = max(len("pid:4194304"), len(job.id) - (len(label) - width))
    return fit(fit(job.id, id_width).rstrip() + label.removeprefix(job.id), width)


def _job_headings(data: PanelData) -> str:
    return f"{'%':>{_label_width(data)}}" + "".join(f" {heading}" for heading, _ in LEDGER_COLUMNS.values() if heading)


def phase_rows(job: JobSignal, width: int) -> Iterator[Text]:
    """Yields each rank's step time and bar of phases, one under the other so that the odd one shows, and a legend."""
    ranks = [(rank, rank.steps) for rank in job.ranks if rank.steps]
    label_width = min(max((len(rank_label(rank)) for rank, _ in ranks), default=0), width // 3)
    for rank, steps in ranks:
        yield Text.assemble(fit(rank_label(rank), label_width), rank_phases(steps, width - label_width))
    if legend := phase_legend(steps for _, steps in ranks):
        yield legend


def _job_rows(data: PanelData) -> Iterator[Text]:
    """Yields a row for each job, those that wait most first, and rows for its ranks."""
    jobs, width = data.signals.jobs, _label_width(data)
    bar_cells = max(MIN_BAR_CELLS, min(BAR_CELLS, data.width - width - FIGURES_WIDTH - 1))
    if not jobs:
        yield data.missing("jobs", "missing") if jobs is None else Text("none is running", "dim")
    for job in sorted(jobs or (), key=lambda job: -waiting_share(job) if job.ledger else 1):
        figures = Text.assemble(fitted_job_label(job, width), _ledger_cells(job.ledger, bar_cells))
        yield data.with_sparkline(figures, ("job", job.id), 1.0)
        if data.full_screen and len(job_label(job)) > width:
            yield Text(f"  {printable(job_label(job))}", "dim")
        if data.full_screen:
            yield from phase_rows(job, data.width)
        for rank in _shown_ranks(data, job):
            yield Text.assemble(fit(rank_label(rank), width), _ledger_cells(rank.ledger, bar_cells))
            if not data.full_screen:
                continue
            places = [f"CPUs {rank.allowed_cpus}", *rank.accelerators]
            places += [f"{scaled(size, 1024)}B on node {node}" for node, size in (rank.bytes_by_node or {}).items()]
            lines = ledger_lines(rank.ledger, rank.details) if rank.ledger else ()
            yield from (Text(f"    {printable(line)}", "dim") for line in (", ".join(places), *lines))


def _kernel_rows(data: PanelData) -> Iterator[Text]:
    kernel = data.signals.kernel
    if kernel is None:
        yield data.missing("kernel", "missing")
    elif not kernel.symbols:
        yield Text("no samples in the kernel", "dim")
    for symbol in kernel.symbols if kernel else ():
        share, name = f"{symbol.share:.1%}".replace("100.0", "100"), fit(symbol.symbol, min(48, data.width - 14))
        hottest = kernel.symbols[0].share if kernel else None
        yield data.with_sparkline(f"{share:>5} {name}", ("symbol", symbol.symbol), hottest)


def _cpu_strip(cpu: CpuSignal, width: int) -> Text:
    """Returns a bar for each CPU, or for the busiest of each group where they do not all fit."""
    group = -(-len(cpu.busy) // max(1, width))
    return Text("".join(bar_glyph(max(cpu.busy[i : i + group])) for i in range(0, len(cpu.busy), group)), GREEN)


def _cpu_rows(data: PanelData) -> Iterator[Text]:
    signals, cpu, clocks = data.signals, data.signals.cpu, data.signals.clocks
    if cpu is None:
        yield data.missing("cpu", "load")
    else:
        busy, steal = sum(cpu.busy) / len(cpu.busy), sum(cpu.steal) / len(cpu.steal)
        yield data.with_sparkline(f"{busy:>4.0%} busy, {steal:>2.0%} steal", ("cpu", "busy"), 1.0)
    if clocks is None:
        yield data.missing("clocks", "clock")
    else:
        peak = f" of {clocks.max_mhz}" if clocks.max_mhz else ""
        text = f"{clocks.busy_mhz}{peak} MHz" if clocks.busy_mhz else "clock: none is busy"
        yield data.with_sparkline(f"{text:<19}", ("cpu", "mhz"), clocks.max_mhz)
    if cpu and not data.full_screen:
        name = f"{count(len(cpu.cpus), 'CPU')} "
        yield Text.assemble(name, _cpu_strip(cpu, data.width - len(name)))
    if not data.full_screen:
        return
    for name, what, shares in (
        ("idle_states", "C-states", signals.idle_states),
        ("pressure", "pressure", signals.pressure),
    ):
        listed = ", ".join(f"{key} {share:.0%}" for key, share in (shares or {}).items())
        yield data.missing(name, what) if shares is None else Text(printable(f"{what}: {listed}"))
    yield Text()
    mhz = dict(zip(clocks.cpus, clocks.mhz, strict=True)) if clocks else {}
    loads = zip(cpu.cpus, cpu.busy, strict=True) if cpu else ()
    cells = [f"{number:>4} {bar_glyph(busy)}{busy:>5.0%} {mhz.get(number) or '-':>4}" for number, busy in loads]
    across = max(1, data.width // 19)
    yield Text("   ".join([" CPU   busy  MHz"] * min(across, len(cells))), "dim")
    for start in range(0, len(cells), across):
        yield Text("   ".join(cells[start : start + across]))


def _numa_rows(data: PanelData) -> Iterator[Text]:
    nodes = data.signals.numa
    if nodes is None:
        yield data.missing("numa", "missing")
    for node in sorted(nodes or (), key=lambda node: (not node.cpus, -(node.miss_share or 0))):
        figures = f"node {node.node:<3}{scaled(node.free_bytes, 1024):>6}B {share_cell(node.miss_share)}"
        cpus = f"  CPUs {fit(node.cpus or 'none', 24)}" if data.full_screen else ""
        yield data.with_sparkline(figures + cpus, ("numa", node.node), 1.0)


def _disk_cells(disk: DiskSignal) -> str:
    """Returns the columns of a disk's row, which line up with the headings in `DISKS`."""
    side = max(filter(None, (disk.read, disk.write)), key=lambda side: side.mean_ms * side.requests, default=None)
    percentiles = (side.p50_ms, side.p99_ms, side.p999_ms) if side else (None, None, None)
    latency = "".join(f"{_ms(ms):>7}" for ms in percentiles)
    if side and side.p50_ms is None:  # there is no histogram
        latency = f"mean {_ms(side.mean_ms)}".rjust(21)
    depth = "-" if disk.queue_depth is None else f"{disk.queue_depth:.1f}"
    issuer = fit(disk.issuers[0].name if disk.issuers else "", 11)
    return f"{fit(disk.name, 12)}{scaled(disk.iops):>6}{scaled(disk.bytes_per_s):>6}{depth:>7}{latency} {issuer}"


def _disk_order(disk: DiskSignal) -> tuple[float, bool, int, str]:
    """Sorts the slowest disks first, and idle loop devices last: snaps and images bring dozens, which hide drives."""
    return -(latency_ms(disk) or 0), disk.name.startswith("loop"), len(disk.name), disk.name


def _disk_rows(data: PanelData) -> Iterator[Text]:
    disks, arrays = data.signals.disks, data.signals.raid
    for array in arrays or ():
        if data.full_screen or array.missing or array.action != "idle":
            done = "" if array.done_share is None else f", {array.done_share:.1%} done"
            state = f"{array.level} {array.action}{done}" + (f", {array.missing} missing" if array.missing else "")
            yield Text(fit(array.name, 13) + printable(state), YELLOW if array.missing or done else "")
    if not disks:
        yield data.missing("disks", "missing") if disks is None else Text("none has been used", "dim")
    for disk in sorted(disks or (), key=_disk_order):
        yield data.with_sparkline(_disk_cells(disk), ("disk", disk.name))
        for issuer in disk.issuers if data.full_screen else ():
            issued = f"{count(issuer.requests, 'request')}, {scaled(issuer.size_bytes)}B"
            yield Text(f"    {printable(issuer.name)} (PID {issuer.pid}): {issued}", "dim")
    if data.full_screen and arrays is None:
        yield data.missing("raid", "RAID")


def _fabric_rows(data: PanelData) -> Iterator[Text]:
    rdma, nics = data.signals.rdma, data.signals.nics
    if rdma is None:
        yield data.missing("rdma", "RDMA")
    for port in sorted((*(rdma or ()), *(nics or ())), key=lambda port: (not port.events, not port.active)):
        bytes_per_s = (port.sent_bytes_per_s, port.received_bytes_per_s)
        rates = "".join(f"{scaled(rate and 8 * rate):>6}" for rate in bytes_per_s)
        line = Text(fit(port.name, 12) + (rates if port.active else f"{'down':>12}"), YELLOW if port.events else "")
        yield data.with_sparkline(line, ("port", port.name))
        if data.full_screen and port.events:
            yield Text("    " + printable(", ".join(f"{name} +{rise}" for name, rise in port.events.items())), "dim")
    if nics is None:
        yield data.missing("nics", "NICs")


JOBS = Panel("j", "Jobs", _job_rows, _job_headings)
KERNEL = Panel("k", "Hot kernel symbols", _kernel_rows)
CPUS = Panel("c", "CPUs and clocks", _cpu_rows)
DISKS = Panel("d", "Disks", _disk_rows, lambda _: f"{'':<12}  IOPS   B/s  depth p50 ms    p99  p99.9 issuer")
NUMA = Panel("n", "NUMA", _numa_rows, lambda _: f"{'':<8}   free  miss")
FABRIC = Panel("r", "Fabric", _fabric_rows, lambda _: f"{'':<12}   out    in bit/s")


def panel_lines(panel: Panel, data: PanelData, height: int | None = None) -> list[Text]:
    """Returns a panel's title bar with its column headings, and then as many rows as fit in `height`."""
    rows = list(panel.rows(data))
    hidden = 0 if height is None else max(0, len(rows) - (height - 1))
    title = f"{panel.key} {panel.title}"
    more = f" +{hidden} more" if hidden else ""
    bar_text = set_cell_size(title + panel.headings(data)[len(title) :], data.width - len(more))
    head = Text(bar_text + more, "on #2b3440")
    head.stylize("bold cyan", 0, 1)
    head.stylize("bold", 2, len(title))
    return [head, *rows[: len(rows) - hidden]]
