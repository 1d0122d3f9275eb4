"""Reads what a process runs: its script, its user, its framework, and the rank that a launcher gave it.

The sources are `/proc/PID/{cmdline,environ,status,maps}` and the names of its threads. No argument is kept.
"""

import mmap
import os
import pwd
import re
import threading
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from stallwatch.probes.host import Host
from stallwatch.probes.jobs.discovery.backoff import Backoff
from stallwatch.probes.processes.table import PF_FORKNOEXEC, PF_KTHREAD, Image, Process, ProcessTable, read_uid
from stallwatch.probes.sandbox.isolation import leave_descriptors, run_briefly
from stallwatch.samples import DATA_WORKER

# These hold a process's global rank. The launcher that runs inside the others comes first.
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
# Launchers set these only for ranks that work together. Slurm's count of tasks says nothing of that.
WORLD_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
NODE_VARIABLES = ("NODE_RANK", "GROUP_RANK")
_RANK_IDENTITY = (*RANK_VARIABLES, "LOCAL_RANK")
_KEPT = (*RANK_VARIABLES, *WORLD_VARIABLES, *NODE_VARIABLES, "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT")
_VARIABLE = re.compile(rf"\0({'|'.join(_KEPT)})=([0-9]{{1,9}})(?=\0)".encode())

# Matches the libraries of PyTorch, JAX, TensorFlow, ONNX Runtime, Triton's server and llama.cpp.
_FRAMEWORK = re.compile(
    rb"/(?:libtorch_cpu\.so|jaxlib/|libtensorflow_(?:cc|framework)\.so|libonnxruntime|onnxruntime_pybind"
    rb"|libtritonserver\.so|libllama\.so|libggml)"
)
COLLECTIVE_THREADS = ("gloo_tcp_loop", "pt_gloo_", "pt_nccl_", "NCCL ")
"""How the names of the threads of a process group start."""
STORE_THREAD = "pt_tcpstore"
SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh", "csh", "tcsh", "fish")
_PYTHON = re.compile(r"(?:python|pypy)[\d.]*t?|pt_\w+")
_OUR_HELPER = re.compile(r"/stallwatch/probes/[\w/]+\.py$")
MAX_NAME = 64

# Loading a framework adds at least 16 MiB to a process, so its libraries are read only when it has grown by that.
FRAMEWORK_PAGES = (16 << 20) // mmap.PAGESIZE
# A working process is read again with a backoff, up to this many ticks.
LONGEST_PAUSE_TICKS = 16
MAX_READS_PER_TICK = 32
MAX_THREADS_READ = 1024
READ_TIMEOUT_S = 0.25
MAX_STUCK_THREADS = 16


@dataclass(frozen=True)
class ProgramInfo:
    """Describes what a process runs."""

    name: str
    """Its script or module, if Python runs it and it has not chosen a name; else the process's name."""
    uid: int | None = None
    variables: Mapping[str, int] = field(default_factory=dict)
    is_ours: bool = False
    """It is a stallwatch command, or a helper of one."""
    is_shell: bool = False
    is_forkserver: bool = False
    is_spawned: bool = False
    """Python's `multiprocessing` started it."""
    has_framework: bool = False
    in_group: bool = False
    """It has the threads of a PyTorch process group."""
    hosts_store: bool = False
    """It runs the rendezvous, which only one process of a group does."""

    @cached_property
    def rank_variables(self) -> tuple[tuple[str, int], ...]:
        """The variables that tell it from the other ranks. Its own children inherit them."""
        return tuple((name, self.variables[name]) for name in _RANK_IDENTITY if name in self.variables)

    @cached_property
    def has_peers(self) -> bool:
        """Whether a launcher has told it of other ranks."""
        return (self.first_of(WORLD_VARIABLES) or 1) > 1

    def first_of(self, names: Iterable[str]) -> int | None:
        """Returns the value of the first of these variables that is set."""
        return next((self.variables[name] for name in names if name in self.variables), None)


@lru_cache(maxsize=256)
def _known_by_name(name: str) -> ProgramInfo:
    return ProgramInfo(name, is_ours=name == "stallwatch", is_shell=name in SHELLS)


