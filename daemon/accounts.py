"""Keeps each Slurm job's account from start to end, so that its epilog has little to read or add up."""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import AnswerBuilder
from stallwatch.analyzers.answer.tenant_view import for_owner
from stallwatch.analyzers.engine.engine import Engine
from stallwatch.analyzers.queries.jobs import current_jobs
from stallwatch.daemon.history.past_jobs import SLURM, join_digests, past_slurm_jobs
from stallwatch.daemon.history.store import Store
from stallwatch.schema.history import Digest, VerdictSpan
from stallwatch.schema.verdicts import Answer, Break, Period, iso_time

MAX_JOBS = 64


@dataclass
class _Account:
    """Holds what this run of the daemon has seen of a job."""

    builder: AnswerBuilder
    first_time: float
    last_time: float

    def digest(self, engine: Engine) -> Digest:
        answer, first, last = self.builder.answer(engine, {}, 0), self.first_time, self.last_time
        jobs = answer.signals.jobs or ()
        spans = (
            VerdictSpan(
                id="",
                first_time=first,
                last_time=last,
                lost_s=job.lost_s,
                lost_gpu_s=3600 * (job.lost_gpu_hours or 0.0),
                job=job.id,
            )
            for job in jobs
        )
        return Digest(
            first_time=first,
            last_time=last,
            watched_s=sum(job.watched_s for job in jobs),
            answer=answer,
            sight=dict(self.builder.coverage),
            spells=tuple(spans),
        )


class Accounts:
    """Adds up each Slurm job's time tick by tick, and joins it with what earlier runs stored."""

    def __init__(self, store: Store | None = None) -> None:
        """The `store` has the jobs' time before this run of the daemon."""
        self._store = store
        self._accounts: dict[str, _Account] = {}
        """The job that was seen latest is last."""
        self._past: Future[dict[str, list[Digest]]] | None = None

    def add(self, engine: Engine) -> None:
        """Adds the engine's latest step to the account of each Slurm job that runs."""
        present = [job.id for job in current_jobs(engine.window) if job.id.startswith(SLURM)]
        for job in {verdict.job or "" for verdict in engine.open_verdicts()}.difference(
            present
        ) & self._accounts.keys():
            self._accounts[job].builder.add(engine)  # a crash shows only once the job has gone
        for job in present:
            account = self._accounts.pop(job, None)
            account = account or _Account(AnswerBuilder((job,), whole=True), engine.time, engine.time)
            self._accounts[job], account.last_time = account, engine.time
            account.builder.add(engine)
        for job in list(self._accounts)[: -max(MAX_JOBS, len(present))]:
            del self._accounts[job]
        if present:
            self.load_history(engine)

    def load_history(self, engine: Engine) -> "Future[dict[str, list[Digest]]] | None":
        """Starts to read the history, once, and returns that reading. A node with no Slurm job never does it."""
        if self._store and not self._past:
            read = partial(past_slurm_jobs, own_runs=self._store.own_runs, most_jobs=MAX_JOBS, price=engine.price)
            self._past = self._store.read(read)
        return self._past

    def answer(self, engine: Engine, job: str) -> Answer | None:
        """Returns a job's whole account as its owner may see it. The caller first waits for `load_history`."""
        is_read = self._past and self._past.done() and not self._past.exception()
        past = self._past.result().get(job, []) if self._past and is_read else []
        present = [self._accounts[job].digest(engine)] if job in self._accounts else []
        if not (past or present):
            return None
        whole = join_digests([*past, *present], job, engine.price) if past else present[0]
        answer = for_owner(whole.answer, job)
        watched_s = sum(one.watched_s for one in answer.signals.jobs or ())
        restart = [Break("gap", iso_time(past[-1].last_time), iso_time(one.first_time)) for one in present if past]
        period = Period(
            since=iso_time(whole.first_time),
            until=iso_time(whole.last_time),
            watched_s=watched_s,
            detailed_s=watched_s,
            breaks=tuple(restart),
        )
        return replace(answer, period=period)
