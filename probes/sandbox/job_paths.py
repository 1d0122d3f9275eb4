"""Follows a path that a job chose: inside the job's root, and only as far as its user could."""

import ctypes
import errno
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stallwatch.probes.host import Host
from stallwatch.probes.processes.table import status_field

MAX_STEPS = 256
# Reading a file on these file systems can block or change a device: proc, sysfs, debugfs, tracefs.
_PSEUDO_FILE_SYSTEMS = (0x9FA0, 0x62656572, 0x64626720, 0x74726163)
_NAMED_USER, _OWNING_GROUP, _NAMED_GROUP = 2, 4, 8


class User(NamedTuple):
    """Checks a job's user's rights to a file. With no `uid`, it has the rights that everybody has.

    The daemon may read every file, and must not lend a job that right.
    """

    uid: int | None = None
    groups: frozenset[int] = frozenset()

    @classmethod
    def of(cls, host: Host, pid: int) -> "User":
        """Returns the user of a process by its real ids, which a set-user-ID program does not raise."""
        status = host.text(f"/proc/{pid}/status")
        uids, gids, groups = (status_field(status, name).split() for name in ("Uid", "Gid", "Groups"))
        return cls(int(uids[0]), frozenset(map(int, gids[:1] + groups))) if uids else cls()

    def require(self, handle: int, right: int) -> None:
        """Raises PermissionError unless the user has this right (`os.R_OK` or `os.X_OK`) to the file."""
        if self.uid not in (0, os.geteuid()) and not self._rights(handle) & right:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    def _rights(self, handle: int) -> int:
        """Returns the user's permission bits as acl(5) defines them. With an ACL, the group's bits are its mask."""
        status = os.fstat(handle)
        if status.st_uid == self.uid:
            return status.st_mode >> 6
        try:
            entries = list(struct.iter_unpack("<HHI", os.getxattr(path_of(handle), "system.posix_acl_access")[4:]))
        except (OSError, struct.error):
            entries = [(_OWNING_GROUP, 7, 0)]
        granted = [rights for kind, rights, who in entries if (kind, who) == (_NAMED_USER, self.uid)] or [
            rights
            for kind, rights, who in entries
            if {_OWNING_GROUP: status.st_gid, _NAMED_GROUP: who}.get(kind) in self.groups
        ]
        allowed = sum(bit for bit in (os.R_OK, os.X_OK) if any(rights & bit for rights in granted))
        return allowed & status.st_mode >> 3 if granted else status.st_mode


def path_of(handle: int) -> str:
    return f"/proc/thread-self/fd/{handle}"


def is_plain(handle: int) -> bool:
    """Returns whether a handle is of a regular file, and not of one that the kernel makes up."""
    statfs = (ctypes.c_long * 32)()
    known = stat.S_ISREG(os.fstat(handle).st_mode) and ctypes.CDLL(None).fstatfs(handle, statfs) == 0
    return known and statfs[0] not in _PSEUDO_FILE_SYSTEMS


def open_to_read(handle: int) -> int:
    return os.open(path_of(handle), os.O_RDONLY | os.O_NONBLOCK)


def _components(path: str) -> list[str]:
    """Splits a path into its components, in reverse order so that they can be popped."""
    return [part for part in reversed(path.split("/")) if part not in ("", ".")]


def _open_entry(folder: int, name: str, user: User) -> int:
    """Returns a handle of one entry of a folder, without following a link."""
    if not stat.S_ISDIR(os.fstat(folder).st_mode):
        raise NotADirectoryError
    user.require(folder, os.X_OK)
    try:  # only O_DIRECTORY triggers an automount
        return os.open(name, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=folder)
    except NotADirectoryError:
        return os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)


@contextmanager
def reach(root: str, path: str, user: User) -> Iterator[int]:
    """Resolves a path inside `root`, and yields an `O_PATH` handle, which does not open the file.

    It goes one component at a time, since the job may change the path meanwhile.
    """
    if "\0" in path:
        raise FileNotFoundError
    handles, todo, steps = [os.open(root, os.O_PATH)], _components(path), 0
    try:
        while todo:
            if (steps := steps + 1) > MAX_STEPS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            if (name := todo.pop()) == "..":
                depth = max(1, len(handles) - 1)
            else:
                handles.append(_open_entry(handles[-1], name, user))
                depth = len(handles)
                if stat.S_ISLNK(os.fstat(handles[-1]).st_mode):
                    target = os.readlink("", dir_fd=handles[-1])
                    todo += _components(target)
                    depth = 1 if target.startswith("/") else depth - 1
            while len(handles) > depth:
                os.close(handles.pop())
        yield handles[-1]
    finally:
        for handle in handles:
            os.close(handle)
