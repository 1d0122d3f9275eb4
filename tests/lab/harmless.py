"""Attaches and detaches the step probes again and again, and checks that the job computes what it does unwatched."""

import itertools
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from support import own_clock
from support.command import wait_for
from support.stage import Stage

ROUNDS = 200
# Runs a command under a seccomp filter that kills it for the system calls of uprobes (335 and 336), as the default
# filter of a container refuses calls that it does not know.
SECCOMP = """
import ctypes, os, struct, sys
rules = [(0x20, 0, 0, 0), (0x15, 2, 0, 335), (0x15, 1, 0, 336), (0x06, 0, 0, 0x7FFF0000), (0x06, 0, 0, 0x80000000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
libc, program = ctypes.CDLL(None), struct.pack("HP", len(rules), ctypes.addressof(code))
assert libc.prctl(38, 1, 0, 0, 0) == 0 and libc.prctl(22, 2, program, 0, 0) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


def _uprobes_of(pid):
    """Counts the uprobe links that a process holds. Linux has them from 6.6."""
    count = 0
    for info in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(OSError):
            count += "uprobe" in info.read_text()
    return count


def check(rounds=ROUNDS):
    """Ends a daemon `rounds` times, by SIGKILL and SIGTERM in turn, once some or all of its probes are attached.

    Returns how many steps had the same loss as in an unwatched job.
    """
    with tempfile.TemporaryDirectory(prefix="stallwatch-lab-") as folder, Stage(Path(folder)) as stage:
        job = own_clock.start(stage, step_s=0.01, prefix=(sys.executable, "-c", SECCOMP)).wait_for_steps(1)
        assert "Seccomp:\t2" in Path(f"/proc/{job.process.pid}/status").read_text()
        config = stage.config("interval_s = 0.05")
        for number in range(rounds):
            daemon = stage.daemon("--config", config, "--pid", job.process.pid)
            links = 5 if number % 3 else 1
            wait_for(lambda pid=daemon.pid, links=links: _uprobes_of(pid) >= links, daemon.log.read_text, 0.01)
            job.wait_for_steps(number % 3)
            daemon.send_signal(signal.SIGTERM if number % 2 else signal.SIGKILL)
            daemon.wait()
        watched = [step["loss"] for step in own_clock.own_steps(job.wait_for_steps(3))]
        stage.stop(job.process)
        control = own_clock.start(stage, step_s=0)
        wait_for(lambda: control.panel.steps > len(watched), control.log.read_text)
        unwatched = [step["loss"] for step in itertools.islice(own_clock.own_steps(control), len(watched))]
        assert watched == unwatched and len(set(watched)) > len(watched) / 2
        return len(watched)
