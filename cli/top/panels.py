"""The lines of each panel, worst first, for a given width. Nothing here knows of widgets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rich.cells import set_cell_size
from rich.text import Text

from stallwatch.cli.render import ledger_lines
from stallwatch.cli.top.history import History, bar, held_up, latency_ms
from stallwatch.schema.signals import CpuSignal, DiskSignal, JobSignal, LedgerShares, RankSignal, Signals
from stallwatch.text import count, figure, printable

GREEN, RED, PURPLE, YELLOW, GREY, BLUE = "#6cc070", "#f2655c", "#c38bf0", "#e8c24f", "#77808c", "#62b0e8"
TEAL, ORANGE, PINK, DARK = "#3fbfb0", "#f09a3e", "#f08fc0", "#4a515b"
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
SPARK = "#4a86b5"


@dataclass(frozen=True)
class View:
    signals: Signals
    history: History
    width: int
    whole: bool = False
    """The panel has the screen to itself."""

    def missing(self, name: str, what: str) -> Text:
        return Text(f"{what}: {printable(self.signals.missing.get(name, 'missing'))}", "italic dim")

    def row(self, left: str | Text, key: tuple[str, object], full: float | None = None) -> Text:
        """Figures, then their history in what room is left."""
        line = Text(left) if isinstance(left, str) else left
        return Text.assemble(line, " ", (self.history.spark(key, self.width - line.cell_len - 1, full), SPARK))


@dataclass(frozen=True)
class Panel:
    key: str
    title: str
    rows: Callable[[View], Iterator[Text]]
    columns: Callable[[View], str] = lambda view: ""


def fit(name: str, width: int) -> str:
    name = printable(name)
    return set_cell_size(name if len(name) <= width else name[: width - 1] + "…", width)


def share_cell(share: float | None) -> str:
    return "    -" if share is None else f"{share:>5.0%}"


def scaled(value: float | None, base: int = 1000) -> str:
    if value is None:
        return "-"
    for prefix in ("", "k", "M", "G", "T"):
        if value < 999.5 or prefix == "T":
            break
        value /= base
    return f"{value:.1f}{prefix}" if prefix and value < 9.95 else f"{value:.0f}{prefix}"


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}" if value < 1 else figure(value)


def _ledger(ledger: LedgerShares | None, bar_cells: int) -> Text:
    if ledger is None:
        return Text(f"{'not measured yet':>{FIGURES_WIDTH + bar_cells}}", "italic dim")
    line, stacked, reached, drawn = Text(), Text(), 0.0, 0
    for part, (heading, colour) in LEDGER_COLUMNS.items():
        share = getattr(ledger, part)
        if heading:
            line.append(
                f"{'-' if share is None else round(100 * share):>{len(heading) + 1}}",
                colour if share and share >= 0.05 else "",
            )
        reached += share or 0
        cells = min(bar_cells, round(bar_cells * reached)) - drawn
        stacked.append("▆" * cells, colour)
        drawn += cells
    stacked.pad_right(bar_cells - drawn)
    return Text.assemble(line, " ", stacked)


def _job_label(job: JobSignal) -> str:
    return f"{job.id} {job.name} ({job.user})" if job.user else f"{job.id} {job.name}"


def _rank_label(rank: RankSignal) -> str:
    return f"  {rank.pid} {rank.name}" if rank.rank is None else f"  {rank.pid} rank {rank.rank} {rank.name}"


def _shown_ranks(view: View, job: JobSignal) -> tuple[RankSignal, ...]:
    """The overview has room for the ranks only where the node has one job."""
    return job.ranks if view.whole or (len(view.signals.jobs or ()) == 1 and len(job.ranks) > 1) else ()


def _job_width(view: View) -> int:
    """Returns the width of the labels: what a wide screen has to spare, or else what the longest one needs."""
    jobs = view.signals.jobs or ()
    labels = [*map(_job_label, jobs), *(_rank_label(rank) for job in jobs for rank in _shown_ranks(view, job))]
    needed = min(max(map(len, labels), default=0), view.width - FIGURES_WIDTH - MIN_BAR_CELLS - 1)
    return max(MIN_LABEL_WIDTH, needed, min(44, view.width - FIGURES_WIDTH - BAR_CELLS - 20))


def _fitted_job_label(job: JobSignal, width: int) -> str:
    """Cuts a long id, such as a pod's, before it cuts the job's name and user."""
    label = _job_label(job)
    id_width = max(len("pid:4194304"), len(job.id) - (len(label) - width))
    return fit(fit(job.id, id_width).rstrip() + label.removeprefix(job.id), width)


def _job_columns(view: View) -> str:
    return f"{'%':>{_job_width(view)}}" + "".join(f" {heading}" for heading, _ in LEDGER_COLUMNS.values() if heading)


def _jobs(view: View) -> Iterator[Text]:
    jobs, width = view.signals.jobs, _job_width(view)
    bar_cells = max(MIN_BAR_CELLS, min(BAR_CELLS, view.width - width - FIGURES_WIDTH - 1))
    if not jobs:
        yield view.missing("jobs", "missing") if jobs is None else Text("none is running", "dim")
    for job in sorted(jobs or (), key=lambda job: -held_up(job.ledger) if job.ledger else 1):
        figures = Text.assemble(_fitted_job_label(job, width), _ledger(job.ledger, bar_cells))
        yield view.row(figures, ("job", job.id), 1.0)
        if view.whole and len(_job_label(job)) > width:
            yield Text(f"  {printable(_job_label(job))}", "dim")
        for rank in _shown_ranks(view, job):
            yield Text.assemble(fit(_rank_label(rank), width), _ledger(rank.ledger, bar_cells))
            if not view.whole:
                continue
            places = [f"CPUs {rank.allowed_cpus}", *rank.accelerators]
            places += [f"{scaled(size, 1024)}B on node {node}" for node, size in (rank.bytes_by_node or {}).items()]
            lines = ledger_lines(rank.ledger, rank.details) if rank.ledger else ()
            yield from (Text(f"    {printable(line)}", "dim") for line in (", ".join(places), *lines))


def _kernel(view: View) -> Iterator[Text]:
    kernel = view.signals.kernel
    if kernel is None:
        yield view.missing("kernel", "missing")
    elif not kernel.symbols:
        yield Text("no samples in the kernel", "dim")
    for symbol in kernel.symbols if kernel else ():
        share, name = f"{symbol.share:.1%}".replace("100.0", "100"), fit(symbol.symbol, min(48, view.width - 14))
        yield view.row(f"{share:>5} {name}", ("symbol", symbol.symbol), kernel.symbols[0].share if kernel else None)


def _cpu_strip(cpu: CpuSignal, width: int) -> Text:
    """One cell for each CPU, or for the busiest of each group of them."""
    group = -(-len(cpu.busy) // max(1, width))
    return Text("".join(bar(max(cpu.busy[i : i + group])) for i in range(0, len(cpu.busy), group)), GREEN)


def _cpus(view: View) -> Iterator[Text]:
    signals, cpu, clocks = view.signals, view.signals.cpu, view.signals.clocks
    if cpu is None:
        yield view.missing("cpu", "load")
    else:
        busy, steal = sum(cpu.busy) / len(cpu.busy), sum(cpu.steal) / len(cpu.steal)
        yield view.row(f"{busy:>4.0%} busy, {steal:>2.0%} steal", ("cpu", "busy"), 1.0)
    if clocks is None:
        yield view.missing("clocks", "clock")
    else:
        peak = f" of {clocks.max_mhz}" if clocks.max_mhz else ""
        text = f"{clocks.busy_mhz}{peak} MHz" if clocks.busy_mhz else "clock: none is busy"
        yield view.row(f"{text:<19}", ("cpu", "mhz"), clocks.max_mhz)
    if cpu and not view.whole:
        name = f"{count(len(cpu.cpus), 'CPU')} "
        yield Text.assemble(name, _cpu_strip(cpu, view.width - len(name)))
    if not view.whole:
        return
    for name, what, shares in (
        ("idle_states", "C-states", signals.idle_states),
        ("pressure", "pressure", signals.pressure),
    ):
        listed = ", ".join(f"{key} {share:.0%}" for key, share in (shares or {}).items())
        yield view.missing(name, what) if shares is None else Text(printable(f"{what}: {listed}"))
    yield Text()
    mhz = dict(zip(clocks.cpus, clocks.mhz, strict=True)) if clocks else {}
    cells = (
        [f"{n:>4} {bar(busy)}{busy:>5.0%} {mhz.get(n) or '-':>4}" for n, busy in zip(cpu.cpus, cpu.busy, strict=True)]
        if cpu
        else []
    )
    across = max(1, view.width // 19)
    yield Text("   ".join([" CPU   busy  MHz"] * min(across, len(cells))), "dim")
    for start in range(0, len(cells), across):
        yield Text("   ".join(cells[start : start + across]))


def _numa(view: View) -> Iterator[Text]:
    nodes = view.signals.numa
    if nodes is None:
        yield view.missing("numa", "missing")
    for node in sorted(nodes or (), key=lambda node: (not node.cpus, -(node.miss_share or 0))):
        figures = f"node {node.node:<3}{scaled(node.free_bytes, 1024):>6}B {share_cell(node.miss_share)}"
        yield view.row(
            figures + (f"  CPUs {fit(node.cpus or 'none', 24)}" if view.whole else ""), ("numa", node.node), 1.0
        )


def _disk_row(disk: DiskSignal) -> str:
    side = max(filter(None, (disk.read, disk.write)), key=lambda side: side.mean_ms * side.requests, default=None)
    latencies = (side.p50_ms, side.p99_ms, side.p999_ms) if side else (None, None, None)
    shown = (
        f"{f'mean {_ms(side.mean_ms)}':>21}"
        if side and side.p50_ms is None
        else "".join(f"{_ms(ms):>7}" for ms in latencies)
    )
    depth = "-" if disk.queue_depth is None else f"{disk.queue_depth:.1f}"
    issuer = fit(disk.issuers[0].name if disk.issuers else "", 11)
    return f"{fit(disk.name, 12)}{scaled(disk.iops):>6}{scaled(disk.bytes_per_s):>6}{depth:>7}{shown} {issuer}"


def _disk_order(disk: DiskSignal) -> tuple[float, bool, int, str]:
    """A node with snaps or images has dozens of idle loop devices, which would hide its drives."""
    return -(latency_ms(disk) or 0), disk.name.startswith("loop"), len(disk.name), disk.name


def _disks(view: View) -> Iterator[Text]:
    disks, arrays = view.signals.disks, view.signals.raid
    for array in arrays or ():
        if view.whole or array.missing or array.action != "idle":
            done = "" if array.done_share is None else f", {array.done_share:.1%} done"
            state = f"{array.level} {array.action}{done}" + (f", {array.missing} missing" if array.missing else "")
            yield Text(fit(array.name, 13) + printable(state), YELLOW if array.missing or done else "")
    if not disks:
        yield view.missing("disks", "missing") if disks is None else Text("none has been used", "dim")
    for disk in sorted(disks or (), key=_disk_order):
        yield view.row(_disk_row(disk), ("disk", disk.name))
        for issuer in disk.issuers if view.whole else ():
            issued = f"{count(issuer.requests, 'request')}, {scaled(issuer.size_bytes)}B"
            yield Text(f"    {printable(issuer.name)} (PID {issuer.pid}): {issued}", "dim")
    if view.whole and arrays is None:
        yield view.missing("raid", "RAID")


def _fabric(view: View) -> Iterator[Text]:
    rdma, nics = view.signals.rdma, view.signals.nics
    if rdma is None:
        yield view.missing("rdma", "RDMA")
    for port in sorted((*(rdma or ()), *(nics or ())), key=lambda port: (not port.events, not port.active)):
        rates = "".join(
            f"{scaled(rate and 8 * rate):>6}" for rate in (port.sent_bytes_per_s, port.received_bytes_per_s)
        )
        line = Text(fit(port.name, 12) + (rates if port.active else f"{'down':>12}"), YELLOW if port.events else "")
        yield view.row(line, ("port", port.name))
        if view.whole and port.events:
            yield Text("    " + printable(", ".join(f"{name} +{rise}" for name, rise in port.events.items())), "dim")
    if nics is None:
        yield view.missing("nics", "NICs")


JOBS = Panel("j", "Jobs", _jobs, _job_columns)
KERNEL = Panel("k", "Hot kernel symbols", _kernel)
CPUS = Panel("c", "CPUs and clocks", _cpus)
DISKS = Panel("d", "Disks", _disks, lambda _: f"{'':<12}  IOPS   B/s  depth p50 ms    p99  p99.9 issuer")
NUMA = Panel("n", "NUMA", _numa, lambda _: f"{'':<8}   free  miss")
FABRIC = Panel("r", "Fabric", _fabric, lambda _: f"{'':<12}   out    in bit/s")


def panel_lines(panel: Panel, view: View, height: int | None = None) -> list[Text]:
    """A title bar, then as many rows as fit in `height`."""
    rows = list(panel.rows(view))
    hidden = 0 if height is None else max(0, len(rows) - (height - 1))
    title = f"{panel.key} {panel.title}"
    more = f" +{hidden} more" if hidden else ""
    bar_text = set_cell_size(title + panel.columns(view)[len(title) :], view.width - len(more))
    head = Text(bar_text + more, "on #2b3440")
    head.stylize("bold cyan", 0, 1)
    head.stylize("bold", 2, len(title))
    return [head, *rows[: len(rows) - hidden]]
