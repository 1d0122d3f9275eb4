"""Runs each of `programs.py` healthy and then with its fault, under a daemon that has to find it."""

import re
import shutil
import subprocess
import time
from contextlib import closing
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from gpu.stage import STALLWATCH, Failed, Stage
from gpu.table import IDLE_ERROR, STEP_ERROR, cell, columns
from stallwatch import Client
from stallwatch.errors import StallwatchError

PROGRAMS = Path(__file__).with_name("programs.py")
WARM_UP_STEPS, SETTLE_S, HEALTHY_S, VERDICT_LIMIT_S, PRICED_S = 5, 4, 16, 60, 12
HEAD = (
    ("", "step, ms", "", "lost, %", "", "", "", ""),
    ("program", "ours", "its own", "ours", "its own", "verdicts", "after, s", "result"),
)


class Scenario(NamedTuple):
    name: str
    modules: tuple[str, ...]
    verdicts: dict[str, str]
    """By case, words that the summary must have. No other stall or risk may come, from its start to its end."""
    ranks: int = 0
    """How many torchrun starts, if it does."""
    is_priced: bool = False
    beside: str | None = None
    """A program that runs as another job."""


SCENARIOS = (
    Scenario("resnet", ("torchvision",), {"input-bound": "augment"}, ranks=1, is_priced=True),
    Scenario("nccl", (), {"collective-hang": "Rank 1 has not entered", "rank-crash": "gave up waiting"}, ranks=2),
    Scenario("cuda-graphs", (), {"job-hang": "waits for its GPU"}),
    Scenario("shared", (), {"step-slowdown": "another job also uses"}, is_priced=True, beside="neighbour"),
    Scenario("llama", ("transformers", "accelerate"), {"rank-crash": "exited with status 1"}),
    Scenario("compiled", ("lightning",), {"rank-crash": "Xid 43"}),
    Scenario("jax", ("jax",), {"step-slowdown": ""}, is_priced=True),
    Scenario("server", ("transformers",), {"request-latency": ""}),
)


class Result(NamedTuple):
    """Holds what stallwatch said of a program, and what the program measured itself."""

    scenario: Scenario
    step_s: float | None = None
    own_step_s: float | None = None
    lost: float | None = None
    own_lost: float | None = None
    verdicts: tuple[tuple[str, str], ...] = ()
    """Each case, with its summary."""
    early: tuple[str, ...] = ()
    """The cases that were raised before the fault."""
    after_s: float | None = None
    error: str | None = None


def faults(result):
    if result.error:
        return [result.error]
    expected, found = result.scenario.verdicts, []
    if result.step_s is None or abs(result.step_s / result.own_step_s - 1) > STEP_ERROR:
        found.append("our step time is off")
    if result.scenario.is_priced and (result.lost is None or abs(result.lost - result.own_lost) > IDLE_ERROR):
        found.append("our cost is off")
    false = {*result.early, *(case for case, _ in result.verdicts if case not in expected)}
    right = {case for case, summary in result.verdicts if case in expected and expected[case] in summary}
    return [
        *found,
        *(f"false alarm: {one}" for one in sorted(false)),
        *(f"missed {one}" for one in {*expected} - right),
    ]


def _own_times_s(stage, began, ended):
    rows = re.findall(r"step_time: ([\d.]+) s at ([\d.]+)", stage.log("job"))
    if times_s := [float(seconds) for seconds, at in rows if began <= float(at) <= ended]:
        return times_s
    raise Failed(f"the job made no step (see {stage.folder / 'job.log'})")


def _our_step_s(answer):
    jobs = answer.signals.jobs or ()
    times_s = (job.requests.p50_s if job.requests else job.steps and job.steps.median_s for job in jobs)
    return next(filter(None, times_s), None)


def _alarms(answer):
    return [one for one in answer.verdicts if one.kind != "note"]


