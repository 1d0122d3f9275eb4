"""Sums a window up into the public signals."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from statistics import median

from stallwatch import samples
from stallwatch.analyzers.answer.device_signals import gpu_signals, pci_signals
from stallwatch.analyzers.answer.usage import BUSY_SHARE
from stallwatch.analyzers.case import CannotTell, lacks
from stallwatch.analyzers.window import Window
from stallwatch.samples.devices import Gpus, Pci
from stallwatch.samples.records import Sample
from stallwatch.schema.signals import (
    ClockSignal,
    CpuSignal,
    DiskSignal,
    IssuerSignal,
    JobSignal,
    KernelSignal,
    LatencySignal,
    NumaSignal,
    PortSignal,
    RaidSignal,
    Signals,
    SymbolSignal,
)
from stallwatch.util import histogram

SYMBOLS = 20
ISSUERS = 5
# At the low rate, a second holds too few samples to rank symbols by.
MIN_PROFILE_S = 10.0

SOURCES: dict[str, type[Sample]] = {
    "jobs": samples.Jobs,
    "kernel": samples.Profile,
    "cpu": samples.CpuLoad,
    "pressure": samples.Pressure,
    "clocks": samples.Clocks,
    "idle_states": samples.IdleStates,
    "numa": samples.Numa,
    "disks": samples.Disks,
    "raid": samples.Raid,
    "rdma": samples.Rdma,
    "nics": samples.Nics,
    "gpus": Gpus,
    "pci": Pci,
}


def signals_of(window: Window, seconds: float, jobs: tuple[JobSignal, ...] | None) -> Signals:
    """Builds the signals. Disks and the profile are summed over `seconds`; the rest is the latest reading."""
    load, pressure = window.latest(samples.CpuLoad), window.latest(samples.Pressure)
    numa, raid = window.latest(samples.Numa), window.latest(samples.Raid)
    rdma, nics = window.latest(samples.Rdma), window.latest(samples.Nics)
    arrays = (
        tuple(RaidSignal(a.name, a.level, a.action, a.missing, a.done_share) for a in raid.arrays) if raid else None
    )
    return Signals(
        span_s=round(_span_s(window.last(samples.Jobs, seconds)), 2) or None,
        jobs=jobs,
        kernel=_kernel(window, window.last(samples.Profile, max(seconds, MIN_PROFILE_S))),
        cpu=CpuSignal(load.cpus, load.busy, load.steal) if load else None,
        pressure=pressure.some if pressure else None,
        clocks=clock_signal(window.latest(samples.Clocks), load),
        idle_states=_idle_states(window.latest(samples.IdleStates)),
        numa=tuple(map(_node, numa.nodes)) if numa else None,
        disks=_disks(window.last(samples.Disks, seconds)),
        raid=arrays,
        rdma=tuple(_port(port, rdma.span_s) for port in rdma.ports) if rdma else None,
        nics=tuple(_port(nic, nics.span_s) for nic in nics.nics) if nics else None,
        gpus=gpu_signals(window),
        pci=pci_signals(window),
        missing={name: _why_missing(window, kind) for name, kind in SOURCES.items() if window.latest(kind) is None},
    )


def _why_missing(window: Window, kind: type[Sample]) -> str:
    why = window.missing(kind) or lacks(window, kind)
    return why.reason if isinstance(why, samples.Missing | CannotTell) else ""


def _span_s(series: Iterable[Sample]) -> float:
    return sum(sample.span_s or 0.0 for sample in series)


def _rate(amount: float | None, span_s: float | None) -> float | None:
    return round(amount / span_s, 2) if amount is not None and span_s else None


def _leaves(profile: samples.Profile) -> tuple[int, dict[str, float]]:
    """Returns the number of a profile's samples, and the seconds of those in the kernel by their innermost frame."""
    leaves: defaultdict[str, float] = defaultdict(float)
    for stack in profile.stacks:
        if stack.frames and stack.count:
            leaves[stack.frames[-1]] += stack.count / profile.hz
    return sum(stack.count for stack in profile.stacks), leaves


def _kernel(window: Window, profiles: Sequence[samples.Profile]) -> KernelSignal | None:
    if not profiles:
        return None
    leaves: defaultdict[str, float] = defaultdict(float)
    count, busy_s = 0, 0.0
    for profile in profiles:
        taken, by_leaf = window.per_sample(profile, "leaves", partial(_leaves, profile))
        count, busy_s = count + taken, busy_s + taken / profile.hz
        for leaf, seconds in by_leaf.items():
            leaves[leaf] += seconds
    hottest = sorted(leaves.items(), key=lambda item: -item[1])[:SYMBOLS]
    symbols = tuple(SymbolSignal(symbol, round(time_s / busy_s, 4)) for symbol, time_s in hottest)
    return KernelSignal(count, round(sum(leaves.values()) / busy_s, 4) if count else 0.0, symbols)


