"""`stallwatch run`, and the recordings that it makes."""

import json
import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

from support.command import STALLWATCH, answer, assert_one_line, only, stallwatch, wait_for
from support.marks import needs, needs_ebpf
from support.stage import WORKLOADS


def test_streams_and_status_are_the_commands_own():
    done = stallwatch("run", "--", "sh", "-c", "cat; echo oops >&2; exit 7", input="data")
    assert (done.returncode, done.stdout) == (7, "data")
    assert done.stderr.startswith("oops\n") and "Unchecked" in done.stderr


def test_the_command_inherits_nothing_of_ours():
    script = "ulimit -n; ls /proc/self/fd; grep -E 'Sig(Blk|Ign)' /proc/self/status; env | grep -v ^_="

    def low_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    options = {"env": {"PATH": os.environ["PATH"]}, "preexec_fn": low_limit}
    alone = subprocess.run(["sh", "-c", script], capture_output=True, text=True, **options)
    assert stallwatch("run", "sh", "-c", script, **options).stdout == alone.stdout


def test_a_signal_reaches_the_command(stage):
    script = "trap 'exit 9' INT; echo up; while :; do sleep 0.1; done"
    default_sigint = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    run = stage.start(STALLWATCH, "run", "sh", "-c", script, stdout=subprocess.PIPE, **default_sigint)
    assert run.stdout.readline() == b"up\n"
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 9


def test_a_signal_to_the_whole_group_arrives_once(stage):
    script = """
import signal
wanted = {signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
while True:
    print(flush=True)
    print(signal.Signals(signal.sigwait(wanted)).name, end="")
"""
    run = stage.start(STALLWATCH, "run", sys.executable, "-c", script, stdout=subprocess.PIPE, text=True)
    run.stdout.readline()
    wait_for(lambda: len(psutil.Process(run.pid).children()) == 3)  # the job, the watcher and the witness
    for _ in range(3):
        os.killpg(run.pid, signal.SIGUSR1)
        assert run.stdout.readline() == "SIGUSR1\n"
        run.send_signal(signal.SIGUSR2)  # passed on after any copy of the first
        assert run.stdout.readline() == "SIGUSR2\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_it_dies_of_the_commands_signal_after_it_has_answered(stage, number):
    out = stage.folder / "answer.json"
    assert stallwatch("run", "--json-out", out, "sh", "-c", f"kill -{int(number)} $$").returncode == -number
    assert json.loads(out.read_text())["schema"] == 1


def test_a_command_that_cannot_be_run_has_a_shells_exit_status(stage):
    (notes := stage.folder / "notes").write_text("mine")
    assert_one_line(stallwatch("run", "no-such-command"), 127, "not found")
    assert_one_line(stallwatch("run", notes), 126, "permission denied")


@needs_ebpf
@needs("tmux")
def test_a_recording_gives_the_verdicts_that_the_live_run_gave(stage):
    cgroup, recording, out = stage.cgroup(), stage.folder / "job.rec", stage.folder / "answer.json"
    cgroup.limit_cpu(0.4)
    job = ["sh", "-c", f'echo $$ > {cgroup.folder}/cgroup.procs && exec "$@"', "sh", sys.executable, WORKLOADS]
    config = stage.config("interval_s = 0.5\n[tracker]\nmin_loss_share = 0.2")
    done = stallwatch(
        "run", "--config", config, "--record", recording, "--json-out", out, *job, "trainer", "busy", 4, input=""
    )
    live = json.loads(out.read_text())
    assert done.returncode == 0 and "STALL cpu-quota" in done.stderr
    assert only(live, "cpu-quota")["lost"]["share"] == pytest.approx(0.6, abs=0.15)

    replayed = answer("analyze", recording)
    assert replayed["status"] == 3
    for field in ("host", "verdicts", "ruled_out", "not_applicable", "unchecked"):
        assert replayed[field] == live[field]
    assert "trainer;" in stallwatch("flame", recording, "--format", "folded").stdout
    top = stage.terminal("top", recording)
    top.wait_for("recording job.rec", "cpu-quota")
    top.press("f")
    top.wait_for("on CPU: all", "trainer")

    first = recording.read_bytes()
    stallwatch("run", "--record", recording, "true")
    assert (stage.folder / "job.rec.old").read_bytes() == first


def test_it_asks_the_daemon_when_there_is_one(stage):
    stage.daemon("--config", stage.config("interval_s = 0.2"))
    done = stallwatch(
        "run", "--json", "--socket", stage.socket, sys.executable, WORKLOADS, "trainer", "busy", 3, input=""
    )
    (job,) = json.loads(done.stderr)["signals"]["jobs"]
    assert job["name"] == "trainer" and job["ledger"]["running"] > 0.3
    stage.workload("busy")
    done = stallwatch("run", "--json", "--socket", stage.socket, "true")
    assert all(job["name"] != "trainer" for job in json.loads(done.stderr)["signals"]["jobs"])
