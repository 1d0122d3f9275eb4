"""A simulated job's steps and stacks, tick by tick, for recordings and metrics. The probe's own code sums them."""

from itertools import repeat

from msgspec.structs import replace

from stallwatch.probes.steps.pauses import JobPauses
from stallwatch.probes.steps.rank import RankTracker
from stallwatch.probes.steps.step import Step
from stallwatch.samples import JobSteps, Steps, Wait
from support.samples import profile

FORWARD = "forward (moonshot/amino.py:31)"
FOLDER = "/scratch/alice/folding"


class SteppingJob:
    """Steps of `step_s`: 10% input, 30% forward, 50% backward and 10% optimizer, plus `extra_s` in `FORWARD`.

    `factors` yields how many times as long each step is.
    """

    def __init__(self, jobs, step_s=0.25, second=0, factors=None):
        self._factors = factors or repeat(1.0)
        self._factor = next(self._factors)
        (self.job,), self.jobs, self.step_s = jobs.jobs, replace(jobs, waiting=()), step_s
        self.second = self._ended = second
        self.trackers = {rank.pid: RankTracker(rank.pid, 1, second) for rank in self.job.ranks}
        self._pauses, self._count = JobPauses(), 0
        self.has_new_optimizer = False
        """The next step will have one."""
        for tracker in self.trackers.values():
            tracker.counted_by, tracker.builder.has_loader = "optimizer", True

    def _steps(self, extra_s, pause_s, pause_every):
        """Yields the end, the phases and the pause of each step that ends in this second."""
        while True:
            phases = [self._factor * share * self.step_s for share in (0.1, 0.3, 0.5, 0.1, 0)]
            phases[1] += self._factor * extra_s
            paused_s = pause_s if pause_every and (self._count + 1) % pause_every == 0 else 0.0
            if (end := self._ended + sum(phases) + paused_s) > self.second + 1e-6:
                return
            yield end, phases, paused_s
            self._ended, self._count, self._factor = end, self._count + 1, next(self._factors)

    def tick(self, extra_s=0.0, save_every=0, *, evaluate_every=0, pause_s=2.0, only=None, shows_loss=False, written=0):
        """Returns the samples of the next second.

        With `only`, that rank has the extra time and the pauses, and the others wait for it in their backward pass.
        `written` is what each rank's other threads write.
        """
        self.second += 1
        steps = list(self._steps(extra_s, pause_s, save_every or evaluate_every))
        ranks, stacks, whole_s = [], [], self.step_s + extra_s
        code = {"python": ("_call_impl (modules/module.py:1750)", FORWARD), "own_line": FORWARD}
        for one in self.job.ranks:
            tracker, waits = self.trackers[one.pid], only not in (None, one.rank)
            tracker.steps = []
            for end, phases, paused_s in steps:
                step = Step(end, sum(phases) + paused_s, tuple(phases))
                if waits:
                    step.phases = phases[0], phases[1] - extra_s, phases[2] + extra_s + paused_s, *phases[3:]
                elif save_every and paused_s:
                    step.checkpoint_s, step.saved_bytes = paused_s, int(paused_s * 2**28)
                else:
                    step.evaluation_s = paused_s
                step.has_new_optimizer = self.has_new_optimizer and not tracker.steps
                tracker.steps.append(step)
            tracker.note_writes(written)
            ranks.append(replace(one, waits=(Wait(kind="rank", wait_s=extra_s / whole_s),)) if waits else one)
            samples = round(99 * (0.3 * self.step_s + (0 if waits else extra_s)) / whole_s)
            stacks.append((samples, "", {"pid": one.pid, "tid": one.tid, **code}))
        self.has_new_optimizer &= not steps
        self._waits = {one.pid: one.waits for one in ranks} if only is not None else None
        self._pauses.add(self.job, self.trackers)
        described = tuple(self.trackers[one.pid].describe(one, self.second, 1, shows_loss=shows_loss) for one in ranks)
        of_job = JobSteps(self.job.id, described, tuple(self._pauses.checkpoints), FOLDER if save_every else None)
        return Steps(jobs=(of_job,)), profile(*stacks, sees_python=True)

    def play(self, node, seconds, *others, jobs=None, **pace):
        """`node` is a `Player` or a `Recorder`. As in the daemon, the baseline hears of the losses that it sees."""
        for _ in range(seconds):
            engine, sample = node.engine, jobs or self.jobs
            is_losing = bool(engine.losses) or any(verdict.lost for verdict in engine.open_verdicts())
            samples = self.tick(**{"shows_loss": is_losing} | pace)
            if self._waits:
                ranks = tuple(replace(one, waits=self._waits[one.pid]) for one in sample.jobs[0].ranks)
                sample = replace(sample, jobs=(replace(sample.jobs[0], ranks=ranks),))
            node.play(1, sample, *samples, *others)
        return self
