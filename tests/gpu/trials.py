"""Runs each job under a daemon of its own, and collects stallwatch's figures and the job's."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from gpu import table, tape, truth
from gpu.stage import Failed, Stage
from stallwatch import Client
from stallwatch.config import Config
from stallwatch.errors import StallwatchError
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context, Unavailable
from stallwatch.probes.queues.burst import Bursts
from stallwatch.probes.queues.rank import RankWatch
from stallwatch.samples import Rank

JOB = Path(__file__).with_name("job.py")
WARM_UP_STEPS, PROFILED_STEPS, SETTLE_TICKS = 20, 50, 6
WATCHED_S, BURST_S, MEASURE_LIMIT_S = 20, 2.0, 30


class Trial(NamedTuple):
    name: str
    options: tuple[str, ...]
    case: str | None = None
    hogs: int = 0


TRIALS = (
    Trial("healthy", ("--batch=8192",)),
    Trial("input-bound", ("--batch=2048", "--workers=1", "--sync=loss", "--delay-s=0.2"), "input-bound"),
    Trial("launch-bound", ("--batch=16", "--width=256"), "launch-bound"),
    Trial("cpu-starved", ("--batch=1024",), "cpu-contention", hogs=3),
)


def _by_probes(pid):
    """Returns the idle share that a burst of probes gives with no help from NVML, as it has to under MIG."""
    rank, watch = Rank(pid=pid, tid=pid, name=""), RankWatch(pid)
    with closing(Context(Host(), Config())) as context, suppress(Unavailable):
        began = time.monotonic()
        watch.add(rank, Bursts(context).run([rank], BURST_S)[pid], began, time.monotonic())
    return feeding.idle if (feeding := watch.describe().feeding) else None


def _job_in(answer, pid):
    return next((job for job in answer.signals.jobs if any(rank.pid == pid for rank in job.ranks)), None)


def _watch(socket, pid, read_nvml):
    """Returns the answer for a steady period, when that was, and the utilisation of the job's GPU at each tick."""
    utilisations = []
    with closing(Client(socket)) as period, closing(Client(socket)) as ticks:
        period.track(pids=[pid])
        answers = ticks.follow()
        for _ in range(SETTLE_TICKS):
            next(answers)
        period.begin()
        began = time.monotonic()
        while time.monotonic() < began + WATCHED_S:
            answer = next(answers)
            read_nvml()
            own = {one for rank in job.ranks for one in rank.accelerators} if (job := _job_in(answer, pid)) else ()
            gpus = (gpu for gpu in answer.signals.gpus or () if gpu.address in own)
            utilisations += [gpu.utilisation for gpu in gpus if gpu.utilisation is not None]
        return period.end(), began, time.monotonic(), utilisations


def _run(trial, stage, python, job_env, read_nvml):
    cpus = {max(os.sched_getaffinity(0))} if trial.hogs else None
    options = *trial.options, f"--measure={stage.folder}", f"--profiled-steps={PROFILED_STEPS}"
    job = stage.start("job", python, JOB, *options, env=job_env, cpus=cpus)
    stage.wait_for("job", job, "step_time:", WARM_UP_STEPS)
    job.send_signal(signal.SIGUSR1)
    for number in range(trial.hogs):
        stage.start(f"hog-{number}", sys.executable, "-c", "while True: pass", cpus=cpus)
    daemon = stage.start_daemon(stage.scratch / "state")
    answer, began, ended, utilisations = _watch(stage.socket, job.pid, read_nvml)
    daemon.terminate()
    probed_idle = _by_probes(job.pid)
    job.terminate()
    with suppress(subprocess.TimeoutExpired):  # the events are written before the profiler, which may hang, is tried
        job.wait(MEASURE_LIMIT_S)
    if (found := _job_in(answer, job.pid)) is None:
        raise Failed("stallwatch did not find the job")
    trace = stage.folder / "trace.json"
    own = (one for one in answer.verdicts if one.job == found.id and (one.kind != "note" or one.case == trial.case))
    return table.Row(
        name=trial.name,
        case=trial.case,
        ours=truth.Figures(found.steps and found.steps.median_s, 1 - mean(utilisations) if utilisations else None),
        probed_idle=probed_idle,
        events=truth.by_events(stage.folder / "events.json", began, ended),
        profiler=truth.by_trace(json.loads(trace.read_text()), PROFILED_STEPS) if job.poll() == 0 else truth.Figures(),
        verdicts={one.case: one.lost and one.lost.share for one in own},
        unchecked=next((one.reason for one in answer.unchecked if one.case == trial.case), None),
    )


def run_all(trials, python, job_env, results, described):
    """Returns the table, and whether all in it is right."""
    rows, is_root = [], os.geteuid() == 0
    for trial in trials:
        print(f"Running the {trial.name} job", flush=True)
        about, path = {"machine": described, "job": trial.name}, results / tape.PATTERN.replace("*", trial.name)
        with Stage(results / trial.name) as stage, tape.recording(path, about) as read_nvml:
            (stage.folder / "events.json").unlink(missing_ok=True)
            try:
                rows.append(_run(trial, stage, python, job_env, read_nvml))
            except (Failed, StallwatchError) as error:
                rows.append(table.Row(name=trial.name, case=trial.case, error=str(error)))
            about["idle_by_events"] = rows[-1].events.idle
    return table.render(rows, is_root=is_root), not any(table.faults(row, is_root=is_root) for row in rows)
