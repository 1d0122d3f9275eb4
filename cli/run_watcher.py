"""Watches the job of `stallwatch run` from a process of its own.

All that can hang, fail or crash happens there: the config, the output files, the daemon and the probes. The job's
parent waits for that process only up to a deadline, so the job always starts and its exit status always comes through.
"""

import ctypes
import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from stallwatch.cli.options import Scope
from stallwatch.cli.stderr import warn
from stallwatch.errors import StallwatchError, reason

if TYPE_CHECKING:
    from stallwatch.client import Client
    from stallwatch.probes.files.results.patterns import OwnPattern

# Together with Python's own start-up, this lets the job start within 5 s.
START_TIMEOUT_S = 3.5
# How long to wait for the answer once the job has ended. An embedded daemon takes longer: it has a recording to close.
DAEMON_TIMEOUT_S, EMBEDDED_TIMEOUT_S = 3.0, 10.0
# With --steps, the last lines have to be read first, and to reach a tick.
LAST_STEPS_S = 2.0
NOT_WATCHED = "the job is not watched"
_PR_SET_PDEATHSIG = 1

Report = tuple[Literal["waits for", "ready", "answer", "done"], str]
"""A message from the watcher to the job's parent. "ready" carries the daemon's socket, unless it is embedded."""


@dataclass(frozen=True)
class WatchOptions:
    """Holds the flags of `run` that the watcher process needs."""

    scope: Scope
    record: Path | None
    json_out: Path | None
    as_json: bool
    copies: socket.socket | None = None
    """Brings the job's output, if its steps are to be read from that."""
    own_pattern: "OwnPattern | None" = None


class Watcher:
    """Controls the watcher process from the job's parent. No method raises, and none waits past its deadline."""

    def __init__(self, options: WatchOptions) -> None:
        """Forks the watcher. Call it before any thread starts."""
        self._pid: int | None = None
        self._waits_for = "stallwatch's own code"
        self._is_ready = False
        self._socket = ""
        self._reads_steps = options.copies is not None
        parent = os.getpid()
        try:
            self._connection, watcher_end = Pipe()
            self._pid = os.fork()
        except OSError as error:
            warn(f"{NOT_WATCHED}: cannot start a process for that: {reason(error)}")
            return
        if self._pid == 0:
            try:
                self._connection.close()
                _watcher_main(parent, watcher_end, options)
            finally:
                os._exit(0)
        watcher_end.close()

    def wait_until_ready(self) -> None:
        """Returns when the probes are open, or with a warning when they cannot be or take too long."""
        for _ in self._reports(START_TIMEOUT_S):
            if self._is_ready:
                return
        if self._pid:
            warn(f"{NOT_WATCHED} for now: still waiting for {self._waits_for} after {START_TIMEOUT_S:g} s")

    def watch(self, pid: int) -> None:
        self._send((pid, time.monotonic()))

    def finish(self, timeout_s: float | None = None) -> None:
        """Prints the answer and has the files written, if the job was watched. Then ends the watcher."""
        reports = list(self._reports(0))
        if self._is_ready:
            self._send(None)
            timeout_s = timeout_s or (DAEMON_TIMEOUT_S if self._socket else EMBEDDED_TIMEOUT_S)
            timeout_s += LAST_STEPS_S if self._reads_steps else 0.0
            reports += self._reports(timeout_s)
            if self._pid:
                warn(f"gave up waiting for {self._waits_for} after {timeout_s:g} s")
        self.kill()
        for kind, text in reports:
            if kind == "answer":
                with suppress(OSError):
                    click.echo(text, err=True)

    def kill(self) -> None:
        """Ends the watcher. One that is stuck in the kernel is left behind after half a second."""
        pid, self._pid = self._pid, None
        if pid:
            os.kill(pid, signal.SIGKILL)
            deadline = time.monotonic() + 0.5
            while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                time.sleep(0.005)

    def _send(self, message: tuple[int, float] | None) -> None:
        if self._pid:
            with suppress(OSError):
                self._connection.send(message)

    def _reports(self, timeout_s: float) -> Iterator[Report]:
        """Yields what the watcher reports within this time, and notes its state."""
        deadline = time.monotonic() + timeout_s
        while self._pid and self._connection.poll(max(0.0, deadline - time.monotonic())):
            try:
                kind, text = self._connection.recv()
            except (EOFError, OSError):
                warn(f"{NOT_WATCHED}: the process that was to watch it has crashed or was killed")
                kind, text = "done", ""
            if kind == "waits for":
                self._waits_for = text
            elif kind == "ready":
                self._is_ready, self._socket = True, text
            elif kind == "done":
                self.kill()
            yield kind, text


