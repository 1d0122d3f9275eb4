"""Adds each tick to the counters. A series exists only once its source has been read."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial

from stallwatch.analyzers.answer.ledger_parts import rank_seconds
from stallwatch.analyzers.engine.engine import Engine
from stallwatch.analyzers.engine.repeats import DistinctCharges, overlaps_among
from stallwatch.daemon.metrics.catalogue import Buckets, Series, Value
from stallwatch.daemon.metrics.requests import RequestMetrics
from stallwatch.daemon.metrics.steps import StepMetrics
from stallwatch.samples import CpuLoad, Disk, Disks, Frame, Jobs, Nic, Nics, Pressure, Rdma, RdmaPort, Steps
from stallwatch.samples.requests import Requests
from stallwatch.util.histogram import STEPS

MAX_DEVICES = 32
OTHER = "other"
_LOST = ("lost_seconds_total", "lost_gpu_seconds_total")
# As powers of two in nanoseconds, so that the kernel's buckets never straddle one: 33 µs to 4.3 s.
DOUBLINGS = (*range(15, 28), 28, 30, 32)


def bool_label(flag: object) -> str:
    return "true" if flag else "false"


class Totals:
    """Holds the counters and histograms, which add up over all ticks."""

    def __init__(self, engine: Engine) -> None:
        self.counters: defaultdict[Series, float] = defaultdict(float)
        self.latencies: defaultdict[Series, Counter[int]] = defaultdict(Counter)
        """Requests by the doubling that their latency lies in."""
        self.latency_sums: defaultdict[Series, float] = defaultdict(float)
        self._names: defaultdict[str, set[str]] = defaultdict(set)
        self._distinct = DistinctCharges()
        self.steps = StepMetrics(partial(self._bounded, "gpu"))
        self.requests = RequestMetrics()
        self._start_at_zero(engine)

    def note(self, engine: Engine, frame: Frame) -> None:
        self._of_verdicts(engine)
        for sample in frame.samples:
            if not (span_s := sample.span_s):
                continue
            if isinstance(sample, Jobs):
                self._of_jobs(engine, sample, span_s)
            elif isinstance(sample, Steps):
                self._add(self.steps.finished(sample))
            elif isinstance(sample, Requests):
                self.requests.add(engine.window, sample)
            elif isinstance(sample, CpuLoad):
                self._of_cpus(sample, span_s)
            elif isinstance(sample, Pressure):
                for resource, share in sample.some.items():
                    self.counters["pressure_seconds_total", resource] += share * span_s
            elif isinstance(sample, Disks):
                self._of_disks(sample.disks)
            elif isinstance(sample, Rdma | Nics):
                self._of_ports(sample.ports if isinstance(sample, Rdma) else sample.nics)

    def job_values(self, engine: Engine) -> list[Value]:
        """Returns the values of the jobs' steps and requests that are not among the counters."""
        return [*self.steps.gauges(engine.window), *self.requests.values(engine)]

    def histograms(self) -> Iterator[tuple[Series, Buckets]]:
        for series, counts in self.latencies.items():
            below = [(str(2**edge / 1e9), sum(n for at, n in counts.items() if at < edge)) for edge in DOUBLINGS]
            yield series, ([*below, ("+Inf", counts.total())], self.latency_sums[series])
        yield from self.requests.histograms()

    def _add(self, rises: Iterable[tuple[Series, float]]) -> None:
        for series, rise in rises:
            self.counters[series] += rise

    def _bounded(self, kind: str, name: str) -> str:
        """Returns a device's label, or `other` beyond `MAX_DEVICES`. Devices come and go, but a counter stays."""
        if len(known := self._names[kind]) < MAX_DEVICES:
            known.add(name)
        return name if name in known else OTHER

    def _start_at_zero(self, engine: Engine) -> None:
        """Makes the counters of each case that can be checked, since a rise from nothing would not count in a rate."""
        for case in (case for case, outcome in engine.outcomes.items() if isinstance(outcome, list)):
            for name in _LOST:
                self.counters.setdefault((name, case, "false"), 0.0)

    def _of_verdicts(self, engine: Engine) -> None:
        self._start_at_zero(engine)
        for charge, verdict in self._distinct.of(engine.charges.latest, engine.verdicts()):
            for name, seconds in zip(_LOST, (charge.lost_s, charge.lost_s * charge.gpus), strict=True):
                self.counters[name, verdict.case, bool_label(verdict.silenced)] += seconds

    def _of_jobs(self, engine: Engine, sample: Jobs, span_s: float) -> None:
        overlaps = overlaps_among(sample.jobs)
        jobs = [job for job in sample.jobs if job.ranks and job.id not in overlaps]
        self.counters["job_seconds_total",] += span_s * len(jobs)
        self.counters["job_gpu_seconds_total",] += span_s * sum(job.gpus for job in jobs)
        self._add(self.steps.add(engine.window, sample, jobs, engine.charges.latest))
        for rank in (rank for job in jobs for rank in job.ranks):
            for part, seconds in rank_seconds(engine.window, sample, rank).items():
                self.counters["rank_seconds_total", part] += seconds

    def _of_cpus(self, load: CpuLoad, span_s: float) -> None:
        cores = {"system": sum(load.system), "irq": sum(load.irq), "steal": sum(load.steal)}
        cores |= {"user": sum(load.busy) - sum(cores.values()), "idle": len(load.cpus) - sum(load.busy)}
        for mode, number in cores.items():
            self.counters["cpu_seconds_total", mode] += max(0.0, number) * span_s

    def _of_disks(self, disks: Iterable[Disk]) -> None:
        for disk in disks:
            device = self._bounded("disk", disk.name)
            for operation, moved in (("read", disk.reads), ("write", disk.writes)):
                self.counters["disk_requests_total", device, operation] += moved.requests
                self.counters["disk_bytes_total", device, operation] += moved.size_bytes
                self.counters["disk_wait_seconds_total", device, operation] += moved.latency_s
                if moved.histogram:
                    series = ("disk_request_duration_seconds", disk.kind, operation)
                    self.latency_sums[series] += moved.latency_s
                    for bucket, requests in moved.histogram.items():
                        self.latencies[series][bucket // STEPS] += requests

    def _of_ports(self, ports: Iterable[RdmaPort | Nic]) -> None:
        for port in ports:
            name = self._bounded(type(port).__name__, port.name)
            for direction, size_bytes in (("sent", port.sent_bytes), ("received", port.received_bytes)):
                if size_bytes is not None:
                    self.counters["port_bytes_total", name, direction] += size_bytes
            if (events := port.events if isinstance(port, RdmaPort) else port.pauses) is not None:
                self.counters["port_events_total", name] += sum(events.values())
