"""Puts the errors, timeouts and exits of one run of a job together, and leaves out what its launcher caused."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

from msgspec.structs import replace

from stallwatch.probes.files.host_names import is_default_name
from stallwatch.probes.files.jobs.errors import Error
from stallwatch.probes.files.jobs.fatal_errors import FatalErrors
from stallwatch.probes.files.jobs.launchers import STOP_SIGNALS, Exit
from stallwatch.probes.files.jobs.layout import Layout, Numbering
from stallwatch.probes.files.jobs.log_lines import LogLine
from stallwatch.probes.files.jobs.run import Run
from stallwatch.probes.files.jobs.signed import match_of, survived_matches
from stallwatch.probes.files.jobs.timeouts import Report, calls_in, waits_in
from stallwatch.samples.environment import SourcedValue
from stallwatch.samples.matches import Match
from stallwatch.samples.ranks import Call, EndCause, RankEnd, RankProgress, RankStates

# No launcher sends these, so they count also where srun reports them after it began to end the job.
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")
MAX_MESSAGE_CHARS = 400
MAX_ALIKE_ENDS = 4
_SLURM_OUTPUT = re.compile(r"(?:^|/)slurm-(\d{1,12})\.(?:out|err)[^/]*$")


class RunStates:
    """Makes the `RankStates` of one run."""

    def __init__(self, run: Run, layout: Layout, name: str, *, nested: bool) -> None:
        self._run, self._layout, self._name = run, layout, name
        writers = [*(error.writer for error in run.errors), *(report.line.writer for report in run.reports)]
        self._numbering = Numbering(layout, list(dict.fromkeys(writers)), run.exits, run.marks, nested=nested)
        self._is_aborted = any(
            mark.kind == "aborted" and self._run.is_before_stop(mark.line.number) for mark in run.marks
        )
        self._exits = self._own_exits()
        self._errors = list(FatalErrors(run, self._exits, layout, self._numbering).with_ranks())
        own = (one for one in reversed(self._errors) if one[1].cause in ("own", "device memory", "host memory"))
        self._first_own_errors = {rank: error.number for rank, error in own}

    def _without_repeats(self, exits: list[Exit]) -> list[Exit]:
        """Leaves out a dying process's report that has no rank, where its launcher reports the same signal."""
        signals = {one.signal for one in exits if not one.is_own_report}
        return [one for one in exits if not (one.is_own_report and one.signal in signals)]

    def _own_exits(self) -> list[Exit]:
        """Returns the exits that no launcher caused, each once, and a launcher's first before its others."""
        run, is_signalled = self._run, any(mark.kind == "signalled" for mark in self._run.marks)
        is_closing = any(mark.kind == "closed" for mark in run.marks)
        # Several ranks that get such a signal, and not from their launcher, are being ended from outside.
        of_ranks = {one.pid: one.signal for one in run.exits if one.local_rank is not None}
        is_signalled |= sum(signal in STOP_SIGNALS for signal in of_ranks.values()) > 1 and not is_closing
        closed = {(mark.line.writer.node, mark.number) for mark in run.marks if mark.kind == "closed"}
        by_process: dict[object, Exit] = {}
        for one in self._without_repeats(run.exits):
            process = one.line.writer.node, one.pid
            is_caused = one.signal in STOP_SIGNALS and (is_signalled or not one.is_first or one.local_rank is None)
            if (one.pid and process in closed and not one.is_first) or is_caused:
                continue
            key = (*process, one.local_rank) if one.pid else id(one)
            if earlier := by_process.get(key):  # torchrun's summary repeats its first line, with the global rank
                one.line, one.is_first = earlier.line, one.is_first or earlier.is_first
                one.complaint = earlier.complaint
            by_process[key] = one
        exits = [
            one
            for one in by_process.values()
            if self._run.is_before_stop(one.line.number)
            or (self._is_aborted and (one.signal in _FAULTS or one.cause == "host memory"))
        ]
        if not self._numbering.tasks_are_ranks and any(one.task is None for one in exits):
            # A task's status only passes on that of a rank under it.
            exits = [one for one in exits if one.task is None or one.signal]
        return sorted(exits, key=lambda one: (not one.is_first, one.line.number))

    def _host_of(self, rank: int | None, error: Error) -> str | None:
        return error.writer.host or (None if rank is None else self._numbering.hosts.get(rank))

    def _cause_of(self, error: Error) -> EndCause:
        if error.text.startswith("watchdog got stuck"):
            return "watchdog"
        return "peer lost" if error.cause == "library" and self._run.is_after_timeout(error.number) else error.cause

    def _end_of_error(self, rank: int | None, error: Error) -> RankEnd:
        return RankEnd(
            rank=rank,
            local_rank=error.writer.local_rank,
            host=error.writer.host,
            cause=self._cause_of(error),
            error=error.brief,
            line=error.line,
            order=error.number,
            time=error.time,
            source=f"{self._name}:{error.number}",
            pid=error.writer.pid,
            process=error.writer.process,
            message=f"{error.text[:MAX_MESSAGE_CHARS]} {error.detail[:MAX_MESSAGE_CHARS]}".strip(),
            match=match_of(error, self._host_of(rank, error), self._name),
        )

    def _cited(self, line: LogLine | None) -> SourcedValue | None:
        return line and SourcedValue(line.text.strip()[:MAX_MESSAGE_CHARS], f"{self._name}:{line.number}")

    def _first_errors(self) -> Iterator[tuple[int | None, Error]]:
        """Yields the errors, but of one rank's only the first few of each cause. A rank ends only once."""
        seen = Counter[object]()
        for rank, error in self._errors:
            seen[kind := (rank, self._cause_of(error), error.signed and error.signed[0].id)] += 1
            if rank is None or seen[kind] <= MAX_ALIKE_ENDS:
                yield rank, error

    def _ends(self) -> Iterator[RankEnd]:
        yield from (self._end_of_error(rank, error) for rank, error in self._first_errors())
        ooms = [mark for mark in self._run.marks if mark.kind == "oom"]
        short_hosts = {one.host.partition(".")[0] for one in self._exits if one.cause == "host memory" and one.host}
        last_line = max((one.line.number for one in self._exits), default=0)
        is_many_killed = sum(not one.is_first for one in self._exits) > 1 and not any(
            one.is_first for one in self._exits
        )
        for one in self._exits:
            is_short = bool(ooms) or (one.host or "").partition(".")[0] in short_hosts
            cause = "host memory" if one.signal == "SIGKILL" and is_short else one.cause
            if cause == "own" and self._run.is_after_timeout(one.line.number):
                if one.signal is None:
                    continue  # a status says nothing once the job is falling apart
                cause = "timeout" if one.signal == "SIGABRT" else cause  # which is how the watchdog ends a rank
            yield RankEnd(
                rank=None if is_many_killed else self._numbering.of_exit(one),
                local_rank=one.local_rank,
                pid=one.pid,
                host=None if is_default_name(one.host or "") else one.host or one.line.writer.host,
                cause=cause,
                signal=one.signal,
                status=None if one.signal or one.cause == "unreachable" else one.code,
                order=one.line.number + (0 if one.is_first else last_line),
                time=one.time or one.line.time,
                complaint=self._cited(one.complaint),
                source=f"{self._name}:{one.line.number}",
            )
        if ooms and not (self._exits or self._errors) and self._run.is_before_stop(number := ooms[0].line.number):
            yield RankEnd(cause="host memory", signal="SIGKILL", order=number, source=f"{self._name}:{number}")

    def _with_oom_kills(self, ends: Iterable[RankEnd]) -> Iterator[RankEnd]:
        """Yields the ends, with the OOM killer's signature on its victims. A loader's worker may be one."""
        has_struck = any(mark.kind == "oom" for mark in self._run.marks)
        for end in ends:
            is_of_worker = has_struck and re.search("by signal: Killed|exited unexpectedly", end.error or "")
            is_victim = is_of_worker or (end.cause == "host memory" and not end.match)
            yield replace(end, cause="host memory", match=Match("job-oom-kill", end.source)) if is_victim else end

    def _reports(self) -> Iterator[tuple[int, Report]]:
        """Yields the watchdog's lines with their ranks. One with no label has only its rank within its group."""
        reports = [one for one in self._run.reports if self._run.is_before_stop(one.line.number)]
        ranks = [self._numbering.of(one.line.writer) for one in reports]
        are_global = all(rank in (None, one.rank_in_group) for rank, one in zip(ranks, reports, strict=True))
        for rank, report in zip(ranks, reports, strict=True):
            number = report.rank_in_group if rank is None and are_global else rank
            if number is not None and not self._has_failed_before(number, report.line.number):
                yield number, report

    def _has_failed_before(self, rank: int, number: int) -> bool:
        """Returns whether a rank had an error of its own by this line. Its watchdog may run on, and time out."""
        return self._first_own_errors.get(rank, number) < number

    def states(self) -> RankStates:
        reports = list(self._reports())
        groups, of_watchdog = waits_in(reports, self._name)
        progress = {one.rank: one for one in of_watchdog}
        calls: list[Call] = [report.call for _, report in reports if report.call]
        for rank, error in (one for one in self._errors if one[1].cause == "timeout"):
            for its_rank, call in calls_in(error, rank, f"{self._name}:{error.number}"):
                calls.append(call)
                number = -len(calls) if its_rank is None else its_rank
                if number not in progress or not progress[number].calls:
                    progress[number] = RankProgress(number, calls=(call,), has_timed_out=True, source=call.source)
        is_stuck = bool(calls) or any("timeout" in report.line.text.lower() for _, report in reports)
        size, run = self._layout.world_size, self._run
        stop = SourcedValue(run.stop_reason(), f"{self._name}:{run.stop_line}") if run.stop_line else None
        times = chain((one.line.time for _, one in reports), (one.time for _, one in self._errors))
        return RankStates(
            source=self._name,
            job=f"slurm:{job[1]}" if (job := _SLURM_OUTPUT.search(self._name)) else None,
            world_size=size if size and size > max(progress, default=0) else None,
            min_world_size=self._numbering.min_world_size,
            hosts=self._numbering.hosts,
            groups=tuple(groups),
            progress=tuple(progress.values()) if is_stuck else (),
            is_stuck=is_stuck,
            stuck_s=max((call.timeout_s for call in calls if call.timeout_s), default=None),
            ends=tuple(self._with_oom_kills(self._ends())),
            stop=None if self._is_aborted else stop,
            survived=survived_matches([one for one in run.errors if run.is_before_stop(one.number)], self._name),
            timed_out_at=next(filter(None, times), None) if is_stuck else None,
            gpus=self._layout.gpus if self._layout.known_hosts() else {},
            has_started_nccl=self._layout.has_started_nccl,
        )