def _watcher_main(parent: int, connection: Connection, options: WatchOptions) -> None:
    """Runs in the watcher. Signals stay blocked, so that one sent to a whole cgroup does not cost the answer."""
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        return
    try:
        _watch(connection, options)
    except (StallwatchError, OSError) as error:
        warn(f"{NOT_WATCHED}: {reason(error)}")
    except Exception as error:
        if os.environ.get("STALLWATCH_DEBUG"):
            import traceback

            traceback.print_exc()
        warn(f"{NOT_WATCHED}: stallwatch failed: {type(error).__name__}: {reason(error)}")
    connection.send(("done", ""))


def _watch(connection: Connection, options: WatchOptions) -> None:
    """Opens the daemon, watches the job whose PID the parent sends, and delivers the answer when it has ended."""
    from stallwatch.cli.connect import open_daemon
    from stallwatch.cli.output import check_writable, write_file
    from stallwatch.cli.render import answer_text, to_json

    def waits_for(what: object) -> None:
        connection.send(("waits for", str(what)))

    scope, record, json_out = options.scope, options.record, options.json_out
    for path in filter(None, (json_out, record)):
        waits_for(path)
        check_writable(path)
    if record and json_out and record.resolve() == json_out.resolve():
        raise StallwatchError("--record and --json-out name the same file")
    if json_out and json_out.is_file() and not json_out.is_symlink():
        json_out.unlink()  # if the job is not watched, an earlier job's answer must not pass for this one's
    if record:
        _move_old_recording(record)
    with open_daemon(scope, record=record, find_jobs=False, waits_for=waits_for) as daemon:
        daemon.client.status()  # the probes are open once it answers
        connection.send(("ready", daemon.socket or ""))
        pid, started = connection.recv()
        _begin(daemon.client, pid)
        if options.copies:
            from stallwatch.cli.job_output.reporter import StepReporter

            reporter = StepReporter(daemon, pid, started, options.copies, options.own_pattern)
            reporter.follow(connection)
            if warning := reporter.finish():
                warn(warning)
        connection.recv()  # the job has ended
        daemon.freeze()
        answer = daemon.client.end()
        connection.send(("answer", to_json(answer) if options.as_json else "\n" + answer_text(answer)))
        if json_out:
            waits_for(json_out)
            try:
                write_file(json_out, to_json(answer) + "\n")
            except StallwatchError as error:
                warn(str(error))
        waits_for(record or "the probes")


def _begin(client: "Client", pid: int) -> None:
    """Starts the period that the answer covers. A job that is over already gets the answer on the node alone."""
    from stallwatch.probes.host import Host
    from stallwatch.probes.processes.table import read_stat

    try:
        client.track(pids=[pid])
    except StallwatchError:
        if (stat := read_stat(Host(), pid)) and not stat.exited:
            raise
    client.begin([f"pid:{pid}"])


def _move_old_recording(record: Path) -> None:
    """Keeps an earlier recording as FILE.old, and refuses to replace any other file."""
    from stallwatch.daemon.history.storefile import explained, is_ours

    with explained(record):
        if record.exists() and not (record.is_file() and record.stat().st_size == 0):
            if not record.is_file() or not is_ours(record):
                raise StallwatchError(f"{record} exists and is not a recording; choose another name")
            for suffix in ("-wal", "-shm", ""):
                Path(f"{record}.old{suffix}").unlink(missing_ok=True)
                with suppress(FileNotFoundError):
                    Path(f"{record}{suffix}").rename(f"{record}.old{suffix}")
