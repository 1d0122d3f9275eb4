"""Finds the errors in a job's log, and tells a rank's own from those that only follow from another rank's."""

import re
from dataclasses import dataclass, field

from stallwatch.probes.files.jobs.log_lines import LogLine, Writer
from stallwatch.probes.files.jobs.names import CodeFrame, collective_name, own_line
from stallwatch.samples.ranks import EndCause

MAX_FRAMES, MAX_ERROR_CHARS = 500, 200
# A traceback that has not ended after so many of its writer's other lines was torn.
MAX_OTHER_LINES = 50

_CAUSES: dict[EndCause, str] = {
    "ecc": r"uncorrectable ECC error|ECC_UNCORRECTABLE|cudaErrorECCUncorrectable",
    "timeout": r"Watchdog caught collective|Timed out waiting \d+ms for|failed to pass monitoredBarrier"
    r"|retrieving ncclUniqueId.*(?:[Tt]imeout|timed out)|Detected mismatch between collectives"
    r"|successfully reached monitoredBarrier|gloo.*Read timeout|[Ww]ork ran for \d+ milliseconds before timing out",
    "mismatch": r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match expected",
    "library": r"NCCL [Ee]rror|nccl(?:Remote|System|Internal|UnhandledCuda)Error|ncclInvalid",
    "device memory": r"(?:CUDA|HIP|XPU)(?: error:)? out of memory|^torch\.(?:\w+\.)?OutOfMemoryError"
    r"|CUBLAS_STATUS_ALLOC_FAILED|RESOURCE_EXHAUSTED: Out of memory|CUDA_ERROR_OUT_OF_MEMORY",
    "host memory": r"^(?:[\w.]+\._Array)?MemoryError|DefaultCPUAllocator: (?:can't allocate|not enough) memory"
    r"|\[Errno 12\] Cannot allocate memory|std::bad_alloc",
    "rendezvous": r"RendezvousTimeoutError|Timed out after \d+ seconds waiting for clients|client socket has timed out"
    r"|Timed out initializing process group|DistStoreError.*[Tt]imeout|^RuntimeError: Socket Timeout",
    "peer lost": r"(?:gloo|^RuntimeError|Dist\w+Error).*(?:Connection (?:closed|reset) by (?:remote )?peer|Broken pipe)"
    r"|gloo.*(?:Read error|Socket closed|unexpectedly closed|pair closure)|Application timeout caused pair closure"
    r"|NCCL communicator was aborted|Rendezvous(?:Connection|Closed)Error|DistNetworkError.*[Ff]ailed to recv"
    r"|retrieving ncclUniqueId",
}
_CAUSE_PATTERNS = {cause: re.compile(pattern) for cause, pattern in _CAUSES.items()}
_FRAME = re.compile(r'File "([^"]{1,1000})", line (\d{1,9}), in (\S{1,200})')
_EXCEPTION = re.compile(r"((?:[A-Za-z_]\w{0,80}\.){0,12})(_?[A-Za-z]\w{0,80})(?::(?: |$)|$)")
_USUAL_NAME = re.compile(r"(?:[A-Z_]\w*)?(?:Error|Exception|Interrupt|Exit|Iteration)")
_OF_CPP = re.compile(r"(?:terminated with exception|what\(\)): +(.*)")
_GROUP_PREFIX = re.compile(r".*\[[^\]]*Rank \d+\] (?:.*terminated with exception: )?")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause", "Original Traceback")
_HANDLED = re.compile(r"Exception ignored |Exception in thread |--- Logging error|Process \S+-\d+:$|Error in atexit")
_OF_LAUNCHER = re.compile(r"[\w.]*(?:ChildFailedError|SignalException|Process(?:Raised|Exited)Exception)")
_ONLY_SIGNALS_END = re.compile(r"StopIteration|_?queue\.Empty")


def cause_of(error: str) -> EndCause:
    """Returns what kind of failure the text of an error tells of."""
    return next((cause for cause, pattern in _CAUSE_PATTERNS.items() if pattern.search(error)), "own")


@dataclass
class Error:
    """Holds an exception that was printed, with the lines of code that led to it."""

    text: str
    number: int
    writer: Writer
    frames: list[CodeFrame] = field(default_factory=list)
    is_survived: bool = False
    """The log goes on with steps after it."""

    @property
    def cause(self) -> EndCause:
        cause = cause_of(self.text)
        is_at_start = any(frame.name in ("init_process_group", "next_rendezvous") for frame in self.frames)
        is_of_torch = not self.frames or any("torch/distributed" in frame.path for frame in self.frames)
        if cause == "rendezvous" and not is_at_start and self.frames and is_of_torch:
            return "timeout"
        return cause

    @property
    def brief(self) -> str:
        """The exception's name and the start of its message."""
        text = re.sub(r"^(?:\w+\.)+(?=[A-Z]\w*(?:Error|Exception))|\[[^\]]*\.(?:cc|cpp|h):\d+\] ", "", self.text)
        if allocation := re.match(r".*Tried to allocate [\d.]+ \w+", text):
            return allocation[0][:MAX_ERROR_CHARS]
        return text.rstrip(" .:") if len(text) <= MAX_ERROR_CHARS else f"{text[:MAX_ERROR_CHARS].rstrip()}..."

    @property
    def line(self) -> str | None:
        return own_line(self.frames)

    @property
    def collective(self) -> str | None:
        """The collective that raised it, if the traceback shows one."""
        of_c10d = (frame.name for frame in self.frames if frame.path.endswith("distributed_c10d.py"))
        return next(filter(None, map(collective_name, of_c10d)), None)

    @property
    def is_of_launcher(self) -> bool:
        return bool(_OF_LAUNCHER.match(self.text))


