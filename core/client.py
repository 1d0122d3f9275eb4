"""Provides a blocking client for the daemon's socket."""

import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

import msgspec

from stallwatch import wire
from stallwatch.errors import DaemonUnreachable, StallwatchError, reason
from stallwatch.schema.stacks import JobStacks
from stallwatch.schema.status import Status
from stallwatch.schema.verdicts import Answer, Pin, Silence, Verdict
from stallwatch.version import VERSION

R = TypeVar("R", bound=wire.Message)


def _connect(path: str, timeout_s: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout_s)
    try:
        connection.connect(path)
    except OSError as error:
        connection.close()
        causes = {
            FileNotFoundError: "there is no such socket; is the daemon running?",
            ConnectionRefusedError: "nothing listens there; the socket is stale, or the path is not a socket",
            PermissionError: "permission denied; join the group stallwatch",
        }
        raise DaemonUnreachable(f"no daemon at {path}: {causes.get(type(error), reason(error))}") from None
    return connection


class Client:
    """Talks to the daemon over one connection, from one thread.

    `watch` and `follow` take the connection over until it is closed.

    Raises `DaemonUnreachable` when the daemon cannot be reached, and `StallwatchError` when it refuses a request.
    """

    def __init__(
        self, address: str | os.PathLike[str] | socket.socket = wire.DEFAULT_SOCKET, *, timeout_s: float = 30.0
    ) -> None:
        if isinstance(address, socket.socket):
            self._name, self._socket = "the embedded daemon", address
        else:
            path = os.fspath(address)
            self._name, self._socket = f"the daemon at {path}", _connect(path, timeout_s)
        self._timeout_s = timeout_s
        self._buffer = bytearray()
        self._decoder: msgspec.msgpack.Decoder[wire.Reply] = msgspec.msgpack.Decoder(wire.Reply)
        self._jobs: tuple[str, ...] = ()
        try:
            self._ask(wire.Hello(wire.PROTOCOL, VERSION), wire.Hello)
        except StallwatchError:
            self.close()
            raise

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection. This also ends a call that another thread is blocked in."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def track(self, *, pids: Iterable[int] = (), cgroups: Iterable[str] = ()) -> tuple[str, ...]:
        """Names one job for each PID and cgroup, and returns their ids. Later calls leave other jobs out."""
        jobs = self._ask(wire.Track(tuple(pids), tuple(cgroups)), wire.Tracking).jobs
        self._jobs += jobs
        return jobs

    def report_steps(self, job: str, runs: Iterable[wire.ReportedRun], series: int = 0) -> None:
        """Reports the latest steps of a job that `track` has named by its PID. A new `series` starts a new baseline."""
        self._ask(wire.ReportSteps(job, tuple(runs), series), wire.Reported)

    def await_steps(self, job: str, timeout_s: float) -> None:
        """Returns when the steps that were reported are part of a tick, and so of the answers."""
        self._send(wire.ReportSteps(job, wait=True))
        self._receive(wire.Reported, timeout_s)

    def check(self, duration_s: float = 0.0) -> Answer:
        """Returns the open verdicts, as soon as the daemon has seen enough.

        With a duration, it waits that long and returns every verdict of that time.
        """
        return self._ask(wire.Check(duration_s, self._jobs), wire.Answered, duration_s).answer

    def begin(self, jobs: Iterable[str] = ()) -> None:
        """Starts a period whose length is not known yet, on the jobs with these ids, or else the tracked ones."""
        self._send(wire.Begin(tuple(jobs) or self._jobs))

    def end(self) -> Answer:
        """Returns the verdicts since `begin`, closed ones included. The period ends with the daemon's latest tick."""
        return self._ask(wire.End(), wire.Answered).answer

    def watch(self) -> Iterator[Verdict]:
        """Yields the open verdicts, then each verdict as it opens, changes or closes."""
        self._send(wire.Watch(self._jobs))
        while True:
            yield self._receive(wire.Changed, None).verdict

    def follow(self) -> Iterator[Answer]:
        """Yields an answer after each of the daemon's ticks."""
        self._send(wire.Follow(self._jobs))
        while True:
            yield self._receive(wire.Answered, self._timeout_s).answer

    def flame(self, duration_s: float = 0.0, *, off_cpu: bool = False) -> dict[str, int]:
        """Returns microseconds of CPU time by folded stack, for the last minute.

        With a duration, it samples the coming time at the higher rate. With `off_cpu`, it returns the time that the
        threads of jobs were blocked.
        """
        return dict(self._ask(wire.Flame(duration_s, self._jobs, off_cpu), wire.Stacks, duration_s).folded)

    def stacks(self, job: str | None = None) -> tuple[JobStacks, ...]:
        """Returns the stacks of each job's ranks now, with equal ranks merged. `job` chooses one by its name."""
        return self._ask(wire.GetStacks(self._jobs, job), wire.RankStacks).jobs

    def account(self, job: str) -> Answer:
        """Returns the answer on the whole time of a running or recently ended job, such as `slurm:8812`.

        The answer names no other job or user.
        """
        return self._ask(wire.GetAccount(job), wire.Answered).answer

    def status(self) -> Status:
        """Returns the state of the daemon and of its probes."""
        return self._ask(wire.GetStatus(), wire.StatusReport).status

    def silence(
        self,
        *,
        reason: str,
        duration_s: float,
        case: str | None = None,
        subject: str | None = None,
        job: str | None = None,
    ) -> Silence:
        """Silences the verdicts that match every given one of `case`, `subject` and `job`, and returns the silence."""
        return self._ask(wire.AddSilence(reason, duration_s, case, subject, job), wire.Silences).silences[0]

    def unsilence(self, silence_id: str) -> None:
        self._ask(wire.RemoveSilence(silence_id), wire.Silences)

    def silences(self) -> tuple[Silence, ...]:
        return self._ask(wire.ListSilences(), wire.Silences).silences

    def pause(self, probe: str, duration_s: float) -> str | None:
        """Makes the `gpu` probe release the driver, and returns when the pause ends. A duration of 0 ends it now."""
        return self._ask(wire.Pause(probe, duration_s), wire.Paused).until

    def flush(self) -> tuple[str, str | None]:
        """Brings the store up to date. Returns its path, and the error if it cannot be written."""
        reply = self._ask(wire.Flush(), wire.Flushed)
        return reply.store, reply.error

    def pin(
        self, *, verdict: str | None = None, since: float | None = None, until: float | None = None, reason: str = ""
    ) -> Pin:
        """Keeps a verdict's history so far, or that of a range of Unix times, until it is unpinned."""
        return self._ask(wire.AddPin(reason, verdict, since, until), wire.Pins).pins[0]

    def unpin(self, pin_id: str) -> None:
        self._ask(wire.RemovePin(pin_id), wire.Pins)

    def pins(self) -> tuple[Pin, ...]:
        return self._ask(wire.ListPins(), wire.Pins).pins

    def _ask(self, request: wire.Message, kind: type[R], takes_s: float = 0.0) -> R:
        self._send(request)
        return self._receive(kind, self._timeout_s + takes_s)

    def _send(self, request: wire.Message) -> None:
        try:
            self._socket.sendall(wire.encode(request))
        except UnicodeEncodeError:
            raise StallwatchError("the request holds text that is not valid UTF-8") from None
        except OSError as error:
            if isinstance(error, BrokenPipeError):  # a daemon that turns a client away first says why
                with suppress(DaemonUnreachable):
                    self._receive(wire.Refused, 1.0)
            raise DaemonUnreachable(f"lost {self._name}: {reason(error)}") from None

    def _receive(self, kind: type[R], timeout_s: float | None) -> R:
        try:
            self._socket.settimeout(timeout_s)
            while (body := wire.take_message(self._buffer, wire.MAX_REPLY_BYTES)) is None:
                data = self._socket.recv(1 << 16)
                if not data:
                    raise DaemonUnreachable(f"lost {self._name}: it closed the connection")
                self._buffer += data
            reply = self._decoder.decode(body)
        except TimeoutError:
            self.close()  # a late reply would be taken for that of the next request
            raise DaemonUnreachable(f"{self._name} did not answer in {timeout_s:.0f} s") from None
        except OSError as error:
            raise DaemonUnreachable(f"lost {self._name}: {reason(error)}") from None
        except (wire.BadMessage, msgspec.DecodeError) as error:
            raise DaemonUnreachable(f"{self._name} does not speak stallwatch's protocol: {error}") from None
        if isinstance(reply, wire.Refused):
            raise StallwatchError(reply.message)
        if not isinstance(reply, kind):
            raise DaemonUnreachable(f"{self._name} sent an unexpected {type(reply).__name__}")
        return reply
