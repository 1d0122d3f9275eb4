"""Real PyTorch and JAX jobs that the daemon finds by itself. The lab's scenarios have each launcher."""

import subprocess
import time

import pytest

from stallwatch import Client
from support.command import STALLWATCH, wait_for
from support.launchers import PYTHON, launch, require_frameworks
from support.marks import needs_ebpf, needs_two_cpus

pytestmark = [needs_ebpf, needs_two_cpus]
JAX_LOOP = """
import jax
step, x = jax.jit(lambda x: jax.numpy.tanh(x @ x)), jax.numpy.ones((300, 300))
while True:
    x = step(x).block_until_ready()
"""


@pytest.fixture
def client(stage):
    stage.daemon()
    with Client(stage.socket, timeout_s=120) as client:
        yield client


def until(client, holds):
    """Returns the first answer of which `holds` is true."""
    answers = []
    wait_for(lambda: answers.append(client.check()) or holds(answers[-1]), lambda: answers[-1], 0.3)
    return answers[-1]


def ranks_by_job(answer):
    return {job.id: [rank.rank for rank in job.ranks] for job in answer.signals.jobs if job.origin == "framework"}


def test_one_job_through_an_evaluation_a_checkpoint_a_slow_loader_and_noisy_neighbours(stage, client):
    job = launch(stage, "python").wait_for_steps()
    panel = job.panel

    def is_in(phase):
        return lambda answer: any(one.case == "input-bound" and phase in one.reason for one in answer.unchecked)

    panel.transform_s, panel.evaluates = 0.015, 1
    until(client, is_in("in evaluation"))
    panel.transform_s, panel.evaluates, panel.saves = 0, 0, 1
    until(client, is_in("in a checkpoint"))
    assert "input-bound" not in (stage.folder / next(stage.folder.glob("daemon-*.log"))).read_text()

    panel.transform_s, panel.saves = 0.09, 0
    until(client, lambda answer: any(one.case == "input-bound" for one in answer.verdicts))
    waited_s, began = panel.input_s, time.monotonic()
    answer = client.check(3)
    logged_share = (panel.input_s - waited_s) / (time.monotonic() - began)
    (verdict,) = [one for one in answer.verdicts if one.case == "input-bound"]
    assert f"Job {job.process.pid} (torch_job.py, root)" in verdict.summary and "for 1 loader," in verdict.summary
    others = sum(one.lost.recent_share for one in answer.verdicts if one.lost and one is not verdict)
    assert verdict.lost.recent_share == pytest.approx(logged_share, abs=0.05 + others)

    panel.transform_s = 0
    for _ in range(4):
        stage.workload("busy", name="greedy")
    answer = until(client, lambda answer: any(one.culprit == "greedy" for one in answer.verdicts))
    assert {one.job for one in answer.verdicts if one.lost} == {f"pid:{job.process.pid}"}


def test_two_jobs_side_by_side_stay_two(stage, client):
    jobs = [launch(stage, "torchrun", workers=0), launch(stage, "torchrun", container=True, workers=0)]
    for job in jobs:
        job.wait_for_steps(3)
    answer = until(client, lambda answer: list(ranks_by_job(answer).values()) == [[0, 1], [0, 1]])
    assert f"pid:{jobs[0].process.pid}" in ranks_by_job(answer)


def test_a_jax_job_is_found_and_stallwatch_in_its_script_is_no_rank(stage, client):
    require_frameworks()
    (stage.public / "fit.py").write_text(JAX_LOOP)
    script = f"{PYTHON} fit.py & while :; do {STALLWATCH} check --config /dev/null --pid $$ --duration 1 --json; done"
    shell = stage.start("sh", "-c", script, cwd=stage.public, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    answer = until(client, ranks_by_job)
    assert [job.name for job in answer.signals.jobs if job.origin == "framework"] == ["fit.py"]
    named = client.track(pids=[shell.pid])
    (whole,) = [job for job in client.check(2).signals.jobs if job.id in named]
    assert [rank.name for rank in whole.ranks] == ["fit.py"]
