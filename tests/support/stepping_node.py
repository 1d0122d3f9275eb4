"""A simulated job's steps and stacks, tick by tick, for recordings and metrics. The probe's own code sums them."""

from msgspec.structs import replace

from stallwatch.probes.steps.pauses import JobPauses
from stallwatch.probes.steps.rank import RankTracker
from stallwatch.probes.steps.step import Step
from stallwatch.samples import JobSteps, Steps
from support.samples import profile

FORWARD = "forward (moonshot/amino.py:31)"
FOLDER = "/scratch/alice/folding"


class SteppingJob:
    """Steps of `step_s`: 10% input, 30% forward, 50% backward and 10% optimizer, plus `extra_s` in `FORWARD`."""

    def __init__(self, jobs, step_s=0.25, second=0):
        (self.job,), self.jobs, self.step_s = jobs.jobs, replace(jobs, waiting=()), step_s
        self.second = self._ended = second
        self._trackers = {rank.pid: RankTracker(rank.pid, 1, second) for rank in self.job.ranks}
        self._pauses, self._count = JobPauses(), 0
        for tracker in self._trackers.values():
            tracker.counted_by, tracker.builder.has_loader = "optimizer", True

    def tick(self, extra_s=0.0, save_every=0):
        """Returns the samples of the next second. A checkpoint takes two seconds."""
        self.second += 1
        phases, steps = [share * self.step_s for share in (0.1, 0.3, 0.5, 0.1, 0)], []
        phases[1] += extra_s
        while True:
            saving_s = 2.0 if save_every and (self._count + 1) % save_every == 0 else 0.0
            if (end := self._ended + sum(phases) + saving_s) > self.second + 1e-6:
                break
            steps.append((end, end - self._ended, tuple(phases), saving_s, 0.0, int(saving_s) << 28))
            self._ended, self._count = end, self._count + 1
        for tracker in self._trackers.values():
            tracker.steps = [Step(*fields) for fields in steps]
        self._pauses.add(self.job, self._trackers)
        ranks = tuple(self._trackers[one.pid].describe(one, self.second, 1, shows_loss=False) for one in self.job.ranks)
        of_job = JobSteps(self.job.id, ranks, tuple(self._pauses.checkpoints), FOLDER if save_every else None)
        code = {"python": ("_call_impl (modules/module.py:1750)", FORWARD), "own_line": FORWARD}
        samples = round(99 * phases[1] / sum(phases))
        stacks = ((samples, "", {"pid": one.pid, "tid": one.tid, **code}) for one in self.job.ranks)
        return Steps(jobs=(of_job,)), profile(*stacks, sees_python=True)

    def play(self, node, seconds, *others, jobs=None, **pace):
        """`node` is a `Player` or a `Recorder`."""
        for _ in range(seconds):
            node.play(1, jobs or self.jobs, *self.tick(**pace), *others)
        return self
