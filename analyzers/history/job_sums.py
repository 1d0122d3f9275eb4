"""Merges a job's signals from consecutive digests, one digest at a time, so that memory does not grow with time."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import astuple, replace

from stallwatch.analyzers.answer.ledgers import LEAST_DETAIL_SHARE, MAX_DETAILS, MAX_PAST_RANKS, with_cost
from stallwatch.analyzers.answer.requests import RequestSum, as_server, merge_readings
from stallwatch.analyzers.answer.steps import merge_steps
from stallwatch.analyzers.answer.usage import WeightedMeans
from stallwatch.config import PriceConfig
from stallwatch.schema.history import UsualRequests, VerdictSpan
from stallwatch.schema.requests import ServerSignal, StartSignal
from stallwatch.schema.signals import JobSignal, LedgerDetail, LedgerShares, RankSignal
from stallwatch.schema.steps import HotLine, PhaseShares, StepSignal

# A job that keeps starting processes has ever more past ranks. Beyond this many, the briefest half is forgotten.
MAX_RANKS = 16 * MAX_PAST_RANKS
READINGS_PER_BATCH = 1024


class _LedgerMean:
    """Takes the time-weighted mean of the ledgers of a job or a rank, and of their details."""

    def __init__(self) -> None:
        self._whole_s = 0.0
        self._parts_s: defaultdict[int, float] = defaultdict(float)
        """By the position of the field in `LedgerShares`. A part that was never measured is absent."""
        self._details_s: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._own: set[tuple[str, str]] = set()

    def add(self, seconds: float, signal: JobSignal | RankSignal) -> None:
        if signal.ledger and seconds:
            self._whole_s += seconds
            for index, share in enumerate(astuple(signal.ledger)):
                if share is not None:
                    self._parts_s[index] += seconds * share
        for detail in signal.details:
            key = detail.part, detail.name
            self._details_s[key] += seconds * detail.share
            if detail.own:
                self._own.add(key)

    def shares(self) -> LedgerShares | None:
        if not self._whole_s:
            return None
        means: dict[str, Any] = dict.fromkeys(names := LedgerShares.__struct_fields__)
        means |= {names[index]: round(part_s / self._whole_s, 3) for index, part_s in self._parts_s.items()}
        return LedgerShares(**means)

    def details(self) -> tuple[LedgerDetail, ...]:
        ranked = sorted(self._details_s.items(), key=lambda item: -item[1])[:MAX_DETAILS]
        shares = ((key, detail_s / (self._whole_s or 1.0)) for key, detail_s in ranked)
        return tuple(
            LedgerDetail(*key, round(share, 3), key in self._own)
            for key, share in shares
            if share >= LEAST_DETAIL_SHARE
        )


class _StepSum:
    """Sums the steps of a job or a rank."""

    def __init__(self) -> None:
        self._latest: StepSignal | None = None
        self._baseline_s: float | None = None
        self._count, self._span_s = 0, 0.0
        self._times: defaultdict[int, int] = defaultdict(int)
        self._phases_s = [0.0] * len(PhaseShares.__struct_fields__)
        self._lines_s: defaultdict[tuple[str, str], float] = defaultdict(float)

    def add(self, steps: StepSignal) -> None:
        span_s, times = steps.span_s, self._times
        self._latest, self._baseline_s = steps, steps.baseline_s or self._baseline_s
        self._count += steps.count
        self._span_s += span_s
        for bucket, count in steps.times.items():
            times[bucket] += count
        if steps.phases:
            for index, share in enumerate(astuple(steps.phases)):
                self._phases_s[index] += share * span_s
        for line in steps.lines:
            self._lines_s[line.phase, line.function] += line.share * span_s

    def signal(self) -> StepSignal | None:
        if not (self._latest and (span_s := self._span_s)):
            return self._latest
        sums = replace(
            self._latest,
            count=self._count,
            span_s=span_s,
            baseline_s=self._baseline_s,
            times=self._times,
            phases=PhaseShares(*(phase_s / span_s for phase_s in self._phases_s)),
            lines=tuple(HotLine(*key, line_s / span_s) for key, line_s in self._lines_s.items()),
        )
        return merge_steps([sums])  # it works out the rate and the percentiles, and rounds


class _RankSum:
    """Sums the signals of one rank."""

    def __init__(self, first: RankSignal) -> None:
        self.watched_s, self._latest = 0.0, first
        self._ledger, self._steps, self._gpu = _LedgerMean(), _StepSum(), WeightedMeans()

    def add(self, seconds: float, rank: RankSignal) -> None:
        self.watched_s, self._latest = self.watched_s + seconds, rank
        self._ledger.add(seconds, rank)
        if rank.steps:
            self._steps.add(rank.steps)
        if rank.sm_active is not None:
            self._gpu.add(seconds, {"sm_active": rank.sm_active})
        if rank.sm_mhz is not None:
            self._gpu.add(seconds, {"sm_mhz": rank.sm_mhz})

    def signal(self) -> RankSignal:
        ledger, details = self._ledger.shares(), self._ledger.details()
        return replace(self._latest, ledger=ledger, details=details, steps=self._steps.signal(), **self._gpu.values())


class _ServerSum:
    """Sums a server's requests and its own metrics."""

    def __init__(self) -> None:
        self._requests = RequestSum()
        self._usual: UsualRequests | None = None
        self._unknown: str | None = None
        self._is_server = False
        self._batches: list[ServerSignal | None] = []
        self._readings: list[ServerSignal] = []
        self._start: StartSignal | None = None

    def add(self, job: JobSignal) -> None:
        if job.is_server:
            self._is_server, self._unknown = True, job.requests_unknown
        if requests := job.requests:
            self._requests.add_signal(requests)
            if requests.baseline_p50_s:
                self._usual = UsualRequests(requests.baseline_p50_s, requests.baseline_p99_s, requests.baseline_per_s)
        if job.server:
            self._readings.append(job.server)
            if len(self._readings) == READINGS_PER_BATCH:
                self._batches.append(merge_readings(self._readings))
                self._readings.clear()
        self._start = job.start or self._start

    def fill(self, job: JobSignal) -> JobSignal:
        if not self._is_server:
            return job
        requests = None if self._unknown else self._requests.signal(self._usual)
        own = merge_readings([*self._batches, *self._readings])
        return as_server(replace(job, requests=requests, requests_unknown=self._unknown, server=own, start=self._start))


