"""Keeps a child process or a stuck thread from holding anything once the daemon has been killed."""

import ctypes
import fcntl
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from typing import Any

_CLOSE_RANGE, _UNSHARE = 436, 2


class ChildGuard:
    """Starts a child process that the kernel kills when this object is closed or the daemon dies.

    That holds also for a child that is stopped or busy: closing a pipe sends it SIGKILL. It serves one child at a time.
    PR_SET_PDEATHSIG would follow a thread and not the process, and the child would have to ask for it.
    """

    def __init__(self) -> None:
        read_end, self._write_end = os.pipe()
        os.close(read_end)

    def start(self, command: Sequence[str], *, pass_fds: Sequence[int] = (), **options: Any) -> subprocess.Popen[bytes]:
        # The pipe is opened by its path, which works also in a thread that has its own descriptor table.
        theirs = os.open(f"/proc/self/fd/{self._write_end}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            child = subprocess.Popen(command, pass_fds=[theirs, *pass_fds], start_new_session=True, **options)
            fcntl.fcntl(theirs, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(theirs, fcntl.F_SETOWN, child.pid)
            fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_ASYNC)
        finally:
            os.close(theirs)
        return child

    def close(self) -> None:
        end, self._write_end = self._write_end, -1
        if end >= 0:
            os.close(end)


def run_briefly(name: str, timeout_s: float | None, work: Callable[..., None], *arguments: object) -> threading.Thread:
    """Runs work that may block for ever on a thread of its own, and returns the thread at its end or the timeout."""
    thread = threading.Thread(target=work, args=arguments, name=name, daemon=True)
    thread.start()
    thread.join(timeout_s)
    return thread


def leave_descriptors() -> None:
    """Gives the calling thread its own descriptor table, with only the standard streams. It must pass none on.

    Not even SIGKILL ends a thread whose request a FUSE server has taken. With the common table, it would keep the
    BPF programs loaded, and the socket and the store locked against the next daemon. Linux has this from 5.9.
    """
    ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_CLOSE_RANGE, 3, 0xFFFFFFFF, _UNSHARE)))
