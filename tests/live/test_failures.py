"""Hangs and crashes of real jobs. `make lab` has every kind, with the default wait before a verdict."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from lab import failures, pythons, uprobes
from stallwatch import Client
from support import fates
from support.command import answer, stallwatch, wait_for
from support.launchers import launch
from support.load import start_load
from support.marks import needs_ebpf, needs_two_cpus
from support.model_servers import python_server

pytestmark = [needs_ebpf, needs_two_cpus]
IMPATIENT = "[tracker]\nhang_s = 4"


def test_the_rank_that_raised_is_named_and_not_those_that_followed():
    assert failures.wrong("exception", failures.measure(["exception"], 1)["exception"], timed=False) == []


def test_a_fatal_signal_is_noted_before_the_exit_and_a_handled_one_is_not():
    assert fates.noted() == fates.ENDS


def test_a_server_that_exits_with_an_error_has_crashed_and_one_that_is_stopped_has_not(stage):
    daemon, stopped, failing = stage.daemon(), python_server(stage), python_server(stage)
    watch = stage.watch("--socket", stage.socket)
    for server in (stopped, failing):
        start_load(stage, server, rate=20)
    with Client(stage.socket, timeout_s=120) as client:
        ids = {f"pid:{server.pid}" for server in (stopped, failing)}
        wait_for(lambda: ids <= {job.id for job in client.check(1).signals.jobs or () if job.requests})
        client.check(2)
    stopped.process.terminate()
    stopped.process.wait()
    failing.set(exit=3)
    assert "exited with status 3" in watch.wait_for(case=failures.CRASH, job=f"pid:{failing.pid}")["summary"]
    assert daemon.log.read_text().count(f"open risk {failures.CRASH}") == 1


def test_a_command_finds_a_job_that_hung_before_it_started(stage):
    job = launch(stage, "torchrun", container=True, script=failures.SCRIPT, play="deadlock", rank=1).wait_for_steps(1)
    Path(f"{job.panel_path}.go").touch()
    wait_for(Path(f"{job.panel_path}.began").exists)
    config = "--config", stage.config(IMPATIENT)
    found = answer("check", *config)
    (verdict,) = (one for one in found["verdicts"] if one["case"] == failures.HANG)
    assert found["status"] == 3 and verdict["ranks"] == [1] and "as does its thread prefetch" in verdict["summary"]
    text = stallwatch("stacks", *config).stdout
    assert text.index("Rank 1, PID") < text.index("prefetch waits for a lock") < text.index("Rank 0, PID"), text


def test_a_file_whose_name_is_no_text_spoils_no_answer(stage):
    os.mkfifo(path := os.fsencode(stage.public) + b"/caf\xe9")
    job = stage.start(
        sys.executable,
        "-c",
        f"import os; print(flush=True); os.read(os.open({path}, os.O_RDWR), 1)",
        stdout=subprocess.PIPE,
    )
    job.stdout.readline()
    assert "/caf\\xe9" in stallwatch("stacks", "--pid", job.pid, "--config", stage.config("")).stdout


def test_the_arguments_of_an_nccl_collective_and_the_sender_of_a_signal_are_read():
    assert uprobes.notes_collectives_and_exits()


@pytest.mark.parametrize("python", pythons.installed())
def test_the_stacks_of_each_installed_python(stage, python):
    (script := stage.public / "locked.py").write_text(
        "import threading\nlock = threading.Lock()\ndef refill():\n    with lock: pass\nlock.acquire()\n"
        "threading.Thread(target=refill).start()\nprint(flush=True)\nthreading.Event().wait()\n"
    )
    job = stage.start(python, script, stdout=subprocess.PIPE)
    job.stdout.readline()
    main, other = answer("stacks", "--pid", job.pid, "--config", stage.config(""))["jobs"][0]["groups"][0]["threads"]
    assert main["doing"] == "waits for an event or a condition" and main["frames"][0].endswith("/locked.py:8)")
    assert other["doing"] == "waits for a lock" and other["frames"][-1].endswith("/locked.py:4)")
