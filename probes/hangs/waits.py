"""Tells what a blocked thread waits for, from its system call in `/proc/PID/task/TID/syscall` and its Python frames.

It never opens a file of the job, since that may be what hangs.
"""

import ipaddress
import os
import platform
import posixpath
import re
import struct
import time
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from stallwatch.probes.files.procfs.mountinfo import remote_mounts
from stallwatch.probes.hangs.python_threads import Memory
from stallwatch.probes.host import Host
from stallwatch.samples import Doing

# Each kind of call, with its numbers on x86-64 and on arm64.
_CALLS = {
    "futex": ((202,), (98,)),
    "nanosleep": ((35,), (101,)),
    "clock_nanosleep": ((230,), (115,)),
    "select": ((23, 270), (72,)),
    "poll": ((7, 271), (73,)),
    "epoll": ((232, 281, 441), (22, 441)),
    "accept": ((43, 288), (202, 242)),
    "pause": ((34, 128, 130), (133, 137)),
    "child": ((61, 247), (260, 95)),
    "file lock": ((72, 73), (25, 32)),
    "flush": ((3, 74, 75, 277, 306), (57, 82, 83, 84, 267)),
    "on a path": ((2, 4, 6, 21, 82, 83, 87, 89), ()),
    "on a path at": ((257, 258, 262, 263, 264, 267, 269, 316, 332, 437, 439), (34, 35, 38, 48, 56, 78, 79, 276, 291)),
    "on a descriptor": (
        (0, 1, 5, 16, 17, 18, 19, 20, 40, 42, 44, 45, 46, 47, 217),
        (29, 61, 63, 64, 65, 66, 67, 68, 71, 80, 203, 206, 207, 211, 212),
    ),
}
_KIND_OF_CALL = {number: kind for kind, both in _CALLS.items() for number in both[platform.machine() == "aarch64"]}
_AT_CWD, _ABSOLUTE_TIME, MAX_PATH = -100, 1, 1024
_ACCELERATOR = re.compile(r"/dev/(nvidia|kfd|dri/|accel/)")
_TERMINAL = re.compile(r"/dev/(pts/|tty|console)")
_IN_LOADER = re.compile(r"(_get_data|_shutdown_workers) \(data/dataloader\.py:")
# The first of these that matches a thread's innermost frames tells what it waits for, whatever its system call.
_INNER_FRAMES = 8
_BY_FRAMES: tuple[tuple[Doing, re.Pattern[str]], ...] = (
    ("debugger", re.compile(r"/(pdb|bdb|pydevd\w*)\.py:")),
    ("loader", _IN_LOADER),
    ("input", re.compile(r"(_run_once|serve_forever) \([^\n]*\n\S*select \([^\n]*/selectors\.py:\d+\)$")),
    ("input", re.compile(r"accept \([^\n]*/socket\.py:\d+\)$")),
    ("child", re.compile(r"(wait|communicate) \([^\n]*/(subprocess|popen_\w+)\.py:")),
    ("queue", re.compile(r"(get|put) \([^\n]*/queues?\.py:")),
    ("join", re.compile(r"(join|_shutdown) \([^\n]*/threading\.py:")),
    ("event", re.compile(r"(wait|acquire) \([^\n]*/threading\.py:\d+\)$")),
)


class Call(NamedTuple):
    """Holds the system call that a thread is blocked in."""

    kind: str
    arguments: tuple[int, ...]

    @property
    def futex(self) -> int:
        return self.arguments[0] if self.kind == "futex" else 0

    @property
    def has_timeout(self) -> bool:
        return bool(self.futex and self.arguments[3])


def parse_call(text: str | None) -> Call | None:
    """Parses a thread's `syscall` file. One that is blocked in no call, as in a page fault, gets no kind."""
    fields = (text or "").split()
    if len(fields) == 9:
        return Call(_KIND_OF_CALL.get(int(fields[0]), ""), tuple(int(field, 16) for field in fields[1:7]))
    return Call("", ()) if len(fields) == 3 else None


class Wait(NamedTuple):
    """Holds the fields of a `ThreadState` that say what the thread waits for."""

    doing: Doing
    target: str = ""
    mount: str = ""
    holder: int | None = None
    ends_in_s: float | None = None
    lasts_s: float | None = None
    """For a sleep whose start the kernel keeps to itself, its whole length."""


