"""Gives the `Spied` sample: Python stacks from `py-spy record`.

It serves a command that watches named jobs, where BPF cannot read their Python frames.
"""

import os
import re
import shutil
import subprocess
import sysconfig
import time
from collections import Counter
from contextlib import suppress

from stallwatch.probes.bpf.stack_maps import python_frame
from stallwatch.probes.probe import Absent, Context, Probe, Unavailable
from stallwatch.probes.processes.table import EXITED_NAME
from stallwatch.probes.profiling.profile import ProfilerState
from stallwatch.probes.sandbox.isolation import ChildGuard
from stallwatch.samples import Jobs, Profile, Spied, Stack

HZ, WAITING_HZ = 50, 20
# py-spy writes only when it ends, so it is run again and again.
RUN_S = 2
# A damaged interpreter can send py-spy into an endless loop.
RUN_DEADLINE_S = 30.0
MAX_RUNS = 8
MAX_OUTPUT_BYTES = 16 << 20
# A rank that seems to wait for data loaders for this share of its time is also sampled while it waits.
WAITING_SHARE = 0.05

# The names in py-spy's output come from the job, and may imitate any other part of that output.
MAX_NAME = 124
_PROCESS = re.compile(r'process ([0-9]{1,9}):"')
_THREAD = re.compile(r'(?:^|";|;)thread \((?:([0-9]{1,9})|\w+)\)[^;]*;')
_FILE_AND_LINE = re.compile(r"(.*?)(?::([0-9]{1,9}))?\)")


def parse_raw(text: str, pid: int) -> Counter[tuple[int, int, tuple[str, ...]]]:
    """Counts the samples in py-spy's raw output by process, thread and frames. Command lines are not kept."""
    counts: Counter[tuple[int, int, tuple[str, ...]]] = Counter()
    for line in text.splitlines():
        stack, _, samples = line.rpartition(" ")
        if not (thread := _THREAD.search(stack)) or not samples.isdecimal() or len(samples) > 9:
            continue
        owner = int([pid, *_PROCESS.findall(stack[: thread.end()])][-1])
        frames = tuple(filter(None, map(_frame, stack[thread.end() :].split(";"))))
        counts[owner, int(thread[1] or owner), frames] += int(samples)
    return counts


def _frame(text: str) -> str | None:
    name, bracket, rest = text.rpartition(" (")
    source = _FILE_AND_LINE.fullmatch(rest) if bracket else None
    return python_frame(name[-MAX_NAME:], source[1][-MAX_NAME:], int(source[2] or 0)) if source else None


class _Run:
    """Runs py-spy once on one process. With `waiting`, it also samples idle threads."""

    def __init__(self, program: str, pid: int, waiting: bool) -> None:
        self.pid, self.waiting, self._output = pid, waiting, os.memfd_create("py-spy")
        command = [program, "record", f"--pid={pid}", f"--duration={RUN_S}", f"--output=/proc/self/fd/{self._output}"]
        command += ["--format=raw", "--nonblocking", "--threads", "--function", "--full-filenames"]
        command += ["--idle", f"--rate={WAITING_HZ}"] if waiting else ["--subprocesses", f"--rate={HZ}"]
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
        return self.process.poll() is not None or time.monotonic() > self._deadline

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

    def read(self, span_s: float | None) -> Spied:
        stacks: dict[bool, list[Stack]] = {False: [], True: []}
        for done in [one for one in self._runs if one.has_ended]:
            text = self._end(done)
            for (pid, tid, frames), count in parse_raw(text, done.pid).items():
                name = self.host.text(f"/proc/{pid}/comm") or EXITED_NAME
                stacks[done.waiting].append(Stack(pid=pid, tid=tid, name=name, frames=(), python=frames, count=count))
            if re.search("Permission Denied|Operation not permitted", text, re.IGNORECASE):
                self.limit = Unavailable(
                    "py-spy may not read the job", "set kernel.yama.ptrace_scope to 0, or add CAP_SYS_PTRACE"
                )
        running = {(one.pid, one.waiting) for one in self._runs}
        for pid, waiting in self._wanted():
            if (pid, waiting) not in running and len(self._runs) < MAX_RUNS:
                self._runs.append(_Run(self._program, pid, waiting))
                self.context.helpers |= {self._runs[-1].process.pid}
        return Spied(source="py-spy", hz=HZ, stacks=tuple(stacks[False]), anywhere=tuple(stacks[True]))

    def close(self) -> None:
        for one in self._runs[:]:
            with suppress(OSError):
                self._end(one)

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

    def _end(self, one: _Run) -> str:
        self._runs.remove(one)
        self.context.helpers -= {one.process.pid}
        return one.finish()