class JobSum:
    """Sums the signals of one job. Add them oldest first."""

    def __init__(self, first: JobSignal) -> None:
        self._latest = first
        """The latest that had ranks, if any had."""
        self._ledger, self._steps, self._usage = _LedgerMean(), _StepSum(), WeightedMeans()
        self._ranks: dict[int, _RankSum] = {}
        self._server: _ServerSum | None = None
        self._watched_s = self._gpu_hours = self._paced_s = self._productive_s = 0.0
        self._gpus = 0
        self._steps_unknown: str | None = None
        self._overlaps: dict[str, None] = {}
        self._named_s: dict[tuple[bool, str, str | None], float] = {}
        """For how long it had each name and user, with steps and without. The latest is last."""

    def add(self, job: JobSignal) -> None:
        seconds = job.watched_s
        self._latest = job if job.ranks or not self._latest.ranks else self._latest
        if job.ranks:
            named = bool(job.steps), job.name, job.user
            self._named_s[named] = self._named_s.pop(named, 0.0) + seconds
        self._watched_s += seconds
        self._gpu_hours += job.gpu_hours or (job.productive_gpu_hours or 0) + (job.lost_gpu_hours or 0)
        self._gpus = max(self._gpus, job.gpus)
        self._steps_unknown = job.steps_unknown or self._steps_unknown
        self._overlaps.update(dict.fromkeys(job.overlaps))
        self._ledger.add(seconds, job)
        self._usage.add(seconds, job.usage)
        if job.steps:
            self._steps.add(job.steps)
            if job.goodput is not None:
                self._paced_s += job.steps.span_s
                self._productive_s += job.steps.span_s * job.goodput
        if job.is_server or job.server or job.start:
            self._server = self._server or _ServerSum()
            self._server.add(job)
        if len(self._ranks) > MAX_RANKS + len(job.ranks):
            self._ranks = self._longest(MAX_RANKS // 2)
        for rank in job.ranks:
            if rank.pid not in self._ranks:
                self._ranks[rank.pid] = _RankSum(rank)
            self._ranks[rank.pid].add(seconds, rank)

    def _longest(self, most: int) -> dict[int, _RankSum]:
        """Returns the ranks that were watched for longest, in the order in which they appeared."""
        longest = set(sorted(self._ranks, key=lambda pid: -self._ranks[pid].watched_s)[:most])
        return {pid: rank for pid, rank in self._ranks.items() if pid in longest}

    def signal(self, spans: Sequence[VerdictSpan], price: PriceConfig) -> JobSignal:
        """Returns the job over the whole period. `spans` are those of the verdicts that cost it time."""
        steps = self._steps.signal()
        # As a job starts and ends, it goes by the name of its launcher, or of a loader that outlives its rank.
        last = False, self._latest.name, self._latest.user
        _, name, user = max(reversed(self._named_s), key=lambda named: (named[0], self._named_s[named]), default=last)
        whole = replace(
            self._latest,
            name=name,
            user=user,
            ledger=self._ledger.shares(),
            details=self._ledger.details(),
            ranks=tuple(rank.signal() for rank in self._longest(MAX_PAST_RANKS).values()),
            usage=self._usage.values(),
            watched_s=round(self._watched_s, 1),
            gpus=self._gpus,
            steps=steps,
            steps_unknown=None if steps and steps.phases else self._steps_unknown,
            goodput=round(self._productive_s / self._paced_s, 3) if self._paced_s else None,
            overlaps=tuple(self._overlaps),
        )
        lost_s, lost_gpu_s = sum(one.lost_s for one in spans), sum(one.lost_gpu_s for one in spans)
        whole = self._server.fill(whole) if self._server else whole
        return with_cost(whole, self._gpu_hours, lost_s, lost_gpu_s, price)
