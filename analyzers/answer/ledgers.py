"""Sums the critical threads' ledgers over a period, for the public signals."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from stallwatch.analyzers.answer.ledger_parts import MAX_NAMES, Part, measured_states, split_with_loaders
from stallwatch.analyzers.answer.steps import StepTotals
from stallwatch.analyzers.answer.usage import WeightedMeans, gpu_figures, usage_of
from stallwatch.analyzers.engine.charges import Charge
from stallwatch.analyzers.engine.repeats import overlaps_among
from stallwatch.analyzers.gpu_idle import most_idle_share
from stallwatch.analyzers.pauses.ranks import pause_signal
from stallwatch.analyzers.window import Window
from stallwatch.config import PriceConfig
from stallwatch.samples import Job, Jobs, Placement, Rank, Steps
from stallwatch.schema.signals import JobSignal, LedgerDetail, LedgerShares, RankSignal

MAX_DETAILS = 12
LEAST_DETAIL_SHARE = 0.005
MAX_JOBS = 32
MAX_PAST_RANKS = 64
_STATES = ("running", "cpu_wait", "quota", "disk", "memory", "network", "accelerator", "thread", "asleep")


class _LedgerSum:
    """Sums the ledgers of one rank, or of all ranks of a job."""

    def __init__(self) -> None:
        self.wall_s = 0.0
        self.parts: defaultdict[Part, float] = defaultdict(float)
        self.known: set[str] = set()
        self.means = WeightedMeans()
        """A job's usage, or the figures of a rank's accelerators."""

    def add(self, wall_s: float, parts: Iterable[tuple[Part, float]], known: Iterable[str]) -> None:
        self.wall_s += wall_s
        self.known.update(known)
        sums = self.parts
        for part, seconds in parts:
            sums[part if len(sums) < MAX_NAMES or part in sums else (part[0], "", True)] += seconds

    def shares(self) -> LedgerShares | None:
        if not self.wall_s:
            return None
        totals: defaultdict[str, float] = defaultdict(float)
        for (part, _, _), seconds in self.parts.items():
            totals[part] += seconds / self.wall_s
        seen: dict[str, Any] = {
            state: round(totals[state], 3) if totals[state] > 0 or state in self.known else None for state in _STATES
        }
        seen |= {state: seen[state] or 0.0 for state in ("running", "cpu_wait", "quota")}
        return LedgerShares(**seen, other=round(max(0.0, 1 - sum(filter(None, seen.values()))), 3))

    def details(self) -> tuple[LedgerDetail, ...]:
        named = Counter({part: round(1000 * s / self.wall_s) for part, s in self.parts.items() if part[1]})
        rows = ((part, thousandths / 1000) for part, thousandths in named.most_common(MAX_DETAILS))
        return tuple(
            LedgerDetail(part, name, share, own) for (part, name, own), share in rows if share >= LEAST_DETAIL_SHARE
        )


@dataclass
class _Totals:
    """Holds a job's time in the period, and how much of that it lost."""

    first_clock: float
    gpus: int = 0
    watched_s: float = 0.0
    gpu_s: float = 0.0
    lost_s: float = 0.0
    lost_gpu_s: float = 0.0
    overlaps: tuple[str, ...] = ()
    steps: StepTotals = field(default_factory=StepTotals)


def with_cost(job: JobSignal, gpu_hours: float, lost_s: float, lost_gpu_s: float, price: PriceConfig) -> JobSignal:
    """Fills in what a job lost in its `watched_s`, during which it held `gpu_hours`."""
    lost_hours = min(gpu_hours, max(0.0, lost_gpu_s) / 3600) if gpu_hours else None
    productive_share = 1.0 if job.goodput is None else job.goodput
    productive_hours = None if lost_hours is None else min(gpu_hours - lost_hours, productive_share * gpu_hours)
    return replace(
        job,
        gpu_hours=round(gpu_hours, 6) or None,
        lost_s=min(job.watched_s, round(max(0.0, lost_s), 1)),
        productive_gpu_hours=None if productive_hours is None else round(productive_hours, 6),
        lost_gpu_hours=None if lost_hours is None else round(lost_hours, 6),
        lost_money=price.of(lost_hours),
        currency=price.currency if price.gpu_hour else None,
    )


