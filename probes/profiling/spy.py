"""Gives the `Spied` sample: Python stacks from `py-spy record`.

It serves a command that watches named jobs, where BPF cannot read their Python frames.
"""

import os
import re
import shutil
import subprocess
import sysconfig
import time
from contextlib import suppress

from stallwatch.probes.probe import Absent, Context, Probe, Unavailable
from stallwatch.probes.processes.table import EXITED_NAME
from stallwatch.probes.profiling.profile import ProfilerState
from stallwatch.probes.profiling.spy_output import parse_raw
from stallwatch.probes.sandbox.isolation import ChildGuard
from stallwatch.samples import Jobs, Profile, Spied, Stack

HZ, WAITING_HZ, LINES_HZ = 50, 20, 20
# py-spy writes only when it ends, so it is run again and again.
RUN_S = 2
# A damaged interpreter can send py-spy into an endless loop.
RUN_DEADLINE_S = 30.0
MAX_RUNS = 8
# So many runs at a time have a second one beside them, for the running lines. They take turns.
MAX_LINE_RUNS = 2
MAX_OUTPUT_BYTES = 16 << 20
# A rank that seems to wait for data loaders for this share of its time is also sampled while it waits.
WAITING_SHARE = 0.05


class _Run:
    """Runs py-spy once on one process. With `waiting`, it also samples idle threads.

    With `lines`, its frames have the lines that run, in place of each function's first.
    """

    def __init__(self, program: str, pid: int, waiting: bool, lines: bool = False) -> None:
        self.for_lines: _Run | None = None
        self.pid, self.waiting, self._output = pid, waiting, os.memfd_create("py-spy")
        command = [program, "record", f"--pid={pid}", f"--duration={RUN_S}", f"--output=/proc/self/fd/{self._output}"]
        command += ["--format=raw", "--nonblocking", "--threads", "--full-filenames"]
        command += ["--idle" if waiting else "--subprocesses"]
        command += [f"--rate={LINES_HZ}"] if lines else ["--function", f"--rate={WAITING_HZ if waiting else HZ}"]
        null = subprocess.DEVNULL
        self._guard, self._deadline = ChildGuard(), time.monotonic() + RUN_DEADLINE_S
        try:
            self.process = self._guard.start(
                command, stdin=null, stdout=null, stderr=self._output, pass_fds=[self._output]
            )
        except OSError:
            self._guard.close()
            os.close(self._output)
            raise

    @property
    def has_ended(self) -> bool:
        is_done = self.process.poll() is not None and (self.for_lines is None or self.for_lines.has_ended)
        return is_done or time.monotonic() > self._deadline

    def finish(self) -> str:
        """Ends py-spy, and returns its output."""
        self.process.kill()
        self._guard.close()
        self.process.wait()
        try:
            return os.pread(self._output, MAX_OUTPUT_BYTES, 0).decode(errors="replace")
        finally:
            os.close(self._output)


class SpyProbe(Probe):
    """Keeps py-spy running on each rank, and collects the output of the runs that have ended."""

    name = "py-spy"
    yields = Spied
    needs = (Jobs, Profile)
    loader = "py-spy"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if context.find_jobs or not self.host.live:
            raise Absent("only for a command that watches a named job by itself", retry_s=3600)
        if context.shared(ProfilerState).sees_python:
            raise Absent("BPF reads the Python frames", retry_s=60)
        # shutil.which does not count the capabilities by which a user may enter a private folder.
        ours = os.path.join(sysconfig.get_path("scripts"), "py-spy")
        program = ours if os.access(ours, os.X_OK, effective_ids=True) else shutil.which("py-spy")
        if program is None:
            raise Unavailable(
                "py-spy is not installed", "install py-spy, as by pip install '.[py-spy]' in stallwatch's folder"
            )
        self._program = program
        self._runs: list[_Run] = []
        self._turns: list[tuple[int, bool]] = []
        """The wanted runs, in the order in which they get a run for their lines."""

    def read(self, span_s: float | None) -> Spied:
        stacks: dict[bool, list[Stack]] = {False: [], True: []}
        for done in [one for one in self._runs if one.has_ended]:
            text, with_lines = self._end(done)
            for (pid, tid, frames, line), count in parse_raw(text, done.pid, with_lines).items():
                name = self.host.text(f"/proc/{pid}/comm") or EXITED_NAME
                stack = Stack(pid=pid, tid=tid, name=name, frames=(), python=frames, count=count, own_line=line)
                stacks[done.waiting].append(stack)
            if re.search("Permission Denied|Operation not permitted", text, re.IGNORECASE):
                self.limit = Unavailable(
                    "py-spy may not read the job", "set kernel.yama.ptrace_scope to 0, or add CAP_SYS_PTRACE"
                )
        self._start_runs()
        return Spied(source="py-spy", hz=HZ, stacks=tuple(stacks[False]), anywhere=tuple(stacks[True]))

    def close(self) -> None:
        for one in self._runs[:]:
            with suppress(OSError):
                self._end(one)

    def _start_runs(self) -> None:
        running = {(one.pid, one.waiting) for one in self._runs}
        wanted = self._wanted()
        self._turns = [one for one in dict.fromkeys((*self._turns, *wanted)) if one in wanted]
        due = [one for one in wanted if one not in running][: MAX_RUNS - len(self._runs)]
        for key in sorted(due, key=self._turns.index):
            self._runs.append(run := self._start(*key))
            if sum(one.for_lines is not None for one in self._runs) < MAX_LINE_RUNS:
                run.for_lines = self._start(*key, lines=True)
                self._turns.remove(key)
                self._turns.append(key)

    def _start(self, pid: int, waiting: bool, lines: bool = False) -> _Run:
        run = _Run(self._program, pid, waiting, lines)
        self.context.helpers |= {run.process.pid}
        return run

    def _wanted(self) -> list[tuple[int, bool]]:
        """Returns the runs that should be going on, each as a PID and whether to sample idle threads."""
        ranks = [rank for job in self.jobs for rank in job.ranks]
        unsure = [
            rank
            for rank in ranks
            if rank.ledger
            and sum(one.waited_s for one in rank.loaders if one.guessed) >= WAITING_SHARE * rank.ledger.wall_s
        ]
        return [(rank.pid, False) for rank in ranks] + [(rank.pid, True) for rank in unsure]

    def _end(self, one: _Run) -> tuple[str, str]:
        """Returns the output of a run, and of the one for its lines."""
        self._runs.remove(one)
        self.context.helpers -= {run.process.pid for run in (one, one.for_lines) if run}
        try:
            with_lines = one.for_lines.finish() if one.for_lines else ""
        finally:
            text = one.finish()
        return text, with_lines
