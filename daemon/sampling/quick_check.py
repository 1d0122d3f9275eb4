"""Notices within a long tick that a job's timing has changed, for a small part of the cost of a tick.

It reads `/proc/uptime`, and the `schedstat` of the ranks' critical threads. Neither read takes a lock.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence

from stallwatch.probes.host import Host, KeptFile
from stallwatch.probes.pacing import spread
from stallwatch.samples import Job

MAX_THREADS = 16
# A rate has changed if it lies outside the range of so many earlier ones by more than its margin.
REMEMBERED_RATES = 15
IDLE_CPUS_MARGIN = 0.5


class QuickCheck:
    """Follows the node's idle time, and each rank's time on a CPU and in the queue for one."""

    def __init__(self, host: Host, min_loss_share: float) -> None:
        self._host, self._thread_margin = host, min_loss_share
        self._uptime = KeptFile(host, "/proc/uptime")
        self._files: dict[tuple[int, int], KeptFile] = {}
        self._totals: dict[Hashable, float] = {}
        self._rates: dict[Hashable, deque[float]] = {}
        self.read_at = -math.inf

    def shows_change(self, jobs: Sequence[Job], clock: float) -> bool:
        """Takes a reading, and returns whether a rate has left its recent range or a rank has ended."""
        threads = [(rank.pid, rank.tid) for job in jobs for rank in job.ranks]
        self._files = {
            (pid, tid): self._files.get((pid, tid)) or KeptFile(self._host, f"/proc/{pid}/task/{tid}/schedstat")
            for pid, tid in spread(threads, MAX_THREADS)
        }
        before, span_s = self._totals, clock - self.read_at
        self._totals, self.read_at = {}, clock
        rates, has_changed = {}, False
        for name, total_s, margin in self._read():
            self._totals[name] = total_s
            if name in before:
                rate = (total_s - before[name]) / span_s
                earlier = rates[name] = self._rates.get(name) or deque(maxlen=REMEMBERED_RATES)
                has_changed |= bool(earlier) and not min(earlier) - margin <= rate <= max(earlier) + margin
                earlier.append(rate)
        self._rates = rates
        return has_changed or any(
            (ids, "running") in before and (ids, "running") not in self._totals for ids in self._files
        )

    def forget(self) -> None:
        self._files, self._totals, self._rates = {}, {}, {}

    def _read(self) -> Iterator[tuple[Hashable, float, float]]:
        """Yields the name of each total, its seconds, and the margin for its rate."""
        for idle_s in (self._uptime.text() or "").split()[1:2]:
            yield "idle", float(idle_s), IDLE_CPUS_MARGIN
        for ids, file in self._files.items():
            for part, total_ns in zip(("running", "queued"), (file.text() or "").split(), strict=False):
                yield (ids, part), int(total_ns) / 1e9, self._thread_margin
