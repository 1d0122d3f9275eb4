"""Checks what a host delay is said to cost on the simulated GPU, whose clock knows the truth.

The jobs' step times, launch rates and ways to wait follow Kineto traces of real training.
"""

import signal
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import msgspec

from lab.cuda import build
from lab.cuda.device import ALONE, MIG, SHARED, Device
from lab.rig import Rig
from stallwatch import Client
from support.command import PROJECT, wait_for

JOB = PROJECT / "tests/gpu/job.py"
POINTS, MAX_REPEATS = 5, 2
WARM_UP_STEPS, HEALTHY_S, SETTLE_S, FAULTY_S = 5, 4, 6, 12


class Shape(NamedTuple):
    blocks: int
    """Each makes 18 launches in a step."""
    gpu_s: float
    """The GPU's work in a step."""
    sync: str


# A V100's 96 ms steps, which block only in launches; an A100's 77 ms, which block in copies; a V100's 346 ms.
QUEUED, COPIES, LONG = Shape(64, 0.096, "never"), Shape(40, 0.077, "copy"), Shape(160, 0.346, "never")
READS_LOSS = COPIES._replace(sync="loss")
# The traces with no slack idle for 42% and 76% of the time.
SHORT_KERNELS = Shape(64, 0.008, "never")


class Play(NamedTuple):
    shape: Shape
    delay_s: float = 0.0
    case: str | None = None
    workers: int = 0
    from_start: bool = True
    """The daemon never sees the job without its delay."""


PLAYS = {
    "healthy": Play(COPIES),
    "long-kernels": Play(QUEUED),
    "hidden-by-queue": Play(QUEUED, 0.035),
    "hidden-by-copy": Play(COPIES, 0.035),
    "hidden-later": Play(COPIES, 0.035, from_start=False),
    "longer-than-queue": Play(LONG, 0.2, "input-bound"),
    "longer-than-slack": Play(COPIES, 0.11, "input-bound", workers=1, from_start=False),
    "longer-than-slack-from-start": Play(COPIES, 0.11, "input-bound"),
    "exposed": Play(READS_LOSS, 0.04, "input-bound"),
    "launch-bound": Play(SHORT_KERNELS, case="launch-bound"),
}
# With no utilisation and no slack to learn from, nothing on the host tells how long the GPU works.
UNKNOWABLE = {("longer-than-slack-from-start", MIG), ("launch-bound", MIG)}
STEPS = [*((name, view) for name in PLAYS for view in (ALONE, MIG)), ("hidden-by-copy", SHARED), ("exposed", SHARED)]


class Result(msgspec.Struct, kw_only=True):
    play: str
    view: str
    step_s: float
    launches_per_s: float
    slack: float
    delayed: float
    """The share of the time that the host's delay takes."""
    truth: float
    stated: dict[str, float | None]
    """The share of each verdict on the job; None for a risk or a note."""
    found: bool
    """The daemon found the job and its GPU by itself."""
    repeats: int = 0


class _Job:
    def __init__(self, rig, device, play):
        self._device, self._log = device, rig.folder / "steps.log"
        options = {
            "blocks": play.shape.blocks,
            "sync": play.shape.sync,
            "workers": play.workers,
            "delay-s": play.delay_s,
        }
        arguments = (f"--{name}={value}" for name, value in options.items())
        with self._log.open("w") as log:
            self.process = rig.start(build.PYTHON, JOB, *arguments, env=device.job_env, stdout=log)
        self.wait_for_steps(WARM_UP_STEPS)
        _, step = self.during(lambda: self.wait_for_steps(4 * WARM_UP_STEPS))
        device.clock.slowness = play.shape.gpu_s / step.busy_s
        self.wait_for_steps(WARM_UP_STEPS)

    def wait_for_steps(self, count):
        """Returns the number of steps so far, right after one."""
        wanted = self._steps() + count
        return wait_for(lambda: (done := self._steps()) >= wanted and done, pause_s=0.002)

    def _steps(self):
        assert self.process.poll() is None, "the job has ended"
        return self._log.stat().st_size // len("step_time: 0.000000 s\n")

    def during(self, action):
        """Returns the action's result, and the GPU's totals for each step meanwhile."""
        first, before = self.wait_for_steps(1), self._device.totals()
        result = action()
        last, after = self.wait_for_steps(1), self._device.totals()
        return result, after.since(before).per(last - first)


def measure(name, view):
    """No play stages a wait for a CPU, so one that shows it was disturbed, and is repeated."""
    for repeats in range(MAX_REPEATS + 1):
        result = msgspec.structs.replace(_play(name, view), repeats=repeats)
        if "cpu-contention" not in result.stated:
            break
    return result


def _play(name, view):
    """The true cost is the GPU's idle time in a step, beyond that of a step with no delay."""
    play = PLAYS[name]
    with tempfile.TemporaryDirectory(prefix="stallwatch-lab-") as folder, Rig(Path(folder), 0) as rig:
        device = Device(rig, view)
        job = _Job(rig, device, play)
        _, healthy = job.during(lambda: job.wait_for_steps(round(HEALTHY_S / max(0.05, play.shape.gpu_s))))
        if play.from_start:
            job.process.send_signal(signal.SIGUSR1)
            job.wait_for_steps(WARM_UP_STEPS)
        rig.daemon(env=device.nvml.env)
        with closing(Client(rig.socket)) as client:
            if not play.from_start:
                client.check(SETTLE_S)
                job.process.send_signal(signal.SIGUSR1)
            early = client.check(SETTLE_S)
            answer, step = job.during(lambda: client.check(FAULTY_S))
    ours = [one for one in answer.signals.jobs if any(rank.pid == job.process.pid for rank in one.ranks)]
    verdicts = [one for one in (*early.verdicts, *answer.verdicts) if one.job in {found.id for found in ours}]
    healthy_idle_s = healthy.wall_s - healthy.busy_s if play.delay_s or not play.case else 0.0
    return Result(
        play=name,
        view=view,
        step_s=round(step.wall_s, 4),
        launches_per_s=round(step.launches / step.wall_s),
        slack=round(step.blocked_s / step.wall_s, 3),
        delayed=round(play.delay_s / step.wall_s, 3),
        truth=round(max(0.0, step.wall_s - step.busy_s - healthy_idle_s) / step.wall_s, 3),
        stated={
            one.case: one.lost and one.lost.share for one in verdicts if one.kind != "note" or one.case == play.case
        },
        found=[len(rank.accelerators) for one in ours for rank in one.ranks] == [1],
    )


def wrong(result):
    case = PLAYS[result.play].case
    faults = [f"blamed {other}" for other in result.stated if other != case]
    if not result.found:
        faults.append("did not find the job on its GPU")
    if case and case not in result.stated:
        faults.append(f"missed {case}")
    elif case:
        share, apart = result.stated[case], POINTS / 100
        if (result.play, result.view) in UNKNOWABLE:
            is_right = share is None or share >= result.truth - apart
        else:
            is_right = share is not None and abs(share - result.truth) <= apart
        faults += [] if is_right else [f"said {share} of a true {result.truth}"]
    return faults
