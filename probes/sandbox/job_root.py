"""Reads files as a job sees them, through `/proc/PID/root`."""

import errno
import os
from contextlib import AbstractContextManager, suppress
from functools import cached_property

from stallwatch.errors import reason
from stallwatch.probes.host import Host, follow_links
from stallwatch.probes.sandbox.job_paths import User, is_plain, open_to_read, path_of, reach
from stallwatch.text import size

MAX_BYTES = 4 << 20
# A line costs the job one byte, and its reader a hundred times that.
MAX_LINES = 50_000
MAX_NAMES = 4096
_LOOP, _MISSING, _NOT_PLAIN = "is a loop of links", "does not exist", "is not a plain file"


class Unreadable(Exception):
    """Tells why a job's file cannot be read. Its message completes the sentence `The file ...`."""


class JobRoot:
    """Gives access to a job's files.

    The job chose the paths, so links stay inside its root, and only plain files are read.
    """

    def __init__(self, host: Host, pid: int) -> None:
        self._host, self._pid, self.path = host, pid, f"/proc/{pid}/root"
        root, cwd = host.link(self.path) or "/", host.link(f"/proc/{pid}/cwd") or "/"
        self._outer = root.rstrip("/")
        self._cwd = self.from_outside(cwd)

    @cached_property
    def visible(self) -> bool:
        return bool(self.names("/"))

    def from_outside(self, path: str) -> str:
        """Converts the target of a link in `/proc` to the path that the job uses.

        If the job has only changed its root directory, such a target starts at our root.
        """
        return path.removeprefix(self._outer) if path.startswith(self._outer + "/") or path == self._outer else path

    def exists(self, path: str) -> bool:
        if not self._host.live:
            return (found := self._in_tree(path)) is not None and self._host.exists(found)
        with suppress(OSError), self._reach(path):
            return True
        return False

    def names(self, path: str) -> list[str]:
        if not self._host.live:
            return [] if (found := self._in_tree(path)) is None else self._host.names(found)
        with suppress(OSError), self._reach(path) as handle, os.scandir(path_of(handle)) as entries:
            return [entry.name for _, entry in zip(range(MAX_NAMES), entries, strict=False)]
        return []

    def is_file(self, path: str) -> bool:
        with suppress(Unreadable):
            self.read(path, 0)
            return True
        return False

    def text(self, path: str, *, tail: bool = False) -> str:
        """Returns the start of a file, or with `tail` its end, within the limits. It is empty if unreadable."""
        try:
            data = self.read(path, -MAX_BYTES if tail else MAX_BYTES)
        except Unreadable:
            return ""
        if data.count(b"\n") > MAX_LINES:
            data = b"\n".join(data.rsplit(b"\n", MAX_LINES)[1:] if tail else data.split(b"\n", MAX_LINES)[:-1])
        return data.decode(errors="replace")

    def whole(self, path: str) -> bytes:
        """Returns all of a file, and raises `Unreadable` if it is too large."""
        if len(data := self.read(path, MAX_BYTES + 1)) > MAX_BYTES:
            raise Unreadable(f"is over {size(MAX_BYTES)}, far more than any topology")
        return data

    def read(self, path: str, count: int) -> bytes:
        """Returns the first `count` bytes of a file, or with a negative count the last."""
        if not self._host.live:
            if (found := self._in_tree(path)) is None:
                raise Unreadable(_LOOP)
            if (data := self._host.data(found)) is None:
                raise Unreadable(_NOT_PLAIN if self.exists(path) else _MISSING)
            return data[:count] if count >= 0 else data[count:]
        try:
            return self._read_live(path, count)
        except (FileNotFoundError, NotADirectoryError):
            raise Unreadable(_MISSING) from None
        except OSError as error:
            raise Unreadable(_LOOP if error.errno == errno.ELOOP else f"cannot be read: {reason(error)}") from None

    @cached_property
    def _user(self) -> User:
        return User.of(self._host, self._pid)

    def _absolute(self, path: str) -> str:
        return path if path.startswith("/") else f"{self._cwd}/{path}"

    def _reach(self, path: str) -> AbstractContextManager[int]:
        return reach(self.path, self._absolute(path), self._user)

    def _in_tree(self, path: str) -> str | None:
        """Resolves a path in a copied tree, or returns None if it is invalid or a loop of links."""
        whole = self._absolute(path)
        found = None if "\0" in path else follow_links(whole, lambda part: self._host.link(self.path + part))
        return None if found is None else self.path + found

    def _read_live(self, path: str, count: int) -> bytes:
        with self._reach(path) as handle:
            if not is_plain(handle):
                raise Unreadable(_NOT_PLAIN)
            self._user.require(handle, os.R_OK)
            if not count:
                return b""
            fd = open_to_read(handle)
        try:
            return os.pread(fd, abs(count), max(0, os.fstat(fd).st_size + count) if count < 0 else 0)
        finally:
            os.close(fd)
