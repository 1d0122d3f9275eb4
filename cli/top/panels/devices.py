"""Defines the panels of GPUs and of the PCI tree."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from rich.text import Text

from stallwatch.cli.top.cells import indented, scaled, share_text, shortened
from stallwatch.cli.top.colours import RED, YELLOW
from stallwatch.cli.top.panels.panel import Panel, PanelData, only_a_note, remark
from stallwatch.cli.top.panels.table import Cell, Column, Row, Table
from stallwatch.cli.top.sparklines import SPARKLINE_TICKS
from stallwatch.samples.devices import SPEEDS_GTS
from stallwatch.schema.signals import GpuSignal, NeighbourSignal, PciSignal
from stallwatch.text import count, link_text, printable, size

_HARMLESS_THROTTLING = ("idle", "power cap")
_ROLES = {"gpu": "GPU", "nic": "NIC", "nvme": "NVMe", "bridge": "bridge"}
MAX_DEPTH = 16

NAME, PROBLEM = Column("", 10, max_width=16), Column("problem", 18, max_width=48)
BUSY, SM_ACTIVE, TENSOR = Column("busy"), Column("SM active"), Column("tensor", optional=4)
MEMORY_ACTIVE, MEMORY_USED = Column("memory I/O", optional=8), Column("memory used", optional=1)
CLOCK, POWER, TEMPERATURE = Column("clock", 8, optional=5), Column("power", optional=3), Column("temp", optional=2)
LINK = Column("PCIe", optional=7)
HISTORY = Column("activity history", 16, max_width=SPARKLINE_TICKS, optional=6)
COLUMNS = (NAME, BUSY, SM_ACTIVE, TENSOR, MEMORY_ACTIVE, MEMORY_USED, CLOCK, POWER, TEMPERATURE, LINK, PROBLEM, HISTORY)


def _with_unit(value: float | None, unit: str) -> str:
    return "-" if value is None else f"{value:.0f} {unit}"


def _link_text(gpu: GpuSignal) -> str:
    """Returns the PCIe generation and width, as in `Gen4 x16`."""
    known = gpu.speed_gts in SPEEDS_GTS and gpu.width
    return f"Gen{SPEEDS_GTS.index(gpu.speed_gts or 0) + 1} x{gpu.width}" if known else "-"


def _name(gpu: GpuSignal) -> str:
    is_numbered = gpu.index is not None and not gpu.address.startswith("GPU")
    return f"{gpu.index} {gpu.address.removeprefix('0000:')}" if is_numbered else gpu.address


def _problem(gpu: GpuSignal) -> str:
    """Returns why the GPU is lost or throttled, or an empty string if it is healthy."""
    throttling = [reason for reason in gpu.reasons or () if reason not in _HARMLESS_THROTTLING]
    return gpu.lost or (throttling[-1] if throttling else "")


def _used_share(used_bytes: int | None, memory_bytes: int | None) -> float | None:
    return used_bytes / memory_bytes if used_bytes is not None and memory_bytes else None


def _gpu_row(data: PanelData, gpu: GpuSignal) -> Row:
    cells: dict[Column, Cell] = {
        NAME: _name(gpu),
        BUSY: share_text(gpu.utilisation),
        SM_ACTIVE: share_text(gpu.sm_active),
        TENSOR: share_text(gpu.tensor_active),
        MEMORY_ACTIVE: share_text(gpu.memory_active),
        MEMORY_USED: share_text(_used_share(gpu.used_bytes, gpu.memory_bytes)),
        CLOCK: _with_unit(gpu.sm_mhz, "MHz"),
        POWER: _with_unit(gpu.power_w, "W"),
        TEMPERATURE: _with_unit(gpu.temperature_c, "°C"),
        LINK: _link_text(gpu),
        HISTORY: data.history(("gpu", gpu.address), 1.0),
    }
    if problem := _problem(gpu):
        cells[PROBLEM] = Text(printable(problem), RED)
    return Row(cells, noun="GPU", optional=0 if problem else 1)


def _without_gpus(data: PanelData) -> Text:
    return data.missing("gpus") if data.signals.gpus is None else Text("the driver does not answer", RED)


def _gpu_table(data: PanelData) -> Table:
    """Returns a row for each GPU, those with a problem first."""
    if not (gpus := data.signals.gpus):
        return only_a_note(_without_gpus(data))
    return Table(COLUMNS, [_gpu_row(data, gpu) for gpu in sorted(gpus, key=lambda gpu: not _problem(gpu))])


def _range_text(values: Iterable[float | None], unit: str) -> str:
    """Returns the lowest and the highest of the known values, as in `96-100%`. Shares are given as percentages."""
    known = sorted({round(100 * value if unit.startswith("%") else value) for value in values if value is not None})
    return "-".join(map(str, dict.fromkeys(known[:1] + known[-1:]))) + unit if known else ""


def _gpu_summary(data: PanelData) -> Text:
    if not (gpus := data.signals.gpus):
        return _without_gpus(data)
    problems = [f"GPU {_name(gpu).split()[0]}: {_problem(gpu)}" for gpu in gpus if _problem(gpu)]
    figures = (
        _range_text((gpu.utilisation for gpu in gpus), "% busy"),
        _range_text((gpu.sm_active for gpu in gpus), "% SM active"),
        _range_text((_used_share(gpu.used_bytes, gpu.memory_bytes) for gpu in gpus), "% memory"),
        _range_text((gpu.temperature_c for gpu in gpus), " °C"),
    )
    warning = printable("".join(f"{problem}; " for problem in problems))
    return Text.assemble(
        (warning, RED), f"{count(len(gpus), 'GPU')}: {', '.join(filter(None, figures)) or 'no readings'}"
    )


def _gpu_page(data: PanelData) -> Iterator[Text]:
    for gpu in data.signals.gpus or ():
        yield Text()
        yield Text(printable(f"GPU {_name(gpu)}"), "bold")
        for detail in filter(None, _gpu_details(gpu)):
            yield from indented(detail, data.width)


def _gpu_details(gpu: GpuSignal) -> Iterator[str]:
    """Yields the lines on one GPU. They repeat the columns for which a narrow screen has no room."""
    yield gpu.lost or ""
    sizes = {"": gpu.memory_bytes, "BAR1 ": gpu.bar1_bytes}
    parts = [gpu.name, *(name + size(amount) for name, amount in sizes.items() if amount)]
    parts += [f"limit {gpu.limit_w:.0f} W"] if gpu.limit_w else []
    yield ", ".join(filter(None, parts))
    readings = {
        "clock": _with_unit(gpu.sm_mhz, "MHz"),
        "power": _with_unit(gpu.power_w, "W"),
        "PCIe": _link_text(gpu),
        "tensor cores": share_text(gpu.tensor_active),
        "memory I/O": share_text(gpu.memory_active),
    }
    yield ", ".join(f"{name} {reading}" for name, reading in readings.items() if reading != "-")
    rates = {"PCIe": gpu.pcie_bytes_per_s, "NVLink": gpu.nvlink_bytes_per_s}
    parts = [f"{name} {scaled(rate, 'B/s')}" for name, rate in rates.items() if rate is not None]
    parts += [f"{count(gpu.nvlinks, 'NVLink')} up"] if gpu.nvlinks is not None else []
    parts += [*(gpu.reasons or ()), *(f"PID {pid}" for pid in gpu.pids or ())]
    yield ", ".join(parts)
    for part in gpu.slices or ():
        used = _used_share(part.used_bytes, part.memory_bytes)
        shares = f"SM {share_text(part.sm_active)}, used {share_text(used)}"
        yield ", ".join((f"{part.name}: {shares}", *(f"PID {pid}" for pid in part.pids)))


def _neighbour(kind: str, one: NeighbourSignal | None) -> list[str]:
    return [f"{kind} {one.name if one.name and ' ' not in one.name else one.address} ({one.path})"] if one else []


def _device_line(device: PciSignal, upstream: PciSignal | None) -> Text:
    """Returns a device's line in the PCI tree. A link that is slower than both its ends allow is highlighted."""
    title = f"{device.address} {_ROLES.get(device.role, device.role)}"
    line = Text.assemble((title, "" if device.role == "bridge" else "bold"))
    if device.name and device.role != "bridge":
        line.append(f" {shortened(printable(device.name), 24)}")
    if link := link_text(device.speed_gts, device.width):
        ends = (device, upstream or device)
        speed = min(filter(None, (one.max_speed_gts for one in ends)), default=0)
        width = min(filter(None, (one.max_width for one in ends)), default=0)
        is_below_maximum = (device.speed_gts or speed) < speed or (device.width or width) < width
        if is_below_maximum and upstream and device.role != "bridge":
            line.append(f"  {link} of {link_text(speed, width)}", YELLOW)
        else:
            line.append(f"  {link}", "dim")
    if device.acs_redirects:
        line.append("  ACS redirects", YELLOW)
    if device.window_bytes:
        line.append(f"  window {size(device.window_bytes)}", "dim")
    if device.bar_bytes is not None:
        bar_size, style = (size(device.bar_bytes), "dim") if device.bar_bytes else ("unassigned", RED)
        line.append(f"  BAR {bar_size}", style)
    return line