def _save_output(stage, name):
    """Keeps what a user would see now."""
    for command in ("check", "stacks"):
        stage.start(f"{name}-{command}", *STALLWATCH, command, "--socket", stage.socket).wait()


def _await_verdicts(client, cases):
    """Returns after how long the first of the cases was raised, once all have been or time has run out."""
    began, seen = time.monotonic(), {}
    for answer in client.follow():
        seen = {one.case: time.monotonic() - began for one in _alarms(answer) if one.case in cases} | seen
        if seen.keys() == cases or time.monotonic() > began + VERDICT_LIMIT_S:
            break
    return min(seen.values(), default=None)


def _run(scenario, stage, python, job_env):
    shutil.rmtree(stage.folder / "state", ignore_errors=True)
    daemon, fault = stage.start_daemon(stage.folder / "state"), stage.scratch / "fault"
    whole, start, client = (stage.enter_context(closing(Client(stage.socket))) for _ in range(3))
    whole.begin(), start.begin()
    if scenario.beside:
        stage.start(scenario.beside, python, PROGRAMS, scenario.beside, fault, env=job_env)
    torchrun = "-m", "torch.distributed.run", f"--nproc-per-node={scenario.ranks}", "--master-addr=127.0.0.1"
    command = python, *(torchrun if scenario.ranks else ()), PROGRAMS, scenario.name, fault
    stage.wait_for("job", stage.start("job", *command, env=job_env, cwd=stage.folder), "step_time:", WARM_UP_STEPS)
    client.check(SETTLE_S)
    began, healthy = time.monotonic(), client.check(HEALTHY_S)
    healthy_s = _own_times_s(stage, began, time.monotonic())
    _save_output(stage, "healthy")
    result = Result(scenario, _our_step_s(healthy), median(healthy_s))
    result = result._replace(early=tuple(one.case for one in _alarms(start.end())))
    fault.touch()
    began, after_s = time.monotonic(), _await_verdicts(client, scenario.verdicts.keys())
    if scenario.is_priced:
        time.sleep(PRICED_S)
        result = result._replace(own_lost=1 - mean(healthy_s) / mean(_own_times_s(stage, began, time.monotonic())))
    _save_output(stage, "faulty")
    alarms = _alarms(whole.end())
    daemon.terminate(), daemon.wait()
    return result._replace(
        lost=next((one.lost.share for one in alarms if one.lost and scenario.is_priced), None),
        verdicts=tuple((one.case, one.summary) for one in alarms),
        after_s=after_s,
    )


def _lacking(python, job_env, modules):
    script = "import importlib.util, sys; print(*(one for one in sys.argv[1:] if not importlib.util.find_spec(one)))"
    return subprocess.check_output([python, "-c", script, *modules], env=job_env, text=True).strip()


def _cells(result):
    return (
        result.scenario.name,
        *(cell(seconds, 1000) for seconds in (result.step_s, result.own_step_s)),
        *(cell(share, 100) for share in (result.lost, result.own_lost)),
        ", ".join(sorted(case for case, _ in result.verdicts)) or "none",
        cell(result.after_s, 1),
        "FAILED" if faults(result) else "ok",
    )


def run_all(scenarios, python, job_env, results):
    """Returns the table, and whether all in it is right."""
    rows, remarks = [], []
    for scenario in scenarios:
        if lacking := _lacking(python, job_env, scenario.modules):
            remarks.append(f"{scenario.name}: skipped, as it needs {lacking}\n")
            continue
        print(f"Running the {scenario.name} program", flush=True)
        with Stage(results / scenario.name) as stage:
            try:
                rows.append(_run(scenario, stage, python, job_env))
            except (Failed, StallwatchError) as error:
                rows.append(Result(scenario, error=str(error)))
    remarks += [f"{row.scenario.name}: {fault}\n" for row in rows for fault in faults(row)]
    return f"{columns([*HEAD, *map(_cells, rows)])}\n{''.join(remarks)}", not any(map(faults, rows))
