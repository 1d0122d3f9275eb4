"""Measures how much of its node's resources a job uses."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from stallwatch.analyzers.window import Window
from stallwatch.samples import Disks, Job, Jobs, Nics, Rank, Rdma
from stallwatch.samples.devices import Gpu, Gpus
from stallwatch.schema.resources import Amounts

HELD = ("ram", "hbm", "gpus")
"""The dimensions for which the peak counts. For the others the mean does."""
BUSY_SHARE = 0.5
"""A CPU or an accelerator counts as busy from this utilisation on."""


class WeightedMeans:
    """Accumulates time-weighted means by name. For the `HELD` dimensions it keeps the peak."""

    def __init__(self, parts: Iterable[tuple[float, Mapping[str, float]]] = ()) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._seconds: defaultdict[str, float] = defaultdict(float)
        for seconds, values in parts:
            self.add(seconds, values)

    def add(self, seconds: float, values: Mapping[str, float]) -> None:
        for name, value in values.items() if seconds else ():
            if name in HELD:
                self._sums[name], self._seconds[name] = max(value, self._sums[name]), 1.0
            else:
                self._sums[name] += seconds * value
                self._seconds[name] += seconds

    def values(self) -> dict[str, float]:
        return {name: round(total / self._seconds[name], 3) for name, total in self._sums.items()}


def traffic(window: Window) -> float | None:
    """Returns the node's network traffic in bytes a second, counting the busier direction of each port."""
    rdma, nics, rates = window.latest(Rdma), window.latest(Nics), list[float]()
    for sample, ports in ((rdma, rdma.ports if rdma else ()), (nics, nics.nics if nics else ())):
        if sample and sample.span_s:
            counted = (port for port in ports if port.sent_bytes is not None)
            rates += (max(port.sent_bytes or 0, port.received_bytes or 0) / sample.span_s for port in counted)
    return sum(rates) if rates else None


def _gpus_of(window: Window, ranks: Iterable[Rank]) -> list[Gpu]:
    latest, held = window.latest(Gpus), {address for rank in ranks for address in rank.accelerators}
    return [gpu for gpu in latest.gpus if gpu.address in held] if latest and held else []


def _traffic_share(sample: Jobs, job: Job) -> float:
    """Returns a job's share of the node's traffic.

    Traffic is not counted by job, so it is split as the accelerators are, or else as the CPU time is.
    """
    if gpus := sum(one.gpus for one in sample.jobs):
        return job.gpus / gpus
    return (job.running_s or 0.0) / (sum(one.running_s or 0.0 for one in sample.jobs) or 1.0)


def usage_of(window: Window, sample: Jobs, job: Job) -> Amounts:
    """Returns what a job used in one interval, by dimension. What is unknown is left out."""
    if not (span_s := sample.span_s):
        return {}
    cards, disks, moved = _gpus_of(window, job.ranks), window.at(Disks, sample.clock), traffic(window)
    in_kernel = {one.tid: one.ledger.kernel_s for one in job.threads if one.ledger and one.ledger.kernel_s is not None}
    read_bytes = job.io_bytes
    if disks and disks.traced:
        pids = set(job.pids)
        read_bytes = sum(one.size_bytes for disk in disks.disks for one in disk.issuers if one.pid in pids)
    usage = {
        "cpu": None if job.running_s is None else job.running_s / span_s,
        "ram": job.resident_bytes,
        "gpus": job.gpus,
        "sm": sum(g.sm_active or 0.0 for g in cards) if cards and None not in (g.sm_active for g in cards) else None,
        "hbm": sum(gpu.used_bytes or 0 for gpu in cards) or None,
        "net": None if moved is None else moved * _traffic_share(sample, job),
        "storage": None if read_bytes is None else read_bytes / span_s,
        "io_cpu": sum(in_kernel.values()) / span_s if in_kernel else None,
    }
    return {name: amount for name, amount in usage.items() if amount is not None}


def gpu_figures(window: Window, rank: Rank) -> dict[str, float]:
    """Returns the mean SM activity of a rank's accelerators, and their lowest clock under load."""
    cards, figures = _gpus_of(window, [rank]), {}
    if activities := [gpu.sm_active for gpu in cards if gpu.sm_active is not None]:
        figures["sm_active"] = sum(activities) / len(activities)
    if clocks := [gpu.sm_mhz for gpu in cards if gpu.sm_mhz and (gpu.utilisation or 0) >= BUSY_SHARE]:
        figures["sm_mhz"] = min(clocks)
    return figures
