"""Sums the critical threads' ledgers over a period, for the public signals.

It also owns the wording of a `LedgerDetail`'s name. The JSON has no other field for what a thread waited for, so code
that needs to know asks the two functions here that read a name back.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from stallwatch.analyzers.answer.steps import StepTotals
from stallwatch.analyzers.answer.usage import WeightedMeans, gpu_figures, usage_of
from stallwatch.analyzers.engine.charges import Charge
from stallwatch.analyzers.engine.repeats import overlaps_among
from stallwatch.analyzers.gpu_idle import most_idle_share
from stallwatch.analyzers.pauses.ranks import pause_signal
from stallwatch.analyzers.queries.spinning import spun_samples, utilisation_of
from stallwatch.analyzers.window import Window
from stallwatch.config import PriceConfig
from stallwatch.samples import OWN_THREADS, Disks, Job, Jobs, Ledger, Placement, Profile, Rank, Steps
from stallwatch.schema.signals import JobSignal, LedgerDetail, LedgerShares, RankSignal, rank_label

Part = tuple[str, str, bool]
"""A field of `LedgerShares`; a detail's name, which may be empty; and whether that names no process outside the job."""

_OWN_THREADS: Part = ("thread", OWN_THREADS, True)

MAX_DETAILS = 12
LEAST_DETAIL_SHARE = 0.005
MAX_NAMES = 256
MAX_JOBS = 32
MAX_PAST_RANKS = 64
_STATE_OF_WAIT = {"accelerator": "accelerator", "disk": "disk", "file system": "network", "network": "network"}
_STATE_OF_WAIT |= {"rank": "thread", "thread": "thread", "sleep": "asleep"}
_STATES = ("running", "cpu_wait", "quota", "disk", "memory", "network", "accelerator", "thread", "asleep")
_SPINNING, _AWAITED_THREAD = "spinning", "one that is"
_FILE_SYSTEMS = ("NFS", "Lustre", "FUSE")
# What an awaited thread is said to do in each state. In the other states it waits for a target, which is named.
_ACTIVITIES = {
    "running": "running",
    "cpu_wait": "waiting for a CPU",
    "quota": "under a quota",
    "memory": "waiting for memory",
    "asleep": "asleep",
}


def names_a_file_system(detail: LedgerDetail) -> bool:
    """Tells whether a detail is a wait for NFS, Lustre or FUSE."""
    return detail.name.startswith(_FILE_SYSTEMS)


def is_wait_for_peers(detail: LedgerDetail) -> bool:
    """Tells whether a detail is a wait for other ranks: by spinning, by sleeping, or through a thread.

    gloo and MPI leave the exchange to a thread of their own, which waits for an address and port.
    """
    through_a_thread = detail.name.startswith(f"{_AWAITED_THREAD} waiting for") and ":" in detail.name
    return detail.part == "thread" and (through_a_thread or detail.name.startswith((_SPINNING, rank_label(None, ""))))


def _split(
    window: Window, clock: float, rank: Rank, ledger: Ledger, utilisation: float | None
) -> defaultdict[Part, float]:
    """Splits one thread's time in one tick by state and by what it waited for. Spinning counts as waiting."""
    parts: defaultdict[Part, float] = defaultdict(float)
    profile, disks = window.at(Profile, clock), window.at(Disks, clock) if ledger.disk_s else None
    stacks = window.stacks_of(profile, rank.tid) if profile else ()
    each_s = ledger.running_s / max(1, sum(stack.count for stack in stacks))
    spins = list(spun_samples(window, profile, rank.tid, utilisation)) if profile else []
    for stack, samples in spins:
        spun_for = "thread" if stack.frames and not rank.accelerators else "accelerator"
        parts[spun_for, _SPINNING, True] += each_s * samples
    running_s = max(0.0, ledger.running_s - sum(parts.values()))
    if ledger.kernel_s is None:
        parts["running", "", True] = running_s
    else:
        spun_s = each_s * sum(samples for stack, samples in spins if stack.frames)
        kernel_s = min(running_s, max(0.0, ledger.kernel_s - spun_s))
        parts["running", "kernel", True] = kernel_s
        parts["running", "own code", True] = running_s - kernel_s
    parts["cpu_wait", "", True] = ledger.cpu_wait_s
    parts["quota", "", True] = ledger.quota_s
    parts["memory", "", True] = ledger.memory_s or 0
    issuers = ((disk.name, one) for disk in (disks.disks if disks else ()) for one in disk.issuers)
    latencies = {name: one.latency_s for name, one in issuers if one.pid == rank.pid and one.latency_s}
    for name, latency_s in (latencies or {"": 1.0}).items():
        parts["disk", name, True] = (ledger.disk_s or 0.0) * latency_s / (sum(latencies.values()) or 1.0)
    for wait in rank.waits:
        name = rank_label(None, wait.whom) if wait.kind == "rank" else f"{wait.system} {wait.whom}".strip()
        is_own = wait.kind != "thread" or wait.whom == OWN_THREADS
        parts[_STATE_OF_WAIT[wait.kind], name, is_own] += wait.wait_s
    return parts