def python_target(arguments: Sequence[str]) -> tuple[str, str]:
    """Returns what a Python command line runs: `("-m", module)`, `("-c", code)`, `("", script)` or two empty texts."""
    words = iter(arguments[1:])
    for word in words:
        if word == "-" or not word.startswith("-"):
            return "", "" if word == "-" else word
        if word == "--check-hash-based-pycs":
            next(words, None)
        # Short options may be joined, and the last one's value may follow at once, as in `-umtrain`.
        elif option := re.fullmatch(r"-[a-zA-Z]*?([cmWX])(.*)", word, re.DOTALL):
            value = option[2] or next(words, "")
            if option[1] in "cm":
                return f"-{option[1]}", value
    return "", ""


def read_program(host: Host, process: Process, parent: ProgramInfo | None) -> ProgramInfo:
    """Reads the facts that hold from a process's exec on."""
    folder, name = f"/proc/{process.pid}", process.name
    arguments = (host.data(f"{folder}/cmdline") or b"").decode(errors="replace").split("\0")
    executable = os.path.basename(arguments[0]).lstrip("-")
    option, target = python_target(arguments) if _PYTHON.fullmatch(executable) else ("", "")
    by_multiprocessing = option == "-c" and re.search(r"from multiprocessing\.(\w+) import", target)
    if by_multiprocessing:
        script = parent.name if parent else ""
    else:
        script = {"-m": target, "": os.path.basename(target.rstrip("/"))}.get(option, "")
    # The kernel cuts a name at 15 characters.
    if script and (_PYTHON.fullmatch(name) or script.startswith(name)):
        name = script[:MAX_NAME]
    environment = b"\0" + (host.data(f"{folder}/environ") or b"") + b"\0"
    variables = {variable.decode(): int(value) for variable, value in _VARIABLE.findall(environment)}
    if by_multiprocessing and parent:
        # It inherits what its parent has set since its start, which would make a data loader look like a new rank.
        variables = {name: value for name, value in variables.items() if name not in _RANK_IDENTITY} | dict(
            parent.rank_variables
        )
    is_helper = bool(_OUR_HELPER.search(target)) or (name == "py-spy" and parent is not None and parent.is_ours)
    return ProgramInfo(
        name=name,
        uid=read_uid(host, process.pid),
        variables=variables,
        is_ours=name == "stallwatch" or is_helper,
        is_shell=executable in SHELLS,
        is_forkserver=bool(by_multiprocessing and by_multiprocessing[1] == "forkserver"),
        has_framework=name == "llama-server",  # it is often linked statically
        is_spawned=bool(by_multiprocessing),
    )


@dataclass
class _Entry:
    """Caches the program of one process, with what decides when it is read again."""

    program: ProgramInfo
    identity: tuple[Image | None, str] | None = None
    """The image and the name that the process had when it was read."""
    maps_read_at_pages: int = 0
    backoff: Backoff = field(default_factory=Backoff)


