"""Commands end with their terminal and leave nothing behind, and those that do not use it go on."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support.command import STALLWATCH, stallwatch, wait_for
from support.marks import needs, needs_ebpf
from support.stage import Terminal
from support.terminals import Pty

PROMISED_S = 5
IGNORING_SIGHUP = ("sh", "-c", 'trap "" HUP; exec "$@"', "sh")


@pytest.fixture
def scratch(stage, monkeypatch):
    """The folder for the commands' temporary files."""
    (folder := stage.folder / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("TERM", "xterm")
    return folder


def start(stage, terminal, sighup, *arguments, **options):
    if sighup == "never sent":  # it is not the controlling terminal
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.theirs)
        return stage.start(STALLWATCH, *arguments, **streams | options)
    return terminal.start(*(IGNORING_SIGHUP if sighup == "ignored" else ()), STALLWATCH, *arguments, **options)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def family(pid):
    return [process := psutil.Process(pid), *process.children(recursive=True)]


def bpf_programs(pid):
    held = set()
    for info in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(OSError):
            held.update(re.findall(r"prog_id:\s+(\d+)", info.read_text()))
    return held


def assert_all_end(processes):
    left = psutil.wait_procs(processes, PROMISED_S)[1]
    left = [process for process in left if is_running(process)]
    commands = [process.cmdline() for process in left]
    for process in left:
        process.kill()
    assert commands == []


@pytest.mark.parametrize("sighup", ["sent", "ignored", "never sent"])
@pytest.mark.parametrize(
    ("arguments", "sign"),
    [
        ("top", "ruled out"),
        ("watch", "Watching"),
        ("check --duration 10m", "Watching"),
        ("flame --duration 10m -o out.svg", "Watching"),
        ("report --duration 10m -o out.html", "Watching"),
        ("daemon --socket d.sock --state-dir state", "listening"),
        ("accept --save good.json -- sh benchmark", "under way"),
    ],
)
def test_a_command_ends_with_its_terminal(stage, scratch, sighup, arguments, sign):
    (stage.folder / "benchmark").write_text("trap '' HUP TERM; sleep 600 & echo under way; wait")
    terminal = Pty(stage)
    process = start(stage, terminal, sighup, *arguments.split(), cwd=stage.folder)
    terminal.wait_for(sign)
    processes = family(process.pid)
    terminal.hang_up()
    assert_all_end(processes)
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("sighup", ["sent", "never sent"])
def test_fleet_ends_its_connections(stage, scratch, sighup):
    (ssh := stage.folder / "ssh").write_text("#!/bin/sh\ntrap '' HUP; exec sleep 600\n")
    ssh.chmod(0o755)
    (stage.folder / "clush.conf").write_text(f"[Main]\nssh_path = {ssh}\n")
    terminal, environment = Pty(stage), os.environ | {"CLUSTERSHELL_CFGDIR": str(stage.folder)}
    environment["PATH"] = f"{stage.folder}:{os.environ['PATH']}"
    process = start(stage, terminal, sighup, "fleet", "-w", "127.0.0.[1-3]", env=environment)
    wait_for(lambda: [one.name() for one in family(process.pid)[1:]] == ["sleep"] * 3, terminal.text)
    processes = family(process.pid)
    terminal.hang_up()
    assert_all_end(processes)


@needs_ebpf
@needs("tmux")
def test_top_under_make_ends_with_the_tmux_server(stage, scratch):
    (stage.folder / "Makefile").write_text(f"run:\n\t{STALLWATCH} top\n")
    terminal = Terminal(stage.public / "tmux")
    stage.callback(terminal.tmux, "kill-server")
    terminal.tmux("new-session", "-d", "-x", "80", "-y", "24", "-c", stage.folder, "bash", "--norc")
    terminal.press("make run", "Enter")
    terminal.wait_for("ruled out")
    processes = family(int(terminal.tmux("display-message", "-p", "#{pane_pid}").stdout))
    assert any(bpf_programs(process.pid) for process in processes)
    terminal.tmux("kill-server")
    assert_all_end(processes)
    assert list(scratch.iterdir()) == []


