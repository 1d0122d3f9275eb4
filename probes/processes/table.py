"""Keeps the node's process tree, from `/proc/PID/stat`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from stallwatch.probes.host import Host, to_int

PF_FORKNOEXEC = 0x40
PF_KTHREAD = 0x00200000
EXITED_NAME = "an exited process"


class Image(NamedTuple):
    """Identifies the program that a process runs, by its addresses. An exec changes it, and a fork inherits it."""

    start_code: int
    end_code: int
    start_stack: int


class Stat(NamedTuple):
    """Holds the fields of `/proc/PID/stat` that we use."""

    name: str
    parent: int = 0
    group: int = 0
    flags: int = 0
    started: int = 0
    exited: bool = False
    faults: int | None = None
    rss_pages: int | None = None
    cpu_ticks: int = 0
    cpu: int | None = None
    kernel_ticks: int = 0
    image: Image | None = None


def parse_stat(text: str | None) -> Stat | None:
    # The name may hold anything, brackets and spaces too.
    head, _, tail = (text or "").rpartition(")")
    fields = tail.split(None, 37)
    try:
        return Stat(
            name=head.partition("(")[2],
            parent=int(fields[1]),
            group=int(fields[2]),
            flags=int(fields[6]),
            started=int(fields[19]),
            exited=fields[0] in "ZX" and int(fields[17]) <= 1,  # a dead main thread can leave others running
            faults=int(fields[7]),
            rss_pages=int(fields[21]),
            cpu_ticks=int(fields[11]) + int(fields[12]),
            cpu=int(fields[36]) if len(fields) > 36 else None,
            kernel_ticks=int(fields[12]),
            image=Image(*map(int, fields[23:26])) if len(fields) > 25 and int(fields[25]) else None,
        )
    except (IndexError, ValueError):
        return None


def status_field(status: str | None, name: str) -> str:
    """Returns one field of the text of `/proc/PID/status`, or an empty string."""
    return f"\n{status or ''}".partition(f"\n{name}:")[2].partition("\n")[0].strip()


def is_dumping_core(status: str | None) -> bool:
    """Tells from the text of `/proc/PID/status` whether a process has crashed, and is writing its core dump."""
    return status_field(status, "CoreDumping") == "1"


def read_uid(host: Host, pid: int) -> int | None:
    """Returns the real user id of a process."""
    return to_int(status_field(host.text(f"/proc/{pid}/status"), "Uid"))


def read_stat(host: Host, pid: int) -> Stat | None:
    stat = parse_stat(host.text(f"/proc/{pid}/stat"))
    if stat or host.live or not host.exists(f"/proc/{pid}"):
        return stat
    status = host.text(f"/proc/{pid}/status")  # a tree holds only the files that somebody thought to copy
    parent = status_field(status, "PPid")
    name = status_field(status, "Name") or host.text(f"/proc/{pid}/comm") or "unknown"
    return Stat(name, int(parent) if parent.isdecimal() else 0)


@dataclass(eq=False)
class Process:
    """Is a node of the process tree. It compares by identity, so a reused PID is another process."""

    pid: int
    stat: Stat
    parent: "Process | None" = None
    """The nearest living ancestor. Unlike in the kernel's tree, an orphan does not move to init."""
    children: dict[int, "Process"] = field(default_factory=dict)
    alive: bool = True

    @property
    def name(self) -> str:
        return self.stat.name

    @property
    def in_kernel(self) -> bool:
        return bool(self.stat.flags & PF_KTHREAD)

    def ancestors(self) -> Iterator["Process"]:
        process = self.parent
        while process:
            yield process
            process = process.parent


def with_descendants(roots: Iterable[Process], keep: Callable[[Process], bool] | None = None) -> dict[int, Process]:
    """Returns the roots and their descendants by PID. A child that `keep` rejects is left out with its subtree."""
    found: dict[int, Process] = {}
    todo = list(roots)
    while todo:
        process = todo.pop()
        if process.pid not in found:
            found[process.pid] = process
            todo += filter(keep, process.children.values())
    return found


class ProcessTable:
    """Holds the known processes by PID.

    A process that exits stays until `remove_dead`, so that its last tick is still counted to its job.
    """

    def __init__(self) -> None:
        self.by_pid: dict[int, Process] = {}
        self._dead: list[Process] = []

    def add(self, stats: dict[int, Stat]) -> None:
        """Adds or updates processes, in any order."""
        added = []
        for pid, stat in stats.items():
            process = self.by_pid.get(pid)
            if process and process.stat.started != stat.started and not stat.exited:
                self._remove(process)  # its PID has been reused
                process = None
            if process is None:
                process = self.by_pid[pid] = Process(pid, stat)
                added.append(process)
            process.stat = stat
            if stat.exited:
                self.mark_dead(pid)
        for process in added:
            parent = self.by_pid.get(process.stat.parent)
            if parent and parent is not process and process not in parent.ancestors():
                process.parent, parent.children[process.pid] = parent, process

    def refresh(self, host: Host, pid: int) -> Process | None:
        """Reads a process again, or for the first time."""
        if stat := read_stat(host, pid):
            self.add({pid: stat})
        else:
            self.mark_dead(pid)
        return self.by_pid.get(pid)

    def scan(self, host: Host) -> list[int]:
        """Catches up with `/proc`, and returns the new PIDs."""
        present = set(host.numbered("/proc"))
        for pid in self.by_pid.keys() - present:
            self.mark_dead(pid)
        stats = {pid: stat for pid in present - self.by_pid.keys() if (stat := read_stat(host, pid))}
        self.add(stats)
        return list(stats)

    def mark_dead(self, pid: int) -> None:
        if (process := self.by_pid.get(pid)) and process.alive:
            process.alive = False
            self._dead.append(process)

    def remove_dead(self) -> None:
        while self._dead:
            self._remove(self._dead.pop())

    def _remove(self, process: Process) -> None:
        if self.by_pid.get(process.pid) is not process:
            return
        del self.by_pid[process.pid]
        process.alive = False
        for child in process.children.values():
            child.parent = process.parent
        if process.parent:
            del process.parent.children[process.pid]
            process.parent.children.update(process.children)
        process.children = {}
