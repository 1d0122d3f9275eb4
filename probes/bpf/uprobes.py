"""Attaches BPF functions to the entries of functions in a library, for one process.

There are no return probes: they rewrite the job's stack and make a system call in it, and either can kill it.
"""

import errno
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec

from stallwatch.errors import reason
from stallwatch.probes.bpf import kernel, perf
from stallwatch.probes.bpf.program import BpfProgram
from stallwatch.probes.probe import AS_ROOT, Context, SharedState, Unavailable
from stallwatch.probes.sandbox.isolation import ChildGuard
from stallwatch.probes.symbols.mappings import mapped_code_kib, open_mapped, read_mappings

FIND_DEADLINE_S = 60.0
MAX_FILES = 256
# A process may load the library late, so it is looked for again, ever more rarely.
FIRST_RETRY_S, LAST_RETRY_S = 1.0, 60.0
_CHILD = Path(__file__).parent.parent / "symbols" / "find_child.py"
# On x86-64 the kernel emulates a probed push or jump, but single-steps most else, which takes five times as long. So a
# probe goes behind these: `endbr64`, and `mov (%rdi),%rdi; add $N,%rdi` before a `jmp`. No BPF function reads %rdi.
_PASSED_OVER = re.compile(rb"(\xf3\x0f\x1e\xfa)?(\x48\x8b\x3f\x48\x83\xc7.(?=\xe9))?", re.DOTALL)
_PASSED_OVER_BYTES = 12


def cheap_offset(fd: int, entry: int) -> int:
    """Returns where in a file to probe the function that starts at `entry`."""
    is_x86 = os.uname().machine == "x86_64"
    passed = _PASSED_OVER.match(os.pread(fd, _PASSED_OVER_BYTES, entry)) if is_x86 else None
    return entry + (passed.end() if passed else 0)


class NotLoaded(Unavailable):
    """The process has not loaded the library."""


