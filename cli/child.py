"""Runs a command as if nothing stood between it and its caller."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

FORWARDED = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGWINCH, signal.SIGCONT),
}
_SI_KERNEL = 0x80


def _first_environment() -> dict[bytes, bytes]:
    """As we were given it: Python adds LC_CTYPE under the C locale."""
    try:
        with open("/proc/self/environ", "rb") as file:
            pairs = (entry.partition(b"=") for entry in file.read().split(b"\0"))
            return {name: value for name, _, value in pairs if name}
    except OSError:
        return dict(os.environb)


class Child:
    def __init__(self, command: Sequence[str]) -> None:
        """Make it before any thread: each must inherit the blocked signals, for `wait` to get them all."""
        self._command = list(command)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*FORWARDED, signal.SIGCHLD})
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit statuses are thrown away

    def found(self) -> bool:
        name = self._command[0]
        return os.path.exists(name) if "/" in name else shutil.which(name, os.F_OK) is not None

    def start(self) -> int:
        try:
            self._process = self._spawn(self._command)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            script = shutil.which(self._command[0]) or self._command[0]  # with no #! line, as a shell would run it
            self._process = self._spawn(["/bin/sh", script, *self._command[1:]])
        return self._process.pid

    def wait(self) -> None:
        early = signal.sigpending()  # these came before the command was there to get them
        while True:
            info = signal.sigwaitinfo({*FORWARDED, signal.SIGCHLD})
            if info.si_signo == signal.SIGCHLD:
                if self._process.poll() is not None:
                    return
            # The terminal signals the whole process group, so the command has its own copy of those.
            elif info.si_code != _SI_KERNEL or info.si_signo in {signal.SIGHUP, signal.SIGALRM, *early}:
                early.discard(info.si_signo)
                os.kill(self._process.pid, info.si_signo)

    def exit_as_it_did(self) -> int:
        """Dies of the command's signal, so that a shell sees the same; else returns its exit status."""
        status = self._process.wait()
        if status >= 0:
            return status
        number = -status
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            sys.stderr.flush()
        with suppress(OSError, ValueError):  # SIGKILL cannot be set, and need not be
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
        os.kill(os.getpid(), number)
        return 128 + number

    def _spawn(self, command: list[str]) -> "subprocess.Popen[bytes]":
        def undo_our_changes() -> None:
            resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limit)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

        return subprocess.Popen(command, env=_first_environment(), close_fds=False, preexec_fn=undo_our_changes)