def _topology_lines(data: PanelData) -> Iterator[Text]:
    """Yields each GPU's nearest NIC and drive, and then the PCI tree."""
    devices = data.signals.pci
    if not devices:
        yield data.missing("pci") if devices is None else remark("no GPU, NIC or NVMe drive")
        return
    for gpu in (device for device in devices if device.role == "gpu"):
        near = [f"NUMA node {'-' if gpu.numa_node is None else gpu.numa_node}"]
        near += _neighbour("NIC", gpu.nearest_nic) + _neighbour("NVMe", gpu.nearest_nvme)
        yield Text.assemble((f"GPU {gpu.address}", "bold"), "  ", printable(", ".join(near)))
    children: defaultdict[str | None, list[PciSignal]] = defaultdict(list)
    addresses = {device.address for device in devices}
    for device in devices:
        children[device.parent if device.parent in addresses else None].append(device)

    def branch(upstream: PciSignal, indent: str) -> Iterator[Text]:
        below = children[upstream.address] if len(indent) < 2 * MAX_DEPTH else []
        for device in below:
            last = device is below[-1]
            yield Text.assemble((indent + ("└ " if last else "├ "), "dim"), _device_line(device, upstream))
            yield from branch(device, indent + ("  " if last else "│ "))

    yield Text()
    for root in children[None]:
        yield _device_line(root, None)
        yield from branch(root, "")


GPUS = Panel("g", "GPUs", _gpu_table, _gpu_summary, _gpu_page)
TOPOLOGY = Panel("t", "PCI topology", lambda data: Table([Column("")], []), details=_topology_lines)
