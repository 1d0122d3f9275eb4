"""Reads what launchers say of the ends of their processes: torchrun, spawn, Lightning, DeepSpeed, srun and mpirun."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from stallwatch.probes.files.jobs.log_lines import LogLine, Writer
from stallwatch.probes.files.jobs.names import MAX_RANKS
from stallwatch.probes.files.log_times import time_of
from stallwatch.samples.ranks import EndCause

MAX_TASKS = 4096
# Linux's numbers, whichever system reads the log.
_SIGNALS = (
    "HUP",
    "INT",
    "QUIT",
    "ILL",
    "TRAP",
    "ABRT",
    "BUS",
    "FPE",
    "KILL",
    "USR1",
    "SEGV",
    "USR2",
    "PIPE",
    "ALRM",
    "TERM",
)
_DESCRIBED = {"Hangup": 1, "Interrupt": 2, "Quit": 3, "Illegal instruction": 4, "Aborted": 6, "Bus error": 7}
_DESCRIBED |= {"Floating point exception": 8, "Killed": 9, "Segmentation fault": 11, "Terminated": 15}
STOP_SIGNALS = ("SIGHUP", "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
# A trainer prints one of these as it begins, also where no launcher tells that a requeued job has started again.
RESUMED = (
    *("All distributed processes registered", "***** Running training", "successfully loaded checkpoint"),
    *("Resuming from", "Resumed from", "Resuming training", "resuming from"),
)
MarkKind = Literal[
    "closed", "cancelled", "aborted", "signalled", "oom", "started", "resumed", "restarted", "summary", "raised"
]
"""`closed` is a process that its launcher ends, `aborted` a job that srun ends because a task has failed, and
`signalled` a launcher that is itself told to end."""


def _signal_name(number: int) -> str:
    return f"SIG{_SIGNALS[number - 1]}" if 0 < number <= len(_SIGNALS) else f"signal {number}"


@dataclass(slots=True)
class Exit:
    """Holds a launcher's report that a process has ended badly."""

    line: LogLine
    rank: int | None = None
    local_rank: int | None = None
    task: int | None = None
    pid: int | None = None
    host: str | None = None
    code: int = 1
    """Its status, or the negative number of its signal."""
    cause: EndCause = "own"
    time: int | None = None
    is_first: bool = True
    """Its launcher saw it fail before the others that it lists."""
    complaint: LogLine | None = None
    """The nearest line before it that tells of an error, for an end with no traceback."""
    is_own_report: bool = False
    """The process printed it as it died, so the line's labels are its own."""

    @property
    def signal(self) -> str | None:
        """A shell between the launcher and the rank adds 128 to a signal's number."""
        number = self.code - 128 if 128 < self.code <= 128 + len(_SIGNALS) else -self.code
        return _signal_name(number) if number > 0 else None


@dataclass
class Mark:
    """Holds any other line of a launcher that matters to the order of events."""

    line: LogLine
    kind: MarkKind
    number: int | None = None
    """The PID of a closed process, or the index of one whose traceback follows."""


def _tasks(listed: str) -> list[int]:
    """Returns the numbers in a list of Slurm's, such as `0-2,7`."""
    tasks: list[int] = []
    for first, last in re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", listed):
        tasks += range(int(first), min(int(last or first) + 1, MAX_RANKS))[: MAX_TASKS - len(tasks)]
    return tasks


