"""Learns from a job's log how many ranks the job has, and which host, process and local rank each one is."""

import re
from collections import defaultdict
from collections.abc import Sequence

from stallwatch.probes.files.host_names import is_default_name
from stallwatch.probes.files.jobs.launchers import Exit, Mark
from stallwatch.probes.files.jobs.log_lines import Writer
from stallwatch.probes.files.jobs.names import MAX_RANKS
from stallwatch.probes.files.reader import Block

# Where a log does not tell, a job with more ranks than this is taken to span nodes.
MAX_LOCAL_RANKS = 8
SIZE_WORDS = ("world_size", "world size", "WORLD_SIZE", "World size", "World Size", "Starting with ")
NODE_WORDS = ("nnodes", " nNodes ")
_WORLD_SIZE = re.compile(
    r"(?:^|[^\w -]|[\d,:\]] |using |dist_|--)(?:world[_ ]size|WORLD_SIZE|World [Ss]ize)"
    r"['\"]? ?(?:[=:] ?| \.* ?)['\"]?(\d{1,6})\b"
    r"|processes registered\. Starting with (\d{1,6}) processes",
    re.MULTILINE,
)
_NODES = re.compile(r"(?:nnodes[= ]| nNodes )(\d{1,6})")
_NCCL_RANK = re.compile(
    r"([\w.-]{1,253}):(\d{1,8}):\d{1,8} \[\d{1,3}\] NCCL INFO [^\n]{0,80}? rank (\d{1,6}) nranks (\d{1,6}) cudaDev"
    r"(?:[^\n]{0,40} busId ([0-9a-f]{4,9})\b)?"
)


class Layout:
    """Collects what a log states about its job's ranks."""

    def __init__(self) -> None:
        self.stated_size = self.nodes = 0
        self.labelled_size = 0
        """One more than the highest rank that labels a line near a failure."""
        self.hosts: dict[int, str] = {}
        self.pids: dict[int, int] = {}
        self.gpus: dict[int, str] = {}
        self._nccl_size = 0

    @property
    def world_size(self) -> int | None:
        return max(self.stated_size, self._nccl_size) or None

    def feed(self, block: Block) -> None:
        if not block.has(*SIZE_WORDS, *NODE_WORDS, "Init COMPLETE"):
            return
        text = block.text
        for word in filter(block.has, SIZE_WORDS):
            at = text.find(word)
            for match in _WORLD_SIZE.finditer(text, max(0, at - 30), at + 4000):
                self.stated_size = max(self.stated_size, min(int(match[1] or match[2]), MAX_RANKS))
        if block.has(*NODE_WORDS):
            self.nodes = max([self.nodes, *map(int, _NODES.findall(text))])
        at = text.find("Init COMPLETE") if block.has("Init COMPLETE") else -1
        while at >= 0:
            if started := _NCCL_RANK.search(block.before(at)[-600:]):
                self._note_nccl_rank(started[1], int(started[2]), int(started[3]), int(started[4]), started[5])
            at = text.find("Init COMPLETE", at + 1)

    def _note_nccl_rank(self, host: str, pid: int, rank: int, size: int, bus: str | None) -> None:
        """Keeps the ranks of the largest communicator, which are the global ones unless two processes share one."""
        if self._nccl_size < size <= MAX_RANKS:
            self._nccl_size, self.hosts, self.pids, self.gpus = size, {}, {}, {}
        if rank < size == self._nccl_size:
            self.hosts[rank], self.pids[rank] = host if self.hosts.get(rank, host) == host else "", pid
            if bus := bus and bus.zfill(9):
                self.gpus[rank] = f"{bus[:4]}:{bus[4:6]}:{bus[6:8]}.{bus[8]}"

    @property
    def has_started_nccl(self) -> bool:
        return bool(self._nccl_size)

    def known_hosts(self) -> dict[int, str]:
        is_of_world = self._nccl_size >= self.stated_size and all(self.hosts.values())
        return {rank: host for rank, host in self.hosts.items() if is_of_world and not is_default_name(host)}


