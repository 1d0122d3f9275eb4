"""Commands beside a real daemon: `run`, whose job the daemon finds too, and readers with few rights."""

import re
import sqlite3
import subprocess
import sys

import psutil
import pytest

from stallwatch import Client
from support.command import STALLWATCH, answer, only, wait_for
from support.history import THROTTLED, Recorder
from support.marks import needs_root
from support.stage import NOBODY

SPIN = "import os, sys\nwhile not os.path.exists(sys.argv[1]): pass"


@needs_root
def test_run_beside_a_daemon_logs_its_stall_once(stage):
    cgroup, socket, done = stage.cgroup(), ("--socket", stage.socket), stage.folder / "done"
    cgroup.limit_cpu(0.3)
    daemon = stage.daemon("--config", stage.config("interval_s = 0.25\n[tracker]\nclose_after_s = 1"))
    enter = f'echo $$ > {cgroup.folder}/cgroup.procs; exec "$@"'
    job = ("sh", "-c", '"$@"; :', "sh", "setsid", "sh", "-c", enter, "sh", sys.executable, "-c", SPIN, done)
    run = stage.start(STALLWATCH, "run", *socket, "--", *job, stderr=subprocess.PIPE, text=True)
    stage.callback(cgroup.kill)

    def logged(state):
        return set(re.findall(rf"{state} stall cpu-quota \[(\w+)\].*{cgroup.folder.name}", daemon.log.read_text()))

    def is_stalled(name):
        with Client(stage.socket) as client:
            client.begin([name])
            return any(one.case == "cpu-quota" and one.job == name for one in client.end().verdicts)

    pid = wait_for(lambda: (cgroup.folder / "cgroup.procs").read_text().strip())
    wait_for(lambda: is_stalled(f"pid:{pid}") and is_stalled(f"pid:{psutil.Process(int(pid)).ppid()}"))
    done.touch()
    assert "STALL cpu-quota" in run.communicate()[1]
    wait_for(lambda: logged("closed") and logged("closed") == logged("open"), daemon.log.read_text)
    assert len(logged("open")) == 1, daemon.log.read_text()


@needs_root
@pytest.mark.parametrize("capability", ["dac_read_search", "dac_override"])
def test_a_store_in_a_private_folder_is_read_by_a_capability(stage, capability):
    """Only a reader that cannot make SQLite's log may take the file for one that never changes."""
    (folder := stage.public / "private").mkdir(0o700)
    with Recorder(folder / "stallwatch.db") as recorder:
        recorder.play(10, THROTTLED)
    sqlite3.connect(folder / "stallwatch.db").executescript("PRAGMA journal_mode = WAL").connection.close()
    user = ("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups")
    rights = (f"--inh-caps=+{capability}", f"--ambient-caps=+{capability}")
    assert only(answer("analyze", folder, prefix=(*user, *rights)), "cpu-quota")["lost"]["seconds"] == 3
    assert (folder / "stallwatch.db-shm").exists() == (capability == "dac_override")
