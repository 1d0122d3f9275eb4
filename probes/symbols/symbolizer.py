"""Asks the child process `elf_child.py` for the symbols of mapped files."""

import math
import os
import socket
import subprocess
import sys
import threading
import time
from bisect import bisect_left
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

import msgspec

from stallwatch.probes.probe import Context
from stallwatch.probes.sandbox.isolation import ChildGuard, leave_descriptors
from stallwatch.probes.symbols.mappings import Mapping, open_mapped
from stallwatch.util.caches import RecentCache

ANSWER_TIMEOUT_S = 0.2
CHILD_DEADLINE_S = 30.0
STUCK_AFTER_S = CHILD_DEADLINE_S + 1
MAX_STUCK = 8
OPEN_FOR_S = 15.0
MAX_OFFSETS = 128
MAX_PENDING = 64
KEEP_FILES_S, MAX_FILES = 300.0, 512
MAX_FUNCTIONS = 4096  # of one file
MAX_FAILURES = 3


class Python(msgspec.Struct, frozen=True):
    """Describes the CPython interpreter in an ELF file."""

    version: str
    runtime: int = 0
    """The address of `_PyRuntime`, relative to where offset 0 of the file's code would be mapped."""
    layout: tuple[int, ...] = ()
    """Empty if its frames cannot be read."""


class _Reply(msgspec.Struct):
    functions: list[tuple[int, int, str]] | None = None
    python: Python | None = None
    environ: int | None = None


@dataclass
class File:
    """Holds what has been learnt of one ELF file so far."""

    functions: list[tuple[int, int, str]] = field(default_factory=list)
    python: Python | None = None
    environ: int | None = None
    """The offset of that variable, if the file defines it; counted as `Python.runtime` is."""
    identified: bool = False
    failures: int = 0

    def function_at(self, offset: int) -> str | None:
        """Returns the function at an offset: empty if it has no symbol, and None if that is not known yet."""
        index = bisect_left(self.functions, (offset + 1,)) - 1
        return self.functions[index][2] if index >= 0 and offset < self.functions[index][1] else None


class ElfSymbolizer:
    """Queues questions about ELF files, and keeps the answers.

    A worker thread does the asking, since opening a file on a dead mount never returns.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._files = RecentCache[str, File](KEEP_FILES_S, MAX_FILES)
        self._worker = _Worker(context)
        self._stuck: list[_Worker] = []
        self._asked = False
        self._caught_up = threading.Event()
        self._caught_up.set()

    @property
    def stuck_on(self) -> str | None:
        return next((mapping.name for mapping in self._unreadable()), None)

    @property
    def idle(self) -> bool:
        return self._caught_up.is_set()

    def file(self, mapping: Mapping) -> File:
        key = mapping.file
        return self._files.get(key) or self._files.put(key, File())

    def ask(self, pid: int, mapping: Mapping, offsets: Collection[int] | None = None) -> None:
        """Asks for the functions at these offsets. With None, it asks for the file's Python and its `environ`."""
        self._replace_if_stuck()
        file, todo = self.file(mapping), self._worker.todo
        on_dead_mount = any(one.device == mapping.device for one in self._unreadable())
        if mapping.inode and not on_dead_mount and file.failures < MAX_FAILURES and todo.qsize() < MAX_PENDING:
            self._asked = True
            todo.put((pid, mapping, file, None if offsets is None else sorted(offsets)[:MAX_OFFSETS]))

    def wait(self) -> None:
        """Waits briefly for the answers, unless earlier ones are still outstanding."""
        self._files.age(time.monotonic())
        if self._asked and self._caught_up.is_set():
            self._asked, self._caught_up = False, threading.Event()
            self._worker.todo.put(self._caught_up)
            self._caught_up.wait(ANSWER_TIMEOUT_S)

    def close(self) -> None:
        self._worker.close()

    def _unreadable(self) -> list[Mapping]:
        return [mapping for worker in (self._worker, *self._stuck) if (mapping := worker.stuck_on)]

    def _replace_if_stuck(self) -> None:
        """Starts a new worker in place of a stuck one, so that a dead mount costs only its own files' symbols."""
        self._stuck = [worker for worker in self._stuck if worker.stuck_on]
        if self._worker.stuck_on and len(self._stuck) < MAX_STUCK:
            self._worker.close()
            self._stuck.append(self._worker)
            self._worker = _Worker(self._context)
            self._caught_up.set()


