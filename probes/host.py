"""Reads files in `/proc` and `/sys`, of this machine or of a copied tree. A file that cannot be read gives None."""

import mmap
import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from math import log2

import webencodings

MAX_FILE_BYTES = 16 << 20
MAX_LINKS, MAX_DEPTH = 40, 128
MAX_KEPT_OPEN = 4096
PAGE_SIZES = (4096, 16384, 65536)
# No kernel counter has so many digits, so in a copied tree such a number counts as unknown.
_TOO_LONG = re.compile(r"\b\d{31,}\b")
# The kernel writes each of these files of `/proc` as a single record.
_WHOLE_FILES = ("/stat", "/statm", "/status", "/io", "/comm", "/cgroup", "/schedstat", "/syscall", "/wchan")


def _read_all(fd: int, path: str) -> bytes:
    data = os.pread(fd, 4096, 0)
    if len(data) < 2048 and (path.startswith("/sys/") or (path.startswith("/proc/") and path.endswith(_WHOLE_FILES))):
        return data  # it has come whole, and asking again could query a device again
    chunks, size = [data], len(data)
    while data and size < MAX_FILE_BYTES:
        data = os.pread(fd, 1 << 16, size)
        chunks.append(data)
        size += len(data)
    return b"".join(chunks)


def to_int(text: str | None) -> int | None:
    """Returns the number that `text` starts with, as in `11 (10)`, or None."""
    try:
        return int(text.split(None, 1)[0]) if text else None
    except (ValueError, IndexError):
        return None


def numbers_in(text: str | None, names: tuple[str, ...]) -> dict[str, int]:
    """Returns the numbers that have these names, in a text of `name value` or `name: value` lines."""
    return {name: int(number) for name, number in _rows_named(names).findall(f"\n{text}")} if text else {}


