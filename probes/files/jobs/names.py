"""Gives the same names to collectives, lines of code and ranks, whichever tool wrote them down."""

import re
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from stallwatch.probes.symbols.own_code import own_frame, python_frame
from stallwatch.samples.ranks import WORLD

MAX_RANKS = 1 << 18
MAX_NAME_CHARS = 120
DEFAULT_GROUP = "0"
_COLLECTIVES = (
    "barrier",
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "all-to-all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "send",
    "recv",
)
# In the others, such as an all-to-all or a gather of a list, each rank may give a size of its own.
_OF_ONE_SIZE = re.compile(r"allreduce(?:barrier)?|broadcast|reduce|(?:allgather|reducescatter)base")
_RANK_FOLDER = re.compile(r"rank[_.-]?(\d{1,6})", re.IGNORECASE)
_RANK_IN_NAME = re.compile(r"(?<!local)(?<!local[_-])(?<!lora[_-])rank[_.-]?(\d{1,6})(?!\d)", re.IGNORECASE)


def _letters(operation: str) -> str:
    return re.sub(r"[^a-z]", "", operation[:MAX_NAME_CHARS].rpartition(":")[2].partition(" ")[0].lower())


@lru_cache(maxsize=256)
def collective_name(operation: str) -> str | None:
    """Returns `all-gather` for `nccl:_all_gather_base`, `_ALLGATHER_BASE` or `AllGather`, and None for no such call."""
    letters = _letters(operation)
    return next((name for name in _COLLECTIVES if name.replace("-", "") in letters), None)


@lru_cache(maxsize=256)
def has_one_size(operation: str) -> bool:
    """Returns whether all ranks must give this operation the same number of elements."""
    return bool(_OF_ONE_SIZE.fullmatch(_letters(operation)))


def group_name(name: str) -> str:
    """Returns our name for a process group that PyTorch calls so."""
    return WORLD if name == DEFAULT_GROUP else name


def rank_in_path(path: str) -> int | None:
    """Returns the rank that a file or its folder is named after, as in `rank3.txt` or `rank_3/stack.txt`."""
    folder, name = ["", *path.split("/")][-2:]
    match = _RANK_IN_NAME.search(name) or _RANK_FOLDER.fullmatch(folder)
    return int(match[1]) if match and int(match[1]) < MAX_RANKS else None


class CodeFrame(NamedTuple):
    """Holds one frame of a Python stack."""

    name: str
    path: str
    line: int

    @property
    def text(self) -> str:
        return python_frame(self.name[:MAX_NAME_CHARS], self.path[-MAX_NAME_CHARS:], self.line)


def _full_path(path: str) -> str:
    """Returns a path that tells whose code it is, also for one that py-spy has cut down to its package."""
    if not path.endswith(".py"):
        return "<native>"
    if path.startswith("/"):
        return path
    is_standard = path.partition("/")[0].removesuffix(".py") in sys.stdlib_module_names
    return f"lib/python3.10/{path}" if is_standard else f"site-packages/{path}"


def own_line(frames: Sequence[CodeFrame]) -> str | None:
    """Returns the innermost line of the job's own code among these frames, which begin with the outermost."""
    return _own_line(tuple(frames))


@lru_cache(maxsize=256)
def _own_line(frames: tuple[CodeFrame, ...]) -> str | None:
    at = own_frame([_full_path(frame.path[-1000:]) for frame in frames])
    return None if at is None else frames[at].text
