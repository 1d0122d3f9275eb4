"""Estimates how long a GPU works for each launch, from when its rank launched, paused and blocked.

Slack alone does not tell whether a delay is hidden. A loop that reads its loss and then loads a batch has plenty, and
loses all of the delay. So the rank's own time is replayed against a queue, to find the work that makes it block for as
long as it did.
"""

from collections.abc import Sequence

from stallwatch.probes.queues.timeline import Stretch

# A stream holds about so many pending operations, and then a launch blocks.
QUEUE_DEPTH = 1024
# With less slack than this, a rank is not known to have been ahead of its GPU.
MIN_SLACK = 0.05
_BISECTIONS = 10


def _blocked_s(stretches: Sequence[Stretch], work_s: float) -> float:
    """Returns how long the rank would block if each launch gave the GPU `work_s` to do.

    The burst is played twice, so that the second time begins with the queue as the first has left it.
    """
    queued_s = capacity_s = QUEUE_DEPTH * work_s
    for _ in range(2):
        blocked_s = 0.0
        for one in stretches:
            queued_s = max(0.0, queued_s + one.launches * work_s - one.launching_s)
            blocked_s += max(0.0, queued_s - capacity_s)
            queued_s = max(0.0, min(queued_s, capacity_s) - one.pause_s)
            if one.drains:
                blocked_s, queued_s = blocked_s + queued_s, 0.0
    return blocked_s


class WorkEstimate:
    """Follows one rank's GPU time for each launch. It can be measured only while the rank has slack."""

    def __init__(self) -> None:
        self._work_s: float | None = None

    def idle_share(self, stretches: Sequence[Stretch]) -> float | None:
        """Returns the share of a burst in which the GPU had nothing to do, or None if the rank has never had slack."""
        span_s, launches = sum(one.span_s for one in stretches), sum(one.launches for one in stretches)
        blocked_s = sum(one.blocked_s for one in stretches)
        low_s, high_s = 0.0, span_s / launches
        for _ in range(_BISECTIONS):
            middle_s = (low_s + high_s) / 2
            low_s, high_s = (low_s, middle_s) if _blocked_s(stretches, middle_s) > blocked_s else (middle_s, high_s)
        if blocked_s >= MIN_SLACK * span_s:
            self._work_s = high_s
        if self._work_s is None:
            return None
        busy_s = launches * min(self._work_s, high_s) + sum(one.copying_s for one in stretches)
        return max(0.0, 1 - busy_s / span_s)
