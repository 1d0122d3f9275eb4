"""Learns each disk's baseline read latency under each kind of load."""

import math

from stallwatch.samples import Transfers

MIN_REQUESTS = 1000
MIN_REQUESTS_ALONE = 100


def _size_class(size_bytes: int) -> int:
    return size_bytes.bit_length() // 2


class LatencyBaseline:
    """Keeps the geometric mean of one disk's read latency, by request size, queue depth and share of writes.

    The mean is over requests. A disk that turns slow completes few, so its baseline is slow to follow.
    """

    def __init__(self) -> None:
        self._loads: dict[tuple[int, int, bool], tuple[int, float]] = {}

    def learn(self, reads: Transfers, writes: Transfers, span_s: float | None) -> float | None:
        """Adds a tick's reads, and returns their baseline from before. It is None while too few were seen."""
        if not span_s or not reads.requests or reads.latency_s <= 0:
            return None
        depth = (reads.latency_s + writes.latency_s) / span_s
        load = (
            _size_class(reads.size_bytes // reads.requests),
            round(math.log(max(1.0, depth), 3)),
            writes.size_bytes > reads.size_bytes,
        )
        requests, log_sum = self._loads.get(load, (0, 0.0))
        mean_s = reads.latency_s / reads.requests
        self._loads[load] = (requests + reads.requests, log_sum + reads.requests * math.log(mean_s))
        return math.exp(log_sum / requests) if requests >= MIN_REQUESTS else None

    def alone_s(self, size_bytes: int) -> float | None:
        """Returns the baseline latency of a read of this size with no queue, if enough were seen."""
        requests, log_sum = self._loads.get((_size_class(size_bytes), 0, False), (0, 0.0))
        return math.exp(log_sum / requests) if requests >= MIN_REQUESTS_ALONE else None
