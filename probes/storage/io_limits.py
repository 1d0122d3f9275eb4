"""The I/O limits above each job, and how much of them is used."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple, get_args

from stallwatch.probes.counters import Counters
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context, Probe
from stallwatch.probes.processes.cgroups import Cgroup, Hierarchies
from stallwatch.samples import IoLimit, IoLimits, IoUnit, Job, Jobs

# Limits are looked for this often, and on every tick for a job that waits for a disk for this share of its time.
LOOK_EVERY_READS = 5
WAITING_SHARE = 0.05
WAITING_BYTES = 1 << 16
MAX_SIBLINGS = 64
_V1_FILES: dict[IoUnit, str] = {"riops": "read_iops", "wiops": "write_iops", "rbps": "read_bps", "wbps": "write_bps"}
_V2_COUNTS = {"rios": "riops", "wios": "wiops", "rbytes": "rbps", "wbytes": "wbps"}
_NUMBER = r"^(\d+:\d+)[ \t]+"


class _Rule(NamedTuple):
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
        for number, rest in re.findall(_NUMBER + "(.*)", text, re.MULTILINE):
            values = dict(re.findall(r"(\w+)=([1-9]\d{0,19})", rest))
            yield from (rule(file, number, unit, values[unit]) for unit in get_args(IoUnit) if unit in values)
        return
    for unit, name in _V1_FILES.items():
        text = host.text(file := f"{cgroup.folder}/blkio.throttle.{name}_device") or ""
        for number, per_s in re.findall(_NUMBER + r"([1-9]\d{0,19})", text, re.MULTILINE):
            yield rule(file, number, unit, per_s)


def _usage(host: Host, cgroup: Cgroup) -> dict[tuple[str, str], int]:
    """Totals by device and unit."""
    if (text := host.text(f"{cgroup.folder}/io.stat")) is not None:
        return {
            (number, _V2_COUNTS[name]): int(total)
            for number, rest in re.findall(_NUMBER + "(.*)", text, re.MULTILINE)
            for name, total in re.findall(r"\b([rw](?:ios|bytes))=(\d{1,20})", rest)
        }
    return {
        (number, side[0].lower() + unit): int(total)
        for file, unit in (("io_serviced", "iops"), ("io_service_bytes", "bps"))
        for number, side, total in re.findall(
            _NUMBER + r"(Read|Write)[ \t]+(\d{1,20})",
            host.text(f"{cgroup.folder}/blkio.throttle.{file}") or "",
            re.MULTILINE,
        )
    }


def _waits(job: Job) -> bool:
    ledgers = (one.ledger for one in job.threads if one.ledger)
    return (job.io_bytes or 0) >= WAITING_BYTES or any(
        (one.disk_s or 0) >= WAITING_SHARE * one.wall_s for one in ledgers
    )


def _is_weighted(host: Host, cgroup: Cgroup) -> bool:
    """Whether io.cost is on, or a cgroup beside this one has a latency target, for which the others are held back."""
    if "enable=1" in (host.text(f"{cgroup.folder}/io.cost.qos") or ""):
        return True
    above = os.path.dirname(cgroup.folder)
    siblings = host.folders(above)[:MAX_SIBLINGS] if host.exists(f"{cgroup.folder}/io.latency") else ()
    return any(re.search(r"target=\d", host.text(f"{above}/{name}/io.latency") or "") for name in siblings)


class IoLimitsProbe(Probe):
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
        host, due = self.host, self._reads % LOOK_EVERY_READS == 0 or not self.host.live
        self._reads += 1
        self._cgroups = {
            job.id: (not due and self._cgroups.get(job.id)) or self._above(job) for job in self.jobs if job.ranks
        }
        self._rules = {
            job.id: self._look(job) if due or _waits(job) or self._rules.get(job.id) is None else self._rules[job.id]
            for job in self.jobs
            if job.ranks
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
        waiting = {cgroup for job in self.jobs if job.ranks and _waits(job) for cgroup in self._cgroups[job.id]}
        return IoLimits(
            limits=limits,
            unreadable_jobs=tuple(job for job, rules in self._rules.items() if rules is None),
            weighted=any(_is_weighted(host, cgroup) for cgroup in waiting),
        )

    def _above(self, job: Job) -> list[Cgroup]:
        """Under version 1, a limit holds only for the processes of that very cgroup."""
        host, pids = self.host, sorted({one.pid for one in job.threads})
        own = dict.fromkeys(filter(None, (self._hierarchies.of_process(host, pid, "blkio") for pid in pids)))
        levels = dict.fromkeys(level for cgroup in own for level in cgroup.lineage())
        return [one for one in levels if one in own or not host.exists(f"{one.folder}/blkio.throttle.io_serviced")]

    def _look(self, job: Job) -> list[_Rule] | None:
        cgroups = self._cgroups[job.id]
        return [rule for cgroup in cgroups for rule in _rules(self.host, cgroup)] if cgroups else None