class FunctionOffsets(SharedState):
    """Finds functions in a library, once for each version of its file."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._found: dict[tuple[object, ...], dict[str, int] | None] = {}
        self._locks: dict[tuple[object, ...], threading.Lock] = {}

    def find(self, fd: int, names: tuple[str, ...]) -> dict[str, int] | None:
        """Returns the offsets of those of the functions that the file has, or None if it is malformed. It blocks."""
        file = os.fstat(fd)
        # A probe in the middle of an instruction would crash the job, so any change to the file counts.
        key = file.st_dev, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns, names
        if len(self._locks) >= MAX_FILES:
            self._found, self._locks = {}, {}
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._found:
                self._found[key] = self._ask_child(fd, names)
            return self._found.get(key)

    def _ask_child(self, fd: int, names: tuple[str, ...]) -> dict[str, int] | None:
        guard, command = ChildGuard(), [sys.executable, "-I", "-S", str(_CHILD), *names]
        try:
            child = guard.start(command, stdin=fd, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, cwd="/")
            self._context.helpers |= {child.pid}
            try:
                return msgspec.json.decode(child.communicate(timeout=FIND_DEADLINE_S)[0], type=dict[str, int])
            except msgspec.DecodeError:
                return None
            except subprocess.TimeoutExpired:
                raise OSError(errno.ETIMEDOUT, "reading its symbols takes too long") from None
            finally:
                child.kill()
                child.communicate()
                self._context.helpers -= {child.pid}
        finally:
            guard.close()


class Uprobes:
    """Keeps a chosen set of a program's functions attached to one library in one process.

    All that may block is done on a thread of its own: reading the job's file, attaching, and detaching.
    """

    def __init__(
        self,
        context: Context,
        program: BpfProgram,
        pid: int,
        library: str,
        targets: Mapping[str, tuple[str, ...]],
        path: str | None = None,
    ) -> None:
        """`library` is a pattern for the file's name. `targets` gives, for each BPF function, the symbols to try.

        A mangled C++ symbol is given by how it starts, and a C symbol in full. `path` chooses among several copies.
        """
        self._context, self._program, self._pid = context, program, pid
        self._library, self._targets, self._path = re.compile(library), targets, path
        self._links: dict[str, int] = {}
        self._wanted: tuple[str, ...] = ()
        self._lock, self._working = threading.Lock(), False
        self._retry_at, self._retry_s = 0.0, FIRST_RETRY_S
        self._lacked_at_kib: int | None = None
        """The size of the process's libraries when this one was last not among them."""
        self.name = ""
        """The library's file name, once it is found."""
        self.absent: frozenset[str] = frozenset()
        """The functions whose symbols the library lacks."""
        self.error: Unavailable | None = None

    @property
    def attached(self) -> frozenset[str]:
        return frozenset(self._links)

    @property
    def has_any(self) -> bool:
        return bool(self._links)

    @property
    def is_settled(self) -> bool:
        """Tells whether the last `want` has been carried out, or has failed."""
        return not self._working

    def want(self, functions: Collection[str]) -> None:
        """Starts to attach these functions, in this order, and to detach the others. Call it on every tick."""
        wanted = tuple(functions)
        if wanted == self._wanted and (len(self._links) == len(wanted) or time.monotonic() < self._retry_at):
            return
        with self._lock:
            self._wanted = wanted
            to_detach, to_attach = self._changes()
            if not self._working and (to_detach or to_attach):
                self._working = True
                threading.Thread(target=self._work, name="uprobes", daemon=True).start()

    def close(self) -> None:
        self.want(())

    def _changes(self) -> tuple[list[str], list[str]]:
        lacking = [name for name in self._wanted if name not in self._links and name not in self.absent]
        is_due = time.monotonic() >= self._retry_at
        return [name for name in self._links if name not in self._wanted], lacking if is_due else []

    def _work(self) -> None:
        while True:
            with self._lock:
                to_detach, to_attach = self._changes()
                if not (to_detach or to_attach):
                    self._working = False
                    return
                links = [self._links.pop(name) for name in to_detach]
            for link in links:
                os.close(link)
            try:
                self._attach(to_attach)
            except (Unavailable, OSError) as error:
                failed = Unavailable(f"{self.name} cannot be probed: {reason(error)}")
                self.error = type(error)(error.reason, error.enable) if isinstance(error, Unavailable) else failed
                self._retry_at, self._retry_s = time.monotonic() + self._retry_s, min(LAST_RETRY_S, 2 * self._retry_s)

    def _attach(self, functions: list[str]) -> None:
        if not functions:
            return
        host = self._context.host
        code_kib = mapped_code_kib(host, self._pid)
        mappings = read_mappings(host, self._pid) if code_kib is None or code_kib != self._lacked_at_kib else ()
        copies = (one for one in mappings if self._library.fullmatch(one.name))
        mapping = next((one for one in copies if self._path in (None, one.path)), None)
        if mapping is None:
            self._lacked_at_kib = code_kib
            raise NotLoaded("the library is not loaded")
        self.name = mapping.name
        if (fd := open_mapped(host, self._pid, mapping)) is None:
            if mapping.path.endswith(" (deleted)"):
                raise Unavailable(f"{self.name} has been replaced since the job loaded it", "restart the job")
            raise Unavailable(f"{self.name} cannot be opened", AS_ROOT)
        try:
            symbols = tuple(symbol for choices in self._targets.values() for symbol in choices)
            if (offsets := self._context.shared(FunctionOffsets).find(fd, symbols)) is None:
                raise Unavailable(f"the symbols of {self.name} are malformed or too large")
            found = {name: offsets[one] for name, choices in self._targets.items() for one in choices if one in offsets}
            self.absent = frozenset(self._targets.keys() - found.keys())
            for name in (name for name in functions if name in found):
                link = self._open_link(name, f"/proc/self/fd/{fd}", cheap_offset(fd, found[name]))
                with self._lock:
                    self._links[name] = link
        finally:
            os.close(fd)
        self.error = None

    def _open_link(self, name: str, path: str, offset: int) -> int:
        function = self._program.functions[name]
        try:
            return kernel.link_uprobe(function, path, offset, self._pid)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.E2BIG):  # these two say that the kernel has no such link
                raise
        try:
            event = perf.open_uprobe(self._context, path, offset, self._pid)
        except PermissionError:
            enable = "boot Linux 6.6 or newer, or run stallwatch as root"
            raise Unavailable("before Linux 6.6, a uprobe needs CAP_SYS_ADMIN", enable) from None
        try:
            perf.set_program(event, function)
        except OSError:
            os.close(event)
            raise
        return event
