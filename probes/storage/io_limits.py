"""Reads the I/O limits of the cgroups above each job and their use, and gives `IoLimits` samples.

Under cgroup v2 it reads `io.max`, `io.stat`, `io.cost.qos` and `io.latency`, and under v1 `blkio.throttle.*`.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple, get_args

from stallwatch.probes.counters import Counters
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context, Probe
from stallwatch.probes.processes.cgroups import Cgroup, Hierarchies
from stallwatch.samples import IoLimit, IoLimits, IoUnit, Job, Jobs

# Limits are read this often, but on every tick for a job with this share of disk waits or this many bytes of I/O.
RULES_EVERY_READS = 5
WAITING_SHARE = 0.05
WAITING_BYTES = 1 << 16
MAX_SIBLINGS = 64
_V1_FILES: dict[IoUnit, str] = {"riops": "read_iops", "wiops": "write_iops", "rbps": "read_bps", "wbps": "write_bps"}
_V2_COUNTS = {"rios": "riops", "wios": "wiops", "rbytes": "rbps", "wbytes": "wbps"}
_DEVICE_NUMBER = r"^(\d+:\d+)[ \t]+"


class _Rule(NamedTuple):
    """Holds one cgroup's limit on one device, in one unit."""

    cgroup: Cgroup
    file: str
    number: str
    unit: IoUnit
    per_s: int
    device: str


def _rules(host: Host, cgroup: Cgroup) -> Iterator[_Rule]:
    def rule(file: str, number: str, unit: IoUnit, per_s: str) -> _Rule:
        name = os.path.basename(host.link(f"/sys/dev/block/{number}") or "") or f"device {number}"
        return _Rule(cgroup, file, number, unit, int(per_s), name)

    if (text := host.text(file := f"{cgroup.folder}/io.max")) is not None:
        for number, rest in re.findall(_DEVICE_NUMBER + "(.*)", text, re.MULTILINE):
            values = dict(re.findall(r"(\w+)=([1-9]\d{0,19})", rest))
            yield from (rule(file, number, unit, values[unit]) for unit in get_args(IoUnit) if unit in values)
        return
    for unit, name in _V1_FILES.items():
        text = host.text(file := f"{cgroup.folder}/blkio.throttle.{name}_device") or ""
        for number, per_s in re.findall(_DEVICE_NUMBER + r"([1-9]\d{0,19})", text, re.MULTILINE):
            yield rule(file, number, unit, per_s)


def _usage(host: Host, cgroup: Cgroup) -> dict[tuple[str, str], int]:
    """Returns the cgroup's totals by device number and unit."""
    if (text := host.text(f"{cgroup.folder}/io.stat")) is not None:
        return {
            (number, _V2_COUNTS[name]): int(total)
            for number, rest in re.findall(_DEVICE_NUMBER + "(.*)", text, re.MULTILINE)
            for name, total in re.findall(r"\b([rw](?:ios|bytes))=(\d{1,20})", rest)
        }
    totals = {}
    for file, unit in (("io_serviced", "iops"), ("io_service_bytes", "bps")):
        text = host.text(f"{cgroup.folder}/blkio.throttle.{file}") or ""
        for number, side, total in re.findall(_DEVICE_NUMBER + r"(Read|Write)[ \t]+(\d{1,20})", text, re.MULTILINE):
            totals[number, side[0].lower() + unit] = int(total)
    return totals


def _does_io(job: Job) -> bool:
    ledgers = (one.ledger for one in job.threads if one.ledger)
    waits_for_disk = ((one.disk_s or 0) >= WAITING_SHARE * one.wall_s for one in ledgers)
    return (job.io_bytes or 0) >= WAITING_BYTES or any(waits_for_disk)


def _is_weighted(host: Host, cgroup: Cgroup) -> bool:
    """Returns whether io.cost is on, or a sibling cgroup has a latency target for which the others are throttled."""
    if "enable=1" in (host.text(f"{cgroup.folder}/io.cost.qos") or ""):
        return True
    above = os.path.dirname(cgroup.folder)
    siblings = host.folders(above)[:MAX_SIBLINGS] if host.exists(f"{cgroup.folder}/io.latency") else ()
    return any(re.search(r"target=\d", host.text(f"{above}/{name}/io.latency") or "") for name in siblings)


class IoLimitsProbe(Probe):
    """Reports each I/O limit that applies to a job, and how much of it was used."""

    name = "io-limits"
    yields = IoLimits
    needs = (Jobs,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._hierarchies = Hierarchies(self.host)
        self._rules: dict[str, list[_Rule] | None] = {}
        self._cgroups: dict[str, list[Cgroup]] = {}
        self._used: Counters[tuple[Cgroup, str, str]] = Counters()
        self._reads = 0

    def read(self, span_s: float | None) -> IoLimits:
        host, due = self.host, self._reads % RULES_EVERY_READS == 0 or not self.host.live
        self._reads += 1
        jobs = [job for job in self.jobs if job.ranks]
        self._cgroups = {job.id: (not due and self._cgroups.get(job.id)) or self._cgroups_of(job) for job in jobs}
        self._rules = {
            job.id: self._read_rules(job)
            if due or _does_io(job) or self._rules.get(job.id) is None
            else self._rules[job.id]
            for job in jobs
        }
        cgroups = {rule.cgroup for rules in self._rules.values() for rule in rules or ()}
        rises = self._used.advance({(one, *key): n for one in cgroups for key, n in _usage(host, one).items()})
        limits = tuple(
            IoLimit(
                job=job,
                cgroup=rule.cgroup.path,
                limit_file=rule.file,
                device=rule.device,
                number=rule.number,
                unit=rule.unit,
                per_s=rule.per_s,
                used=rises.get((rule.cgroup, rule.number, rule.unit)),
                requests=rises.get((rule.cgroup, rule.number, f"{rule.unit[0]}iops")),
            )
            for job, rules in self._rules.items()
            for rule in rules or ()
        )
        waiting = {cgroup for job in jobs if _does_io(job) for cgroup in self._cgroups[job.id]}
        return IoLimits(
            limits=limits,
            unreadable_jobs=tuple(job for job, rules in self._rules.items() if rules is None),
            weighted=any(_is_weighted(host, cgroup) for cgroup in waiting),
        )

    def _cgroups_of(self, job: Job) -> list[Cgroup]:
        """Returns the cgroups whose limits apply to the job. Under cgroup v1, those of its ancestors do not."""
        host, pids = self.host, sorted({one.pid for one in job.threads})
        own = dict.fromkeys(filter(None, (self._hierarchies.of_process(host, pid, "blkio") for pid in pids)))
        levels = dict.fromkeys(level for cgroup in own for level in cgroup.lineage())
        return [one for one in levels if one in own or not host.exists(f"{one.folder}/blkio.throttle.io_serviced")]

    def _read_rules(self, job: Job) -> list[_Rule] | None:
        """Returns the job's limits, or None if its cgroups cannot be found."""
        cgroups = self._cgroups[job.id]
        return [rule for cgroup in cgroups for rule in _rules(self.host, cgroup)] if cgroups else None
