"""Builds the public signals of accelerators and of the PCI tree."""

from stallwatch.analyzers.queries.topology import Topology, topology_of
from stallwatch.analyzers.window import Window
from stallwatch.samples.devices import Gpu, Gpus, Pci, PciDevice, PcieLink
from stallwatch.schema.signals import GpuSignal, NeighbourSignal, PciSignal, SliceSignal

_COPIED = tuple(name for name in GpuSignal.__struct_fields__ if name not in ("speed_gts", "width", "slices"))


def gpu_signals(window: Window) -> tuple[GpuSignal, ...] | None:
    """Returns a signal for each accelerator. There are none while the driver hangs."""
    latest = window.latest(Gpus)
    return tuple(map(_gpu, latest.gpus)) if latest else None


def _gpu(gpu: Gpu) -> GpuSignal:
    link = gpu.link or PcieLink()
    slices = tuple(SliceSignal(s.name, s.memory_bytes, s.used_bytes, s.sm_active, s.pids) for s in gpu.slices or ())
    return GpuSignal(
        **{name: getattr(gpu, name) for name in _COPIED},
        speed_gts=link.speed_gts,
        width=link.width,
        slices=None if gpu.slices is None else slices,
    )


def pci_signals(window: Window) -> tuple[PciSignal, ...] | None:
    if (latest := window.latest(Pci)) is None:
        return None
    tree = topology_of(window, latest)
    return window.per_latest(latest, "signals", lambda: tuple(_device(tree, device) for device in latest.devices))


def _device(tree: Topology, device: PciDevice) -> PciSignal:
    def nearest(role: str) -> NeighbourSignal | None:
        found = tree.nearest(device, role) if device.role == "gpu" else None
        return NeighbourSignal(found[0].address, found[0].name, found[1]) if found else None

    link, sizes = device.link or PcieLink(), [bar.size_bytes for bar in device.bars if bar.size_bytes]
    return PciSignal(
        address=device.address,
        role=device.role,
        name=device.name,
        parent=device.parent,
        numa_node=device.numa_node,
        speed_gts=link.speed_gts,
        width=link.width,
        max_speed_gts=link.max_speed_gts,
        max_width=link.max_width,
        acs_redirects=device.redirects,
        bar_bytes=max(sizes, default=None) if all(bar.assigned for bar in device.bars) else 0,
        window_bytes=device.window_bytes,
        nearest_nic=nearest("nic"),
        nearest_nvme=nearest("nvme"),
    )
