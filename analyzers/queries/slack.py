"""Measures each rank's slack, which is its wait for the others, and finds the rank that has least."""

from dataclasses import dataclass, field
from math import sqrt

from stallwatch.analyzers.loss import (
    Interval,
    Measurement,
    ThreadInterval,
    job_history,
    try_measure,
    waiting_for_ranks_s,
)
from stallwatch.analyzers.queries.spinning import Spin, spin_of
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job, Profile


@dataclass
class Slack:
    """Compares the slack of the ranks of one launch. Their spin samples are pooled over `pool_s`."""

    window: Window
    case: str
    """The id of the case that asks. Its open stalls lower the thresholds."""
    job: Job
    launcher: int | None
    min_share: float
    """The least gap between the latest rank and the next. Half of it keeps a verdict open."""
    pool_s: float
    _spins: dict[int, Spin] = field(default_factory=dict)

    def among(self, threads: list[ThreadInterval]) -> list[ThreadInterval]:
        """Returns the threads that belong to this launch."""
        return [thread for thread in threads if thread.rank.launcher == self.launcher]

    def spin(self, tid: int) -> Spin:
        if tid not in self._spins:
            self._spins[tid] = spin_of(self.window, self.window.last(Profile, self.pool_s), tid)
        return self._spins[tid]

    def spinners(self, thread: ThreadInterval) -> list[tuple[float, Spin]]:
        """Returns the time for which a rank runs, and for which it waits for each thread that runs, with their spins.

        On a GPU, PyTorch's backward pass runs and spins on a thread of its own, while the critical thread sleeps.
        """
        rows = [(thread.ledger.running_s + thread.ledger.cpu_wait_s, self.spin(thread.rank.tid))]
        for loader in thread.rank.loaders:
            if loader.thread.pid == thread.rank.pid and loader.busy_s and (ledger := loader.thread.ledger):
                runnable = min(1.0, (ledger.running_s + ledger.cpu_wait_s) / loader.busy_s)
                rows.append((loader.waited_s * runnable, self.spin(loader.thread.tid)))
        return rows

    def accelerator_slack_s(self, thread: ThreadInterval) -> float:
        slack_s = 0.0
        for wait in thread.rank.waits:
            if wait.kind == "accelerator":
                slack_s += wait.wait_s
        for seconds, spin in self.spinners(thread):
            slack_s += seconds * spin.share
        return slack_s

    def slack_s(self, thread: ThreadInterval) -> float:
        """Returns a rank's wait for the others. Where they meet on the accelerator, its wait for that is part of it."""
        return waiting_for_ranks_s(thread.rank) + self.accelerator_slack_s(thread)

    def estimate(self, threads: list[ThreadInterval]) -> tuple[Interval, ThreadInterval]:
        """Returns the gap between the two ranks with least slack. With the latest fixed, the next would be last."""
        ranks = self.among(threads) or threads[:1]
        slacks = sorted(((self.slack_s(thread), thread) for thread in ranks), key=lambda row: row[0])
        (own_s, thread), wall_s = slacks[0], threads[0].ledger.wall_s
        lost_s = slacks[1][0] - own_s if thread.job.lockstep and len(slacks) > 1 else 0.0
        is_open = self.is_blamed(thread)
        # A rank with much slack of its own waits for its accelerator, and more work on its CPU delays nobody.
        behind = lost_s >= self.min_share * wall_s / (2 if is_open else 1)
        behind = behind and self.accelerator_slack_s(thread) <= lost_s * (4 if is_open else 2)
        return Interval(thread.clock, wall_s, lost_s if behind else 0.0), thread

    def measure(self, intervals: int = 0) -> Measurement:
        """Measures the loss, which is confirmed only if one and the same rank is late throughout."""
        loss, shows_loss = try_measure(self.window, self.job, self.estimate, intervals)
        if not loss or len({thread.rank.pid for thread in loss.threads}) > 1:
            return Measurement(None, shows_loss)
        return Measurement(
            loss if self.is_blamed(loss.threads[-1]) or loss.share >= self.min_share else None, shows_loss
        )

    def is_blamed(self, thread: ThreadInterval) -> bool:
        """Tells whether an open stall names this rank."""
        return self.window.is_open(self.case, self.job.id, f"PID {thread.rank.pid}")

    def standard_error(self) -> float:
        """Returns the error that sampling leaves in the gap between two ranks, as a share of the time."""
        threads = self.among(next(job_history(self.window, self.job)))
        rows = [[(seconds / one.ledger.wall_s, spin) for seconds, spin in self.spinners(one)] for one in threads]
        if not any(spin.share for row in rows for _, spin in row):
            return 0.0
        variances = sorted(sum(share**2 * _variance(spin) for share, spin in row) for row in rows)
        return sqrt(variances[0] + variances[-1])


def _variance(spin: Spin) -> float:
    """Returns a sampled share's variance. One sample is added on either side, so that few samples never look exact."""
    share = (spin.share * spin.samples + 1) / (spin.samples + 2)
    return share * (1 - share) / max(1, spin.samples)