class Launchers:
    """Collects the launchers' lines of one log in `exits` and `marks`."""

    def __init__(self) -> None:
        self.exits: list[Exit] = []
        self.marks: list[Mark] = []
        self.has_node_launcher = False
        """A launcher on each node starts the ranks, so a task of srun or mpirun is no rank."""
        self._entries: dict[Writer, Exit] = {}
        self._at_root: set[Writer] = set()
        self._last_text: dict[Writer, str] = {}
        self._failures = Counter[tuple[Writer, str]]()

    @property
    def held(self) -> int:
        """How many reports it keeps, ended or not."""
        return len(self.exits) + len(self.marks) + len(self._entries) + len(self._last_text) + len(self._at_root)

    def entry_at(self, line: LogLine) -> Exit | None:
        """Returns the entry of torchrun's summary that this line's writer is printing, if any."""
        return self._entries.get(line.writer)

    def take(self, line: LogLine) -> bool:
        """Takes the next line, and returns whether it is a launcher's."""
        text = line.text.strip()
        if self._last_text and (start := self._last_text.pop(line.writer, None)) is not None:
            found = _first_match(f"{start} {text}", _LINES)
        else:
            found = _match_of_line(text)
        if found:
            take, match = found
            take(self, line, match)
        return bool(found)

    def _broken_off(self, line: LogLine, match: re.Match[str]) -> None:
        self._last_text[line.writer] = match.string

    def _failed(self, line: LogLine, match: re.Match[str]) -> None:
        self.has_node_launcher = True
        launcher = line.writer, match["launcher"] or ""
        if self._failures[launcher]:  # with no summary since its last failure, it has restarted its ranks
            earlier = next(one for one in reversed(self.exits) if one.line.writer == line.writer)
            self.marks.append(Mark(earlier.line, "restarted"))
        self._failures[launcher] = 1
        code, local_rank, pid = int(match["code"]), int(match["local"]), int(match["pid"])
        self.exits.append(Exit(line, local_rank=local_rank, pid=pid, code=code))

    def _summary(self, line: LogLine, match: re.Match[str]) -> None:
        self.has_node_launcher = True
        self._failures = Counter({key: 1 for key in self._failures if key[0] != line.writer})
        (self._at_root.add if match[0].startswith("Root") else self._at_root.discard)(line.writer)

    def _field(self, line: LogLine, match: re.Match[str]) -> None:
        name, value = match[1], match[2]
        if name == "time":
            time = time_of(value.replace("_", " "))
            self._entries[line.writer] = Exit(line, time=time, is_first=line.writer in self._at_root)
        elif not (entry := self._entries.get(line.writer)):
            return
        elif name == "host":
            entry.host = value[:253] if re.fullmatch(_HOST, value) else None
        elif rank := re.match(r"(\d{1,6}) \(local_rank: (\d{1,6})\)", value):
            entry.rank, entry.local_rank = min(int(rank[1]), MAX_RANKS), int(rank[2])
        elif (code := re.match(r"(-?\d{1,4}) \(pid: (\d{1,9})\)", value)) and entry.pid is None:
            entry.code, entry.pid = int(code[1]), int(code[2])
            self.exits.append(entry)

    def _rule(self, line: LogLine, match: re.Match[str]) -> None:
        if self._entries.pop(line.writer, None) and line.writer in self._at_root:
            self._at_root.discard(line.writer)
            self.marks.append(Mark(line, "summary"))

    def _of_process(self, line: LogLine, match: re.Match[str]) -> None:
        """Takes a line about one process, whose pattern has named groups for what it tells."""
        found = match.groupdict()
        numbers = {
            name: int(found[name]) for name in ("rank", "local", "task", "pid", "code", "signal") if found.get(name)
        }
        code = -numbers["signal"] if "signal" in numbers else numbers.get("code", 1)
        if (name := found.get("name")) is not None:
            code = -(_SIGNALS.index(name) + 1) if name in _SIGNALS else 1
        self.has_node_launcher |= "task" not in found
        if code and max(numbers.get("rank", 0), numbers.get("task", 0)) < MAX_RANKS:
            rank, local_rank, task, pid = map(numbers.get, ("rank", "local", "task", "pid"))
            self.exits.append(Exit(line, rank, local_rank, task, pid or None, found.get("host"), code))

    def _of_tasks(self, line: LogLine, match: re.Match[str]) -> None:
        how = match["how"].removesuffix(" (core dumped)")
        status = re.fullmatch(r"Exited with exit code (\d{1,3})", how)
        code = int(status[1]) if status else -9 if how == "Out Of Memory" else -_DESCRIBED.get(how, 15)
        first = Exit(line, host=match["host"], code=code, cause="host memory" if how == "Out Of Memory" else "own")
        self.exits += (replace(first, task=task) for task in _tasks(match["tasks"]))

    def _of_signal(self, line: LogLine, match: re.Match[str]) -> None:
        """Takes a report of a signal by a shell, or by the process itself."""
        found, writer = match.groupdict(), line.writer
        if found.get("pid") and _HELPER.match(match.string, match.end()):
            return
        code = -int(found["signal"]) if found.get("signal") else -_DESCRIBED[found["how"]]
        pid, host = int(found.get("pid") or 0) or writer.pid, found.get("host")
        rank = int(found["rank"]) if found.get("rank") else writer.rank
        self.exits.append(Exit(line, rank, writer.local_rank, None, pid, host, code, is_own_report=True))

    def _task_is_silent(self, line: LogLine, match: re.Match[str]) -> None:
        self.exits.append(Exit(line, rank=int(match[1]), cause="unreachable"))

    def _node_failed(self, line: LogLine, match: re.Match[str]) -> None:
        host = match.groupdict().get("host")
        self.exits.append(Exit(line, host=host, cause="unreachable"))
        if not host:
            self.marks.append(Mark(line, "cancelled"))

    def _exit_code(self, line: LogLine, match: re.Match[str]) -> None:
        """Takes the code that MPI gives on a line of its own. MPICH gives a signal's number in its place."""
        if self.exits and line.number - self.exits[-1].line.number <= 4:
            is_signal = match[1] == "KILLED BY SIGNAL" or (match[1] == "EXIT CODE" and int(match[2]) in (6, 9, 11, 15))
            self.exits[-1].code = -int(match[2]) if is_signal else int(match[2])
            self.exits[-1].is_first = match[1] != "KILLED BY SIGNAL" or match[2] != "9"  # it may be the clean-up's


