"""Stages faults in processes, cgroups and loop devices of its own, and removes them all afterwards."""

import contextlib
import ctypes.util
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path
from unittest import SkipTest

from support.command import STALLWATCH, wait_for
from support.training import Panel

CPUS = sorted(os.sched_getaffinity(0))
CGROUPS = Path("/sys/fs/cgroup")
NOBODY = 65534
WORKLOADS = str(Path(__file__).with_name("workloads.py"))


def clean_up_on_sigterm():
    """Makes SIGTERM unwind the program as Ctrl-C does, so that what it staged is removed."""

    def unwind(number, _frame):
        signal.signal(number, lambda *_: None)  # make passes on a signal that its whole process group got too
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, unwind)


def has_ebpf():
    status = Path("/proc/self/status").read_text()
    admin = int(status.partition("CapEff:")[2].split()[0], 16) >> 21 & 1
    first_namespace = os.readlink("/proc/self/ns/pid") == "pid:[4026531836]"
    return admin and first_namespace and Path("/sys/kernel/btf/vmlinux").exists() and ctypes.util.find_library("bpf")


def as_nobody(group=NOBODY):
    """A command prefix. Where Python lies in a private folder, the user keeps the right to read files, and no other."""
    paths = (Path(sys.executable).resolve(), Path(WORKLOADS))
    private = any(not folder.stat().st_mode & 1 for path in paths for folder in path.parents)
    keep = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"] if private else []
    return ["setpriv", f"--reuid={NOBODY}", f"--regid={group}", "--clear-groups", *keep]


class Cgroup:
    def __init__(self, folder):
        self.folder = folder
        self.v2 = (folder / "cgroup.controllers").exists()

    def add(self, process):
        (self.folder / "cgroup.procs").write_text(str(process.pid))

    def kill(self):
        """Ends the processes that were started in it."""
        while pids := (self.folder / "cgroup.procs").read_text().split():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)

    def limit_cpu(self, cpus):
        quota = round(cpus * 100_000) if cpus else "max" if self.v2 else -1
        (self.folder / ("cpu.max" if self.v2 else "cpu.cfs_quota_us")).write_text(str(quota))

    def limit_io(self, device, unit, per_s):
        """`unit` is one of io.max's."""
        number = os.stat(device).st_rdev
        v1_name = f"blkio.throttle.{'read' if unit[0] == 'r' else 'write'}_{unit[1:]}_device"
        name, limit = ("io.max", f"{unit}={per_s}") if self.v2 else (v1_name, per_s)
        (self.folder / name).write_text(f"{os.major(number)}:{os.minor(number)} {limit}")

    def limit_memory(self, mib):
        (self.folder / ("memory.max" if self.v2 else "memory.limit_in_bytes")).write_text(f"{mib}M")


class Lines:
    """The JSON lines that a process has written so far."""

    def __init__(self, path):
        self.path = path

    def all(self):
        return [json.loads(line) for line in self.path.read_text().split("\n")[:-1]]

    def wait_for(self, **fields):
        def matching():
            return [line for line in self.all() if fields.items() <= line.items()]

        return wait_for(matching, self.path.read_text)[0]