def busy_cpu_mhz(clocks: samples.Clocks, load: samples.CpuLoad) -> list[int]:
    """Returns the clocks of the busy CPUs, where they are known."""
    busy = {cpu for cpu, share in zip(load.cpus, load.busy, strict=True) if share >= BUSY_SHARE}
    return [mhz for cpu, mhz in zip(clocks.cpus, clocks.mhz, strict=True) if mhz and cpu in busy]


def clock_signal(clocks: samples.Clocks | None, load: samples.CpuLoad | None) -> ClockSignal | None:
    """Returns the CPUs' clocks, with the median clock of the busy ones."""
    if clocks is None:
        return None
    busy_mhz = busy_cpu_mhz(clocks, load) if load else []
    peak = max((group.max_mhz for group in clocks.limits if group.max_mhz), default=None)
    return ClockSignal(clocks.cpus, clocks.mhz, round(median(busy_mhz)) if busy_mhz else None, peak, clocks.source)


def _idle_states(idle: samples.IdleStates | None) -> dict[str, float] | None:
    if idle is None:
        return None
    whole_s = (idle.span_s or 0) * idle.cpu_count
    return {s.name: round(min(1, s.idle_s / whole_s), 3) for s in idle.states if whole_s and s.idle_s is not None}


def _node(node: samples.NumaNode) -> NumaSignal:
    known = node.foreign_pages is not None and node.hit_pages is not None
    spilled, wanted = node.foreign_pages or 0, (node.foreign_pages or 0) + (node.hit_pages or 0)
    miss_share = round(spilled / max(1, wanted), 4) if known else None
    return NumaSignal(node.node, node.cpus, node.total_bytes, node.free_bytes, miss_share)


def _latency(parts: Sequence[samples.Transfers]) -> LatencySignal | None:
    requests = sum(part.requests for part in parts)
    if not requests:
        return None
    merged: defaultdict[int, int] = defaultdict(int)
    for part in parts:
        for bucket, count in part.histogram.items():
            merged[bucket] += count
    quantiles = (histogram.quantile_s(merged, share) for share in (0.5, 0.99, 0.999))
    p50, p99, p999 = (None if seconds is None else round(1000 * seconds, 4) for seconds in quantiles)
    mean_ms = round(1000 * sum(part.latency_s for part in parts) / requests, 4)
    return LatencySignal(requests, sum(part.size_bytes for part in parts), mean_ms, p50, p99, p999)


def _disks(series: Sequence[samples.Disks]) -> tuple[DiskSignal, ...] | None:
    if not series:
        return None
    span_s = _span_s(series)
    by_name: dict[str, list[samples.Disk]] = {}
    for sample in series:
        for disk in sample.disks:
            by_name.setdefault(disk.name, []).append(disk)
    for name in series[-1].idle:
        by_name.setdefault(name, [])
    return tuple(_disk(name, disks, span_s) for name, disks in by_name.items())


def _disk(name: str, disks: Sequence[samples.Disk], span_s: float) -> DiskSignal:
    reads, writes = [disk.reads for disk in disks], [disk.writes for disk in disks]
    requests: Counter[tuple[int, str]] = Counter()
    sizes: Counter[tuple[int, str]] = Counter()
    for issuer in (issuer for disk in disks for issuer in disk.issuers):
        requests[issuer.pid, issuer.name] += issuer.requests
        sizes[issuer.pid, issuer.name] += issuer.size_bytes
    return DiskSignal(
        name,
        _rate(sum(part.requests for part in reads + writes), span_s),
        _rate(sum(part.size_bytes for part in reads + writes), span_s),
        _rate(sum(part.latency_s for part in reads + writes), span_s),
        _latency(reads),
        _latency(writes),
        tuple(IssuerSignal(*who, issued, sizes[who]) for who, issued in requests.most_common(ISSUERS)),
    )


def _port(port: samples.RdmaPort | samples.Nic, span_s: float | None) -> PortSignal:
    sent, received = _rate(port.sent_bytes, span_s), _rate(port.received_bytes, span_s)
    if isinstance(port, samples.Nic):
        return PortSignal(port.name, True, None, sent, received, port.pauses)
    return PortSignal(port.name, port.active, port.rate_gbps, sent, received, port.events)
