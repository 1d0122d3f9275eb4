"""Passes one of a job's streams on to the user, in a process that depends on no other part of stallwatch.

It offers the watcher a copy, and never waits for it. If the relay itself is killed, a `cat` takes its place.
"""

import errno
import fcntl
import os
import select
import signal
import socket
import struct
import subprocess
import termios
import time
from collections import deque
from contextlib import suppress
from itertools import pairwise
from typing import NoReturn

from stallwatch.cli.signal_relay import CATCHABLE

CHUNK_BYTES = 1 << 16
HEADER = struct.Struct("=dBQ")
"""Precedes each copy: when it was read, on the monotonic clock, its stream, and its number in that stream."""
# Of the copies that the watcher has not taken, the latest ones are kept.
MAX_BACKLOG_BYTES, MAX_BACKLOG_CHUNKS = 1 << 20, 4096
# The size of the job's pipe, and so all that it can leave behind. A helper that outlives it may write for ever.
PIPE_BYTES = 1 << 20
SIZE_POLL_MS, LAST_COPY_S = 200, 1.0
FLUSH = FLUSHED = b"\0"
"""A request on the control socket, and its reply. Any other message from the relay is the text of an error."""


def copy_size(terminal: int, pseudo_terminal: int) -> bool:
    """Gives a pseudo-terminal the size of a terminal, and returns whether that changed it."""
    with suppress(OSError):
        size, before = (fcntl.ioctl(one, termios.TIOCGWINSZ, bytes(8)) for one in (terminal, pseudo_terminal))
        if size != before:
            fcntl.ioctl(pseudo_terminal, termios.TIOCSWINSZ, size)
            return True
    return False


class Relay:
    """Copies from `source`, which the job writes to, to the descriptor `target`."""

    def __init__(self, source: int, target: int, control: socket.socket, copies: socket.socket) -> None:
        self._source, self._target, self._control, self._copies = source, target, control, copies
        self._is_terminal, self._job_group = os.isatty(target), os.getpgrp()
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = self._chunks = 0
        self._has_failed = False

    def main(self) -> NoReturn:
        """Runs in a fork, until all writers have closed the stream or its reader has gone."""
        try:
            self._detach()
            standby = self._start_standby()
            with suppress(EOFError):
                self._serve()
            if standby:
                standby.kill()
            for descriptor in (self._source, self._target, self._control.detach()):
                os.close(descriptor)
            while self._backlog and select.select([], [self._copies], [], LAST_COPY_S)[1]:
                self._offer()
        finally:
            os._exit(0)

    def _detach(self) -> None:
        """Leaves the reach of the job's signals, so that its last words arrive, and closes what is not ours."""
        os.setsid()
        for number in CATCHABLE:
            signal.signal(number, signal.SIG_IGN)
        kept = {self._source, self._target, self._control.fileno(), self._copies.fileno()}
        for below, above in pairwise((-1, *sorted(kept), os.sysconf("SC_OPEN_MAX"))):
            if above > below + 1:
                os.closerange(below + 1, above)

    def _start_standby(self) -> "subprocess.Popen[bytes] | None":
        """Starts a shell that becomes `cat` when this process dies, or else the job would die of SIGPIPE."""
        with suppress(OSError):
            lifeline, _ = os.pipe()  # its other end stays open for as long as we live
            return subprocess.Popen(
                ["/bin/sh", "-c", "read -r _ <&2; exec cat"],
                stdin=self._source,
                stdout=self._target,
                stderr=lifeline,
                env={"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}"},
                restore_signals=False,
            )
        return None

    def _serve(self) -> None:
        poller = select.poll()
        poller.register(self._source, select.POLLIN)
        poller.register(self._control, select.POLLIN)
        poller.register(self._target, 0)  # only its hangup, or the end of its reader
        while True:
            if self._backlog:
                poller.register(self._copies, select.POLLOUT)
            ready = dict(poller.poll(SIZE_POLL_MS if self._is_terminal else None))
            if self._backlog:
                poller.unregister(self._copies)
            if self._target in ready:
                return
            if self._is_terminal and copy_size(self._target, self._source):
                with suppress(OSError):  # the job has had the terminal's own signal, but then found the old size
                    os.killpg(self._job_group, signal.SIGWINCH)
            if self._source in ready:
                self._pass_on()
            if self._control.fileno() in ready:
                poller.unregister(self._control)  # it asks once, when the job has ended
                self._flush()
            self._offer()

    def _flush(self) -> None:
        poller, left = select.poll(), PIPE_BYTES
        poller.register(self._source, select.POLLIN)
        while left > 0 and poller.poll(0):
            left -= self._pass_on()
        self._offer()
        self._tell(FLUSHED)

    def _pass_on(self) -> int:
        """Moves one chunk and returns its size. Raises `EOFError` when either side has gone."""
        try:
            data = os.read(self._source, CHUNK_BYTES)
        except OSError:  # how a pseudo-terminal says that nobody has it open
            data = b""
        if not data:
            raise EOFError
        packet = HEADER.pack(time.monotonic(), self._target, self._chunks) + data
        self._write(memoryview(data))
        self._backlog.append(packet)
        self._chunks, self._backlog_bytes = self._chunks + 1, self._backlog_bytes + len(packet)
        while self._backlog_bytes > MAX_BACKLOG_BYTES or len(self._backlog) > MAX_BACKLOG_CHUNKS:
            self._backlog_bytes -= len(self._backlog.popleft())
        return len(data)

    def _write(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._target, data) :]
            except BlockingIOError:
                poller = select.poll()
                poller.register(self._target, select.POLLOUT)
                poller.poll()
            except OSError as error:
                if isinstance(error, ConnectionError) or (self._is_terminal and error.errno == errno.EIO):
                    raise EOFError from None
                if not self._has_failed:  # a full disk must not become a SIGPIPE, and may have room again later
                    self._has_failed = True
                    self._tell(os.strerror(error.errno or 0).lower().encode())
                return

    def _offer(self) -> None:
        """Sends the watcher as many copies as its socket takes at once."""
        while self._backlog:
            try:
                self._copies.send(self._backlog[0], socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except OSError:  # the watcher has gone
                pass
            self._backlog_bytes -= len(self._backlog.popleft())

    def _tell(self, message: bytes) -> None:
        with suppress(OSError):
            self._control.send(message, socket.MSG_DONTWAIT)