class ProgramCache:
    """Reads and caches the `ProgramInfo` of processes.

    A command line lies in the process's memory, and reading it can block for ever on a page fault. So a separate thread
    does the reading.
    """

    def __init__(self, host: Host, table: ProcessTable) -> None:
        self._host, self._table = host, table
        self._entries: dict[Process, _Entry] = {}
        self._stuck: dict[threading.Thread, list[Process]] = {}
        """The threads that passed their deadline, with the processes that each has yet to read."""
        self._user_names: dict[int, str] = {}
        self._ticks = self._reads = 0
        self.changes = 0
        """Rises whenever a program turns out to be other than it was known to be."""

    def next_tick(self) -> None:
        self._ticks, self._reads = self._ticks + 1, 0
        for process in [one for one in self._entries if self._table.by_pid.get(one.pid) is not one]:
            del self._entries[process]
        self._stuck = {thread: todo for thread, todo in self._stuck.items() if thread.is_alive()}

    def of(self, process: Process) -> ProgramInfo:
        """Returns what is known of a process, which is only its name until it has been read."""
        name = process.stat.name
        return entry.program if name != DATA_WORKER and (entry := self._entries.get(process)) else _known_by_name(name)

    def read(self, processes: Iterable[Process], working: Container[int]) -> None:
        """Reads the new processes and their ancestors, and now and then those that are `working` again."""
        stuck_on = {todo[0] for todo in self._stuck.values() if todo}
        due: dict[Process, None] = {}
        for process in processes:
            if self._host.live and self._reads + len(due) >= MAX_READS_PER_TICK:
                break
            if self._is_due(process, working):
                above = [one for one in process.ancestors() if self._is_due(one, ())]
                due |= dict.fromkeys(one for one in (*reversed(above), process) if one not in stuck_on)
        if not due:
            return
        self._reads += len(due)
        todo = [one for one in due if self._table.refresh(self._host, one.pid) is one and one.alive]
        self._entries |= {one: _Entry(self.of(one)) for one in todo if one not in self._entries}
        if not self._host.live:
            self._read_all(todo)
        elif todo and len(self._stuck) < MAX_STUCK_THREADS:
            thread = run_briefly("programs", READ_TIMEOUT_S, self._read_all, todo)
            if thread.is_alive():
                self._stuck[thread] = todo

    def user_name(self, process: Process) -> str | None:
        """Returns the login name of a process's user, or the number while a directory server has not answered."""
        if (uid := self.of(process).uid) is None:
            return None
        if uid not in self._user_names:
            self._user_names[uid] = str(uid)
            if self._host.live:
                run_briefly("user name", READ_TIMEOUT_S, self._look_up, uid)
        return self._user_names[uid]

    def _look_up(self, uid: int) -> None:
        with suppress(KeyError):
            self._user_names[uid] = os.fsencode(pwd.getpwuid(uid).pw_name).decode(errors="replace")

    def _is_due(self, process: Process, working: Container[int]) -> bool:
        stat = process.stat
        if not process.alive or stat.flags & PF_KTHREAD or stat.name == DATA_WORKER:
            return False
        entry = self._entries.get(process)
        if entry is None or entry.identity != (stat.image, stat.name):
            return True
        return process.pid in working and self._ticks >= entry.backoff.due and not entry.program.in_group

    def _read_all(self, todo: list[Process]) -> None:
        """Reads the processes, and takes each off the list when done. So a stuck thread is stuck on the first."""
        if self._host.live:
            leave_descriptors()
        while todo:
            if entry := self._entries.get(todo[0]):
                self._update(todo[0], entry)
            del todo[0]

    def _update(self, process: Process, entry: _Entry) -> None:
        program, stat, above = entry.program, process.stat, process.parent
        if entry.identity and entry.identity[0] and not stat.image:  # it is exiting, and its command line is gone
            return
        if entry.identity != (stat.image, process.name):
            parent = self.of(above) if above else None
            program, entry.backoff.pause, entry.maps_read_at_pages = read_program(self._host, process, parent), 1, 0
            if parent and stat.flags & PF_FORKNOEXEC and parent.has_framework:
                program = replace(program, has_framework=True)
        has_grown = (stat.rss_pages or 0) >= entry.maps_read_at_pages + FRAMEWORK_PAGES
        if not program.has_framework and (has_grown or not self._host.live):
            entry.maps_read_at_pages = stat.rss_pages or 0
            maps = self._host.data(f"/proc/{process.pid}/maps") or b""
            program = replace(program, has_framework=bool(_FRAMEWORK.search(maps)))
        if program.has_framework:
            program = self._with_threads(process, program)
        self.changes += program != entry.program
        entry.program, entry.identity = program, (stat.image, process.name)
        entry.backoff.postpone(self._ticks, LONGEST_PAUSE_TICKS)

    def _with_threads(self, process: Process, program: ProgramInfo) -> ProgramInfo:
        """Returns the program with what the names of its threads tell of its process group."""
        folder = f"/proc/{process.pid}/task"
        names = [self._host.text(f"{folder}/{tid}/comm") or "" for tid in self._host.names(folder)[:MAX_THREADS_READ]]
        return replace(
            program,
            in_group=any(name.startswith(COLLECTIVE_THREADS) for name in names),
            hosts_store=any(name.startswith(STORE_THREAD) for name in names),
        )