def _with_loaders(window: Window, clock: float, rank: Rank, ledger: Ledger) -> defaultdict[Part, float]:
    """Splits a rank's time as `_split` does, and its wait for data loaders by what those were doing."""
    utilisation = utilisation_of(window, rank, clock)
    parts = _split(window, clock, rank, ledger, utilisation)
    for loader in rank.loaders:
        thread = loader.thread
        loader_parts = _split(window, clock, thread, thread.ledger, utilisation) if thread.ledger else {}
        busy = {part: seconds for part, seconds in loader_parts.items() if part != _OWN_THREADS and seconds > 0}
        moved_s = min(loader.waited_s, parts[_OWN_THREADS]) if busy else 0.0
        parts[_OWN_THREADS] -= moved_s
        for (state, name, own), seconds in busy.items():
            activity = _ACTIVITIES.get(state) or f"waiting for {name or 'a ' + state}"
            where = (state, name, own) if state == "accelerator" else ("thread", f"{_AWAITED_THREAD} {activity}", own)
            parts[where] += moved_s * seconds / sum(busy.values())
    return parts


def _measured_states(sample: Jobs, ledger: Ledger) -> list[str]:
    """Returns the states that could be measured in this sample, beside those that always can."""
    known = [state for state, seconds in (("disk", ledger.disk_s), ("memory", ledger.memory_s)) if seconds is not None]
    return known if sample.waiting is None else [*known, "accelerator", "network", "thread", "asleep"]


def rank_seconds(window: Window, sample: Jobs, rank: Rank) -> dict[str, float]:
    """Returns the seconds that a rank spent in each state during one tick."""
    if not (ledger := rank.ledger):
        return {}
    parts = dict.fromkeys(("running", "cpu_wait", "quota", *_measured_states(sample, ledger)), 0.0)
    for (part, _, _), seconds in _with_loaders(window, sample.clock, rank, ledger).items():
        if seconds > 0:
            parts[part] = parts.get(part, 0.0) + seconds
    return parts | {"other": max(0.0, ledger.wall_s - sum(parts.values()))}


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
        for part, seconds in parts:
            has_room = part in self.parts or len(self.parts) < MAX_NAMES
            self.parts[part if has_room else (part[0], "", True)] += seconds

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
        self._sums: defaultdict[str, dict[int | None, _LedgerSum]] = defaultdict(dict)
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
            totals = self._totals.setdefault(job.id, _Totals(sample.clock))
            totals.first_clock = min(totals.first_clock, sample.clock)  # in a recording, a reboot sets the clock back
            totals.overlaps = overlaps.get(job.id, totals.overlaps)
            for rank in job.ranks:
                ranks[rank.pid] = rank
                if ledger := rank.ledger:
                    parts = _with_loaders(window, sample.clock, rank, ledger).items()
                    for key in (rank.pid, None):
                        sums.setdefault(key, _LedgerSum()).add(ledger.wall_s, parts, _measured_states(sample, ledger))
                    sums[rank.pid].means.add(ledger.wall_s, gpu_figures(window, rank))
            for pid in self._past_ranks(job)[MAX_PAST_RANKS:]:
                del ranks[pid]
                sums.pop(pid, None)
            if job.ranks:
                sums.setdefault(None, _LedgerSum()).means.add(sample.span_s or 0.0, usage_of(window, sample, job))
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