def test_a_command_that_is_stuck_is_ended_for_it(stage, scratch):
    script = """
import ctypes, signal
from stallwatch.cli.hangup import end_with_terminal, scratch_folder
with end_with_terminal(), scratch_folder():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    print("stuck", flush=True)
    ctypes.CDLL(None).pause()
"""
    terminal = Pty(stage)
    process = terminal.start(sys.executable, "-c", script)
    terminal.wait_for("stuck")
    terminal.hang_up()
    assert process.wait(PROMISED_S) == 129 and list(scratch.iterdir()) == []


def test_watch_ends_when_its_reader_has_gone(stage):
    stage.daemon()
    process = stage.start(STALLWATCH, "watch", "--socket", stage.socket, stdout=subprocess.PIPE)
    process.stdout.close()
    assert process.wait(30) == 1


def test_watch_exits_with_1_if_its_reader_went_before_it_started(stage):
    """The hangup then comes while the command still sets up. Several at once vary the moment."""
    read_end, write_end = os.pipe()
    os.close(read_end)
    processes = [stage.start(STALLWATCH, "watch", "--socket", stage.socket, stdout=write_end) for _ in range(8)]
    os.close(write_end)
    assert {process.wait(60) for process in processes} == {1}


def test_what_does_not_write_to_the_terminal_goes_on(stage, scratch):
    terminal, check = Pty(stage), ("check", "--duration", 5, "--json", "--socket", stage.socket)
    with (stage.folder / "log").open("w") as log, (stage.folder / "out").open("w") as out:
        places = "--socket", stage.socket, "--state-dir", stage.folder / "state"
        daemon = start(stage, terminal, "never sent", "daemon", *places, stderr=log)
        wait_for(lambda: "listening" in (stage.folder / "log").read_text())
        redirected = start(stage, terminal, "never sent", *check, stdout=out)
    under_nohup = terminal.start("nohup", STALLWATCH, *check, cwd=stage.folder)
    terminal.wait_for("(?s)nohup.*Watching|Watching.*nohup")
    terminal.hang_up()
    assert {redirected.wait(60), under_nohup.wait(60)} <= {0, 3}
    assert all('"verdicts"' in (stage.folder / name).read_text() for name in ("out", "nohup.out"))
    assert daemon.poll() is None and stallwatch("status", "--socket", stage.socket).returncode == 0


@pytest.mark.parametrize(("sighup", "received"), [("sent", 1), ("ignored", 0), ("never sent", 0)])
def test_run_ends_and_leaves_its_job_alone(stage, sighup, received):
    script = """
import signal, subprocess, sys
count = []
if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: count.append(1))
worker = subprocess.Popen(["sleep", "600"])
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(open("result", "w").write(f"{len(count)} {worker.poll()}")))
print("training", flush=True)
while True:
    signal.pause()
"""
    terminal, out = Pty(stage), stage.folder / "answer.json"
    run = start(stage, terminal, sighup, "run", "--json-out", out, sys.executable, "-c", script, cwd=stage.folder)
    terminal.wait_for("training")
    (job,) = (one for one in psutil.Process(run.pid).children() if one.cmdline()[1:2] == ["-c"])
    of_job = family(job.pid)
    stage.callback(lambda: [one.kill() for one in of_job if is_running(one)])
    ours = [one for one in family(run.pid) if one not in of_job]
    terminal.hang_up()
    assert_all_end(ours)
    job.send_signal(signal.SIGUSR1)
    result = stage.folder / "result"
    assert wait_for(lambda: result.exists() and result.read_text()) == f"{received} None"
    assert '"verdicts"' in out.read_text()


def test_run_gives_the_status_of_a_job_that_ends_with_the_terminal(stage):
    terminal = Pty(stage)
    run = terminal.start(STALLWATCH, "run", "sh", "-c", "trap 'exit 7' HUP; echo up; while :; do sleep 0.1; done")
    terminal.wait_for("up")
    terminal.hang_up()
    assert run.wait(PROMISED_S) == 7
