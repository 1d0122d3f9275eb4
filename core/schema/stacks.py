"""Defines the public JSON of a job that makes no progress: the state of each rank, and their merged stacks."""

from typing import Literal

from msgspec import Struct


class ThreadStack(Struct, frozen=True):
    """Holds the stack of one thread, or of several that are alike."""

    name: str
    doing: str
    """As `waits for a lock`."""
    frames: tuple[str, ...] = ()
    """Outermost first, each with the line that it runs."""
    count: int = 1


class StackGroup(Struct, frozen=True, kw_only=True):
    """Holds the threads of ranks that are at the same place. The first thread is the one that makes their steps."""

    ranks: tuple[int, ...] = ()
    pids: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    threads: tuple[ThreadStack, ...] = ()
    """Those of its first rank."""
    native_threads: int = 0
    """How many more that rank has, which run no Python."""


class JobStacks(Struct, frozen=True, kw_only=True):
    """Holds the stacks of one job, for `stallwatch stacks`."""

    id: str
    name: str
    groups: tuple[StackGroup, ...] = ()
    """The smallest first."""
    reason: str | None = None
    """Why stacks are missing."""


class Stacks(Struct, frozen=True, kw_only=True):
    """Holds the result of `stallwatch stacks`."""

    jobs: tuple[JobStacks, ...] = ()
    unanswered: dict[str, str] = {}
    """By node, why it gave no stacks."""


RankState = Literal["working", "unsure", "waiting", "stuck", "idle", "stopped"]

# A process that has never stepped may wait for work in any other way.
SURELY_STUCK = ("lock", "gil", "loader", "file", "flush", "file lock", "driver", "stopped", "dead")


class RankPause(Struct, frozen=True, kw_only=True):
    """Tells what one rank does while its job makes no step."""

    pid: int
    rank: int | None = None
    state: RankState
    """`waiting` is in a collective. `unsure` has made no progress, but not yet for long enough to tell."""
    what: str
    """As `waits for a lock in evict_cache (app/cache.py:88)`."""
    quiet_s: float = 0.0
    """For how long it has made no progress."""
    function: str | None = None
    doing: str = "unknown"
    """What its wait ends at, in one word, such as `lock`, `file` or `sleep`."""
    collective: str | None = None
    """The kind that it waits in."""
    number: int | None = None
    is_new: bool = False
    """It has never called a collective of this kind before."""
    counts: dict[str, int] = {}
    """By process group, the number of its last collective."""


class PauseSignal(Struct, frozen=True, kw_only=True):
    """Describes a job that has made no step and no collective lately."""

    stopped_s: float
    has_stepped: bool = False
    world_size: int | None = None
    spans_nodes: bool | None = None
    ranks: tuple[RankPause, ...] = ()

    @property
    def may_hang(self) -> bool:
        """Tells whether only more time is needed to tell a hang."""
        states = {rank.state for rank in self.ranks}
        is_suspect = self.has_stepped or any(rank.collective or rank.doing in SURELY_STUCK for rank in self.ranks)
        return is_suspect and "unsure" in states and "working" not in states