@cache
def _rows_named(names: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(rf"\n[ \t]*({'|'.join(map(re.escape, names))}):?[ \t]+(\d+)(?!\S)")


def selected_choice(text: str | None) -> str | None:
    """Returns the choice in brackets, as in `always [madvise] never`, or else the only word."""
    match = re.search(r"\[(\S+)\]|^(\S+)$", text or "")
    return (match[1] or match[2]) if match else None


def natural_order(name: str) -> list[tuple[int, str]]:
    """Returns a sort key under which `nvme2` comes before `nvme10`."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d{1,18})", name)]


class Host:
    """Reads the files of the machine that it runs on."""

    live = True

    def __init__(self) -> None:
        self._open: dict[str, int] = {}

    def resolve(self, path: str) -> str:
        """Returns where a path of the host lies in this machine's file system."""
        return path

    def data(self, path: str) -> bytes | None:
        try:
            fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
            try:
                return _read_all(fd, path)
            finally:
                os.close(fd)
        except OSError:
            return None

    def text(self, path: str, *, hot: bool = False) -> str | None:
        """Returns the file's text, stripped.

        `hot` keeps the file open, for one that is read on every tick and does not come and go.
        """
        data = self._reread(path) if hot else self.data(path)
        return None if data is None else data.decode(errors="backslashreplace").strip()

    def number(self, path: str, *, hot: bool = False) -> int | None:
        return to_int(self.text(path, hot=hot))

    def hex(self, path: str) -> int | None:
        match = re.fullmatch(r"(?:0x)?([0-9a-fA-F]{1,16})", self.text(path) or "")
        return int(match[1], 16) if match else None

    def table(self, path: str, *, hot: bool = False) -> dict[str, int]:
        """Returns the numbers in a file of `name value` lines, by name."""
        rows = (line.split() for line in (self.text(path, hot=hot) or "").splitlines())
        return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}

    def numbers(self, path: str, *names: str) -> dict[str, int]:
        """Returns what `table` has under these names, and is several times faster."""
        return numbers_in(self.text(path), names)

    def names(self, path: str) -> list[str]:
        try:
            return os.listdir(self.resolve(path))
        except OSError:
            return []

    def folders(self, path: str) -> list[str]:
        try:
            with os.scandir(self.resolve(path)) as entries:
                return [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        except OSError:
            return []

    def numbered(self, path: str, prefix: str = "") -> list[int]:
        """Returns the numbers N of the folder's entries called `prefix`N, in order."""
        tails = (name[len(prefix) :] for name in self.names(path) if name.startswith(prefix))
        return sorted(int(tail) for tail in tails if tail.isdecimal())

    def exists(self, path: str) -> bool:
        return os.path.exists(self.resolve(path))

    def link(self, path: str) -> str | None:
        folder, _, name = path.rpartition("/")
        try:
            return os.readlink(f"{self.resolve(folder)}/{name}")
        except OSError:
            return None

    def page_bytes(self) -> int:
        return mmap.PAGESIZE

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def _reread(self, path: str) -> bytes | None:
        """Reads a file through a descriptor that stays open, as long as not too many are open."""
        if (fd := self._open.get(path)) is not None:
            try:
                return _read_all(fd, path)
            except OSError:  # the device went away, and another may have taken its name
                os.close(self._open.pop(path))
        if len(self._open) >= min(MAX_KEPT_OPEN, os.sysconf("SC_OPEN_MAX") // 4):
            return self.data(path)
        try:
            fd = self._open[path] = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
            return _read_all(fd, path)
        except OSError:
            return None


class KeptFile:
    """Reads a file of a process again and again. It stays open, since opening it takes longer than reading it."""

    def __init__(self, host: Host, path: str) -> None:
        self._host, self._path = host, path
        self._fd: int | None = None

    def __del__(self) -> None:
        self.close()

    def text(self) -> str | None:
        if self._fd is not None:
            try:
                return _read_all(self._fd, self._path).decode(errors="backslashreplace").strip()
            except OSError:  # the process has ended, and another may have its id
                self.close()
        text = self._host.text(self._path)
        if text is not None and self._host.live:
            with suppress(OSError):
                self._fd = os.open(self._path, os.O_RDONLY | os.O_CLOEXEC)
        return text

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)


def follow_links(path: str, target_of: Callable[[str], str | None]) -> str | None:
    """Resolves a path inside a root, which neither `..` nor an absolute link can leave.

    Returns None if the links loop, or the path gets too deep.
    """
    done: list[str] = []
    todo, links = path.split("/")[::-1], 0
    while todo:
        if len(done) + len(todo) > MAX_DEPTH:
            return None
        part = todo.pop()
        if part == "..":
            del done[-1:]
        elif part not in ("", "."):
            if (target := target_of("/".join(("", *done, part)))) is None:
                done.append(part)
                continue
            if (links := links + 1) > MAX_LINKS:
                return None
            if target.startswith("/"):
                done.clear()
            todo += target.split("/")[::-1]
    return "/".join(("", *done))


class Tree(Host):
    """Reads a copy of another machine's `/proc` and `/sys`. Links in it never lead out of it."""

    live = False

    def __init__(self, root: str) -> None:
        super().__init__()
        self.root = self.name = os.path.abspath(root)

    def resolve(self, path: str) -> str:
        found = follow_links(path, self._target)
        return "" if found is None else self.root + found

    def _target(self, path: str) -> str | None:
        try:
            target = os.readlink(self.root + path)
        except (OSError, ValueError):
            return None
        return target.removeprefix(self.root) if target.startswith(self.root + "/") else target

    def data(self, path: str) -> bytes | None:
        real = self.resolve(path)
        with suppress(OSError):
            if stat.S_ISREG(os.stat(real).st_mode):
                with open(real, "rb") as file:
                    return file.read(MAX_FILE_BYTES)
        return None

    def text(self, path: str, *, hot: bool = False) -> str | None:
        """Returns the file's text, without what an editor or a transfer may have added to the copy."""
        data = self.data(path)
        if data is None:
            return None
        text, _ = webencodings.decode(data, "utf-8", errors="backslashreplace")
        text = re.sub(r"\r+\n?", "\n", text).replace("\0", "").replace("\xa0", " ").strip()
        return _TOO_LONG.sub("?", text)

    def page_bytes(self) -> int:
        """Compares a figure that `/proc/meminfo` has in KiB and `/proc/vmstat` in pages, or else assumes 4 KiB."""
        kib, pages = self.table("/proc/meminfo").get("Mapped"), self.table("/proc/vmstat").get("nr_mapped")
        return min(PAGE_SIZES, key=lambda size: abs(log2(size * pages / (kib << 10)))) if kib and pages else 4096
