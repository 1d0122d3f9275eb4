"""Our end of `child.py`. It never waits for long, and starts no second child beside one that cannot die."""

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
from stallwatch.probes.sandbox.isolation import Lifeline
from stallwatch.samples.devices import Hang

EXIT_PATIENCE_S = 0.3
# The child's own start is no call into the driver: its Python may lie on a slow or dead mount.
START_PATIENCE_S = 60.0
# Of a longer time between two looks, no more counts as a wait: we may have been frozen, and the child with us.
MAX_STEP_S = 5.0


class Reply(msgspec.Struct):
    waiting: bool = False
    at: str | None = None
    starting: bool = False
    gpus: list[dict[str, Any]] | None = None
    driver: str = ""
    unlisted: int = 0
    error: str | None = None
    code: int | None = None


class Helper:
    def __init__(self, context: Context, make: str) -> None:
        # Not isolated, since pyhlml often lies on the vendor's PYTHONPATH.
        command = [sys.executable, os.path.join(os.path.dirname(__file__), "child.py"), make]
        pipe, null = subprocess.PIPE, subprocess.DEVNULL
        self._lifeline = Lifeline()
        try:
            self._child = self._lifeline.start(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=null, cwd="/")
        except OSError:
            self._lifeline.close()
            raise
        assert self._child.stdin and self._child.stdout
        self._context, self._requests, self._replies = context, self._child.stdin, self._child.stdout
        context.shared(GpuState).add_child(self._child)
        self._buffer, self._asked = b"", False
        self._waited_s, self._looked_at = 0.0, time.monotonic()
        self._answered = self._slow = False
        self._last: Reply | None = None
        """What the child last said; None until it has reached the library."""

    def request(self) -> None:
        if not self._asked:
            self._asked, self._waited_s, self._looked_at = True, 0.0, time.monotonic()
            with suppress(OSError):
                self._requests.write(b"\n")

    def ask(self, patience_s: float) -> Reply | Hang:
        """A reading that comes late is taken by the next call."""
        deadline = time.monotonic() + patience_s
        self.request()
        poller = select.poll()
        poller.register(self._replies)
        while poller.poll(max(0.0, 1000 * (deadline - time.monotonic()))):
            if not (data := self._replies.read(1 << 16)):
                return Reply(error="the process that holds it has crashed")
            *lines, self._buffer = (self._buffer + data).split(b"\n")
            for reply in (msgspec.json.decode(line, type=Reply) for line in lines):
                self._waited_s, self._looked_at, self._last = 0.0, time.monotonic(), reply
                if not reply.waiting:
                    self._asked = False
                    if self._slow:  # so that each tick finds one waiting
                        self.request()
                    self._answered = True
                    return reply
        self._slow |= self._answered
        return self._silence()

    def _silence(self) -> Reply | Hang:
        """Returns what a missing answer means: a hang of the driver, or an error where the child itself is at fault."""
        now = time.monotonic()
        self._waited_s, self._looked_at = self._waited_s + min(now - self._looked_at, MAX_STEP_S), now
        if self._is_stopped():
            return Reply(error="the process that holds it was stopped")
        if self._last is not None:
            return Hang(seconds=round(self._waited_s, 1), address=self._last.at, starting=self._last.starting)
        if self._waited_s > START_PATIENCE_S:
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
        self._lifeline.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(EXIT_PATIENCE_S)
        self._context.shared(GpuState).reap_child()
