"""Puts a relay between a job and each of its output streams: a pseudo-terminal for a terminal, and else a pipe."""

import fcntl
import os
import signal
import socket
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stallwatch.cli import hangup
from stallwatch.cli.child import ENDING_SIGNALS
from stallwatch.cli.hangup import STDERR, STDOUT
from stallwatch.cli.job_output.relay import FLUSH, FLUSHED, PIPE_BYTES, Relay, copy_size
from stallwatch.cli.stderr import warn
from stallwatch.errors import reason

# Once somebody wants us to end, a slow reader of the output is waited for only so long. The relay then goes on alone.
HURRIED_S, POLL_S = 1.0, 0.1
NOT_RELAYED = "steps are not read: cannot relay the job's output"
_OUTPUT_FLAGS = 1


def _file_of(descriptor: int) -> tuple[int, int] | None:
    """Identifies what a stream leads to. Returns None if it is closed, or not open for writing."""
    with suppress(OSError):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
            status = os.fstat(descriptor)
            return status.st_dev, status.st_ino
    return None


def _lifted(descriptor: int) -> int:
    """Moves a descriptor above the standard ones, of which it may have taken one that was closed."""
    try:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, STDERR + 1)
    finally:
        os.close(descriptor)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    one, other = (socket.socket(fileno=_lifted(end.detach())) for end in socket.socketpair(type=socket.SOCK_SEQPACKET))
    return one, other


def _channel_like(target: int) -> tuple[int, int]:
    """Returns the two ends of a stand-in for a stream: the one to read, and the job's."""
    source, sink = map(_lifted, os.openpty() if os.isatty(target) else os.pipe())
    if os.isatty(target):
        modes = termios.tcgetattr(target)
        modes[_OUTPUT_FLAGS] &= ~termios.OPOST  # the real terminal translates the newlines
        termios.tcsetattr(sink, termios.TCSANOW, modes)
        copy_size(target, sink)
    else:
        with suppress(OSError):  # with more room, a burst of output does not wait for the relay
            fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    return source, sink


class RelayedStreams:
    """Starts the relays from the job's parent, and waits for them when the job has ended."""

    def __init__(self) -> None:
        """Call it before anything is opened that could take the place of a closed stream."""
        self._files = {stream: _file_of(stream) for stream in (STDOUT, STDERR)}
        self.copies, self._copies_in = _socket_pair()
        """The watcher reads the copies of the output from `copies`."""
        self._controls: list[socket.socket] = []

    @classmethod
    def if_possible(cls) -> "RelayedStreams | None":
        try:
            return cls()
        except OSError as error:
            warn(f"{NOT_RELAYED}: {reason(error)}")
            return None

    @contextmanager
    def for_job(self) -> Iterator[tuple[int | None, int | None]]:
        """Yields the job's output and errors, or None for one that it inherits. Call it before any thread starts.

        Streams that lead to the same place share a relay, which keeps their order.
        """
        self.copies.close()
        sinks: dict[int, int] = {}
        is_shared = self._files[STDOUT] == self._files[STDERR]
        for stream in filter(self._files.get, (STDOUT,) if is_shared else (STDOUT, STDERR)):
            try:
                sinks[stream] = self._start_relay(stream)
            except (OSError, termios.error) as error:
                warn(f"{NOT_RELAYED}: {reason(error)}")
        self._copies_in.close()
        try:
            yield sinks.get(STDOUT), sinks.get(STDOUT if is_shared else STDERR)
        finally:
            for sink in sinks.values():
                os.close(sink)

    def _start_relay(self, stream: int) -> int:
        (source, sink), (control, relay_control) = _channel_like(stream), _socket_pair()
        with relay_control:
            if os.fork() == 0:
                Relay(source, stream, relay_control, self._copies_in).main()
        os.close(source)
        self._controls.append(control)
        return sink

    def flush(self, *, hurried: bool) -> None:
        """Returns when all that the job wrote has been passed on. A slow reader holds it up, as it would the job."""
        deadline = time.monotonic() + HURRIED_S
        for control in self._controls:
            control.settimeout(POLL_S)
            with suppress(OSError):
                control.send(FLUSH)
        for control in self._controls:
            while not _is_flushed(control):
                hurried = hurried or hangup.hung_up.is_set() or bool(ENDING_SIGNALS & signal.sigpending())
                if hurried and time.monotonic() > deadline:
                    return


def _is_flushed(control: socket.socket) -> bool:
    """Waits a moment for a relay's reply or its end, and warns of an error that it had."""
    try:
        message = control.recv(256)
    except (TimeoutError, ConnectionResetError):  # a reset comes once, ahead of what an ended relay had sent
        return False
    if message not in (FLUSHED, b""):
        warn(f"some of the job's output could not be written: {message.decode()}")
        return False
    return True
