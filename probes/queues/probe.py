"""Gives the `Queues` sample: each rank's slack, launches and pauses, where NVML leaves a question open.

A probe on each launch costs a job up to a tenth of its time. So it is attached only in short bursts, and only to a rank
whose GPU idles while it runs, or has no utilisation that is the job's own.
"""

import time
from concurrent.futures import Future
from threading import Thread
from typing import NamedTuple

from stallwatch.probes.probe import Context, Probe, SharedState, Unavailable
from stallwatch.probes.queues.burst import MAX_RANKS, Bursts, Recorded
from stallwatch.probes.queues.rank import RankWatch
from stallwatch.samples import Job, Jobs, Queues, Rank, Steps
from stallwatch.samples.devices import Gpus

# A burst lasts for so many steps, within these limits.
BURST_STEPS, SHORTEST_BURST_S, LONGEST_BURST_S = 5, 1.0, 4.0
# A GPU that is busier than this is fed. A rank that is stopped for longer is not held up by its launches.
FED_UTILISATION, MAX_STOPPED_SHARE = 0.9, 0.5
RETRY_S = 60.0

Results = dict[int, Recorded | Unavailable]


class QueueState(SharedState):
    """Holds what the daemon knows for the queues probe."""

    losing_jobs: frozenset[str] = frozenset()
    """The jobs for which a case sees a loss. What hid an earlier delay may not hide this one."""


class _Running(NamedTuple):
    began: float
    results: "Future[Results]"


class QueuesProbe(Probe):
    """Runs the bursts, on a thread of their own. Until the first is due, it loads nothing."""

    name = "queues"
    yields = Queues
    needs = (Jobs, Gpus, Steps)
    loader = "ebpf, libbpf"
    deadline_s = 2.0  # the tick of the first burst loads the program

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if not context.host.live:
            raise Unavailable("a copied tree has no launches", "run stallwatch on the node itself")
        self._state = context.shared(QueueState)
        self._bursts: Bursts | None = None
        self._running: _Running | None = None
        self._watches: dict[int, RankWatch] = {}

    def read(self, span_s: float | None) -> Queues:
        now, jobs = time.monotonic(), [job for job in self.jobs if job.gpus]
        ranks = {rank.pid: rank for job in jobs for rank in job.ranks if rank.accelerators}
        self._watches = {pid: self._watches.get(pid) or RankWatch(pid) for pid in ranks}
        if self._running and self._running.results.done():
            (began, results), self._running = self._running, None
            for pid, result in results.result().items():
                if pid in ranks:
                    self._watches[pid].add(ranks[pid], result, began, now)
        in_question = {rank.pid: rank for rank in self._ranks_in_question(jobs, now)}
        if not self._running and (due := [rank for pid, rank in in_question.items() if self._watches[pid].is_due(now)]):
            self._start(due[:MAX_RANKS], now)
        return Queues(source="uprobes", ranks=tuple(self._watches[pid].describe() for pid in in_question))

    def _ranks_in_question(self, jobs: list[Job], now: float) -> list[Rank]:
        """Returns the ranks that are worth a burst, and tells their watches of any sign of trouble."""
        sample, ranks = self.latest(Gpus), []
        gpus = {gpu.address: gpu for gpu in sample.gpus} if sample else {}
        # A job that a user named may hold the same ranks as one that was found.
        losing = {rank.pid for job in jobs if job.id in self._state.losing_jobs for rank in job.ranks}
        by_pid = {rank.pid: (rank, job) for job in jobs for rank in job.ranks if rank.accelerators}
        for rank, job in by_pid.values():
            own = (gpu for gpu in map(gpus.get, rank.accelerators) if gpu and gpu.serves_only(job.pids))
            known = [gpu.utilisation for gpu in own if gpu.utilisation is not None]
            is_unknown = len(known) < len(rank.accelerators)
            idles = not is_unknown and 0 < max(known) < FED_UTILISATION and rank.stopped_share <= MAX_STOPPED_SHARE
            loses = is_unknown and rank.pid in losing
            self._watches[rank.pid].update(now, in_question=is_unknown or idles, is_troubled=idles or loses)
            if is_unknown or idles:
                ranks.append(rank)
        return ranks

    def _start(self, ranks: list[Rank], now: float) -> None:
        try:
            bursts = self._bursts = self._bursts or Bursts(self.context)
        except Unavailable as error:
            raise Unavailable(error.reason, error.enable, retry_s=RETRY_S) from None
        self._running = _Running(now, Future())
        arguments = bursts, ranks, self._burst_s({rank.pid for rank in ranks}), self._running.results
        Thread(target=_run, args=arguments, name="queues", daemon=True).start()

    def _burst_s(self, pids: set[int]) -> float:
        steps = self.latest(Steps)
        ranks = (rank for job in (steps.jobs if steps else ()) for rank in job.ranks if rank.pid in pids)
        runs = (run for rank in ranks for run in rank.runs[-1:] or filter(None, [rank.last]))
        step_s = max((run.training_s / run.count for run in runs), default=0.0)
        return min(LONGEST_BURST_S, max(SHORTEST_BURST_S, BURST_STEPS * step_s))


def _run(bursts: Bursts, ranks: list[Rank], seconds: float, results: "Future[Results]") -> None:
    try:
        results.set_result(bursts.run(ranks, seconds))
    except Exception as error:
        results.set_exception(error)
