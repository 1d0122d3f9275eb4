"""Renders the metrics page from the counters and the latest state."""

import time
from collections import Counter
from collections.abc import Collection, Iterator

from prometheus_client import generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from stallwatch.analyzers.answer.headroom import headroom_of
from stallwatch.analyzers.answer.signals import clock_signal
from stallwatch.analyzers.engine.engine import Engine
from stallwatch.analyzers.engine.repeats import overlaps_among, without_repeats
from stallwatch.analyzers.history.playback import coverage_of
from stallwatch.daemon.metrics.catalogue import METRICS, PREFIX, Value
from stallwatch.daemon.metrics.totals import MAX_DEVICES, Totals, bool_label
from stallwatch.daemon.sampling.probe_runner import ProbeRunner
from stallwatch.samples import Clocks, CpuLoad, Jobs
from stallwatch.samples.devices import Gpus
from stallwatch.schema.status import Status
from stallwatch.text import printable

_OF_GPUS = {
    "gpu_utilisation_ratio": ("utilisation", 1),
    "gpu_sm_active_ratio": ("sm_active", 1),
    "gpu_tensor_active_ratio": ("tensor_active", 1),
    "gpu_memory_used_bytes": ("used_bytes", 1),
    "gpu_memory_bytes": ("memory_bytes", 1),
    "gpu_sm_hertz": ("sm_mhz", 1e6),
    "gpu_temperature_celsius": ("temperature_c", 1),
    "gpu_power_watts": ("power_w", 1),
}


def node_values(engine: Engine) -> Iterator[Value]:
    """Yields the gauges of the node: verdicts, coverage, jobs, clocks, GPUs and headroom."""
    window, verdicts = engine.window, without_repeats(engine.open_verdicts())
    yield ("last_tick_timestamp_seconds",), engine.time or None
    yield from Counter(
        ("verdicts_open", v.case, v.kind, v.owner, bool_label(v.drain), bool_label(v.silenced)) for v in verdicts
    ).items()
    for case, outcome in engine.outcomes.items():
        coverage = coverage_of(outcome)
        yield ("case_state", case, "checked" if coverage.explained_by else coverage.state), 1
    if jobs := window.latest(Jobs):
        yield ("jobs",), len(jobs.jobs) - len(overlaps_among(jobs.jobs))
    if (clocks := clock_signal(window.latest(Clocks), window.latest(CpuLoad))) and clocks.busy_mhz:
        yield ("busy_cpu_hertz",), 1e6 * clocks.busy_mhz
    for gpu in cards.gpus[:MAX_DEVICES] if (cards := window.latest(Gpus)) else ():
        for name, (field, scale) in _OF_GPUS.items():
            yield (name, gpu.address), None if (value := getattr(gpu, field)) is None else scale * value
    for dimension, headroom in headroom_of(window, verdicts).items():
        yield ("headroom_ratio", dimension), headroom.free / headroom.capacity if headroom.capacity else None


def daemon_values(status: Status, runners: Collection[ProbeRunner]) -> Iterator[Value]:
    """Yields the metrics of the daemon itself and of its probes."""
    yield ("build_info", status.version), 1
    yield ("process_cpu_seconds_total",), time.process_time()
    yield ("resident_memory_bytes",), status.rss_bytes
    yield ("store_failing",), bool(status.store_error) if status.store else None
    yield ("shedding",), bool(status.shedding)
    for runner, probe in zip(runners, status.probes, strict=True):
        yield ("probe_state", probe.name, "paused" if runner.paused else probe.state), 1
        if probe.cpu_share is not None:
            yield ("probe_cpu_seconds_total", probe.name), runner.cpu_s
            yield ("probe_dropped_total", probe.name), probe.dropped


class _Scrape(Collector):
    def __init__(self, totals: Totals, values: Collection[Value]) -> None:
        self._totals, self._values = totals, values

    def collect(self) -> Iterator[Metric]:
        plain: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for (name, *labels), value in (*self._totals.counters.items(), *self._values):
            if value is not None:
                if name not in plain:
                    kind = CounterMetricFamily if METRICS[name].kind == "counter" else GaugeMetricFamily
                    plain[name] = kind(PREFIX + name, METRICS[name].help, labels=METRICS[name].labels)
                plain[name].add_metric(list(map(printable, labels)), round(value, 6))
        yield from plain.values()
        histograms: dict[str, HistogramMetricFamily] = {}
        for (name, *labels), buckets in self._totals.histograms():
            if name not in histograms:
                histograms[name] = HistogramMetricFamily(PREFIX + name, METRICS[name].help, labels=METRICS[name].labels)
            histograms[name].add_metric(labels, *buckets)
        yield from histograms.values()


def exposition(totals: Totals, values: Collection[Value]) -> bytes:
    return generate_latest(_Scrape(totals, values))
