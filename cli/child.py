"""Runs a command with the environment, limits and signals that it would have if our caller had started it directly."""

import errno
import os
import resource
import signal
import stat
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from stallwatch.cli import hangup
from stallwatch.cli.launch import IGNORED_VARIABLE
from stallwatch.cli.signal_relay import CATCHABLE, SignalRelay
from stallwatch.probes.host import Host
from stallwatch.probes.processes.table import status_field

ENDING_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
# Python ignores these before any code of ours runs, and keeps no record of whether they were ignored already.
IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
POSIX_SHELLS = ("sh", "ash", "bash", "dash", "ksh", "zsh")

Stream = IO[bytes] | int | None


def _original_environment() -> dict[bytes, bytes]:
    """Returns the environment as we were given it. Python adds LC_CTYPE under the C locale."""
    try:
        with open("/proc/self/environ", "rb") as file:
            pairs = (entry.partition(b"=") for entry in file.read().split(b"\0"))
            return {name: value for name, _, value in pairs if name}
    except OSError:
        return dict(os.environb)


def _ignored_by_parent_shell() -> int:
    """Returns the mask of the signals that our parent ignores if it is a shell, which passes them on, or else 0."""
    host, parent = Host(), f"/proc/{os.getppid()}"
    if os.path.basename(host.link(f"{parent}/exe") or "") not in POSIX_SHELLS:
        return 0
    return int(status_field(host.text(f"{parent}/status"), "SigIgn") or "0", 16)


class Child:
    """Starts a command, forwards signals to it and waits for it. It can be started again once it has ended."""

    def __init__(self, command: Sequence[str]) -> None:
        """Blocks all signals. Call it before any thread starts: each must inherit the mask, or `wait` misses some."""
        self._command = list(command)
        self._environment = _original_environment()
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        from_launcher = self._environment.pop(IGNORED_VARIABLE.encode(), None)
        ignored = int(from_launcher, 16) if from_launcher else _ignored_by_parent_shell()
        self._dispositions = {
            number: signal.SIG_IGN if ignored >> (number - 1) & 1 else signal.SIG_DFL for number in IGNORED_BY_PYTHON
        }
        if signal.signal(signal.SIGCHLD, signal.SIG_DFL) is signal.SIG_IGN:  # SIG_IGN would discard exit statuses
            self._dispositions[signal.SIGCHLD] = signal.SIG_IGN
        self.signalled = False
        """Whether somebody has asked the command to end."""

    def unblock_signals(self) -> None:
        """Lets signals act on this process again, once no more commands are to be run."""
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def path(self) -> str | None:
        """Returns the command's file, or None if there is none. Whether it may be run is left to `start`."""
        name = self._command[0]
        if "/" in name:
            try:
                os.stat(name)
            except OSError as error:
                return None if error.errno in (errno.ENOENT, errno.ENOTDIR) else name
            return name
        files = []
        for folder in os.get_exec_path():
            with suppress(OSError):
                if not stat.S_ISDIR(os.stat(file := os.path.join(folder, name)).st_mode):
                    files.append(file)
                    if os.access(file, os.X_OK, effective_ids=True):
                        return file
        return files[0] if files else None

    def start(self, streams: tuple[Stream, Stream] = (None, None)) -> int:
        """Starts the command and returns its PID. `streams` take the place of its output and its errors."""
        self._streams = streams
        try:
            self._process = self._spawn(self._command)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            script = self.path() or self._command[0]  # with no #! line, as a shell would run it
            self._process = self._spawn(["/bin/sh", script, *self._command[1:]])
        self._relay = SignalRelay(self._process.pid)
        return self._process.pid

    def wait(self) -> int | None:
        """Passes signals on until the command ends, and returns its exit status or the negative of its signal.

        Returns None if our terminal hangs up first.
        """
        try:
            while (status := self._poll()) is None:
                if hangup.hung_up.is_set() and not signal.sigpending():
                    return None
                received = signal.sigwaitinfo(CATCHABLE)
                if self._relay.is_for_child(received):
                    self.signalled |= received.si_signo in ENDING_SIGNALS
                    self._relay.pass_on(received)
            self.signalled |= bool(ENDING_SIGNALS & signal.sigpending())
            return status
        finally:
            self._relay.close()

    def wait_at_most(self, seconds: float) -> int | None:
        """Returns the status as `wait` does, or None if the command is still running after this time."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def kill_with_descendants(self) -> None:
        """Asks the command and all that it started to end, and kills what is left a second later."""
        import psutil

        processes = [top := psutil.Process(self._process.pid), *top.children(recursive=True)]
        for number in (signal.SIGTERM, signal.SIGKILL):
            for process in processes:
                with suppress(psutil.Error):
                    process.send_signal(number)
            processes = psutil.wait_procs(processes, timeout=1.0 if number == signal.SIGTERM else 0.2)[1]

    def _poll(self) -> int | None:
        with suppress(ChildProcessError):  # raised if the child has ended, since only stops are asked for
            if stopped := os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WNOHANG):
                self._relay.stop_as_child_did(stopped.si_status)
        return self._process.poll()

    def _spawn(self, command: list[str]) -> "subprocess.Popen[bytes]":
        def restore_inherited_state() -> None:
            resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limit)
            for number, disposition in self._dispositions.items():
                signal.signal(number, disposition)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

        out, errors = self._streams
        return subprocess.Popen(
            command,
            env=self._environment,
            close_fds=False,
            preexec_fn=restore_inherited_state,
            stdout=out,
            stderr=errors,
        )


def exit_as(status: int) -> int:
    """Returns the command's exit status. If a signal ended it, dies of that signal, so that a shell sees the same."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        hangup.die_of(-status)
    return status