class WaitReader:
    """Explains the waits of one process's threads, at one moment."""

    def __init__(self, host: Host, pid: int, memory: Memory) -> None:
        self._host, self._pid, self._memory = host, pid, memory

    def explain(self, call: Call, frames: Sequence[str], *, is_uninterruptible: bool) -> Wait:
        wait = self._by_call(call)
        if wait.doing in ("file", "flush", "driver", "file lock"):
            return wait
        if is_uninterruptible:
            return Wait("unknown")
        # Many calls deeper, a batch's shared memory is fetched over a socket from the worker that made it.
        if wait == Wait("socket") and any(map(_IN_LOADER.search, frames)):
            return Wait("loader")
        inner = "\n".join(frames[-_INNER_FRAMES:])
        return next((Wait(doing) for doing, pattern in _BY_FRAMES if pattern.search(inner)), wait)

    def _by_call(self, call: Call) -> Wait:
        first, second, third, *_ = (*call.arguments, 0, 0, 0)
        match call.kind:
            case "futex":
                return Wait("lock" if self._is_semaphore(first) else "native")
            case "nanosleep":
                return Wait("sleep", lasts_s=self._seconds(first))
            case "clock_nanosleep" if second & _ABSOLUTE_TIME:
                return Wait("sleep", ends_in_s=self._seconds(third) - (time.monotonic() if first else time.time()))
            case "clock_nanosleep":
                return Wait("sleep", lasts_s=self._seconds(third))
            case "select" if not first & 0xFFFFFFFF:  # Python 3.10 sleeps so
                return Wait("sleep", lasts_s=self._seconds(call.arguments[4], whole_only=True))
            case "select":
                return self._on_descriptor((first & 0xFFFFFFFF) - 1)
            case "poll":
                return self._on_descriptor(self._memory.number(first, 4)) if second else Wait("sleep")
            case "accept" | "pause":
                return Wait("input")
            case "epoll":
                return Wait("native")
            case "child":
                return Wait("child")
            case "file lock":
                return self._on_descriptor(first)._replace(doing="file lock", holder=self._lock_holder())
            case "flush":
                return self._on_descriptor(first)._replace(doing="flush")
            case "on a descriptor":
                return self._on_descriptor(first)
            case "on a path":
                return self._on_path(_AT_CWD, first)
            case "on a path at":
                return self._on_path(struct.unpack("<i", struct.pack("<I", first & 0xFFFFFFFF))[0], second)
        return Wait("unknown")

    def _is_semaphore(self, futex: int) -> bool:
        """Tells whether a futex looks like a taken `sem_t`, which Python's locks are: no value, and a few waiters."""
        value, waiters = struct.unpack("<II", self._memory.data(futex, 8).ljust(8, b"\xff"))
        return not value and 0 < waiters < 1024 and not futex % 8

    def _seconds(self, timespec: int, *, whole_only: bool = False) -> float:
        return self._memory.number(timespec) + (0 if whole_only else self._memory.number(timespec + 8) / 1e9)

    def _on_descriptor(self, fd: int) -> Wait:
        target = self._host.link(f"/proc/{self._pid}/fd/{fd}") or ""
        is_stream = target.startswith(("pipe:", "socket:"))
        if _TERMINAL.match(target) or (fd == 0 and is_stream):
            return Wait("input") if fd not in (1, 2) else Wait("file", target)
        if target.startswith("socket:["):
            return Wait("socket", self._peers.get(target[8:-1], ""))
        if target.startswith("/"):
            return self._on_file(target)
        return Wait("pipe", {1: "of its output", 2: "of its errors"}.get(fd, "")) if is_stream else Wait("native")

    def _on_path(self, folder_fd: int, address: int) -> Wait:
        path = self._memory.data(address, MAX_PATH).partition(b"\0")[0].decode(errors="replace")
        folder = self._host.link(f"/proc/{self._pid}/{'cwd' if folder_fd == _AT_CWD else f'fd/{folder_fd}'}")
        return self._on_file(posixpath.normpath(posixpath.join(folder or "", path)))

    def _on_file(self, path: str) -> Wait:
        path = os.fsencode(path).decode(errors="backslashreplace")
        if _ACCELERATOR.match(path):
            return Wait("driver", path)
        mounts = remote_mounts(self._host.text(f"/proc/{self._pid}/mountinfo") or "")
        above = (mount.path for mount in mounts if f"{path}/".startswith(f"{mount.path.rstrip('/')}/"))
        return Wait("file", path, max(above, key=len, default=""))

    def _lock_holder(self) -> int | None:
        """Returns the process that holds the file lock for which ours waits. `/proc/locks` lists it first."""
        locks = self._host.text("/proc/locks") or ""
        waiter = re.search(rf"^(\d+): +-> +\w+ +\w+ +\w+ +{self._pid} ", locks, re.MULTILINE)
        holder = waiter and re.search(rf"^{waiter[1]}: +\w+ +\w+ +\w+ +(\d+) ", locks, re.MULTILINE)
        return int(holder[1]) if holder else None

    @cached_property
    def _peers(self) -> dict[str, str]:
        """The address and port of each TCP socket's peer, by the socket's inode."""
        peers = {}
        for table in ("tcp", "tcp6"):
            for line in (self._host.text(f"/proc/{self._pid}/net/{table}") or "").splitlines()[1:]:
                fields = line.split()
                if len(fields) > 9:
                    peers[fields[9]] = fields[2]
        own = (self._host.link(f"/proc/{self._pid}/fd/{fd}") or "" for fd in self._host.names(f"/proc/{self._pid}/fd"))
        return {link[8:-1]: _address(peers[link[8:-1]]) for link in own if link[8:-1] in peers}


def _address(text: str) -> str:
    """Formats an address of `/proc/net/tcp`, whose words are in the machine's byte order."""
    words, _, port = text.partition(":")
    address = ipaddress.ip_address(b"".join(bytes.fromhex(word)[::-1] for word in re.findall(".{8}", words)))
    address = getattr(address, "ipv4_mapped", None) or address
    return f"{address if address.version == 4 else f'[{address}]'}:{int(port, 16)}"


def scheduler_clock_s(host: Host, folder: str) -> float | None:
    """Returns when a thread last ran, on the clock of the CPU that it ran on."""
    found = re.search(r"^se\.exec_start +: +([\d.]+)$", host.text(f"{folder}/sched") or "", re.MULTILINE)
    return float(found[1]) / 1000 or None if found else None


def asleep_s(host: Host, folder: str, cpu: int) -> float | None:
    """Returns for how long a thread has not run. Each CPU has its own clock, so this thread moves to that CPU."""
    allowed = os.sched_getaffinity(0)
    if cpu not in allowed or (last_ran := scheduler_clock_s(host, folder)) is None:
        return None
    try:
        os.sched_setaffinity(0, {cpu})
        now = scheduler_clock_s(host, "/proc/thread-self")
        os.sched_setaffinity(0, allowed)
    except OSError:  # the CPU has gone offline, or the call is filtered
        return None
    return now and round(max(0.0, now - last_ran), 1)
