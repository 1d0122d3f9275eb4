"""Works on latency histograms as `block.bpf.c` counts them: eight buckets to each doubling of nanoseconds.

A histogram maps a bucket's index to its count. A bucket is at most an eighth as wide as its lower edge.
"""

from collections.abc import Mapping

STEPS = 8


def lower_edge_s(bucket: int) -> float:
    doubling, step = divmod(bucket, STEPS)
    return (1 << doubling) * (1 + step / STEPS) / 1e9


def quantile_s(histogram: Mapping[int, int], share: float) -> float | None:
    """Returns the latency that `share` of the requests stayed under, or None with no requests."""
    remaining = share * sum(histogram.values())
    for bucket, requests in sorted(histogram.items()):
        if requests and remaining <= requests:
            low = lower_edge_s(bucket)
            return low + (lower_edge_s(bucket + 1) - low) * remaining / requests
        remaining -= requests
    return None
