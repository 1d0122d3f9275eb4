"""Reads the relays' copies of a job's output in the watcher process, and reports its steps to the daemon."""

import math
import socket
import time
from contextlib import suppress
from itertools import groupby
from multiprocessing.connection import Connection, wait

from stallwatch import wire
from stallwatch.cli.connect import Daemon
from stallwatch.cli.job_output.reader import StepReader
from stallwatch.cli.job_output.relay import CHUNK_BYTES, HEADER
from stallwatch.client import Client
from stallwatch.errors import StallwatchError
from stallwatch.probes.files.results.patterns import OwnPattern

REPORT_S = 0.2
# Reading takes at most this share of a CPU, after a first allowance. Of a flood, the relays then keep only the latest.
CPU_SHARE, ALLOWANCE_S = 0.1, 0.5
# Once the job has ended, the rest of its output is read for at most so long, and the daemon's next tick is awaited.
LAST_READ_S, LAST_TICK_S = 0.7, 1.5
QUIET_S = 0.05
EXAMPLE = "such as 'step_time: 0.412 s' or 'step 120 loss 2.31'"
UNBUFFERED = "flush each line, or use `python -u`"


class StepReporter:
    """Follows one job's output. It has a connection of its own, so a refusal costs only the steps."""

    def __init__(self, daemon: Daemon, pid: int, started: float, copies: socket.socket, own: OwnPattern | None) -> None:
        self._copies, self._own, self._reader = copies, own, StepReader(started, own)
        self._next_chunks: dict[int, int] = {}
        self._is_open, self._has_steps, self._read_until = True, False, started
        self._client: Client | None = None
        self._failure: str | None = None
        try:
            self._client = daemon.connect()
            (self._job,) = self._client.track(pids=[pid])
        except StallwatchError as error:
            self._fail(error)

    def follow(self, parent: Connection) -> None:
        """Reports steps until the parent has a message, which is that the job has ended."""
        credit_s, before = ALLOWANCE_S, time.monotonic()
        while not parent.poll(max(0.0, -credit_s / CPU_SHARE)):
            began_s = time.thread_time()
            self._read(REPORT_S, parent, cpu_s=CPU_SHARE * REPORT_S + max(0.0, credit_s))
            self._report(self._read_until)
            now = time.monotonic()
            credit_s = min(ALLOWANCE_S, credit_s + CPU_SHARE * (now - before) - (time.thread_time() - began_s))
            before = now

    def finish(self) -> str | None:
        """Reports the last steps, and returns a warning if the user can do something for better ones."""
        deadline = time.monotonic() + LAST_READ_S
        while self._is_open and time.monotonic() < deadline and wait([self._copies], QUIET_S):
            self._read_one()
        self._report(math.inf)
        if self._client:
            with self._client, suppress(StallwatchError):
                if self._has_steps:
                    self._client.await_steps(self._job, LAST_TICK_S)
        return self._warning()

    def _warning(self) -> str | None:
        if not self._reader.has_matched:
            if self._own:
                return f"no line of the job's output matched the pattern '{self._own[0].pattern}'"
            return f"no line of the job's output showed a step: print one {EXAMPLE}, or give --time-pattern"
        if self._failure:
            return f"the job's steps could not be reported: {self._failure}"
        if self._reader.is_buffered:
            return f"the job's lines came many at a time, so its steps were seen late or not at all: {UNBUFFERED}"
        if not self._has_steps:
            return f"the job's lines gave no step: they need its time or a rising number, {EXAMPLE}; {UNBUFFERED}"
        return None

    def _read(self, seconds: float, parent: Connection, cpu_s: float) -> None:
        """Reads what comes in this time, unless that takes more CPU time or the parent has a message."""
        deadline, cpu_deadline = time.monotonic() + seconds, time.thread_time() + cpu_s
        while (now := time.monotonic()) < deadline and time.thread_time() < cpu_deadline:
            ready = wait([parent, self._copies] if self._is_open else [parent], deadline - now)
            if parent in ready:
                return
            if ready:
                self._read_one()
            else:
                self._read_until = time.monotonic() - QUIET_S

    def _read_one(self) -> None:
        packet = self._copies.recv(HEADER.size + CHUNK_BYTES)
        self._is_open = bool(packet)
        if packet:
            self._read_until, stream, number = HEADER.unpack_from(packet)
            after_loss, self._next_chunks[stream] = number != self._next_chunks.get(stream, 0), number + 1
            self._reader.feed(self._read_until, stream, packet[HEADER.size :], after_loss=after_loss)

    def _report(self, read_until: float) -> None:
        for series, rows in groupby(self._reader.take(read_until), lambda row: row[0]):
            runs = [
                run
                for _, run in rows
                if run.steps <= wire.MAX_STEPS_IN_RUN and wire.MIN_SPAN_S <= run.span_s <= wire.MAX_SPAN_S
            ]
            for start in range(0, len(runs), wire.MAX_REPORTED_RUNS):
                now, part = time.monotonic(), runs[start : start + wire.MAX_REPORTED_RUNS]
                reported = [wire.ReportedRun(run.steps, run.span_s, max(0.0, now - run.end)) for run in part]
                try:
                    if self._client:
                        self._client.report_steps(self._job, reported, series)
                        self._has_steps = True
                except StallwatchError as error:
                    self._fail(error)

    def _fail(self, error: StallwatchError) -> None:
        client, self._client, self._failure = self._client, None, str(error)
        if "report_steps" in self._failure:
            self._failure = "the daemon is older than this command; restart it"
        if client:
            client.close()
