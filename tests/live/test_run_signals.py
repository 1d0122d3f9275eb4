"""The job of `stallwatch run` gets every signal, and inherits what it would have without us."""

import ctypes
import os
import select
import signal
import subprocess
import sys

import psutil
import pytest

from support.command import STALLWATCH, stallwatch, wait_for
from support.terminals import Pty

CATCHABLE = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
ECHO_SIGNALS = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("up", flush=True)
while True:
    received = signal.sigwaitinfo(signal.valid_signals())
    print(received.si_signo, received.si_status, flush=True)
"""


@pytest.fixture
def echoing(stage):
    run = stage.start(STALLWATCH, "run", sys.executable, "-c", ECHO_SIGNALS, stdout=subprocess.PIPE, text=True)
    assert run.stdout.readline() == "up\n"
    wait_for(lambda: "cat" in [child.name() for child in psutil.Process(run.pid).children()])
    return run


def test_every_signal_is_passed_on(echoing):
    for number in CATCHABLE:
        os.kill(echoing.pid, number)
        wait_for(lambda: echoing.poll() is not None or select.select([echoing.stdout], [], [], 0)[0])
        assert echoing.poll() is None and echoing.stdout.readline() == f"{int(number)} 0\n"
    ctypes.CDLL(None).sigqueue(echoing.pid, int(signal.SIGRTMIN), ctypes.c_long(42))
    assert echoing.stdout.readline() == f"{int(signal.SIGRTMIN)} 42\n"


def test_queued_signals_to_the_group_arrive_once_each(echoing):
    for _ in range(3):
        os.killpg(echoing.pid, signal.SIGRTMIN)
    os.kill(echoing.pid, signal.SIGRTMAX)  # passed on after any copy of those
    lines = [echoing.stdout.readline().split()[:1] for _ in range(4)]
    assert lines == [[str(int(signal.SIGRTMIN))]] * 3 + [[str(int(signal.SIGRTMAX))]]


@pytest.mark.parametrize("name", ["SIGPIPE", "SIGXFSZ", "SIGCHLD", "SIGHUP", "SIGINT", "SIGTTOU", "SIGURG"])
def test_dispositions_and_the_mask_are_inherited(name):
    def prepare():
        signal.signal(getattr(signal, name), signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGUSR1, signal.SIGRTMIN})

    command = "grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"
    alone = subprocess.run(command, capture_output=True, text=True, preexec_fn=prepare)
    assert stallwatch("run", *command, preexec_fn=prepare).stdout == alone.stdout


@pytest.mark.parametrize("trap", ["trap '' PIPE", "trap '' XFSZ", ":"])
def test_what_python_ignores_is_inherited_from_a_shell(trap):
    shell, command = ("sh", "-c", f'{trap}; "$@"; exit', "sh"), ("grep", "SigIgn", "/proc/self/status")
    assert stallwatch("run", *command, prefix=shell).stdout == subprocess.check_output([*shell, *command], text=True)


def test_open_and_closed_descriptors_and_odd_variables_are_inherited(stage):
    environment = {"PATH": os.environ["PATH"], "BASH_FUNC_module%%": "() { :; }", "a.b": "\udcff"}
    assert stallwatch("run", "env", "-0", env=environment, errors="surrogateescape").stdout.split("\0")[:-1] == [
        f"{name}={value}" for name, value in environment.items()
    ]
    shell = "sh", "-c", 'exec "$@" <&- 2>&- 7>/dev/null', "sh"
    job = "sh", "-c", "for n in 0 1 2 3 4 5 6 7 8; do [ -e /proc/$$/fd/$n ] && echo $n; done; exit 6"
    done = stallwatch("run", *job, prefix=shell)
    assert (done.returncode, done.stdout.split()) == (6, ["1", "7"])


def test_a_stop_of_the_job_alone_shows_and_passes(stage):
    run = stage.start(STALLWATCH, "run", "sh", "-c", "echo $$; kill -STOP $$; exit 5", stdout=subprocess.PIPE)
    job = int(run.stdout.readline())
    wait_for(lambda: psutil.Process(run.pid).status() == psutil.STATUS_STOPPED)
    os.kill(job, signal.SIGCONT)
    assert run.wait(60) == 5


def test_job_control_in_a_shell(stage):
    terminal = Pty(stage)
    terminal.start("bash", "--norc", env=os.environ | {"TERM": "dumb"})
    terminal.type(f"{STALLWATCH} run sh -c 'echo up$((1+1)); read word; echo got $word; exit 4'\r")
    terminal.wait_for("up2")
    terminal.type("\x1a")
    terminal.wait_for("Stopped")
    terminal.type("fg; echo status $?\r")
    terminal.wait_for(r"(?s)fg; echo status.*exit 4'")
    terminal.type("this\r")
    terminal.wait_for("(?s)got this.*status 4")
