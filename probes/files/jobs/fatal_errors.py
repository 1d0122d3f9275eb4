"""Picks out the errors of a run that ended a rank, from those that were handled, and finds whose they are."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from stallwatch.probes.files.jobs.errors import ECHOES, Error
from stallwatch.probes.files.jobs.launchers import Exit
from stallwatch.probes.files.jobs.layout import Layout, Numbering
from stallwatch.probes.files.jobs.log_lines import Writer
from stallwatch.probes.files.jobs.run import Run

# With more ordinary lines after it, an error of unknown origin was handled, if anything else ended the job; and with
# more than the second number, also if nothing did.
MAX_LINES_BEFORE_END, MAX_LINES_AFTER_END = 8, 25


class FatalErrors:
    """Weighs a run's errors against the `exits` that no launcher caused, and against what follows each in the log."""

    def __init__(self, run: Run, exits: list[Exit], layout: Layout, numbering: Numbering) -> None:
        self._run, self._exits, self._layout, self._numbering = run, exits, layout, numbering

    def with_ranks(self) -> Iterator[tuple[int | None, Error]]:
        """Yields the errors that ended a rank, each with that rank if it can be told."""
        errors = [one for one in self._run.errors if self._run.is_before_stop(one.number) and not one.is_of_launcher]
        errors = [one for one in errors if not one.text.startswith(("KeyboardInterrupt", "SystemExit"))]
        if self._run.stop_line:  # its signal reaches a loader's workers too, which may be told first
            errors = [one for one in errors if "killed by signal: Terminated" not in one.text]
        # Ranks that give up on a collective close their connections, which their peers then report.
        errors = [
            one for one in errors if not (one.cause in ("fabric", "setup") and self._run.is_after_timeout(one.number))
        ]
        errors = self._without_asides(errors)
        failed = [one for one in self._exits if one.signal in (None, "SIGABRT") and one.cause == "own"]
        failed_ranks = set(map(self._numbering.of_exit, failed))
        failed = [one for one in failed if not self._run.is_after_timeout(one.line.number)]
        last_of_rank = {self._numbering.of(error.writer): error for error in errors}
        # An error with only a task's label may have been handled. It counts if the launcher or other ranks bear it out.
        has_echoes = self._run.timeout_line is not None or any(one.cause == "peer lost" for one in errors)
        unlabelled: defaultdict[Writer, list[Error]] = defaultdict(list)
        for error in errors:
            rank = self._numbering.of(error.writer)
            if not error.is_exception and (rank is not None or error.writer.pid):
                yield from [] if error.is_survived else [(rank, error)]
            elif rank is None:
                unlabelled[error.writer.node].append(error)
            elif error.is_survived:
                yield from [(rank, error)] if rank in failed_ranks and last_of_rank[rank] is error else []
            elif error.writer.rank is not None or has_echoes or {rank, None} & failed_ranks or self._is_fatal(error):
                yield rank, error
        of_node: defaultdict[Writer, list[Exit]] = defaultdict(list)
        for one in failed:
            of_node[one.line.writer.node if one.task is None else Writer(task=one.task)].append(one)
        for node, its in unlabelled.items():
            yield from self._of_unlabelled(its, of_node.get(node) or (failed if node == Writer() else []), last_of_rank)

    def _without_asides(self, errors: list[Error]) -> list[Error]:
        """Leaves out the errors of threads and child processes, unless nothing else tells why the job failed."""
        others = [one for one in errors if not one.is_aside and not one.is_survived]
        if any(one.cause not in ECHOES for one in others) or any(one.signal for one in self._exits):
            return [one for one in errors if not one.is_aside or one.cause not in ("own", *ECHOES)]
        has_failed = bool(others or self._exits or self._run.reports)
        return [one for one in errors if not one.is_aside or has_failed or self._is_last_words(one)]

    def _is_last_words(self, error: Error) -> bool:
        is_of_process = any(frame.path.endswith("multiprocessing/process.py") for frame in error.frames)
        return not error.is_plain or (is_of_process and error.lines_after <= 2)

    def _is_fatal(self, error: Error) -> bool:
        """Returns whether an error has ended the job, where no launcher says that a rank ended with one."""
        if not error.is_plain:
            return (
                error.cause in ECHOES or error.cause == "device fault" or not self._run.is_after_timeout(error.number)
            )
        if self._run.is_after_timeout(error.number) or self._first_of_a_rank < error.number:
            return False
        has_later_end = self._last_end > error.number
        return error.lines_after <= (MAX_LINES_BEFORE_END if has_later_end else MAX_LINES_AFTER_END)

    @cached_property
    def _first_of_a_rank(self) -> float:
        """The line of the first error that names its rank and was not survived."""
        errors = (one for one in self._run.errors if one.writer.rank is not None and not one.is_survived)
        return min((one.number for one in errors), default=math.inf)

    @cached_property
    def _last_end(self) -> int:
        """The line of the last thing that could have ended the job by itself."""
        own = (one.number for one in self._run.errors if one.cause not in ECHOES and not one.is_of_launcher)
        return max((*own, *(one.line.number for one in self._exits if one.signal), self._run.stop_line or 0))

    def _of_unlabelled(
        self, errors: list[Error], failed: list[Exit], labelled: dict[int | None, Error]
    ) -> Iterator[tuple[int | None, Error]]:
        """Yields one node's errors that name no rank. Its launcher's report tells whether they count, and whose."""
        failed = [one for one in failed if (rank := self._numbering.of_exit(one)) is None or rank not in labelled]
        exceptions = [one for one in errors if one.is_exception]
        errors = [one for one in errors if not one.is_survived] or (exceptions[-1:] if failed else [])
        is_handled = [one.is_plain and one.lines_after > MAX_LINES_BEFORE_END for one in errors]
        if any(one.cause not in ECHOES and not handled for one, handled in zip(errors, is_handled, strict=True)):
            errors = [one for one, handled in zip(errors, is_handled, strict=True) if not handled]
        own = [one for one in errors if one.cause not in ("peer lost", "timeout")]
        # Where some ranks only lost a peer, the first that a launcher lists may be one of those.
        is_certain = len(failed) == 1 or (len(own) == len(errors) and len(own) >= len(failed))
        is_certain &= len(failed) < 2 or failed[0].line is not failed[1].line  # srun lists tasks by their numbers
        first = own[0] if own else errors[0] if errors and len(failed) == 1 else None
        for error in errors:
            if error is first and own and not self._run.is_after_timeout(error.number) and len(self._silent) == 1:
                yield self._silent[0], error
            elif error is first and failed and is_certain:
                yield self._numbering.of_exit(failed[0]), error
            elif failed or (len(labelled) == 1 if error.cause in ECHOES else self._is_fatal(error)):
                yield None, error

    @cached_property
    def _silent(self) -> list[int]:
        """The ranks that the watchdog's lines leave out, if there are such lines."""
        told = {self._numbering.of(one.line.writer) or one.rank_in_group for one in self._run.reports}
        size = max(self._layout.world_size or 0, self._numbering.min_world_size or 0)
        return [rank for rank in range(size) if rank not in told] if told else []
