"""Gives the steps probe what only the daemon knows: which jobs show a loss, and the baselines from before a restart."""

from concurrent.futures import Future
from functools import partial

from stallwatch.analyzers.engine.engine import Engine
from stallwatch.analyzers.queries.jobs import current_jobs
from stallwatch.daemon.history.past_steps import past_baselines
from stallwatch.daemon.history.store import Store
from stallwatch.probes.probe import Context
from stallwatch.probes.steps.probe import StepState
from stallwatch.samples import Frame, RankSteps, Steps


class BaselineKeeper:
    """Updates the `StepState` after each tick."""

    def __init__(self, context: Context, store: Store | None) -> None:
        self._state, self._unread = context.shared(StepState), store

    def update(self, engine: Engine, frame: Frame) -> None:
        sample = engine.window.latest(Steps)
        if not (sample and sample.jobs):
            return
        doubtful = (job.id for job in current_jobs(engine.window) if engine.needs_more_samples())
        stalled = (verdict.job for verdict in engine.open_verdicts() if verdict.job and verdict.lost)
        self._state.losing_jobs = frozenset((*engine.losing_jobs, *doubtful, *stalled))
        if store := self._unread:  # a node with no such job never reads its history for this
            self._unread = None
            read = partial(past_baselines, own_runs=store.own_runs, boot_id=frame.boot_id)
            store.read(read).add_done_callback(self._restore)

    def _restore(self, reading: "Future[dict[tuple[int, int], RankSteps]]") -> None:
        if not reading.exception():
            self._state.earlier = reading.result()
