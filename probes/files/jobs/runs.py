"""Puts the errors, timeouts and exits of one run of a job together, and leaves out what its launcher caused."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from stallwatch.probes.files.host_names import is_default_name
from stallwatch.probes.files.jobs.launchers import STOP_SIGNALS, Exit, Mark
from stallwatch.probes.files.jobs.layout import Layout, Numbering
from stallwatch.probes.files.jobs.log_lines import Writer
from stallwatch.probes.files.jobs.timeouts import Report, calls_in, waits_in
from stallwatch.probes.files.jobs.tracebacks import Error
from stallwatch.samples.ranks import Call, RankEnd, RankProgress, RankStates

# No launcher sends these, so they count also where srun reports them after it began to end the job.
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")
_SLURM_OUTPUT = re.compile(r"(?:^|/)slurm-(\d{1,12})\.(?:out|err)[^/]*$")


@dataclass
class Run:
    """Holds the events of one start of a job, in the order of its log."""

    errors: list[Error] = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)

    def stop_line(self) -> int | None:
        """Returns the line at which the job was ended from outside. All failures after it follow from that.

        One launcher may be told to end because another node has failed, whose lines may come later.
        """
        failures = (one for one in self.exits if one.pid and one.signal not in (*STOP_SIGNALS, "SIGKILL"))
        last_failure = max((one.line.number for one in failures), default=0)
        stops = [error.number for error in self.errors if error.text.startswith("KeyboardInterrupt")]
        stops += (one.line.number for one in self.marks if one.kind == "cancelled")
        stops += (one.line.number for one in self.marks if one.kind == "signalled" and one.line.number > last_failure)
        stops += (one.line.number for one in self.exits if one.signal == "SIGINT")
        return min(stops, default=None)


class RunStates:
    """Makes the `RankStates` of one run."""

    def __init__(self, run: Run, layout: Layout, name: str, *, nested: bool) -> None:
        self._run, self._layout, self._name = run, layout, name
        writers = [*(error.writer for error in run.errors), *(report.line.writer for report in run.reports)]
        self._numbering = Numbering(layout, list(dict.fromkeys(writers)), run.exits, run.marks, nested=nested)
        self._stop = run.stop_line()
        self._is_aborted = any(mark.kind == "aborted" and self._is_before_stop(mark.line.number) for mark in run.marks)
        timeouts = [
            *(one.line.number for one in run.reports),
            *(one.number for one in run.errors if one.cause == "timeout"),
        ]
        self._first_timeout = min(timeouts, default=None)
        self._exits = self._own_exits()
        self._errors = list(self._ranks_errors())
        own = (one for one in reversed(self._errors) if one[1].cause in ("own", "device memory", "host memory"))
        self._first_own_errors = {rank: error.number for rank, error in own}

    def _is_before_stop(self, number: int) -> bool:
        return self._stop is None or number <= self._stop

    def _is_after_timeout(self, number: int) -> bool:
        return self._first_timeout is not None and number >= self._first_timeout

    def _own_exits(self) -> list[Exit]:
        """Returns the exits that no launcher caused, each once, and a launcher's first before its others."""
        run, is_signalled = self._run, any(mark.kind == "signalled" for mark in self._run.marks)
        is_closing = any(mark.kind == "closed" for mark in run.marks)
        # Several ranks that get such a signal, and not from their launcher, are being ended from outside.
        of_ranks = {one.pid: one.signal for one in run.exits if one.local_rank is not None}
        is_signalled |= sum(signal in STOP_SIGNALS for signal in of_ranks.values()) > 1 and not is_closing
        closed = {(mark.line.writer.node, mark.number) for mark in run.marks if mark.kind == "closed"}
        by_process: dict[object, Exit] = {}
        for one in run.exits:
            process = one.line.writer.node, one.pid
            is_caused = one.signal in STOP_SIGNALS and (is_signalled or not one.is_first or one.local_rank is None)
            if (one.pid and process in closed and not one.is_first) or is_caused:
                continue
            key = (*process, one.local_rank) if one.pid else id(one)
            if earlier := by_process.get(key):  # torchrun's summary repeats its first line, with the global rank
                one.line, one.is_first = earlier.line, one.is_first or earlier.is_first
            by_process[key] = one
        exits = [
            one
            for one in by_process.values()
            if self._is_before_stop(one.line.number)
            or (self._is_aborted and (one.signal in _FAULTS or one.cause == "host memory"))
        ]
        if not self._numbering.tasks_are_ranks and any(one.task is None for one in exits):
            # A task's status only passes on that of a rank under it.
            exits = [one for one in exits if one.task is None or one.signal]
        return sorted(exits, key=lambda one: (not one.is_first, one.line.number))

    def _ranks_errors(self) -> Iterator[tuple[int | None, Error]]:
        """Yields the errors that ended a rank, each with that rank if it can be told."""
        errors = [one for one in self._run.errors if self._is_before_stop(one.number) and not one.is_of_launcher]
        errors = [one for one in errors if not one.text.startswith(("KeyboardInterrupt", "SystemExit"))]
        failed = [one for one in self._exits if one.signal in (None, "SIGABRT") and one.cause == "own"]
        failed_ranks = set(map(self._numbering.of_exit, failed))
        failed = [one for one in failed if not self._is_after_timeout(one.line.number)]
        last_of_rank = {self._numbering.of(error.writer): error for error in errors}
        # An error with only a task's label may have been handled. It counts if the launcher or other ranks bear it out.
        has_echoes = self._first_timeout is not None or any(one.cause == "peer lost" for one in errors)
        unlabelled: defaultdict[Writer, list[Error]] = defaultdict(list)
        for error in errors:
            if (rank := self._numbering.of(error.writer)) is None:
                unlabelled[error.writer.node].append(error)
            elif error.is_survived:
                yield from [(rank, error)] if rank in failed_ranks and last_of_rank[rank] is error else []
            elif error.writer.rank is not None or error.cause != "own" or has_echoes or {rank, None} & failed_ranks:
                yield rank, error
        of_node: defaultdict[Writer, list[Exit]] = defaultdict(list)
        for one in failed:
            of_node[one.line.writer.node if one.task is None else Writer(task=one.task)].append(one)
        for node, its in unlabelled.items():
            yield from self._with_ranks(its, of_node.get(node) or (failed if node == Writer() else []), last_of_rank)

    def _with_ranks(
        self, errors: list[Error], failed: list[Exit], labelled: dict[int | None, Error]
    ) -> Iterator[tuple[int | None, Error]]:
        """Yields one node's errors that name no rank. Its launcher's report tells whether they count, and whose."""
        failed = [one for one in failed if (rank := self._numbering.of_exit(one)) is None or rank not in labelled]
        errors = [one for one in errors if not one.is_survived] or (errors[-1:] if failed else [])
        own = [one for one in errors if one.cause not in ("peer lost", "timeout")]
        # Where some ranks only lost a peer, the first that a launcher lists may be one of those.
        is_certain = len(failed) == 1 or (len(own) == len(errors) and len(own) >= len(failed))
        is_certain &= len(failed) < 2 or failed[0].line is not failed[1].line  # srun lists tasks by their numbers
        first = own[0] if own else errors[0] if errors and len(failed) == 1 else None
        for error in errors:
            if error is first and own and not self._is_after_timeout(error.number) and len(self._silent) == 1:
                yield self._silent[0], error
            elif error is first and failed and is_certain:
                yield self._numbering.of_exit(failed[0]), error
            elif failed or (error.cause != "own" and len(labelled) == 1):
                yield None, error

    @cached_property
    def _silent(self) -> list[int]:
        """The ranks that the watchdog's lines leave out, if there are such lines."""
        told = {self._numbering.of(one.line.writer) or one.rank_in_group for one in self._run.reports}
        size = max(self._layout.world_size or 0, self._numbering.min_world_size or 0)
        return [rank for rank in range(size) if rank not in told] if told else []

    def _end_of_error(self, rank: int | None, error: Error) -> RankEnd:
        return RankEnd(
            rank=rank,
            local_rank=error.writer.local_rank,
            host=error.writer.host,
            cause="watchdog" if error.text.startswith("watchdog got stuck") else error.cause,
            error=error.brief,
            line=error.line,
            order=error.number,
            source=f"{self._name}:{error.number}",
        )

    def _ends(self) -> Iterator[RankEnd]:
        yield from (self._end_of_error(rank, error) for rank, error in self._errors)
        ooms = [mark for mark in self._run.marks if mark.kind == "oom"]
        short_hosts = {one.host.partition(".")[0] for one in self._exits if one.cause == "host memory" and one.host}
        last_line = max((one.line.number for one in self._exits), default=0)
        is_many_killed = sum(not one.is_first for one in self._exits) > 1 and not any(
            one.is_first for one in self._exits
        )
        for one in self._exits:
            is_short = bool(ooms) or (one.host or "").partition(".")[0] in short_hosts
            cause = "host memory" if one.signal == "SIGKILL" and is_short else one.cause
            if cause == "own" and self._is_after_timeout(one.line.number):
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
                time=one.time,
                source=f"{self._name}:{one.line.number}",
            )
        if ooms and not (self._exits or self._errors) and self._is_before_stop(number := ooms[0].line.number):
            yield RankEnd(cause="host memory", signal="SIGKILL", order=number, source=f"{self._name}:{number}")

    def _with_loader_kills(self, ends: list[RankEnd]) -> list[RankEnd]:
        """Returns the ends, with a loader's worker that was killed put down to the OOM killer, if that struck."""
        if not any(mark.kind == "oom" for mark in self._run.marks):
            return ends
        return [replace(one, cause="host memory") if "by signal: Killed" in (one.error or "") else one for one in ends]

    def _reports(self) -> Iterator[tuple[int, Report]]:
        """Yields the watchdog's lines with their ranks. One with no label has only its rank within its group."""
        reports = [one for one in self._run.reports if self._is_before_stop(one.line.number)]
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
        size = self._layout.world_size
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
            ends=tuple(self._with_loader_kills(list(self._ends()))),
            was_stopped=self._stop is not None and not self._is_aborted,
        )