class Numbering:
    """Turns the tasks and local ranks of one run into global ranks, and finds their hosts."""

    def __init__(
        self, layout: Layout, writers: Sequence[Writer], exits: Sequence[Exit], marks: Sequence[Mark], *, nested: bool
    ) -> None:
        """`nested` tells that a launcher on each node starts the ranks."""
        self.tasks_are_ranks = not nested and all(one.task is None or one.rank in (None, one.task) for one in writers)
        self.hosts = layout.known_hosts()
        of_nccl = ((host, layout.pids[rank], rank) for rank, host in self.hosts.items())
        of_launchers = ((one.host, one.pid, one.rank) for one in exits)
        self._by_process = {
            (host.partition(".")[0], pid): rank for host, pid, rank in (*of_nccl, *of_launchers) if host and pid
        }
        self._bases: defaultdict[Writer, set[int]] = defaultdict(set)
        pids: defaultdict[Writer, set[int | None]] = defaultdict(set)
        for mark in (mark for mark in marks if mark.kind == "closed"):
            pids[mark.line.writer.node].add(mark.number)
        for one in exits:
            pids[one.line.writer.node] |= {one.pid} if one.local_rank is not None else set()
            if one.rank is not None and one.local_rank is not None and one.rank >= one.local_rank:
                self._bases[one.line.writer.node].add(one.rank - one.local_rank)
        for writer in writers:
            if writer.rank is not None and writer.local_rank is not None and writer.rank >= writer.local_rank:
                self._bases[writer.node].add(writer.rank - writer.local_rank)
        ranks = [*(writer.rank or 0 for writer in writers), *(one.rank or 0 for one in exits)]
        local_size = max(map(len, pids.values()), default=0)
        largest = max([layout.world_size or 0, *(rank + 1 for rank in ranks)])
        nodes = {writer.node for writer in (*writers, *(one.line.writer for one in exits))} - {Writer()}
        is_small = largest <= (local_size if local_size > 1 else MAX_LOCAL_RANKS)
        self._is_one_node = layout.nodes == 1 or (not layout.nodes and len(nodes) < 2 and is_small)
        self.min_world_size = self._place(writers, exits, {node: len(its) for node, its in pids.items()})
        if layout.labelled_size > max([*ranks, (self.min_world_size or 1) - 1]) + 1:
            self.min_world_size = layout.labelled_size

    def _place(self, writers: Sequence[Writer], exits: Sequence[Exit], local_sizes: dict[Writer, int]) -> int | None:
        """Fills `hosts`. Returns how many ranks the launchers' reports show the job to have at least."""
        task_hosts = {one.task: one.host for one in exits if one.task is not None and one.host}
        sizes = [task + 1 for task in task_hosts if self.tasks_are_ranks]
        hosts = {task: host for task, host in task_hosts.items() if self.tasks_are_ranks}
        for writer in writers:
            host = writer.host or (None if writer.task is None else task_hosts.get(writer.task))
            if host and (rank := self.of(writer)) is not None:
                hosts[rank] = host
        for one in (one for one in exits if one.rank is not None and one.local_rank is not None):
            node, base = one.line.writer.node, (one.rank or 0) - (one.local_rank or 0)
            has_own_lines = len(self._bases[node]) == 1
            end = min(MAX_RANKS, max(base + local_sizes[node] * has_own_lines, (one.rank or 0) + 1))
            if one.host and base >= 0 and end - base <= 1024:
                hosts.update(dict.fromkeys(range(base, end), one.host))
            sizes.append(end)
        sizes += (size for size in local_sizes.values() if size > 1)
        self.hosts |= {rank: host for rank, host in hosts.items() if not is_default_name(host)}
        return max(sizes, default=None)

    def of_local(self, local_rank: int, node: Writer) -> int | None:
        bases = self._bases.get(node) or ({0} if self._is_one_node else set())
        return min(min(bases) + local_rank, MAX_RANKS) if len(bases) == 1 else None

    def _of_process(self, host: str | None, pid: int | None) -> int | None:
        return self._by_process.get((host.partition(".")[0], pid)) if host and pid else None

    def of(self, writer: Writer) -> int | None:
        """Returns the global rank that wrote a line, if that can be told."""
        if writer.rank is not None:
            return writer.rank
        if (rank := self._of_process(writer.host, writer.pid)) is not None:
            return rank
        if writer.local_rank is not None:
            return self.of_local(writer.local_rank, writer.node)
        return writer.task if self.tasks_are_ranks else None

    def of_exit(self, one: Exit) -> int | None:
        if one.rank is not None:
            return one.rank
        if one.local_rank is not None:
            return self.of_local(one.local_rank, one.line.writer.node)
        if one.is_own_report:
            return self.of(one.line.writer._replace(host=one.host or one.line.writer.host, pid=one.pid))
        return one.task if self.tasks_are_ranks else None
