"""Defines the rows and columns of `top`'s panels of GPUs and of the PCI tree. `panels.py` has the other panels."""

from collections import defaultdict
from collections.abc import Iterator

from rich.text import Text

from stallwatch.cli.top.colours import RED, YELLOW
from stallwatch.cli.top.panels import Panel, PanelData, fit, scaled, share_cell
from stallwatch.samples.devices import SPEEDS_GTS
from stallwatch.schema.signals import GpuSignal, NeighbourSignal, PciSignal
from stallwatch.text import count, link_text, printable, size

_HARMLESS_THROTTLING = ("idle", "power cap")
_ROLES = {"gpu": "GPU", "nic": "NIC", "nvme": "NVMe", "bridge": "bridge"}
MAX_DEPTH = 16
_GPU_HEADINGS = f"{'':<11} busy   SM tens  mem  used   MHz    W  °C  PCIe"


def _number_cell(value: float | None, width: int) -> str:
    return f"{'-' if value is None else round(value):>{width}}"


def _link_cell(gpu: GpuSignal) -> str:
    """Returns the PCIe generation and width, as in `4x16`."""
    known = gpu.speed_gts in SPEEDS_GTS and gpu.width
    return f"{SPEEDS_GTS.index(gpu.speed_gts or 0) + 1}x{gpu.width}" if known else "-"


def _problem(gpu: GpuSignal) -> str:
    """Returns why the GPU is lost or throttled, or an empty string if it is healthy."""
    throttling = [reason for reason in gpu.reasons or () if reason not in _HARMLESS_THROTTLING]
    return gpu.lost or (throttling[-1] if throttling else "")


def _used_share(used_bytes: int | None, memory_bytes: int | None) -> float | None:
    return used_bytes / memory_bytes if used_bytes is not None and memory_bytes else None


def _gpu_rows(data: PanelData) -> Iterator[Text]:
    """Yields a row for each GPU, those with a problem first. The cells line up with `_GPU_HEADINGS`."""
    gpus = data.signals.gpus
    if not gpus:
        yield data.missing("gpus", "missing") if gpus is None else Text("the driver does not answer", RED)
    for gpu in sorted(gpus or (), key=lambda gpu: not _problem(gpu)):
        activity = "".join(map(share_cell, (gpu.utilisation, gpu.sm_active, gpu.tensor_active, gpu.memory_active)))
        readings = _number_cell(gpu.sm_mhz, 6) + _number_cell(gpu.power_w, 5) + _number_cell(gpu.temperature_c, 4)
        name = gpu.address if gpu.address.startswith("GPU") else f"{gpu.index} {gpu.address.removeprefix('0000:')}"
        line = Text(f"{fit(name, 11)}{activity} {share_cell(_used_share(gpu.used_bytes, gpu.memory_bytes))}{readings}")
        line.append(f"{_link_cell(gpu):>6}")
        if problem := _problem(gpu):
            yield Text.assemble(line, " ", (printable(problem), RED))
        else:
            yield data.with_sparkline(line, ("gpu", gpu.address), 1.0)
        if data.full_screen:
            yield from (Text(f"    {printable(detail)}", "dim") for detail in _gpu_details(gpu))


def _gpu_details(gpu: GpuSignal) -> Iterator[str]:
    """Yields the lines under a GPU's row on the full-screen page."""
    sizes = {"": gpu.memory_bytes, "BAR1 ": gpu.bar1_bytes}
    parts = [gpu.name, *(name + size(amount) for name, amount in sizes.items() if amount)]
    parts += [f"limit {gpu.limit_w:.0f} W"] if gpu.limit_w else []
    yield ", ".join(filter(None, parts))
    rates = {"PCIe": gpu.pcie_bytes_per_s, "NVLink": gpu.nvlink_bytes_per_s}
    parts = [f"{name} {scaled(rate)}B/s" for name, rate in rates.items() if rate is not None]
    parts += [f"{count(gpu.nvlinks, 'NVLink')} up"] if gpu.nvlinks is not None else []
    parts += [*(gpu.reasons or ()), *(f"PID {pid}" for pid in gpu.pids or ())]
    if parts:
        yield ", ".join(parts)
    for part in gpu.slices or ():
        used = _used_share(part.used_bytes, part.memory_bytes)
        shares = f"SM {share_cell(part.sm_active).strip()}, used {share_cell(used).strip()}"
        yield ", ".join((f"{part.name}: {shares}", *(f"PID {pid}" for pid in part.pids)))


def _neighbour(kind: str, one: NeighbourSignal | None) -> list[str]:
    return [f"{kind} {one.name if one.name and ' ' not in one.name else one.address} ({one.path})"] if one else []


def _device_line(device: PciSignal, upstream: PciSignal | None) -> Text:
    """Returns a device's line in the PCI tree. A link that is slower than both its ends allow is highlighted."""
    title = f"{device.address} {_ROLES.get(device.role, device.role)}"
    line = Text.assemble((title, "" if device.role == "bridge" else "bold"))
    if device.name and device.role != "bridge":
        line.append(f" {fit(device.name, 24).rstrip()}")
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


def _topology_rows(data: PanelData) -> Iterator[Text]:
    """Yields each GPU's nearest NIC and drive, and then the PCI tree."""
    devices = data.signals.pci
    if not devices:
        yield data.missing("pci", "missing") if devices is None else Text("no GPU, NIC or NVMe drive", "dim")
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


GPUS = Panel("g", "GPUs", _gpu_rows, lambda _: _GPU_HEADINGS)
TOPOLOGY = Panel("t", "Topology", _topology_rows)
