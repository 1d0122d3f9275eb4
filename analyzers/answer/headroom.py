"""Computes a node's headroom: the capacity that is left in each dimension, given its load and its faults."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from stallwatch.analyzers.answer.usage import traffic, usage_of
from stallwatch.analyzers.case import Case
from stallwatch.analyzers.cases import raid_rebuild
from stallwatch.analyzers.registry import CASES
from stallwatch.analyzers.window import KEEP_S, Window
from stallwatch.samples import CpuLoad, Disks, Jobs, Memory, Raid, RaidArray, Rdma, Settings
from stallwatch.samples.devices import Gpus, Pci, PcieLink
from stallwatch.schema.resources import Headroom, parse_amount
from stallwatch.schema.signals import RaidSignal
from stallwatch.schema.verdicts import Verdict

LOAD_S = 10.0
IO_CPU_SHARE = 0.25
REBUILD_SHARE = 0.5
# Of a link's raw rate, about this much is left after its encoding and its packets' headers.
PCIE_PAYLOAD_SHARE = 0.85
# A disk that was busy for less of the time has not shown what it can move.
LEAST_BUSY_SHARE = 0.2


@dataclass
class _Supply:
    """Holds one dimension's capacity and use, and in `cuts` the capacity that each case's faults take."""

    capacity: float
    used: float
    basis: Literal["counted", "rated", "measured", "configured", "assumed"] = "counted"
    cuts: dict[str, float] = field(default_factory=dict)

    def headroom(self) -> Headroom:
        """Returns the headroom. Two faults mostly take the same capacity, so only the larger cut counts."""
        capacity = max(0.0, self.capacity - max(self.cuts.values(), default=0.0))
        return Headroom(
            capacity=round(capacity, 2),
            used=round(self.used, 2),
            free=round(max(0.0, capacity - self.used), 2),
            basis=self.basis,
            lowered_by=tuple(self.cuts),
        )


def _cpu_supplies(window: Window) -> Iterator[tuple[str, _Supply]]:
    if loads := window.last(CpuLoad, LOAD_S):
        cores = len(loads[-1].cpus)
        yield "cpu", _Supply(cores, fmean(sum(load.busy) for load in loads))
        yield "io_cpu", _Supply(IO_CPU_SHARE * cores, fmean(sum(one.system) + sum(one.irq) for one in loads), "assumed")


def _gpu_supplies(window: Window) -> Iterator[tuple[str, _Supply]]:
    latest, missing, jobs = window.latest(Gpus), window.missing(Gpus), window.latest(Jobs)
    if missing and missing.absent:
        yield from ((name, _Supply(0, 0)) for name in ("gpus", "sm", "hbm"))
    if not latest or latest.hang:
        return
    cards = [gpu for gpu in latest.gpus if not gpu.lost]
    held = {one for job in (jobs.jobs if jobs else ()) for rank in job.ranks for one in rank.accelerators}
    # In a container, NVML lists no process of another one.
    taken = [gpu for gpu in cards if gpu.pids or gpu.slices or gpu.address in held or (gpu.utilisation or 0) >= 0.1]
    yield "gpus", _Supply(len(cards), len(taken))
    shares = ((gpu.sm_active, gpu.utilisation, 1.0) for gpu in taken)
    yield "sm", _Supply(len(cards), sum(next(one for one in known if one is not None) for known in shares))
    if all(gpu.memory_bytes and gpu.used_bytes is not None for gpu in cards):
        yield "hbm", _Supply(sum(gpu.memory_bytes or 0 for gpu in cards), sum(gpu.used_bytes or 0 for gpu in cards))


def _network(window: Window) -> _Supply:
    rdma, settings = window.latest(Rdma), window.latest(Settings)
    gbps = sum(port.rate_gbps or 0.0 for port in rdma.ports if port.active) if rdma else 0.0
    links = [link for link in settings.links if not (link.rdma and gbps)] if settings else []
    bits_per_s = gbps * 1e9 + sum(link.speed_mbps or 0 for link in links) * 1e6
    return _Supply(bits_per_s / 8, traffic(window) or 0.0, "rated")


def _storage(window: Window) -> _Supply:
    """Estimates the disks' bandwidth: that of its link for an NVMe drive, and otherwise what it moved while busy."""
    pci, series = window.latest(Pci), window.last(Disks, KEEP_S)
    links = {one.name: one.link or PcieLink() for one in (pci.devices if pci else ()) if one.role == "nvme"}
    rated = {name: PCIE_PAYLOAD_SHARE * 1e9 / 8 * (x.speed_gts or 0) * (x.width or 0) for name, x in links.items()}
    totals: dict[str, list[float]] = {}
    for disk in (disk for sample in series for disk in sample.disks if not disk.name.startswith("loop")):
        if not rated.get(re.sub(r"(?<=\d)n\d+$", "", disk.name)):
            total = totals.setdefault(disk.name, [0.0, 0.0])
            total[:] = total[0] + disk.size_bytes, total[1] + disk.busy_s
    least_s = max(0.1, LEAST_BUSY_SHARE * sum(sample.span_s or 0.0 for sample in series))
    measured = sum(moved / busy_s for moved, busy_s in totals.values() if busy_s >= least_s)
    recent = window.last(Disks, LOAD_S)
    moved_bytes = sum(disk.size_bytes for sample in recent for disk in sample.disks if not disk.name.startswith("loop"))
    used = moved_bytes / (sum(sample.span_s or 0.0 for sample in recent) or 1.0)
    return _Supply(sum(rated.values()) + measured, used, "rated" if any(rated.values()) else "measured")


