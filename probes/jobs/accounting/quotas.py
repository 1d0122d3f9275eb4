"""Reads the CPU limits of a job's cgroups and their ancestors, and from `cpu.stat` how often each was reached."""

from collections.abc import Iterable

from stallwatch.probes.counters import Counters
from stallwatch.probes.host import Host
from stallwatch.probes.processes.cgroups import Cgroup, read_limit
from stallwatch.samples import Quota


class QuotaReader:
    """Reads each cgroup's quota once a tick, however many ranks are in it."""

    def __init__(self) -> None:
        self._counters: dict[Cgroup, Counters[str]] = {}
        self._read: dict[Cgroup, Quota | None] = {}

    def next_tick(self) -> None:
        self._counters = {cgroup: counters for cgroup, counters in self._counters.items() if self._read.get(cgroup)}
        self._read = {}

    def above(self, host: Host, cgroups: Iterable[Cgroup]) -> tuple[Quota, ...]:
        """Returns the quotas of these cgroups and of their ancestors."""
        levels = dict.fromkeys(level for cgroup in cgroups for level in cgroup.lineage())
        for level in levels.keys() - self._read.keys():
            self._read[level] = self._quota(host, level)
        return tuple(quota for level in levels if (quota := self._read[level]))

    def _quota(self, host: Host, cgroup: Cgroup) -> Quota | None:
        limit = read_limit(host, cgroup)
        # A tree may have the counters without the limit.
        totals = host.table(f"{cgroup.folder}/cpu.stat") if limit or not host.live else {}
        if not limit and not totals.get("nr_periods"):
            return None
        rises = self._counters.setdefault(cgroup, Counters()).advance(totals)
        throttled_ns = rises["throttled_usec"] * 1000 if "throttled_usec" in rises else rises.get("throttled_time")
        return Quota(
            cgroup=cgroup.path,
            limit_file=limit.file if limit else f"{cgroup.folder}/cpu.max",
            period_us=limit.period_us if limit else 0,
            cpus=limit.quota_us / limit.period_us if limit else None,
            periods=rises.get("nr_periods"),
            throttled_periods=rises.get("nr_throttled"),
            throttled_s=None if throttled_ns is None else throttled_ns / 1e9,
        )


def split_quota_waits(waits_s: dict[int, float], cpus: int, quotas: Iterable[Quota]) -> dict[int, float] | None:
    """Returns the part of each thread's wait for a CPU that a quota explains, or None while that is unknown.

    This is needed without BPF, since `/proc` counts a throttled thread as waiting for a CPU. A cgroup's throttled time
    is summed over the `cpus` that it ran on.
    """
    throttled = [quota.throttled_s for quota in quotas]
    if None in throttled:
        return None
    each_s = sum(filter(None, throttled)) / max(1, cpus)
    return {tid: min(wait_s, each_s) for tid, wait_s in waits_s.items()}
