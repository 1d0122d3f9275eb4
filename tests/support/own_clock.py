"""Starts `step_job.py`, and compares stallwatch's steps with those of the job's own clock."""

import json
import statistics
import time
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict

from support.command import wait_for
from support.launchers import launch

SCRIPT = Path(__file__).with_name("step_job.py")
PAUSES = ("checkpoint", "evaluation")


def start(stage, style="loop", step_s=0.1, container=False, options=(), prefix=(), **knobs):
    launcher = "torchrun" if style in ("ddp", "fsdp") else "python"
    knobs["step_s"] = step_s
    arguments = {"script": SCRIPT, "knobs": knobs, "style": style, "prefix": prefix, **dict(options)}
    return launch(stage, launcher, container=container, **arguments)


def own_steps(job, since=0.0, until=float("inf"), rank=0):
    """Returns the steps that a rank says it ended between two times of the monotonic clock."""
    lines = Path(f"{job.panel_path}.{rank}.steps").read_text().split("\n")[:-1]
    return [step for step in map(json.loads, lines) if since < step["end"] <= until]


def seconds_of(step, leave_out=()):
    return sum(seconds for name, seconds in step.items() if name not in ("end", "loss", *leave_out))


def signal_of(answer, job):
    """Returns the job in an answer, if it is there."""
    pids = set(map(int, (job.cgroup.folder / "cgroup.procs").read_text().split()))
    return next((one for one in answer.signals.jobs or () if pids & {rank.pid for rank in one.ranks}), None)


def wait_until(client, job, holds):
    """Returns the first answer in which the job's steps are known, and `holds` is true of them."""
    answers = []

    def is_ready():
        answers[:] = [client.check()]
        signal = signal_of(answers[0], job)
        return signal and signal.steps and holds(signal.steps)

    wait_for(is_ready, lambda: (signal_of(answers[0], job), job.log.read_text()), 0.5)
    return answers[0]


class Comparison(Struct):
    """Holds the two medians, and the two shares of each phase: first the job's own."""

    counted_by: str
    medians_s: tuple[float, float]
    phases: dict[str, tuple[float, float]]

    @property
    def median_error(self):
        return abs(self.medians_s[1] / self.medians_s[0] - 1)

    @property
    def phase_error(self):
        return max((abs(own - stated) for own, stated in self.phases.values()), default=None)


def compare(client, job, seconds):
    """Watches a job whose steps are known already. Returns the answer, and how it compares with the job's clock."""
    began = time.monotonic()
    answer = client.check(seconds)
    steps, own = signal_of(answer, job).steps, own_steps(job, began, time.monotonic())
    whole_s = sum(map(seconds_of, own))
    stated = asdict(steps.phases) if steps.phases else {}
    phases = {name: (round(sum(one.get(name, 0) for one in own) / whole_s, 3), stated[name]) for name in stated}
    median_s = statistics.median(seconds_of(step, PAUSES) for step in own)
    return answer, Comparison(steps.counted_by, (round(median_s, 5), steps.median_s), phases)
