"""Whatever is wrong with stallwatch, the job of `run` starts and its exit status comes through."""

import os
import signal
import socket
import subprocess
import threading
from contextlib import suppress

import psutil
import pytest

from support.command import STALLWATCH, stallwatch, wait_for

PROMISED_S = 5
JOB = "sh", "-c", "echo ran; exit 7"


def assert_runs_unwatched(stage, *options, cause, **more):
    run = stage.start(STALLWATCH, "run", *options, *JOB, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **more)
    out, errors = (data.decode() for data in run.communicate(timeout=PROMISED_S))
    assert (run.returncode, out) == (7, "ran\n")
    assert errors.count("\n") == 1 and "not watched" in errors and str(cause) in errors, errors


def test_a_hung_daemon(stage):
    stage.daemon().send_signal(signal.SIGSTOP)
    assert_runs_unwatched(stage, "--socket", stage.socket, cause=stage.socket)


def test_a_missing_daemon(stage):
    assert_runs_unwatched(stage, "--socket", stage.socket, cause="no such socket")


@pytest.mark.parametrize(
    "says", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n", b"\0\0\0\2\xc1\xc1", b"\0\0\1\0" + bytes(9)]
)
def test_a_daemon_that_speaks_garbage_or_hangs_up(stage, says):
    server = stage.enter_context(socket.create_server(str(stage.socket), family=socket.AF_UNIX))

    def serve():
        with suppress(OSError), server.accept()[0] as connection:
            connection.sendall(says)
            while says and connection.recv(1024):
                pass

    threading.Thread(target=serve, daemon=True).start()
    assert_runs_unwatched(stage, "--socket", stage.socket, cause=stage.socket)


def test_a_bad_config_and_one_that_cannot_be_read_to_its_end(stage):
    assert_runs_unwatched(stage, "--config", stage.config("loader = 3"), cause="loader")
    assert_runs_unwatched(stage, "--config", stage.folder / "none", cause="no such file")
    os.mkfifo(fifo := stage.folder / "fifo")
    assert_runs_unwatched(stage, "--config", fifo, cause=fifo)


def test_output_files_that_cannot_be_written(stage):
    (notes := stage.folder / "notes").write_text("mine")
    assert_runs_unwatched(stage, "--json-out", stage.folder / "no/x", cause="no folder")
    assert_runs_unwatched(stage, "--record", notes, cause="not a recording")
    assert notes.read_text() == "mine"
    done = stallwatch("run", "--json-out", "/dev/full", *JOB)
    assert done.returncode == 7 and "no space left" in done.stderr and "Unchecked" in done.stderr


def test_an_earlier_answer_does_not_pass_for_that_of_a_job_that_was_not_watched(stage):
    (earlier := stage.folder / "answer.json").write_text("{}")
    assert_runs_unwatched(stage, "--socket", stage.socket, "--json-out", earlier, cause=stage.socket)
    assert not earlier.exists()


@pytest.mark.parametrize(("fault", "cause"), [("time.sleep(600)", "the probes"), ("os.abort()", "crashed")])
def test_a_probe_that_hangs_or_crashes_as_it_opens(stage, fault, cause):
    (stage.folder / "sitecustomize.py").write_text(
        "import os, sys, threading, time\n"
        "in_probe = lambda: threading.current_thread().name == 'probes'\n"
        f"sys.addaudithook(lambda event, _: event == 'open' and in_probe() and {fault})\n"
    )
    assert_runs_unwatched(stage, cause=cause, env=os.environ | {"PYTHONPATH": str(stage.folder)}, cwd=stage.folder)


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_daemon_that_hangs_or_dies_later_does_not_hold_up_the_end(stage, number):
    daemon, pipes = stage.daemon(), dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    run = stage.start(STALLWATCH, "run", "--socket", stage.socket, "sh", "-c", "echo up; read _; exit 7", **pipes)
    assert run.stdout.readline() == b"up\n"
    daemon.send_signal(number)
    errors = run.communicate(timeout=PROMISED_S)[1].decode()
    assert run.returncode == 7 and str(stage.socket) in errors


def test_a_job_is_watched_from_when_a_slow_daemon_answers(stage):
    daemon, pipes = stage.daemon(), dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    daemon.send_signal(signal.SIGSTOP)
    run = stage.start(STALLWATCH, "run", "--socket", stage.socket, "sh", "-c", "echo $$; read _", **pipes)
    job = f"pid:{int(run.stdout.readline())}"
    daemon.send_signal(signal.SIGCONT)
    wait_for(lambda: job in stallwatch("check", "--json", "--socket", stage.socket).stdout)
    assert job in run.communicate(b"\n")[1].decode()


def test_killing_stallwatch_leaves_the_job_running_and_nothing_else(stage):
    run = stage.start(STALLWATCH, "run", "sh", "-c", "echo $$; exec sleep 600", stdout=subprocess.PIPE)
    job = psutil.Process(int(run.stdout.readline()))
    stage.callback(job.kill)
    ours = [child for child in psutil.Process(run.pid).children(recursive=True) if child != job]
    run.kill()
    run.wait()

    def has_ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_for(lambda: all(map(has_ended, ours)))
    assert not has_ended(job)
