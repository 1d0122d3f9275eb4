"""Tells which rank, task or host wrote each line of a job's log."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import count, pairwise, repeat
from typing import NamedTuple

from stallwatch.probes.files.host_names import is_default_name
from stallwatch.probes.files.jobs.names import MAX_RANKS
from stallwatch.probes.files.log_times import time_in_job_log
from stallwatch.probes.files.reader import MAX_LINE_CHARS, Block

# The intake learns a prefix from one line. In a job's log that may be the launcher's, which lacks the ranks' own.
_PROCESS = r"\(([^()\n]{0,100}pid=\d+[^()\n]{0,60}|raylet[^()\n]{0,40})\)"  # of Ray and vLLM
_OF_MPI = r"(?:[\w :]{24})?\[(?:\d{1,9},)?(\d{1,6})\]<std(?:out|err)>:"  # of mpirun and horovodrun, after any date
_TAGS = re.compile(rf"(?: {{0,6}}\d{{1,6}}: |\[[a-z_]{{1,20}}\d{{1,6}}\]: ?|{_PROCESS} ?|{_OF_MPI})+")
_TAG = re.compile(rf"{_PROCESS}|{_OF_MPI}|([a-z_]*\d+)")
# vLLM's logger puts its header before each line of a traceback.
_HEADER = re.compile(r"(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d [\d:.]{8,15} \[?[\w./-]{1,100}:\d+\](?: |$)")
_LOW_LEVEL = re.compile(r"\b(?:WARNING|UserWarning)\b|\[W[\d ]|(?:^| )W\d{4} |: W ")
# Inductor logs as an error each kernel that it tries and leaves out.
_AUTOTUNER = "_inductor/select_algorithm.py:"
_REPEATS = re.compile(r" ?\[repeated \d+x across cluster\].*")
_NCCL_WRITER = re.compile(r"([\w.-]{1,253}):(\d{1,8}):\d{1,8} \[\d{1,3}\] ")
_PROCESS_LABEL = re.compile(r"(?P<name>[\w.]*).*?pid=(?P<pid>\d{1,9})(?:, ip=(?P<host>[\d.]{7,15}))?")
_RANK_OF_WORKER = re.compile(r"(?:VllmWorker rank=|(?:VllmWorker|Worker)_?TP)(\d{1,5})(?:_EP\d+)? ")
# A progress bar ends in no newline, and ranks write into each other's lines.
_TORN_IN = re.compile(
    r"\[rank(\d{1,5})\]: ?|(?<=\])(?=\[[EF][ \d:.]{1,40}ProcessGroup|Traceback \(most|[EW]\d{4} \d\d:)"
)
# Of the messages within one line, only the last so many are read.
MAX_TORN = 256
_SAMPLED_LABELS = 200
_ROLE = re.compile(r"(rank|default|trainer|worker)(\d{1,6})")


class Writer(NamedTuple):
    """Identifies who wrote a line, as far as its labels tell."""

    rank: int | None = None
    """From PyTorch's own `[rank3]:`."""
    local_rank: int | None = None
    """From torchrun's `[default3]:`."""
    task: int | None = None
    """From `srun -l` or `mpirun --tag-output`. A task is a rank, or the launcher of a node's ranks."""
    host: str | None = None
    others: tuple[str, ...] = ()
    """Any other labels, such as a pod's."""
    pid: int | None = None
    process: str | None = None
    """These two are from the labels of Ray and vLLM, or from NCCL's own lines."""

    @property
    def node(self) -> "Writer":
        """The labels that a rank shares with its launcher."""
        return Writer(task=self.task, host=self.host, others=self.others)


class LogLine(NamedTuple):
    """Holds one line without its labels."""

    text: str
    number: int
    writer: Writer
    header: str = ""
    """What a logger put before it, which may hold its time and level."""

    @property
    def time(self) -> int | None:
        """Seconds into the year. The line's own time is nearer to the event than a wrapper's."""
        return time_in_job_log(self.text[:100]) or time_in_job_log(self.header)

    @property
    def is_warning(self) -> bool:
        """It was logged as a warning, or by code that goes on after its errors."""
        is_low = _LOW_LEVEL.search(self.header) or _LOW_LEVEL.search(self.text, 0, 60)
        return bool(is_low) or _AUTOTUNER in self.header or _AUTOTUNER in self.text

    @property
    def nccl_writer(self) -> Writer:
        """Its writer, with the host and process that a line of NCCL names."""
        if not (named := _NCCL_WRITER.search(self.text, 0, 600)):
            return self.writer
        host = self.writer.host if is_default_name(named[1]) else named[1]
        return self.writer._replace(host=host, pid=int(named[2]))


