"""Compares the step times and phases that the daemon measures with each job's own clock."""

import tempfile
from pathlib import Path

from stallwatch import Client
from support import own_clock
from support.command import wait_for
from support.stage import Stage

MEDIAN_ERROR, PHASE_ERROR = 0.03, 0.05
STYLES = (
    *("loop", "accumulation", "two_optimizers", "two_optimizers_no_loader", "no_loader", "no_optimizer"),
    *("recomputed", "compiled", "ddp", "fsdp", "lightning", "trainer", "jax"),
)
JOBS = {
    **{style.replace("_", "-"): {"style": style} for style in STYLES},
    "container": {"style": "ddp", "container": True},
    "20-ms": {"step_s": 0.019},
    "30-s": {"step_s": 30},
    "evaluates-and-saves": {"evaluate_every": 12, "save_every": 9},
    "many-ranges": {"ranges": 100},
}


def measure(name):
    with tempfile.TemporaryDirectory(prefix="stallwatch-lab-") as folder, Stage(Path(folder)) as stage:
        stage.daemon()
        job = own_clock.start(stage, **JOBS[name])
        for steps in (1, 2):
            wait_for(lambda steps=steps: job.panel.steps >= steps, job.log.read_text)
        with Client(stage.socket, timeout_s=120) as client:
            own_clock.wait_until(client, job, lambda steps: steps.count)
            return own_clock.compare(client, job, max(5, 1.1 * job.panel.step_s) * (2 if job.panel.save_every else 1))[
                1
            ]


def wrong(name, compared):
    found = [f"its median is {compared.median_error:.1%} off"] if compared.median_error > MEDIAN_ERROR else []
    if compared.phase_error is None:
        return found if name == "jax" else [*found, "it has no phases"]
    return [*found, f"a phase is {compared.phase_error:.1%} off"] if compared.phase_error > PHASE_ERROR else found