_Take = Callable[[Launchers, LogLine, re.Match[str]], None]


def _marks(kind: MarkKind) -> _Take:
    def take(launchers: Launchers, line: LogLine, match: re.Match[str]) -> None:
        number = int(match[match.lastindex]) if match.lastindex else None
        launchers.has_node_launcher |= kind in ("closed", "raised", "started")
        launchers.marks.append(Mark(line, kind, number))

    return take


_HOST, _PID, _RANK, _CODE = r"(?P<host>[\w.-]{1,253})", r"(?P<pid>\d{1,9})", r"\d{1,6}", r"(?P<code>-?\d{1,4})"
_FATAL = "Killed|Segmentation fault|Bus error|Aborted|Illegal instruction|Floating point exception"
# A job's script starts these beside the job, and kills them at its end.
_HELPER = re.compile(
    r" *(?:nohup |\( ?)?(?:\S{0,200}/)?(?:nvidia-smi|rocm-smi|amd-smi|dcgmi|nvitop|gpustat|tensorboard|sleep|tail|watch"
    r"|top|vmstat|iostat|sar|ssh|while)(?: |$)"
)
_BROKEN_OFF = re.compile(
    r"noticed that process rank (?!.*signal \d)|has exited due to process rank .* on$|sending heartbeats\):$"
)
_PATTERNS: tuple[tuple[str, _Take], ...] = (
    # torchrun
    (
        rf"(?:\d (?P<launcher>\d{{1,20}}) \S{{1,200}}\] )?failed \(exitcode: {_CODE}\) local_rank: (?P<local>{_RANK})"
        rf" \(pid: {_PID}\)",
        Launchers._failed,
    ),
    (r"^(?:Root Cause \(first observed failure\)|Failures):$", Launchers._summary),
    (r"^(time|host|rank|exitcode) +: +(.*)", Launchers._field),
    (r"^(?:={20,}|-{20,})$", Launchers._rule),
    (
        r"(?:Sending process (\d{1,9}) closing signal|(?:Terminating|Closing) process (\d{1,9}) via signal)",
        _marks("closed"),
    ),
    (r"death signal, shutting down|SignalException: Process \d+ got signal|\] Received SIGTERM", _marks("signalled")),
    (r"will restart worker group", _marks("restarted")),
    (r"Setting OMP_NUM_THREADS environment variable|\] WORLD INFO DICT", _marks("started")),
    ("|".join(map(re.escape, RESUMED)), _marks("resumed")),
    # spawn, Lightning, DeepSpeed, and the launchers that only pass on a status
    (rf"^-- Process ({_RANK}) terminated with the following error", _marks("raised")),
    (
        rf"Exception: process (?P<local>{_RANK}) terminated with (?:signal SIG(?P<name>\w+)|exit code {_CODE})",
        Launchers._of_process,
    ),
    (rf"\[rank: (?P<rank>{_RANK})\] Child process with PID {_PID} terminated with code {_CODE}", Launchers._of_process),
    (rf"exits with return code = {_CODE}$", Launchers._of_process),
    (rf"^Process (?P<task>{_RANK}) exit with status code {_CODE}", Launchers._of_process),  # horovodrun
    # Slurm
    (rf"srun: error: {_HOST}: tasks? (?P<tasks>[\d,-]+): (?P<how>.*)", Launchers._of_tasks),
    (rf"srun: error: Node failure on {_HOST}|CANCELLED AT \S+ DUE TO NODE FAILURE", Launchers._node_failed),
    (
        r"\*\*\* (?:STEP|JOB) \S+ (?:ON \S+ )?CANCELLED AT|srun: (?:sending Ctrl-C|forcing job termination)",
        _marks("cancelled"),
    ),
    (r"srun: Terminating (?:StepId|job step)", _marks("aborted")),
    (r"=>> PBS: job killed|TERM_(?:RUNLIMIT|OWNER|PREEMPT): job killed", _marks("cancelled")),
    (r"Detected \d+ oom[-_]kill event|[Ee]xceeded (?:job |step )?memory limit", _marks("oom")),
    # JAX's coordination service
    (r"(?:Task |^)/job:jax_worker/replica:0/task:(\d{1,5})(?: heartbeat timeout|$)", Launchers._task_is_silent),
    (r"stopped sending heartbeats\): (?:/job:jax_worker/replica:0/task:)?(\d{1,5})\b", Launchers._task_is_silent),
    # A shell, Python's fault handler and UCX's
    (rf"(?:^|: line \d+: +{_PID} +|\d\])(?P<how>{_FATAL})(?: +\(core dumped\)| {{2}}|$)", Launchers._of_signal),
    (rf"Fatal Python error: (?P<how>{_FATAL})", Launchers._of_signal),
    (rf"\[{_HOST} *:{_PID} *:\d+(?::\d+)? *\] Caught signal (?P<signal>4|7|8|11) ", Launchers._of_signal),
    # Open MPI, MPICH and Cray's PALS
    (
        rf"noticed that process rank (?P<task>{_RANK}) with PID {_PID} on node {_HOST}"
        r" exited on signal (?P<signal>\d\d?)",
        Launchers._of_process,
    ),
    (rf"has exited due to process rank (?P<task>{_RANK}) with PID {_PID} on node {_HOST}", Launchers._of_process),
    (rf"^Process name: \[\S{{1,200}},(?P<task>{_RANK})\](?: Exit code: +{_CODE})?", Launchers._of_process),
    (rf"^= +(?:RANK (?P<task>{_RANK}) )?PID {_PID} RUNNING AT {_HOST}", Launchers._of_process),
    (r"^=? *(Exit code|EXIT CODE|EXIT STATUS|KILLED BY SIGNAL): +(\d{1,3})\b", Launchers._exit_code),
    (
        rf"^(?:{_HOST}: )?rank (?P<task>{_RANK}) (?:died from signal (?P<signal>\d\d?)|exited with code {_CODE})",
        Launchers._of_process,
    ),
)
_LINES = [(re.compile(pattern), take) for pattern, take in _PATTERNS]
# Each of the patterns needs one of these, which is far quicker to look for.
_ANY_LINE = re.compile(
    r"^(?!File )[=\-RFthreEPKS]|exit|signal|SIGTERM|worker|OMP_NUM|WORLD INFO|terminated|srun: |CANCELLED|job killed"
    r"|oom|memory limit|Killed|fault|Bus error|Aborted|Illegal|Floating|heartbeat|esum|registered|Running tr"
    r"|loaded check"
)


def _first_match(text: str, patterns: Sequence[tuple[re.Pattern[str], _Take]]) -> tuple[_Take, re.Match[str]] | None:
    return next(((take, match) for pattern, take in patterns if (match := pattern.search(text))), None)


@lru_cache(maxsize=4096)
def _match_of_line(text: str) -> tuple[_Take, re.Match[str]] | None:
    """Returns how a line is to be taken, if it is a launcher's. The ranks of a job print the same lines."""
    if broken_off := _BROKEN_OFF.search(text):
        return Launchers._broken_off, broken_off
    return _first_match(text, _LINES) if _ANY_LINE.search(text) else None
