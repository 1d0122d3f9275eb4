"""Describes the settings and the inventory that the samples show, in words that are the same on equal nodes.

So nothing here holds an address, a serial number or an interface's name, nor what changes with the load.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator

from stallwatch.analyzers.window import Window
from stallwatch.samples import Clocks, IdleStates, Iommu, Memory, Numa, Rdma, Settings
from stallwatch.samples.devices import Gpus, Pci, PcieLink
from stallwatch.samples.environment import Views
from stallwatch.text import link_text, size
from stallwatch.util.cpulist import parse_cpulist

Entry = tuple[str, object]
_OF_ONE_RUN = re.compile(r"\w+(COMM_ID|HOSTID|DUMP_FILE|DEBUG_FILE|RAS_ADDR)=")
_IOMMU_MODES = {"DMA": "strict", "DMA-FQ": "lazy", "identity": "passthrough"}


def tally(values: Iterable[object]) -> str | None:
    """Counts equal values, as in `x16 (7), x8 (1)`. Returns None if there are none."""
    counts = Counter(str(value) for value in values if value not in (None, ""))
    return ", ".join(f"{value} ({number})" for value, number in sorted(counts.items())) or None


def _distinct(values: Iterable[object]) -> str | None:
    """Lists the distinct values, or returns None if there are none."""
    return ", ".join(sorted({str(value) for value in values if value not in (None, "")})) or None


def _of_cpus(window: Window) -> Iterator[Entry]:
    if (clocks := window.latest(Clocks)) and clocks.limits:
        yield "cpufreq_governor", _distinct(group.governor for group in clocks.limits)
        yield "cpu_max_mhz", max((group.max_mhz for group in clocks.limits if group.max_mhz), default=None)
        caps = [(group, group.cap_mhz) for group in clocks.limits if group.cap_mhz and group.max_mhz]
        capped = [cap for group, cap in caps if cap < (group.max_mhz or 0) for _ in parse_cpulist(group.cpus)]
        yield "cpu_cap_mhz", (tally(capped) or "none") if caps else None
        yield "turbo", "off" if clocks.turbo_off_by else "not turned off"
        yield "max_perf_pct", clocks.max_perf_pct
    if (idle := window.latest(IdleStates)) and idle.states:
        yield "idle_states", " ".join(state.name for state in idle.states if state.disabled_cpus < idle.cpu_count)


def _of_memory(window: Window) -> Iterator[Entry]:
    if iommu := window.latest(Iommu):  # groups that a driver has taken over come and go
        yield "iommu_mode", _distinct(_IOMMU_MODES.get(kind) for kind in iommu.groups)
        yield "cmdqv", iommu.cmdqv
    elif (missing := window.missing(Iommu)) and missing.absent:
        yield "iommu_mode", "off"
    if memory := window.latest(Memory):
        yield "numa_balancing", memory.numa_balancing
    if (numa := window.latest(Numa)) and (total := sum(node.total_bytes or 0 for node in numa.nodes)):
        yield "memory_gib", round(total / 2**30, 1)


def _of_gpus(sample: Gpus) -> Iterator[Entry]:
    yield "gpus", tally(gpu.name for gpu in sample.gpus)
    yield "gpu_driver", sample.driver or None
    yield "gpu_max_mhz", tally(gpu.max_sm_mhz for gpu in sample.gpus)
    yield "gpu_power_limit_w", tally(gpu.limit_w and round(gpu.limit_w) for gpu in sample.gpus)
    yield "gpu_links", tally(_gpu_link(gpu.link) for gpu in sample.gpus if gpu.link)
    yield "gpu_bar1", tally(gpu.bar1_bytes and size(gpu.bar1_bytes) for gpu in sample.gpus)
    yield "nvlinks", tally(gpu.nvlinks for gpu in sample.gpus)


def _gpu_link(link: PcieLink) -> str:
    """Describes a GPU's link by its highest speed, since an idle GPU lowers the current one."""
    return link_text(link.max_speed_gts, link.width)


def _of_pci(sample: Pci) -> Iterator[Entry]:
    for role in ("gpu", "nic", "nvme"):
        devices = [device for device in sample.devices if device.role == role]
        links = [device.link for device in devices if device.link]
        yield f"pci_{role}s", len(devices)
        texts = (_gpu_link(link) if role == "gpu" else link_text(link.speed_gts, link.width) for link in links)
        yield f"pcie_{role}_links", tally(texts)
    if known := [device.redirects for device in sample.devices if device.redirects is not None]:
        yield "acs_redirecting_bridges", sum(known)


def _of_settings(sample: Settings) -> Iterator[Entry]:
    yield "transparent_hugepage", sample.huge_pages
    yield "reserved_huge_pages", sample.reserved_huge_pages
    yield "nvme_scheduler", _distinct(queue.scheduler for queue in sample.queues)
    yield "nic_mtu", tally(link.mtu for link in sample.links)
    yield "nic_mbit_per_s", tally(link.speed_mbps for link in sample.links)
    yield from sample.socket_buffers.items()


def _of_views(sample: Views) -> Iterator[Entry]:
    if sample.collectives:
        settings = {f"{name}={seen.value}" for view in sample.collectives for name, seen in view.settings.items()}
        yield "nccl_settings", shlex.join(sorted(one for one in settings if not _OF_ONE_RUN.match(one)))
        yield "nccl_network", _distinct(view.network and view.network.value for view in sample.collectives)
    if sample.host:
        yield "nvidia_peermem", "loaded" if sample.host.peermem else "not loaded"


def configuration_of(window: Window) -> dict[str, str]:
    """Returns the `configuration` of an answer, from the latest samples."""
    entries = [*_of_cpus(window), *_of_memory(window)]
    if gpus := window.latest(Gpus):
        entries += _of_gpus(gpus)
    if pci := window.latest(Pci):
        entries += window.per_latest(pci, "configuration", lambda: list(_of_pci(pci)))
    if rdma := window.latest(Rdma):
        rates = ("down" if not port.active else port.rate_gbps and f"{port.rate_gbps:g} Gb/s" for port in rdma.ports)
        entries.append(("rdma_ports", tally(rates)))
    if settings := window.latest(Settings):
        entries += _of_settings(settings)
    if views := window.latest(Views):
        entries += _of_views(views)
    return {name: str(value) for name, value in entries if value is not None}
