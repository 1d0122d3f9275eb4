"""Tells how far a percentile of some requests' latency can be trusted."""

import math

from stallwatch.schema.requests import RequestSignal
from stallwatch.util.step_times import quantile_s

DEVIATIONS = 3.0
# By the name of a percentile: its share, and the fewest requests from which it is compared.
PERCENTILES = {"p50_s": (0.5, 20), "p99_s": (0.99, 300)}


def bounds_s(requests: RequestSignal, name: str) -> tuple[float, float] | None:
    """Returns the range in which a percentile lies, but for rare chance. None if there are too few requests."""
    (share, fewest), count = PERCENTILES[name], sum(requests.times.values())
    if count < fewest:
        return None
    error = DEVIATIONS * math.sqrt(share * (1 - share) / count)
    low_s, high_s = (quantile_s(requests.times, one) for one in (share - error, min(1.0, share + error)))
    return (low_s, high_s) if low_s and high_s else None
