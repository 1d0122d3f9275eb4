"""Starts the processes of one run on a GPU, and ends them."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

STALLWATCH = (sys.executable, "-c", "from stallwatch.cli.main import main; main()")
START_LIMIT_S = 120


class Failed(Exception):
    """Says why a job gave no figures."""


class Stage(ExitStack):
    """Starts processes, each with a log in `folder`, and ends them all."""

    def __init__(self, folder):
        super().__init__()
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="stallwatch-")))
        self.socket = str(self.scratch / "socket")

    def start(self, name, *command, cpus=None, **options):
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **options)
        self.callback(process.wait)
        self.callback(_kill, process)
        if cpus:
            os.sched_setaffinity(process.pid, cpus)
        return process

    def start_daemon(self, state):
        daemon = self.start("daemon", *STALLWATCH, "daemon", "--socket", self.socket, "--state-dir", state)
        self.wait_for("daemon", daemon, "listening")
        return daemon

    def log(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def wait_for(self, name, process, text, count=1):
        deadline, see = time.monotonic() + START_LIMIT_S, f"(see {self.folder / name}.log)"
        while (written := self.log(name)).count(text) < count:
            if process.poll() is not None:
                raise Failed(f"the {name} ended: {written.strip().rpartition(chr(10))[2][:200]} {see}")
            if time.monotonic() > deadline:
                raise Failed(f"time ran out while the {name} started {see}")
            time.sleep(0.1)


def _kill(process):
    """Ends a process and all below it. torchrun's ranks are in sessions of their own."""
    if process.returncode is None:
        for one in [root := psutil.Process(process.pid), *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                one.kill()