def _supplies(window: Window) -> dict[str, _Supply]:
    supplies, memory = dict((*_cpu_supplies(window), *_gpu_supplies(window))), window.latest(Memory)
    if memory and memory.ram:
        supplies["ram"] = _Supply(memory.ram.total_bytes, memory.ram.total_bytes - memory.ram.available_bytes)
    supplies |= {"net": _network(window), "storage": _storage(window)}
    for name in window.capacity.__struct_fields__:
        if (given := getattr(window.capacity, name)) and name in supplies:
            supplies[name].capacity, supplies[name].basis = parse_amount(name, str(given)), "configured"
    return {name: one for name, one in supplies.items() if one.capacity or one.basis == "counted"}


def shares_lost(
    verdicts: Iterable[Verdict], arrays: Iterable[RaidArray | RaidSignal], dimension: str
) -> dict[str, float]:
    """Returns, by case, the share of a dimension's capacity that a fault of the node takes."""
    shares, rebuild = {}, raid_rebuild.CASE
    if dimension in rebuild.lowers and any(one.missing or one.action in raid_rebuild.REBUILDS for one in arrays):
        shares[rebuild.id] = REBUILD_SHARE
    for verdict, share in _stalls(verdicts, dimension):
        if verdict.owner != "job":
            shares[verdict.case] = max(share, shares.get(verdict.case, 0.0))
    return shares


def _stalls(verdicts: Iterable[Verdict], dimension: str) -> Iterator[tuple[Verdict, float]]:
    """Yields the open stalls that lower a dimension, each with the share of time that it takes."""
    for verdict in verdicts:
        lowers = CASES[verdict.case].lowers if verdict.case in CASES else Case.lowers  # it may be another version's
        if verdict.state == "open" and verdict.lost and dimension in lowers:
            yield verdict, min(0.95, verdict.lost.recent_share)


def _deferred_demand(window: Window, verdicts: Iterable[Verdict], dimension: str) -> Iterator[tuple[str, float]]:
    """Yields, by case, how much more a job will use once a fault of its own is fixed. Such a fault takes only that."""
    sample = window.latest(Jobs)
    for verdict, share in _stalls(verdicts, dimension):
        for job in sample.jobs if sample and verdict.owner == "job" else ():
            if sample and job.id == verdict.job and (used := usage_of(window, sample, job).get(dimension)):
                yield verdict.case, used * share / (1 - share)


def headroom_of(window: Window, verdicts: Collection[Verdict]) -> dict[str, Headroom]:
    """Returns the headroom in each dimension whose capacity is known."""
    supplies, raid = _supplies(window), window.latest(Raid)
    for name, supply in supplies.items():
        shares = shares_lost(verdicts, raid.arrays if raid else (), name)
        cuts = {case: share * supply.capacity for case, share in shares.items()}
        supply.cuts = dict(_deferred_demand(window, verdicts, name)) | cuts
    return {name: supply.headroom() for name, supply in supplies.items()}
