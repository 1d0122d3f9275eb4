"""Starts `child.py` and exchanges messages with it, without ever waiting for long."""

import os
import select
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

import msgspec

from stallwatch.probes.gpu.state import GpuState
from stallwatch.probes.probe import Context
from stallwatch.probes.sandbox.isolation import ChildGuard
from stallwatch.samples.devices import Hang

EXIT_TIMEOUT_S = 0.3
# The child's own start does not count as a hang of the driver: its Python may lie on a slow or dead mount.
START_TIMEOUT_S = 60.0
# At most this much of the time between two polls counts as waiting: we may have been frozen, and the child with us.
MAX_POLL_GAP_S = 5.0


class Reply(msgspec.Struct):
    """Holds one message from the child: a reading, an error, or the progress of a slow reading."""

    waiting: bool = False
    at: str | None = None
    starting: bool = False
    gpus: list[dict[str, Any]] | None = None
    driver: str = ""
    unlisted: int = 0
    error: str | None = None
    code: int | None = None


class ChildClient:
    """Owns one child process, asks it for readings, and measures for how long it has not answered."""

    def __init__(self, context: Context, library_module: str) -> None:
        # Python runs without -I, since a library such as pyhlml often lies on the vendor's PYTHONPATH.
        command = [sys.executable, os.path.join(os.path.dirname(__file__), "child.py"), library_module]
        pipe, null = subprocess.PIPE, subprocess.DEVNULL
        self._guard = ChildGuard()
        try:
            self._child = self._guard.start(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=null, cwd="/")
        except OSError:
            self._guard.close()
            raise
        assert self._child.stdin and self._child.stdout
        self._context, self._requests, self._replies = context, self._child.stdin, self._child.stdout
        context.shared(GpuState).add_child(self._child)
        self._buffer, self._pending = b"", False
        self._waited_s, self._polled_at = 0.0, time.monotonic()
        self._answered = self._slow = False
        self._last_reply: Reply | None = None
        """The child's last message. It is None until it has reached the library."""

    def request(self) -> None:
        """Asks for a reading, unless one is pending."""
        if not self._pending:
            self._pending, self._waited_s, self._polled_at = True, 0.0, time.monotonic()
            with suppress(OSError):
                self._requests.write(b"\n")

    def ask(self, timeout_s: float) -> Reply | Hang:
        """Returns a reading or an error, or a `Hang` after the timeout. The next call takes a late reading."""
        deadline = time.monotonic() + timeout_s
        self.request()
        poller = select.poll()
        poller.register(self._replies)
        while poller.poll(max(0.0, 1000 * (deadline - time.monotonic()))):
            if not (data := self._replies.read(1 << 16)):
                return Reply(error="the process that holds it has crashed")
            *lines, self._buffer = (self._buffer + data).split(b"\n")
            for reply in (msgspec.json.decode(line, type=Reply) for line in lines):
                self._waited_s, self._polled_at, self._last_reply = 0.0, time.monotonic(), reply
                if not reply.waiting:
                    self._pending = False
                    if self._slow:  # ask ahead, so that each tick finds a reading
                        self.request()
                    self._answered = True
                    return reply
        self._slow |= self._answered
        return self._explain_timeout()

    def _explain_timeout(self) -> Reply | Hang:
        """Returns what a missing answer means: a hang of the driver, or an error where the child itself is at fault."""
        now = time.monotonic()
        self._waited_s, self._polled_at = self._waited_s + min(now - self._polled_at, MAX_POLL_GAP_S), now
        if self._is_stopped():
            return Reply(error="the process that holds it was stopped")
        if self._last_reply is not None:
            return Hang(
                seconds=round(self._waited_s, 1), address=self._last_reply.at, starting=self._last_reply.starting
            )
        if self._waited_s > START_TIMEOUT_S:
            return Reply(error="the process that is to hold it does not start")
        return Hang(seconds=0.0)

    def _is_stopped(self) -> bool:
        """Tells whether a signal or a debugger holds the child."""
        stat = self._context.host.text(f"/proc/{self._child.pid}/stat") or ""
        return stat.rpartition(") ")[2].startswith(("T", "t"))

    def close(self) -> None:
        self._requests.close()
        self._replies.close()
        self._child.kill()
        self._guard.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(EXIT_TIMEOUT_S)
        self._context.shared(GpuState).reap_child()