class _Worker:
    """Runs a thread that opens files, and the child process that parses them."""

    def __init__(self, context: Context) -> None:
        self.todo: SimpleQueue[tuple[int, Mapping, File, list[int] | None] | threading.Event | None] = SimpleQueue()
        self._context, self._guard, self._closed = context, ChildGuard(), False
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._answered_at: dict[str, float] = {}
        self._reading: tuple[Mapping, float] | None = None
        threading.Thread(target=self._work, name="symbols", daemon=True).start()

    @property
    def stuck_on(self) -> Mapping | None:
        mapping, since = self._reading or (None, 0.0)
        return mapping if time.monotonic() > since + STUCK_AFTER_S else None

    def close(self) -> None:
        self._closed = True
        self._guard.close()
        self.todo.put(None)

    def _work(self) -> None:
        leave_descriptors()
        try:
            while (task := self.todo.get()) and not self._closed:
                if isinstance(task, threading.Event):
                    task.set()
                else:
                    self._reading = task[1], time.monotonic()
                    self._query(*task)
                    self._reading = None
        finally:
            self._end_child()

    def _query(self, pid: int, mapping: Mapping, file: File, offsets: list[int] | None) -> None:
        """Sends one question to the child, and stores the answer in `file`."""
        # The child still has a file open that it has just been asked about.
        is_open = offsets is not None and time.monotonic() < self._answered_at.get(mapping.file, -math.inf) + OPEN_FOR_S
        fd = None if is_open else open_mapped(self._context.host, pid, mapping)
        try:
            channel = self._channel()
            socket.send_fds(channel, [msgspec.json.encode((mapping.file, offsets))], [] if fd is None else [fd])
            reply = msgspec.json.decode(channel.recv(1 << 18), type=_Reply)
        except (OSError, msgspec.DecodeError):
            self._end_child()
            file.failures += 1
            return
        finally:
            if fd is not None:
                with suppress(OSError):  # a FUSE server can fail even this
                    os.close(fd)
        if offsets is None:
            file.python, file.environ, file.identified = reply.python, reply.environ, fd is not None
        elif reply.functions is None:
            file.failures += not is_open
            self._answered_at.pop(mapping.file, None)
        else:
            self._answered_at = self._answered_at if len(self._answered_at) < MAX_FILES else {}
            self._answered_at[mapping.file] = time.monotonic()
            functions = file.functions[:] if len(file.functions) < MAX_FUNCTIONS else []
            for function in reply.functions:
                at = bisect_left(functions, function)
                if functions[at : at + 1] != [function]:
                    functions.insert(at, function)
            file.functions = functions

    def _channel(self) -> socket.socket:
        if self._child is None:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            command = [sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "elf_child.py")]
            null = subprocess.DEVNULL
            try:
                child = self._guard.start(command, stdin=theirs.fileno(), stdout=null, stderr=null, cwd="/")
            except OSError:
                ours.close()
                raise
            finally:
                theirs.close()
            ours.settimeout(CHILD_DEADLINE_S)
            self._child = child, ours
            self._context.helpers |= {child.pid}
        return self._child[1]

    def _end_child(self) -> None:
        if self._child:
            (child, channel), self._child = self._child, None
            channel.close()
            self._answered_at = {}
            with suppress(OSError):
                child.kill()
            child.wait()
            self._context.helpers -= {child.pid}
