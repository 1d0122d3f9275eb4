"""Extracts the figures of each server that a timeline draws. A percentile is taken of a whole step's requests."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from stallwatch.analyzers.answer.requests import RequestSum
from stallwatch.samples.requests import Requests
from stallwatch.schema.history import Tick

P50_MS, P99_MS, USUAL_P99_MS = "request_p50_ms", "request_p99_ms", "request_baseline_p99_ms"
PER_S, IN_FLIGHT = "requests_per_s", "requests_in_flight"


def request_figures(ticks: Sequence[Tick]) -> Iterator[tuple[str, str, float]]:
    """Yields the name, the job and the value of each figure of these ticks, taken together."""
    totals: defaultdict[str, RequestSum] = defaultdict(RequestSum)
    for sample in (sample for tick in ticks for sample in tick.frame.samples if isinstance(sample, Requests)):
        for server in sample.jobs if sample.span_s else ():
            totals[server.id].add(server, sample.span_s or 0.0)
    for job, total in totals.items():
        if requests := total.signal(ticks[-1].baselines.get(job)):
            yield PER_S, job, requests.arrived_per_s
            yield IN_FLIGHT, job, requests.mean_in_flight
            times = {P50_MS: requests.p50_s, P99_MS: requests.p99_s, USUAL_P99_MS: requests.baseline_p99_s}
            yield from ((name, job, 1000 * seconds) for name, seconds in times.items() if seconds)
