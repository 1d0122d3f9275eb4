"""`stallwatch run --steps` reads a job's steps from its output, and leaves that output as it is."""

import fcntl
import json
import os
import random
import signal
import struct
import subprocess
import sys
import termios

import psutil
import pytest

from support.command import PATIENCE_S, STALLWATCH, assert_one_line, stallwatch, wait_for
from support.marks import needs_root
from support.stage import as_nobody
from support.terminals import Pty

RUN = (STALLWATCH, "run", "--steps")
TRAINER = """
import statistics, sys, time
times, before = [], time.monotonic()
for step in range(int(sys.argv[1])):
    time.sleep(0.1)
    times.append(time.monotonic() - before)
    before += times[-1]
    print(f"step_time: {times[-1]:.4f} s")
print(statistics.median(times))
"""


def steps_of(done):
    (job,) = json.loads(done.stderr[done.stderr.index("{") :])["signals"]["jobs"]
    assert job["steps"]["counted_by"] == "output" and job["steps"]["phases"] is None
    assert job["steps"]["median_s"] == pytest.approx(float(done.stdout.split()[-1]), rel=0.03)
    return job


@needs_root
def test_an_ordinary_user_gets_steps_baseline_and_goodput():
    done = stallwatch("run", "--steps", "--json", sys.executable, "-uc", TRAINER, 120, prefix=as_nobody())
    job = steps_of(done)
    assert job["steps"]["count"] == pytest.approx(120, abs=5) and job["goodput"] > 0.7
    assert job["steps"]["baseline_s"] == pytest.approx(job["steps"]["median_s"], rel=0.1)


def test_the_daemon_takes_steps_that_a_buffer_held_to_the_end(stage):
    stage.daemon("--config", stage.config("interval_s = 0.2"))
    command = "--socket", stage.socket, "env", "PYTHONUNBUFFERED=", sys.executable, "-c", TRAINER, 35
    done = stallwatch("run", "--steps", "--json", *command)
    assert steps_of(done)["steps"]["count"] == 35 and "python -u" in done.stderr


def test_each_stream_arrives_byte_for_byte(stage):
    (path := stage.folder / "data").write_bytes(data := random.Random(1).randbytes(5 << 20))
    script = f"cat {path}; cat {path} >&2; printf end; exit 7"
    done = subprocess.run([*RUN, "sh", "-c", script], capture_output=True, timeout=PATIENCE_S)
    assert done.returncode == 7 and done.stdout == data + b"end" and done.stderr.startswith(data)


def test_streams_to_one_place_keep_their_order_and_no_match_is_told():
    script = "for n in $(seq 300); do echo a; echo b >&2; done"
    text = subprocess.check_output([*RUN, "sh", "-c", script], stderr=subprocess.STDOUT, text=True)
    assert text.startswith("a\nb\n" * 300 + "stallwatch: no line") and "'step_time: 0.412 s'" in text


def test_the_job_inherits_nothing_more_and_closed_streams_stay_closed():
    shell = "sh", "-c", 'exec "$@" <&- 2>&- 7>/dev/null', "sh"
    job = "sh", "-c", "for n in $(seq 0 30); do [ -e /proc/$$/fd/$n ] && echo $n; done; exit 6"
    done = stallwatch("run", "--steps", *job, prefix=shell)
    assert (done.returncode, done.stdout.split()) == (6, ["1", "7"])


def test_a_reader_that_leaves_ends_the_job_and_a_full_disk_does_not(stage):
    run = stage.start(*RUN, "yes", stdout=subprocess.PIPE)
    assert run.stdout.readline() == b"y\n"
    run.stdout.close()
    assert run.wait(PATIENCE_S) == -signal.SIGPIPE
    done = stallwatch("run", "--steps", "seq", 100000, prefix=("sh", "-c", '"$@" >/dev/full', "sh"))
    assert done.returncode == 0 and "could not be written: no space left" in done.stderr


def test_a_helper_that_outlives_the_job_does_not_hold_up_run(stage):
    script = "exec 3<&0; cat <&3 & exit 3"
    run = stage.start(*RUN, "sh", "-c", script, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert run.wait(PATIENCE_S) == 3
    assert run.communicate(b"late", PATIENCE_S)[0] == b"late"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_output_flows_when_stallwatch_is_killed_or_stuck(stage, number):
    run = stage.start(*RUN, "sh", "-c", "echo $$; read _; seq 500000", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    job, top = int(run.stdout.readline()), psutil.Process(run.pid)

    def relays():
        """Returns them once each has its standby."""
        found = [one for one in top.children() if "sh" in [child.name() for child in one.children()]]
        return found if len(found) == 2 else None

    ready = wait_for(relays)
    spared = {job, *(one.pid for one in ready if number == signal.SIGSTOP)}
    ours = [top, *(one for one in top.children() if one.pid not in spared)]
    for process in reversed(ours):
        process.send_signal(number)
    run.stdin.close()
    assert b"500000\n" in iter(run.stdout.readline, b"")
    run.stdout.close()


def test_a_terminal_stays_one(stage):
    script = """
import os, signal, time
show = lambda *_: print("size", *os.get_terminal_size(1), os.isatty(2), "\\x1b[1m")
signal.signal(signal.SIGWINCH, show)
try:
    show()
    time.sleep(600)
except KeyboardInterrupt:
    print("last words")
"""
    terminal = Pty(stage)
    run = terminal.start("env", "--default-signal=INT", *RUN, sys.executable, "-c", script)
    terminal.wait_for(r"size 80 24 True \x1b\[1m\r\n")
    fcntl.ioctl(terminal.theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, 132, 0, 0))
    terminal.wait_for("size 132 50")
    terminal.type("\x03")
    terminal.wait_for("(?s)last words.*no line")
    wait_for(lambda: terminal.text() and run.poll() == 0)


def test_job_control_in_a_shell(stage):
    terminal = Pty(stage)
    terminal.start("bash", "--norc", env=os.environ | {"TERM": "dumb"})
    terminal.type(f"{' '.join(RUN)} sh -c 'echo up$((1+1)); read word; echo got $word; exit 4'\r")
    terminal.wait_for("up2")
    terminal.type("\x1a")
    terminal.wait_for("Stopped")
    terminal.type("fg; echo status $?\r")
    terminal.wait_for(r"(?s)fg; echo status.*exit 4'")
    terminal.type("this\r")
    terminal.wait_for("(?s)got this.*status 4")


def test_a_hangup_reaches_the_job_and_ends_the_relay(stage):
    terminal = Pty(stage)
    run = terminal.start(*RUN, "sh", "-c", "trap 'exit 7' HUP; echo up; while :; do sleep 0.1; done")
    terminal.wait_for("up")
    family = psutil.Process(run.pid).children(recursive=True)
    terminal.hang_up()
    assert run.wait(PATIENCE_S) == 7
    wait_for(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in family))


def test_bad_patterns_are_refused():
    assert_one_line(stallwatch("run", "--time-pattern", "no group", "true"), 2, "one group")
    assert_one_line(stallwatch("run", "--time-pattern", "(a)", "--pattern", "(b)", "true"), 2, "not both")
