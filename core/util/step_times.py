"""Works on histograms of step times. Each bucket is 1% wider than the one before it, so a quantile is within 0.5%.

A histogram maps a bucket's index to its count. Bucket 0 is around one second.
"""

import math
from collections.abc import Mapping

GROWTH = 1.01
SHORTEST_S = 1e-6


def bucket_of(seconds: float) -> int:
    return round(math.log(max(seconds, SHORTEST_S), GROWTH))


def seconds_of(bucket: int) -> float:
    """Returns the time in the middle of a bucket."""
    return GROWTH ** min(bucket, 2000)  # an index that was read from a file may be anything


def quantile_s(times: Mapping[int, int], share: float) -> float | None:
    """Returns the time that `share` of the steps stayed under, or None with no steps."""
    total, passed = sum(times.values()), 0
    buckets = sorted(bucket for bucket, count in times.items() if count > 0)
    for bucket, following in zip(buckets, buckets[1:] + buckets[-1:], strict=True):
        passed += times[bucket]
        if passed >= share * total:
            return (seconds_of(bucket) + seconds_of(following if passed == share * total else bucket)) / 2
    return None
