"""Measures each rank's slack, which is its wait for the others, and finds the rank that has least."""

from dataclasses import dataclass
from math import sqrt

from stallwatch.analyzers.loss import Interval, Loss, ThreadInterval, history, measure_job, waiting_for_ranks_s
from stallwatch.analyzers.queries.spinning import Spin, spin_of
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job, Profile


@dataclass
class Slack:
    """The ranks of one launch, with their spins pooled over `pool_s`."""

    window: Window
    job: Job
    launcher: int | None
    min_share: float
    """The least gap between the latest rank and the next. Half of it keeps a verdict open."""
    pool_s: float

    def among(self, turns: list[ThreadInterval]) -> list[ThreadInterval]:
        return [turn for turn in turns if turn.rank.launcher == self.launcher]

    def spin(self, tid: int) -> Spin:
        window, pool_s = self.window, self.pool_s
        return window.once(("pooled spin", tid, pool_s), lambda: spin_of(window, window.last(Profile, pool_s), tid))

    def spinners(self, turn: ThreadInterval) -> list[tuple[float, Spin]]:
        """Returns the time for which a rank runs, and for which it waits for each thread that runs, with their spins.

        On a GPU, PyTorch's backward pass runs and spins on a thread of its own, while the critical thread sleeps.
        """
        rows = [(turn.ledger.running_s + turn.ledger.cpu_wait_s, self.spin(turn.rank.tid))]
        for loader in turn.rank.loaders:
            if loader.thread.pid == turn.rank.pid and loader.busy_s and (ledger := loader.thread.ledger):
                runnable = min(1.0, (ledger.running_s + ledger.cpu_wait_s) / loader.busy_s)
                rows.append((loader.waited_s * runnable, self.spin(loader.thread.tid)))
        return rows

    def accelerator_slack_s(self, turn: ThreadInterval) -> float:
        asleep_s = sum(wait.wait_s for wait in turn.rank.waits if wait.kind == "accelerator")
        return asleep_s + sum(seconds * spin.share for seconds, spin in self.spinners(turn))

    def slack_s(self, turn: ThreadInterval) -> float:
        """Returns a rank's wait for the others. Where they meet on the accelerator, its wait for that is part of it."""
        return waiting_for_ranks_s(turn.rank) + self.accelerator_slack_s(turn)

    def price(self, turns: list[ThreadInterval]) -> tuple[Interval, ThreadInterval]:
        """Were the latest rank mended, the one with the next least slack would set the pace."""
        slacks = sorted(((self.slack_s(turn), turn) for turn in self.among(turns) or turns[:1]), key=lambda row: row[0])
        (own_s, turn), wall_s = slacks[0], turns[0].ledger.wall_s
        lost_s = slacks[1][0] - own_s if turn.job.lockstep and len(slacks) > 1 else 0.0
        is_open = self.is_blamed(turn)
        # A rank with much slack of its own waits for its accelerator, and more work on its CPU delays nobody.
        behind = lost_s >= self.min_share * wall_s / (2 if is_open else 1)
        behind &= self.accelerator_slack_s(turn) <= lost_s * (4 if is_open else 2)
        return Interval(turn.clock, wall_s, lost_s if behind else 0.0), turn

    def loss(self, intervals: int = 0) -> Loss | None:
        """Returns the loss if one and the same rank is late in it."""
        loss = measure_job(self.window, self.job, self.price, intervals)
        if not loss or len({turn.rank.pid for turn in loss.turns}) > 1:
            return None
        is_open = self.is_blamed(loss.turns[-1])
        return loss if is_open or loss.share >= self.min_share else None

    def is_blamed(self, turn: ThreadInterval) -> bool:
        return self.window.is_open("straggler", self.job.id, f"PID {turn.rank.pid}")

    def standard_error(self) -> float:
        """Returns the error that sampling leaves in the gap between two ranks, as a share of the time."""
        turns = self.among(next(history(self.window, self.job)))
        rows = [[(seconds / turn.ledger.wall_s, spin) for seconds, spin in self.spinners(turn)] for turn in turns]
        if not any(spin.share for row in rows for _, spin in row):
            return 0.0
        variances = sorted(sum(share**2 * _variance(spin) for share, spin in row) for row in rows)
        return sqrt(variances[0] + variances[-1])


def _variance(spin: Spin) -> float:
    """Returns that of a sampled share, with one sample added on either side so that few samples never look exact."""
    share = (spin.share * spin.samples + 1) / (spin.samples + 2)
    return share * (1 - share) / max(1, spin.samples)