@dataclass
class _Open:
    """Holds the traceback that a writer is printing. Ranks with no label print theirs into each other."""

    indent: int
    count: int = 0
    other_lines: int = 0
    frames: list[CodeFrame] = field(default_factory=list)
    is_handled: bool = False
    follows: Error | None = None


class Tracebacks:
    """Follows each writer's lines, and collects the exceptions in `errors`. Of a chain it keeps the telling one."""

    def __init__(self) -> None:
        self.errors: list[Error] = []
        self._open: dict[Writer, _Open] = {}
        self._last: dict[Writer, Error] = {}
        self._chained: set[Writer] = set()
        self._handled: set[Writer] = set()
        self._last_was_handled: set[Writer] = set()

    @property
    def are_open(self) -> bool:
        return bool(self._open or self._chained)

    def take(self, line: LogLine) -> Error | None:
        """Takes the next line. Returns the error that it adds or changes, if any."""
        text, writer = line.text.strip(), line.writer
        indent = len(line.text) - len(line.text.lstrip())
        is_announced = writer in self._handled
        self._handled.discard(writer)
        if text.startswith(_CHAINED):
            self._chained.add(writer)
        if "Traceback (most recent call last)" in text:
            self._begin(writer, indent if text.startswith(("Traceback", "Original")) else 2, is_announced)
        elif _HANDLED.match(text):
            self._handled.add(writer)
        elif (frame := _FRAME.match(text)) and writer in self._open:
            frames, self._open[writer].other_lines = self._open[writer].frames, 0
            frames[MAX_FRAMES:] = []
            frames.append(CodeFrame(frame[3], frame[1], int(frame[2])))
        elif of_cpp := _OF_CPP.search(text):
            return self._add(Error(_GROUP_PREFIX.sub("", of_cpp[1], count=1), line.number, writer), None)
        elif self._is_exception(text, indent, writer):
            return self._end(line)
        elif traceback := self._open.get(writer):
            traceback.other_lines += 1
            if traceback.other_lines > MAX_OTHER_LINES:
                del self._open[writer]
        return None

    def _begin(self, writer: Writer, indent: int, is_announced: bool) -> None:
        traceback = self._open.setdefault(writer, _Open(indent))
        traceback.count = 1 if writer.rank is not None else traceback.count + 1
        is_chained = writer in self._chained
        traceback.is_handled = is_announced or (is_chained and writer in self._last_was_handled)
        traceback.follows = self._last.get(writer) if is_chained else None
        self._chained.discard(writer)

    def _is_exception(self, text: str, indent: int, writer: Writer) -> bool:
        traceback, name = self._open.get(writer), _EXCEPTION.match(text)
        if not name or indent > (traceback.indent if traceback else 0):
            return False
        is_usual = bool(_USUAL_NAME.fullmatch(name[2]))
        if traceback is None:  # the start of the log may be cut off
            return is_usual and writer.rank is not None and writer not in self._last
        is_next = bool(traceback.frames) and traceback.other_lines <= 3
        return is_usual or (is_next and bool(name[1] or re.match(r"[A-Z][a-z]+[A-Z]", name[2])))

    def _end(self, line: LogLine) -> Error | None:
        traceback = self._open.get(line.writer) or _Open(0)
        error = Error(line.text.strip(), line.number, line.writer, traceback.frames)
        traceback.count -= 1
        if traceback.count <= 0:
            self._open.pop(line.writer, None)
        if traceback.is_handled:
            self._last_was_handled.add(line.writer)
            return None
        self._last_was_handled.discard(line.writer)
        return self._add(error, traceback.follows)

    def _add(self, error: Error, earlier: Error | None) -> Error:
        if earlier is None or error.is_of_launcher:
            self.errors.append(error)
            self._last[error.writer] = error
            return error
        is_an_echo = error.cause in ("timeout", "peer lost", "library")
        if _ONLY_SIGNALS_END.match(earlier.text) or (earlier.cause == "own" and not is_an_echo):
            earlier.text, earlier.frames = error.text, error.frames if error.line else earlier.frames
        return earlier
