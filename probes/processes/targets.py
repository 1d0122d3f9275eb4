"""Resolves the jobs that a user named, by PID or by cgroup."""

from collections.abc import Iterable
from dataclasses import dataclass

from stallwatch.errors import StallwatchError
from stallwatch.probes.host import Host, to_int
from stallwatch.probes.processes.cgroups import Cgroup, Hierarchies, processes_in
from stallwatch.probes.processes.table import PF_KTHREAD, read_stat, read_uid, status_field
from stallwatch.text import printable


@dataclass(frozen=True)
class Target:
    """Identifies a job that a user named. `started` tells its process from a later one with the same PID."""

    id: str
    pid: int | None = None
    started: int = 0
    cgroup: Cgroup | None = None
    permanent: bool = False
    """Whether it was named at the daemon's start, and not by a client. It then replaces the jobs that would be found.
    """


def _by_pid(host: Host, pid: int, permanent: bool) -> Target:
    pid = to_int(status_field(host.text(f"/proc/{pid}/status"), "Tgid")) or pid  # a thread stands for its process
    stat = read_stat(host, pid)
    if stat is None:
        raise StallwatchError(f"no process with PID {pid}")
    if stat.exited:
        raise StallwatchError(f"process {pid} has exited")
    if stat.flags & PF_KTHREAD:
        raise StallwatchError(f"PID {pid} is a kernel thread, not a job")
    return Target(f"pid:{pid}", pid, stat.started, permanent=permanent)


def _by_cgroup(host: Host, name: str, permanent: bool) -> Target:
    cgroup = Hierarchies(host).named(host, name) if name and "\0" not in name else None
    if cgroup is None:
        raise StallwatchError(f"no cgroup '{printable(name)}'")
    return Target(f"cgroup:{cgroup.path}", cgroup=cgroup, permanent=permanent)


def resolve_targets(
    host: Host, pids: Iterable[int], cgroups: Iterable[str], *, permanent: bool = False
) -> tuple[Target, ...]:
    """Returns a target for each distinct PID and cgroup, and raises `StallwatchError` for one that is no job."""
    targets = [_by_pid(host, pid, permanent) for pid in pids] + [_by_cgroup(host, name, permanent) for name in cgroups]
    return tuple(dict.fromkeys(targets))


def belongs_to(host: Host, target: Target, uid: int) -> bool:
    """Returns whether the user started the target's process, or every process in its cgroup."""
    pids = processes_in(host, target.cgroup) if target.cgroup else {target.pid or 0}
    return {read_uid(host, pid) for pid in pids} - {None} == {uid}
