"""Finds cgroups under version 1 and 2: their folders, their processes, their CPU limits."""

import os
import posixpath
import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from stallwatch.probes.host import Host, to_int

CACHE_S = 4.5  # for how long a process's cgroup is cached
UNIFIED = ""
CONTROLLERS = ("cpu", "cpuset", "memory", "blkio")
MAX_CGROUPS = 4096


class Cgroup(NamedTuple):
    """Locates a cgroup in one mounted hierarchy."""

    mount: str
    path: str
    """The path below the mount, with a leading slash."""

    @property
    def folder(self) -> str:
        return self.mount + self.path.rstrip("/")

    def lineage(self) -> Iterator["Cgroup"]:
        """Yields this cgroup, then its ancestors up to the root."""
        path = self.path
        while path != "/":
            yield Cgroup(self.mount, path)
            path = posixpath.dirname(path)
        yield Cgroup(self.mount, "/")


class Limit(NamedTuple):
    """Holds a CPU quota, and the file that sets it."""

    file: str
    quota_us: int
    period_us: int


def _relative_paths(host: Host, pid: int) -> dict[str, str]:
    rows = (line.split(":", 2) for line in (host.text(f"/proc/{pid}/cgroup") or "").splitlines())
    return {controller: row[2] for row in rows if len(row) == 3 for controller in row[1].split(",")}


def _mounts(host: Host) -> dict[str, tuple[str, str]]:
    """Returns, by controller, the mount point and the cgroup that is mounted on it."""
    mounts: dict[str, tuple[str, str]] = {}
    for line in (host.text("/proc/self/mountinfo") or "").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if len(mount) > 4 and len(filesystem) > 2 and filesystem[0] in ("cgroup", "cgroup2"):
            for controller in filesystem[2].split(",") if filesystem[0] == "cgroup" else [UNIFIED]:
                if mounts.get(controller, mount[4:5])[0] == mount[4]:  # a later mount covers an earlier one
                    mounts[controller] = mount[4], mount[3]
    return mounts


@lru_cache(maxsize=4)
def _namespace_roots(host: Host) -> dict[str, str]:
    """Returns where our cgroup namespace begins in each hierarchy that is mounted from above it.

    A pod mounts its node's hierarchies that way. The kernel gives every path relative to the namespace, as `/../..`,
    and does not tell where that is. So this searches for our own PID.
    """
    roots, own = {}, _relative_paths(host, os.getpid())
    for controller, (mount, root) in _mounts(host).items():
        if controller in own and set(root.split("/")) == {"", ".."}:
            paths = [""]
            for _ in range(root.count("..")):
                paths = [f"{path}/{name}" for path in paths for name in host.folders(mount + path)]
            for path in paths:
                if str(os.getpid()) in (host.text(f"{mount}{path}{own[controller]}/cgroup.procs") or "").split():
                    roots[controller] = path
    return roots


def memberships(host: Host, pid: int) -> dict[str, str]:
    """Returns the path of a process's cgroup, by controller."""
    paths, roots = _relative_paths(host, pid), _namespace_roots(host) if host.live else {}
    return paths | {name: posixpath.normpath(roots[name] + paths[name]) for name in roots.keys() & paths.keys()}


def read_limit(host: Host, cgroup: Cgroup) -> Limit | None:
    """Returns a cgroup's own CPU quota, if it has one."""
    if text := host.text(file := f"{cgroup.folder}/cpu.max"):
        quota, period = to_int(text), to_int(text.partition(" ")[2])
    else:
        quota = host.number(file := f"{cgroup.folder}/cpu.cfs_quota_us")
        period = host.number(f"{cgroup.folder}/cpu.cfs_period_us") if quota and quota > 0 else None
    return Limit(file, quota, period or 100_000) if quota and quota > 0 else None


def processes_in(host: Host, cgroup: Cgroup) -> set[int]:
    """Returns the PIDs in a cgroup and in all cgroups below it."""
    pids: set[int] = set()
    folders = [cgroup.folder]
    for folder in folders:
        pids.update(int(word) for word in (host.text(f"{folder}/cgroup.procs") or "").split() if word.isdecimal())
        if len(folders) < MAX_CGROUPS:
            folders += (f"{folder}/{name}" for name in host.folders(folder))
    return pids - {0}  # processes of another PID namespace are listed as 0


class Hierarchies:
    """Knows where the cgroup hierarchies are mounted, and finds cgroups in them."""

    def __init__(self, host: Host) -> None:
        self._mounts = _mounts(host)
        self._recent: dict[tuple[int, str], Cgroup | None] = {}
        self._recent_until = 0.0
        for controller in _namespace_roots(host) if host.live else ():
            self._mounts[controller] = self._mounts[controller][0], "/"
        if not self._mounts:  # a tree seldom has mountinfo
            base = "/sys/fs/cgroup"
            self._mounts[UNIFIED] = (f"{base}/unified" if host.exists(f"{base}/unified") else base, "/")
            for name in host.names(base):
                self._mounts.update({part: (f"{base}/{name}", "/") for part in name.split(",") if part in CONTROLLERS})

    def of_process(self, host: Host, pid: int, controller: str) -> Cgroup | None:
        """Returns a process's cgroup, or None if it is unknown or outside of what is mounted here."""
        paths = memberships(host, pid)
        hierarchy = controller if controller in paths else UNIFIED
        if hierarchy not in paths or hierarchy not in self._mounts:
            return None
        (mount, root), path = self._mounts[hierarchy], paths[hierarchy] + "/"
        if not path.startswith(root.rstrip("/") + "/") or "/../" in path:
            return None
        cgroup = Cgroup(mount, "/" + path[len(root) :].strip("/"))
        return cgroup if host.exists(cgroup.folder) else None

    def above(self, host: Host, pids: Iterable[int], controller: str) -> list[Cgroup]:
        """Returns the cgroups of these processes and their ancestors. A move to another shows within a few seconds."""
        if not host.live or time.monotonic() > self._recent_until:
            self._recent, self._recent_until = {}, time.monotonic() + CACHE_S
        keys = [(pid, controller) for pid in pids]
        self._recent |= {key: self.of_process(host, *key) for key in keys if key not in self._recent}
        own = dict.fromkeys(filter(None, map(self._recent.get, keys)))
        return list(dict.fromkeys(level for cgroup in own for level in cgroup.lineage()))

    def named(self, host: Host, name: str) -> Cgroup | None:
        """Finds a cgroup by its folder, or by its path as `/proc/PID/cgroup` prints it."""
        path = posixpath.normpath("/" + name.strip("/"))
        preferred = [self._mounts[key][0] for key in ("cpu", UNIFIED) if key in self._mounts]
        mounts = preferred + [mount for mount, _ in self._mounts.values()]
        inside = [mount for mount in mounts if f"{path}/".startswith(f"{mount}/")]
        if inside:
            mount = max(inside, key=len)
            choices = [Cgroup(mount, path[len(mount) :] or "/")]
        else:
            choices = [Cgroup(mount, path) for mount in mounts]
        return next((cgroup for cgroup in choices if host.names(cgroup.folder)), None)
