"""Tells which rank, task or host wrote each line of a job's log."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from stallwatch.probes.files.host_names import is_default_name
from stallwatch.probes.files.jobs.names import MAX_RANKS
from stallwatch.probes.files.reader import MAX_LINE_CHARS, Block

# The intake learns a prefix from one line. In a job's log that may be the launcher's, which lacks the ranks' own.
_TAGS = re.compile(r"(?: {0,6}\d{1,6}: |\[[a-z_]{1,20}\d{1,6}\]: ?)+")
_TAG = re.compile(r"[a-z_]*\d+")
# A progress bar ends in no newline, and ranks write into each other's lines.
_TORN_IN = re.compile(
    r"\[rank(\d{1,5})\]: ?|(?<=\])(?=\[[EF][ \d:.]{1,40}ProcessGroup|Traceback \(most|[EW]\d{4} \d\d:)"
)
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

    @property
    def node(self) -> "Writer":
        """The labels that a rank shares with its launcher."""
        return Writer(task=self.task, host=self.host, others=self.others)


class LogLine(NamedTuple):
    """Holds one line without its labels."""

    text: str
    number: int
    writer: Writer


@lru_cache(maxsize=1 << 14)
def _writer(labels: tuple[tuple[bool, str | None], ...], tags: str) -> Writer:
    writer = Writer()
    for is_host, label in (*labels, *((False, tag) for tag in _TAG.findall(tags))):
        if not label:
            continue
        if is_host:
            writer = writer._replace(host=label) if label[0].isalnum() and not is_default_name(label) else writer
        elif (role := _ROLE.fullmatch(label)) and int(role[2]) < MAX_RANKS:
            field = "rank" if role[1] == "rank" else "local_rank"
            writer = writer._replace(**{field: int(role[2])})  # type: ignore[arg-type]
        elif label.isdecimal() and int(label) < MAX_RANKS:
            writer = writer._replace(task=int(label)) if writer.task is None else writer
        elif "Rank " not in label:
            writer = writer._replace(others=(*writer.others, label))
    return writer


def _are_line_numbers(labels: Sequence[str | None]) -> bool:
    """Returns whether labels that look like tasks only count the lines, as some platforms' log viewers do."""
    numbers = [int(label) for label in labels[:_SAMPLED_LABELS] if label and label.isdecimal()]
    return len(numbers) > 4 and numbers[0] > 0 and all(0 < after - before < 4 for before, after in pairwise(numbers))


def log_lines(block: Block) -> Iterator[LogLine]:
    """Yields the lines of a block that are not blank. A message that begins within another's line is a line too."""
    columns = [(are_hosts, names) for are_hosts, names in block.labels if not _are_line_numbers(names)]
    for row, (number, line) in enumerate(zip(block.numbers, block.text.split("\n"), strict=False)):
        if not line.strip():
            continue
        labels = tuple((are_hosts, names[row]) for are_hosts, names in columns)
        own = "".join(f"[{label}] " for _, label in labels if label and "Rank " in label)  # taken for a prefix
        tags = _TAGS.match(line, 0, 200)
        first, *torn = _TORN_IN.split(line[tags.end() if tags else 0 :])
        writer = _writer(labels, tags[0] if tags else "")
        if first.strip():
            yield LogLine(own + first[:MAX_LINE_CHARS], number, writer)
        for rank, text in zip(torn[::2], torn[1::2], strict=True):
            if text.strip():
                yield LogLine(text[:MAX_LINE_CHARS], number, writer._replace(rank=int(rank)) if rank else writer)
