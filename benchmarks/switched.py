"""A real daemon that a benchmark turns on and off within milliseconds, with everything that it has attached.

Run as a script, this is that daemon. It drops each link to a tracepoint or uprobe at once, and holds a note of it
instead. `Switch` makes the links from those notes, enables the perf events, and lets the daemon's processes run.
"""

import ctypes
import fcntl
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stallwatch.probes.bpf import kernel, perf

PREFIX = (sys.executable, __file__)
LINKERS: dict[str, Callable[..., int]] = {name: getattr(kernel, name) for name in ("open_tracepoint", "link_uprobe")}
NOTE = "stallwatch-link"
PIDFD_GETFD, PERF_DISABLE = 438, 0x2401


class Switch:
    """Controls a daemon that was started behind `PREFIX`, in a process group of its own."""

    def __init__(self, pid: int) -> None:
        self._pid, self._pidfd = pid, os.pidfd_open(pid)
        self._closers = ThreadPoolExecutor(32)  # closing a uprobe's link waits for a grace period

    def _descriptors(self, kind: str) -> Iterator[Path]:
        for path in Path(f"/proc/{self._pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if kind in os.readlink(path):
                    yield path

    def _borrow(self, fd: int) -> int:
        copy: int = ctypes.CDLL(None).syscall(PIDFD_GETFD, self._pidfd, fd, 0)
        return copy

    def _link_all(self) -> list[int]:
        links = []
        for note in filter(None, map(Path.read_text, self._descriptors(NOTE))):
            linker, fd, *arguments = json.loads(note)
            links.append(LINKERS[linker](program := self._borrow(fd), *arguments))
            os.close(program)
        return links

    def _set_events(self, *, enabled: bool) -> None:
        for path in self._descriptors("perf_event"):
            if (event := self._borrow(int(path.name))) >= 0:
                perf.enable(event) if enabled else fcntl.ioctl(event, PERF_DISABLE, 0)
                os.close(event)

    def stop(self) -> None:
        os.killpg(self._pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self._pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        self._set_events(enabled=False)

    @contextmanager
    def on(self) -> Iterator[None]:
        """Runs the daemon, which `stop` has stopped, for the length of a block."""
        links = self._link_all()
        self._set_events(enabled=True)
        os.killpg(self._pid, signal.SIGCONT)
        try:
            yield
        finally:
            self.stop()
            list(self._closers.map(os.close, links))


def _noting(linker: str) -> Callable[..., int]:
    def link(*arguments: Any) -> int:
        os.close(LINKERS[linker](*arguments))  # it raises whatever the daemon should see
        lasting = [os.path.realpath(one) if str(one).startswith("/proc/self/") else one for one in arguments]
        note = os.memfd_create(NOTE)
        os.write(note, json.dumps([linker, *lasting]).encode())
        return note

    return link


if __name__ == "__main__":
    from stallwatch.cli.main import main

    for name in LINKERS:
        setattr(kernel, name, _noting(name))
    del sys.argv[0]
    main()