@lru_cache(maxsize=1 << 14)
def _writer(labels: tuple[tuple[bool, str | None], ...], tags: str) -> Writer:
    writer = Writer()
    for is_host, label in (*labels, *((False, "".join(tag)) for tag in _TAG.findall(tags))):
        if not label:
            continue
        if is_host:
            writer = writer._replace(host=label) if label[0].isalnum() and not is_default_name(label) else writer
        elif (role := _ROLE.fullmatch(label)) and int(role[2]) < MAX_RANKS:
            field = "rank" if role[1] == "rank" else "local_rank"
            writer = writer._replace(**{field: int(role[2])})  # type: ignore[arg-type]
        elif label.isdecimal() and int(label) < MAX_RANKS:
            writer = writer._replace(task=int(label)) if writer.task is None else writer
        elif process := _PROCESS_LABEL.match(label):
            rank = _RANK_OF_WORKER.match(label)
            writer = writer._replace(pid=int(process["pid"]), process=process["name"][:60] or None)
            writer = writer._replace(host=process["host"] or writer.host, rank=int(rank[1]) if rank else writer.rank)
        elif "Rank " not in label:
            writer = writer._replace(others=(*writer.others, label))
    return writer


def _are_line_numbers(labels: Sequence[str | None]) -> bool:
    """Returns whether labels that look like tasks only count the lines, as some platforms' log viewers do."""
    numbers = [int(label) for label in labels[:_SAMPLED_LABELS] if label and label.isdecimal()]
    return len(numbers) > 4 and numbers[0] > 0 and all(0 < after - before < 4 for before, after in pairwise(numbers))


@lru_cache(maxsize=1 << 14)
def _taken_for_prefix(labels: tuple[tuple[bool, str | None], ...]) -> str:
    """Returns those labels that are the start of the watchdog's own message."""
    return "".join(f"[{label}] " for _, label in labels if label and "Rank " in label)


class LogLines:
    """Gives some of a block's rows as lines."""

    def __init__(self, block: Block) -> None:
        self.rows, self._numbers = block.text.split("\n"), block.numbers
        self._labels = [(are_hosts, names) for are_hosts, names in block.labels if not _are_line_numbers(names)]
        self._removed = [column for column in (block.times, block.unknown_prefixes) if column]

    def between(self, first_row: int, end_row: int) -> Iterator[LogLine]:
        """Yields those of the rows that are not blank. A message within another's line is a line too."""
        wanted = slice(first_row, end_row)
        columns = [zip(repeat(are_hosts), names[wanted]) for are_hosts, names in self._labels]
        of_rows = zip(*columns, strict=False) if columns else repeat(())
        for row, line, labels in zip(count(first_row), self.rows[wanted], of_rows, strict=False):
            if not line or line.isspace():
                continue
            tags = _TAGS.match(line, 0, 300)
            start = tags.end() if tags else 0
            header = logged[0] if (logged := _HEADER.match(line, start)) else ""
            text, torn = line[start + len(header) :], []
            if self._removed:
                header = " ".join([header, *(column[row] or "" for column in self._removed)])
            if "]" in text:
                text, *torn = _TORN_IN.split(_REPEATS.sub("", text) if "across cluster]" in text else text)
            writer, number = _writer(labels, line[:start]), self._numbers[row]
            if text and not text.isspace():
                yield LogLine(_taken_for_prefix(labels) + text[:MAX_LINE_CHARS], number, writer, header)
            if torn:
                yield from _torn_in(torn[-2 * MAX_TORN :], number, writer, header)


def _torn_in(parts: Sequence[str], number: int, writer: Writer, header: str) -> Iterator[LogLine]:
    """Yields the messages within a line, given each one's rank, if it has one, and its text."""
    for rank, text in zip(parts[::2], parts[1::2], strict=True):
        if text.strip():
            yield LogLine(text[:MAX_LINE_CHARS], number, writer._replace(rank=int(rank)) if rank else writer, header)