class Stage(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self._processes = []
        # A socket's path must be short, and other users must reach it.
        self.public = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="stallwatch-")))
        self.public.chmod(0o755)

    def __exit__(self, *details):
        for process in self._processes:
            self.stop(process)
        return super().__exit__(*details)

    def start(self, *command, **options):
        process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
        self._processes.append(process)
        return process

    def stop(self, process):
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def workload(
        self, kind, *arguments, name="trainer", cpus=None, cgroup=None, prefix=(), env=None, python=sys.executable
    ):
        """Starts one of workloads.py, and waits until it is at work."""
        pin = ["taskset", "-c", ",".join(map(str, cpus))] if cpus else []
        command = [*prefix, *pin, python, WORKLOADS, name, kind, *arguments]
        process = self.start(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)
        if cgroup:
            cgroup.add(process)
        process.stdin.close()
        with process.stdout:
            assert process.stdout.readline() == b"ready\n"
        return process

    @property
    def panel_path(self):
        return self.public / "panel"

    @cached_property
    def panel(self):
        """The knobs and the step count of `training.py`."""
        panel = Panel.open(self.panel_path)
        self.panel_path.chmod(0o666)
        return panel

    def cgroup(self, controller="cpu", parent=None):
        v2 = (CGROUPS / "cgroup.controllers").exists()
        base = parent.folder if parent else CGROUPS if v2 else CGROUPS / {"io": "blkio"}.get(controller, controller)
        folder = base / f"stallwatch-test-{secrets.token_hex(4)}"
        try:
            if v2 and parent:
                (base / "cgroup.subtree_control").write_text(f"+{controller}")
            folder.mkdir()
        except OSError as error:
            raise SkipTest(f"cannot make a {controller} cgroup: {error}") from None
        self.callback(lambda: wait_for(lambda: removed(folder)))
        if v2 and controller not in (folder / "cgroup.controllers").read_text().split():
            raise SkipTest(f"the {controller} controller is not enabled")
        return Cgroup(folder)

    def loop_device(self, backing=None, mib=64):
        """Over another device, or over a file of its own."""
        direct = ["--direct-io=on"] if backing else []
        if not backing:
            backing = self.folder / f"disk-{secrets.token_hex(4)}"
            with backing.open("wb") as file:
                file.write(b"x" * (64 << 20))
                file.truncate(mib << 20)
        done = subprocess.run(["losetup", "--find", "--show", *direct, backing], capture_output=True, text=True)
        if done.returncode:
            raise SkipTest(f"cannot make a loop device: {done.stderr}")
        self.callback(subprocess.run, ["losetup", "--detach", done.stdout.strip()], check=True)
        return Path(done.stdout.strip())

    def config(self, text):
        path = self.public / f"config-{secrets.token_hex(4)}.toml"
        path.write_text(text)
        return path

    @property
    def socket(self):
        return self.public / "daemon.sock"

    def daemon(self, *arguments, prefix=(), **options):
        log = self.folder / f"daemon-{secrets.token_hex(4)}.log"
        with log.open("w") as file:
            command = ("daemon", "--socket", self.socket, "--state-dir", self.folder / "state", *arguments)
            process = self.start(*prefix, STALLWATCH, *command, stderr=file, **options)
        process.log = log
        wait_for(lambda: "listening" in log.read_text() or process.poll() is not None, log.read_text)
        assert process.returncode is None, log.read_text()
        return process

    def watch(self, *arguments):
        path = self.folder / f"watch-{secrets.token_hex(4)}.jsonl"
        with path.open("w") as file:
            self.start(STALLWATCH, "watch", "--json", *arguments, stdout=file)
        return Lines(path)

    def terminal(self, *arguments):
        terminal = Terminal(self.public / f"tmux-{secrets.token_hex(4)}")
        terminal.tmux("new-session", "-d", "-x", "80", "-y", "24", STALLWATCH, *map(str, arguments))
        self.callback(terminal.tmux, "kill-server")
        return terminal


def removed(folder):
    with contextlib.suppress(OSError):
        folder.rmdir()
    return not folder.exists()


class Terminal:
    """A tmux server of its own, 80 by 24."""

    def __init__(self, socket):
        self._socket = socket

    def tmux(self, *arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", self._socket, *arguments]
        return subprocess.run(command, capture_output=True, text=True, env={**os.environ, "LC_ALL": "C.UTF-8"})

    def text(self):
        """With all white space folded, so that a wrapped sentence can be found."""
        return " ".join(self.tmux("capture-pane", "-p").stdout.split())

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def wait_for(self, *phrases):
        return wait_for(lambda: (text := self.text()) and all(p in text for p in phrases) and text, self.text)