class JobTotals:
    """Sums each job's ledgers, usage and lost time over a period. With `jobs`, it follows only those."""

    def __init__(self, jobs: Collection[str] = ()) -> None:
        self._wanted = jobs
        self._latest: dict[str, Job] = {}
        self._sums: defaultdict[str, defaultdict[int | None, _LedgerSum]] = defaultdict(lambda: defaultdict(_LedgerSum))
        """By job, then by a rank's PID. The key None has the sum of all ranks."""
        self._ranks: defaultdict[str, dict[int, Rank]] = defaultdict(dict)
        self._totals: dict[str, _Totals] = {}
        self._last: Jobs | None = None

    def add(self, window: Window, sample: Jobs) -> "JobTotals":
        """Adds one sample of the jobs, unless it is the one that was added last."""
        if sample is self._last:
            return self
        self._last = sample
        overlaps = overlaps_among(sample.jobs)
        for job in (job for job in sample.jobs if not self._wanted or job.id in self._wanted):
            known_as = self._latest.pop(job.id, job)
            self._latest[job.id] = job if job.ranks else known_as
            sums, ranks = self._sums[job.id], self._ranks[job.id]
            totals = self._totals[job.id] = self._totals.get(job.id) or _Totals(sample.clock)
            totals.first_clock = min(totals.first_clock, sample.clock)  # in a recording, a reboot sets the clock back
            totals.overlaps = overlaps.get(job.id, totals.overlaps)
            for rank in job.ranks:
                ranks[rank.pid] = rank
                if ledger := rank.ledger:
                    parts = split_with_loaders(window, sample.clock, rank, ledger).items()
                    known = measured_states(sample, ledger)
                    for key in (rank.pid, None):
                        sums[key].add(ledger.wall_s, parts, known)
                    if rank.accelerators:
                        sums[rank.pid].means.add(ledger.wall_s, gpu_figures(window, rank))
            for pid in self._past_ranks(job)[MAX_PAST_RANKS:] if len(ranks) > MAX_PAST_RANKS else ():
                del ranks[pid]
                sums.pop(pid, None)
            if job.ranks:
                sums[None].means.add(sample.span_s or 0.0, usage_of(window, sample, job))
                totals.watched_s += sample.span_s or 0.0
                totals.gpu_s += (sample.span_s or 0.0) * job.gpus
                totals.gpus = max(totals.gpus, job.gpus)
                totals.steps.add(window, sample, job, most_idle_share(window, job, sample.clock))
        self._add_last_steps(window, sample)
        for ended in self._totals.keys() - {job.id for job in sample.jobs if job.ranks}:
            self._totals[ended].steps.end()
        for gone in list(self._latest)[: -max(MAX_JOBS, len(sample.jobs))]:
            for table in (self._latest, self._sums, self._ranks, self._totals):
                table.pop(gone, None)
        return self

    def end(self) -> None:
        """Notes that the jobs have ended, though no sample may show it yet."""
        for totals in self._totals.values():
            totals.steps.end()

    def _add_last_steps(self, window: Window, sample: Jobs) -> None:
        """Adds the steps that jobs reported just before they ended."""
        steps, running = window.at(Steps, sample.clock), {job.id for job in sample.jobs if job.ranks}
        for one in steps.jobs if steps else ():
            if one.id not in running and one.id in self._totals and any(rank.runs for rank in one.ranks):
                self._totals[one.id].steps.add(window, sample, self._latest[one.id], 1.0)

    def charge(self, charges: Iterable[Charge]) -> None:
        """Adds the losses of the ticks whose samples were added. Those of earlier ticks are not of this period."""
        for charge in charges:
            if (totals := self._totals.get(charge.job)) and charge.clock >= totals.first_clock:
                totals.lost_s += charge.lost_s
                totals.lost_gpu_s += charge.lost_s * charge.gpus

    def _rank_s(self, job: Job, pid: int) -> float:
        return (self._sums[job.id].get(pid) or _LedgerSum()).wall_s

    def _past_ranks(self, job: Job) -> list[int]:
        """Returns the PIDs of the job's former ranks, those that were ranks for longest first."""
        past = self._ranks[job.id].keys() - {rank.pid for rank in job.ranks}
        return sorted(past, key=lambda pid: -self._rank_s(job, pid))

    def signals(self, window: Window, price: PriceConfig) -> tuple[JobSignal, ...] | None:
        """Returns the totals of each job, or None if no sample was added."""
        placement = window.latest(Placement)
        pages = {entry.pid: entry.bytes_by_node for entry in placement.ranks} if placement else {}
        jobs = (replace(self._job(job, pages, price), pause=pause_signal(window, job)) for job in self._latest.values())
        return tuple(jobs) if self._last else None

    def _job(self, job: Job, pages: dict[int, dict[int, int]], price: PriceConfig) -> JobSignal:
        def rank_signal(rank: Rank) -> RankSignal:
            ledger_sum = self._sums[job.id].get(rank.pid) or _LedgerSum()
            who = rank.pid, rank.tid, rank.name, rank.allowed_cpus, rank.accelerators
            signal = RankSignal(*who, ledger_sum.shares(), pages.get(rank.pid), ledger_sum.details())
            return replace(signal, rank=rank.rank, steps=totals.steps.of_rank(rank.pid), **ledger_sum.means.values())

        whole, totals = self._sums[job.id].get(None) or _LedgerSum(), self._totals[job.id]
        watched_s = totals.watched_s
        # A launcher takes the place of its ranks before they start, and for a moment after they end.
        past = [self._ranks[job.id][pid] for pid in self._past_ranks(job) if self._rank_s(job, pid) > watched_s / 2]
        past = [rank for rank in past if rank.pid not in job.pids or len(job.ranks) < 2]
        stands_in = len(job.ranks) == 1 and len(past) > 1 and job.ranks[0].rank in (None, *(one.rank for one in past))
        only_launcher = [rank.rank for rank in job.ranks] == [None] and any(rank.rank is not None for rank in past)
        signal = JobSignal(
            id=job.id,
            name=past[0].name if stands_in or only_launcher else job.name,
            origin=job.origin,
            processes=len(job.pids),
            ledger=whole.shares(),
            ranks=tuple(map(rank_signal, past if stands_in else (*past, *job.ranks))),
            details=whole.details(),
            watched_s=round(watched_s, 1),
            gpus=totals.gpus,
            part_of=job.part_of,
            namespace=job.namespace,
            pod=job.pod,
            usage=whole.means.values(),
            user=job.user,
            overlaps=totals.overlaps,
            steps=totals.steps.of_job(),
            steps_unknown=totals.steps.unknown,
            goodput=totals.steps.goodput(),
        )
        return with_cost(signal, totals.gpu_s / 3600, totals.lost_s, totals.lost_gpu_s, price)
