"""Reads how a job failed from its log: its ranks' errors, the timeouts of collectives, and its launchers' reports.

It gives one `RankStates` for each run in the log, since a launcher may restart a job, or a scheduler requeue it.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator

from stallwatch.probes.files.jobs.errors import STANDALONE_WORDS, Error, signature_in
from stallwatch.probes.files.jobs.launchers import RESUMED, Exit, Launchers
from stallwatch.probes.files.jobs.layout import NODE_WORDS, SIZE_WORDS, Layout
from stallwatch.probes.files.jobs.log_lines import LogLine, LogLines, Writer
from stallwatch.probes.files.jobs.names import rank_in_path
from stallwatch.probes.files.jobs.run import Run
from stallwatch.probes.files.jobs.run_states import RunStates
from stallwatch.probes.files.jobs.survival import WENT_WELL, Survival
from stallwatch.probes.files.jobs.timeouts import Report, report_in
from stallwatch.probes.files.jobs.tracebacks import Tracebacks
from stallwatch.probes.files.reader import MAX_LINE_CHARS, Block, Reader, Reading, known

MAX_EVENTS, MAX_RUNS = 150_000, 32
# So many lines before and after a mark are read one by one. Other ranks' lines may lie between those of a report.
ROWS_BEFORE, ROWS_AFTER, MAX_OPEN_ROWS = 30, 60, 2000
_STUCK_WATCHDOG = re.compile(r"watchdog got stuck for \d+ seconds")
_RANK_IN_WORLD = re.compile(r"\[PG (?:ID )?0\b[^\]]{0,100}Rank (\d{1,5})\]")
_OLD_LAUNCHER = re.compile(r"CalledProcessError.*(?:Signals\.SIG\w+: (\d\d?)>|exit status (\d{1,3}))")
# In any other name, the rank may be that of an adapter.
_RANKS_OWN_LOG = re.compile(r"(?:^|/)(?:(?:stderr|stdout|log|worker)[._-])?rank[_.-]?\d")
_TASKS_OWN_LOG = re.compile(r"(?:^|/)\d+(?:_\d+)?_(\d{1,4})_log\.(?:err|out)$")  # as submitit names them
_FRAMEWORK = re.compile(
    r"-packages/(?:torch|jax|vllm|sglang|ray|deepspeed|megatron|transformers|accelerate|tensorflow|\w*lightning)"
)
# These show a job's log in which nothing may have gone wrong.
_OF_A_JOB = (
    *("distributed/run.py:", "torch.distributed.run:", "agent/server/api.py:"),
    *("ProcessGroupNCCL.cpp", "[launch.py:", "srun: ", "slurmstepd", "[Gloo] Rank", "NCCL INFO", "NCCL WARN"),
    *("[real_accelerator.py:", "GPU available: ", "consumed samples:", "vLLM API server", "LLM engine (v"),
    *("Started a local Ray instance", "Connected to Ray cluster", "***** Running training", "xla_bridge"),
)
_OF_AN_END = (
    *("Traceback (most recent", "collective operation timeout", "ast enqueued ", "watchdog got stuck", "what(): "),
    *("terminated with ", "(exitcode: ", "exitcode  :", "closing signal", "death signal", "exits with return code"),
    *("srun: error", "srun: sending", "srun: Terminating", "srun: forcing"),
    *("CANCELLED AT", "oom-kill event", "oom_kill event"),
    *("due to process rank", "noticed that process rank", "Process name: [", "RUNNING AT", "died from signal"),
    *("exited with code", "exit with status code", "job killed", "memory limit", "will restart worker"),
    *("Killed", "Segmentation fault", "Bus error", "Illegal instruction", "Floating point exception"),
    *("Aborted (core", "Aborted  ", "error: Aborted"),
    *(
        "heartbeat timeout",
        "sending heartbeats",
        "Test NCCL failure",
        "Test CUDA failure",
        "Test HIP failure",
        "Check failed: ",
    ),
    *("Terminating process because", "Termination timeout", "Error: "),
)
# The lines of a job's progress: a loss, a progress bar, or MLPerf's log.
_PROGRESS = re.compile(r"oss(?<!packet loss)(?<=[Ll]oss)\w{0,20}\W{1,4}\d+\.\d|\d(?:it/s|s/it)[],]|:::MLLOG ")
_COMPLAINT = re.compile(r"\b(?:[Ee]rror|ERROR|[Ff]atal|FATAL|[Ff]ailed|not found|No such file)\b")
_LABELS = ("[rank0]:", "[default0]:")
_OF_A_START = ("Setting OMP_NUM_THREADS", "WORLD INFO DICT", *RESUMED)


def _is_in_framework(error: Error) -> bool:
    return bool(error.signed and not error.signed[0].needs_exception) or any(
        _FRAMEWORK.search(frame.path) for frame in error.frames
    )


class JobLog(Reader):
    """Collects the lines that tell of a failure. A block with none of them is only searched for the job's size."""

    kind = "job log"
    marks = (*_OF_AN_END, *STANDALONE_WORDS)
    shape = _PROGRESS
    words = (*_OF_A_JOB, *_LABELS, *_OF_A_START, *SIZE_WORDS, *NODE_WORDS, "Init COMPLETE", *WENT_WELL)
    start = re.compile(
        r"(?<!Error: )(?<!tion: )Traceback \(most recent call last\)|\[[EWF][ \d:.]{1,40}\w{1,40}\.cpp:\d+\]"
        r"|[EW]\d{4} \d\d:\d\d:\d\d\.\d+ \d+ |(?:ERROR|WARNING):torch\.distributed|srun: |slurmstepd(?:-\S+)?: "
        r"|\[\d{4}-\d\d-\d\d [\d:,]{8,12}\] (?:\[[A-Z]+\] \[launch|torch\.distributed)|Root Cause \(first"
        r"|(?:mpirun|mpiexec|prterun) (?:noticed|detected|has exited)|= +BAD TERMINATION"
    )

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._layout, self._tracebacks, self._launchers = Layout(), Tracebacks(), Launchers()
        self._reports: list[Report] = []
        self._named_rank = rank_in_path(name) if _RANKS_OWN_LOG.search(name) else None
        self._named_task = int(named[1]) if (named := _TASKS_OWN_LOG.search(name)) else None
        self._is_of_a_job = self._is_labelled = False
        self._survival = Survival()
        self._complaint: LogLine | None = None
        self._rows_left = 0
        """So many rows of the next block still follow a mark."""
        self._next_rank: dict[Writer, int] = {}
        """The process whose traceback `spawn` has announced."""

    @property
    def is_under_way(self) -> bool:
        return bool(self._rows_left) and not self.unread

    def wants(self, block: Block) -> bool:
        if self.unread:
            return False
        return super().wants(block) or bool(self._rows_left) or self._survival.is_waiting or block.has(*self.words)

    def feed(self, block: Block) -> None:
        self._layout.feed(block)
        if not self._is_labelled:
            is_labelled = any(label in labels for _, labels in block.labels for label in ("rank0", "default0"))
            self._is_labelled = is_labelled or block.has(*_LABELS)
        self._is_of_a_job |= block.has(*_OF_A_JOB)
        marked = sorted(set(self._marked_rows(block)))
        if not (marked or self._rows_left):
            if self._survival.is_waiting:
                self._survival.take_text(block.text)
            return
        lines = LogLines(block)
        rows, done = lines.rows, 0
        spans = [(0, self._rows_left), *((row - ROWS_BEFORE, row + ROWS_AFTER) for row in marked)]
        for start, end in spans:
            if start > done:
                self._tracebacks.forget_open()
                self._survival.take_text("\n".join(rows[done:start]))
            done = max(done, start)
            # A traceback is followed to its end, however long it is.
            while done < len(rows) and (done < end or (self._tracebacks.are_open and done < end + MAX_OPEN_ROWS)):
                until = min(len(rows), max(end, done + ROWS_AFTER))
                self._take_all(lines.between(done, until))
                if self.unread:
                    return
                done = until
        is_open = self._tracebacks.are_open and done >= len(rows)
        self._rows_left = max(spans[-1][1] - len(rows), ROWS_AFTER * is_open, 0)
        self._survival.take_text("\n".join(rows[done:]))

    def _marked_rows(self, block: Block) -> Iterator[int]:
        """Yields the rows that may tell of a failure or a restart."""
        words = (*self.marks, *_OF_A_START, *(("Init COMPLETE",) if self._survival.is_waiting else ()))
        if not block.has(*words):
            return
        text = block.text
        for word in filter(block.has, words):
            at, end = text.find(word), 0
            while at >= 0:
                if at >= end:
                    end = text.find("\n", at) + 1 or len(text)
                # A healthy job may print some of these words with each step, as in `Test Error: 0.1`.
                if word == "Error: ":
                    is_marked = text[at - 1 : at].isalpha()
                else:
                    line = block.before(at) + text[at : min(end, at + MAX_LINE_CHARS)]
                    is_marked = word not in STANDALONE_WORDS or bool(signature_in(line, is_exception=False))
                if is_marked:
                    yield block.row_at(at)
                at = text.find(word, end if is_marked or word != "Error: " else at + 1)

    @property
    def _held(self) -> int:
        """How many events it keeps, ended or not."""
        return self._tracebacks.held + self._launchers.held + len(self._reports)

    def _take_all(self, lines: Iterable[LogLine]) -> None:
        """Takes about a hundred lines, and stops reading past the limit. One line of srun's may report many exits."""
        exits, line = self._launchers.exits, None
        for line in lines:
            self._take(line)
            if len(exits) > MAX_EVENTS:
                break
        if line and self._held > MAX_EVENTS:
            self.unread = f"it was read only to line {line.number:,}, by which it has {MAX_EVENTS:,} errors"

    def _take(self, line: LogLine) -> None:
        launchers, errors = self._launchers, self._tracebacks.errors
        if self._named_task is not None and line.writer.task is None:
            line = line._replace(writer=line.writer._replace(task=self._named_task))
        if (line.writer.rank or 0) >= self._layout.labelled_size:
            self._layout.labelled_size = (line.writer.rank or 0) + 1
        exits, marks = len(launchers.exits), len(launchers.marks)
        if launchers.take(line):
            if len(launchers.marks) > marks and (mark := launchers.marks[-1]).kind == "raised":
                self._next_rank[line.writer] = mark.number or 0
                launchers.exits.append(Exit(line, local_rank=mark.number))
            if len(launchers.exits) > exits:
                self._survival.end()
                is_near = self._complaint and line.number - self._complaint.number <= ROWS_BEFORE
                launchers.exits[exits].complaint = self._complaint if is_near else None
            if "Exception: " not in line.text:  # which also ends a traceback
                return
        if line.writer.rank is None and self._named_rank is not None:
            line = line._replace(writer=line.writer._replace(rank=self._named_rank))
        if report := report_in(line, self.name):
            self._reports.append(report)
        elif "got stuck" in line.text and (stuck := _STUCK_WATCHDOG.search(line.text)):
            rank = _RANK_IN_WORLD.search(line.text)
            writer = line.writer._replace(rank=int(rank[1])) if rank else line.writer
            errors.append(Error(stuck[0], line.number, writer, time=line.time))
        if error := self._tracebacks.take(line):
            self._take_error(error, line)
        elif not (report or self._tracebacks.is_printing(line.writer)):
            self._survival.take(line)
            self._complaint = line if _COMPLAINT.search(line.text) and not line.is_warning else self._complaint

    def _take_error(self, error: Error, line: LogLine) -> None:
        """Gives an error the rank that a launcher has announced for it, and notes it as not yet survived."""
        if error.is_of_launcher:
            return
        if entry := self._launchers.entry_at(line):
            error.writer = error.writer._replace(rank=entry.rank)
        elif line.writer in self._next_rank:
            error.writer = error.writer._replace(local_rank=self._next_rank.pop(line.writer))
        is_in_launcher = any(frame.path.endswith("/launch.py") for frame in error.frames)
        if is_in_launcher and (passed_on := _OLD_LAUNCHER.search(error.text)):
            self._launchers.exits.append(Exit(line, code=-int(passed_on[1]) if passed_on[1] else int(passed_on[2])))
            self._tracebacks.errors[-1:] = [one for one in self._tracebacks.errors[-1:] if one is not error]
            return
        self._survival.add(error)

    def _cuts(self) -> list[int]:
        """Returns the last line of each run but the last."""
        marks = self._launchers.marks
        cuts = {mark.line.number for mark in marks if mark.kind == "restarted"}
        starts = [mark.line.number for mark in marks if mark.kind in ("started", "resumed")]
        for cancel in (mark.line.number for mark in marks if mark.kind == "cancelled"):
            at = bisect_left(starts, cancel)
            cuts.update(start - 1 for start in starts[at : at + 1])
        # A rank that fails after torchrun has reported its end has been started again.
        summaries = [mark.line.number for mark in marks if mark.kind == "summary"]
        ended = [(one.line.number, one.rank, True) for one in self._launchers.exits if one.time is not None]
        events = [(one.number, one.writer.rank, False) for one in self._tracebacks.errors]
        events += ((one.line.number, one.line.writer.rank, False) for one in self._reports)
        reported: dict[int, int] = {}
        for number, rank, is_end in sorted(one for one in (*ended, *events) if one[1] is not None):
            at = bisect_left(summaries, number)
            if at and reported.get(rank or 0, number) < summaries[at - 1]:
                cuts.add(summaries[at - 1])
                reported.clear()
            if is_end:
                reported[rank or 0] = number
        return sorted(cuts)

    def _runs(self) -> list[Run]:
        cuts = self._cuts()
        runs = [Run() for _ in range(len(cuts) + 1)]
        for error in self._tracebacks.errors:
            runs[bisect_left(cuts, error.number)].errors.append(error)
        for report in self._reports:
            runs[bisect_left(cuts, report.line.number)].reports.append(report)
        for one in self._launchers.exits:
            runs[bisect_left(cuts, one.line.number)].exits.append(one)
        for mark in self._launchers.marks:
            runs[bisect_left(cuts, mark.line.number)].marks.append(mark)
        failed = [run for run in runs if run.errors or run.reports or run.exits] or runs[-1:]
        return failed if len(failed) <= MAX_RUNS else [failed[0], *failed[1 - MAX_RUNS :]]

    def finish(self) -> Reading | None:
        launchers, errors = self._launchers, self._tracebacks.errors
        has_ranks = any(error.writer.rank is not None or error.writer.local_rank is not None for error in errors)
        has_marks = any(mark.kind != "resumed" for mark in launchers.marks)
        is_launched = bool(has_marks or self._reports or any(not one.is_own_report for one in launchers.exits))
        of_gpus = (one for one in errors if one.cause not in ("own", "host memory") or _is_in_framework(one))
        is_known = is_launched or has_ranks or self._is_of_a_job or any(of_gpus)
        # Any program's traceback may stand in a system's log, so such a file counts only if it is nothing else.
        if not (is_known or self._is_labelled or self.claimed or errors or launchers.exits):
            return None
        nested = launchers.has_node_launcher
        runs = [RunStates(run, self._layout, self.name, nested=nested).states() for run in self._runs()]
        facts = known(
            ranks=self._layout.world_size,
            failed_runs=len(runs) if len(runs) > 1 else None,
            timeouts=sum(any(one.calls) for run in runs for one in run.progress) or None,
            ended="from outside" if runs[-1].stop else None,
        )
        has_failed = any(run.ends or run.progress or run.survived for run in runs)
        return Reading(facts, records=list(runs), is_last_resort=not (is_known and (has_failed or is_launched)))
