"""Runs each job under a daemon of its own, and collects stallwatch's figures and the job's."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from gpu import table, tape, truth
from stallwatch import Client
from stallwatch.config import Config
from stallwatch.errors import StallwatchError
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context, Unavailable
from stallwatch.probes.queues.burst import Bursts
from stallwatch.probes.queues.rank import RankWatch
from stallwatch.samples import Rank

JOB = Path(__file__).with_name("job.py")
STALLWATCH = (sys.executable, "-c", "from stallwatch.cli.main import main; main()")
# With the search for PyTorch, all of it ends within eight minutes.
LIMIT_S = 400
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


class Failed(Exception):
    """Says why a job gave no figures."""


class _Stage(ExitStack):
    """Starts processes, each with a log in `folder`, and ends them all."""

    def __init__(self, folder, deadline):
        super().__init__()
        self.folder, self._deadline = folder, deadline
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="stallwatch-")))

    def start(self, name, *command, cpus=None, **options):
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **options)
        self.callback(process.wait)
        self.callback(_kill, process)
        if cpus:
            os.sched_setaffinity(process.pid, cpus)
        return process

    @property
    def left_s(self):
        return self._deadline - time.monotonic()

    def wait_for(self, name, process, text, count=1):
        log = self.folder / f"{name}.log"
        while (written := log.read_text(errors="replace")).count(text) < count:
            if process.poll() is not None:
                raise Failed(f"the {name} ended: {written.strip().rpartition(chr(10))[2][:200]} (see {log})")
            if self.left_s < WATCHED_S:
                raise Failed(f"time ran out while the {name} started (see {log})")
            time.sleep(0.1)


def _kill(process):
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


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
    socket, cpus = str(stage.scratch / "socket"), {max(os.sched_getaffinity(0))} if trial.hogs else None
    options = *trial.options, f"--measure={stage.folder}", f"--profiled-steps={PROFILED_STEPS}"
    job = stage.start("job", python, JOB, *options, env=job_env, cpus=cpus)
    stage.wait_for("job", job, "step_time:", WARM_UP_STEPS)
    job.send_signal(signal.SIGUSR1)
    for number in range(trial.hogs):
        stage.start(f"hog-{number}", sys.executable, "-c", "while True: pass", cpus=cpus)
    daemon = stage.start("daemon", *STALLWATCH, "daemon", "--socket", socket, "--state-dir", stage.scratch / "state")
    stage.wait_for("daemon", daemon, "listening")
    answer, began, ended, utilisations = _watch(socket, job.pid, read_nvml)
    daemon.terminate()
    probed_idle = _by_probes(job.pid)
    job.terminate()
    with suppress(subprocess.TimeoutExpired):  # the events are written before the profiler, which may hang, is tried
        job.wait(min(MEASURE_LIMIT_S, max(1.0, stage.left_s)))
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


def run_all(python, job_env, results, described):
    """Prints the table, and returns the exit status."""
    deadline, rows = time.monotonic() + LIMIT_S, []
    for trial in TRIALS:
        print(f"Running the {trial.name} job", flush=True)
        folder, about = results / trial.name, {"machine": described, "job": trial.name}
        folder.mkdir(exist_ok=True)
        (folder / "events.json").unlink(missing_ok=True)
        path = results / tape.PATTERN.replace("*", trial.name)
        with _Stage(folder, deadline) as stage, tape.recording(path, about) as read_nvml:
            try:
                rows.append(_run(trial, stage, python, job_env, read_nvml))
            except (Failed, StallwatchError) as error:
                rows.append(table.Row(name=trial.name, case=trial.case, error=str(error)))
            about["idle_by_events"] = rows[-1].events.idle
    text = table.render(rows, is_root=os.geteuid() == 0)
    (results / "table.txt").write_text(f"{described}\n{text}")
    print(f"\n{text}\nThe logs, traces and NVML's raw answers are in {results}.")
    print(f"To have `make test` replay those answers, copy {tape.PATTERN} to tests/gpu/recordings/.")
    return int(any(table.faults(row, is_root=os.geteuid() == 0) for row in rows))
