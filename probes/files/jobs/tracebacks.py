"""Finds the errors in a job's log: Python's tracebacks, the last words of native code, and NCCL's fatal warnings."""

import re
import sys
from dataclasses import dataclass, field
from functools import lru_cache

from stallwatch.probes.files.jobs.errors import ECHOES, Error, echo_in, signature_in
from stallwatch.probes.files.jobs.log_lines import LogLine, Writer
from stallwatch.probes.files.jobs.names import CodeFrame

MAX_FRAMES = 500
# A traceback that has not ended after so many of its writer's other lines was torn.
MAX_OTHER_LINES = 50
# So many of a writer's lines after an exception may still be its message.
MAX_MESSAGE_LINES = 6

_FRAME = re.compile(r'File "([^"]{1,1000})", line (\d{1,9}), in (\S{1,200})')
_EXCEPTION = re.compile(r"((?:[A-Za-z_]\w{0,80}\.){0,12})(_?[A-Za-z]\w{0,80})(?::(?: |$)|$)")
_USUAL_NAME = re.compile(r"(?:[A-Z_]\w*)?(?:Error|Exception|Interrupt|Exit|Iteration)")
_OF_GPUS = re.compile(r"CUDA|HIP error|cuDNN|CUBLAS|^(?:torch|jax|jaxlib|vllm|ray)\.")
_OF_CPP = re.compile(
    r"(?:terminated with exception|what\(\)): +(.*)"
    r"|(?:^F\d{4} [\d:.]{8,20} +\d+|: F) \S{1,200}:\d+\] (.*)"  # glog's and XLA's fatal level
    r"|(Test (?:NCCL|CUDA|HIP) failure \S+ '.*)"
)
_GROUP_PREFIX = re.compile(r"^.*\[[^\]]{0,300}Rank \d+\] (?:.*terminated with exception: )?")
_NCCL_WARNING = re.compile(r"\S{0,200} ?NCCL WARN ")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause", "Original Traceback")
_HANDLED = re.compile(r"Exception ignored |--- Logging error|Error in atexit")
_ASIDE = re.compile(r"Exception in thread |Process \S+-\d+(?::\d+)*:$")
# Python prints the errors of these functions, which clean up after a process, and goes on.
_CLEANERS = (
    "multiprocessing/util.py:_run_finalizers",
    "multiprocessing/resource_tracker.py:main",
    "weakref.py:_exitfunc",
)
_SAYS_IT_GOES_ON = re.compile(r"\b(?:skipping|retrying|falling back|reducing (?:the )?batch)\b", re.IGNORECASE)
_METRIC = re.compile(r"\w+: -?\d+\.\d+(?:e[+-]?\d+)?%?$")
_ONLY_SIGNALS_END = re.compile(r"StopIteration|_?queue\.Empty")
_BOX = ("\u2502", "\u256d", "\u2570")


@lru_cache(maxsize=4096)
def _frame_in(text: str) -> CodeFrame | None:
    """Returns the frame that a line names. The ranks of a job share theirs, which saves memory."""
    match = _FRAME.match(text)
    return CodeFrame(match[3], match[1], int(match[2])) if match else None


# The ranks of a job print the same lines.
_cpp_error_in = lru_cache(maxsize=4096)(_OF_CPP.search)
_announcement_in = lru_cache(maxsize=4096)(re.compile(f"{_HANDLED.pattern}|{_ASIDE.pattern}").match)


@dataclass
class _Open:
    """Holds the traceback that a writer is printing. Ranks with no label print theirs into each other."""

    indent: int
    count: int = 0
    other_lines: int = 0
    frames: list[CodeFrame] = field(default_factory=list)
    is_handled: bool = False
    is_aside: bool = False
    follows: Error | None = None


class Tracebacks:
    """Follows each writer's lines, and collects the errors in `errors`. Of a chain it keeps the telling one."""

    def __init__(self) -> None:
        self.errors: list[Error] = []
        self._open: dict[Writer, _Open] = {}
        self._last: dict[Writer, Error] = {}
        self._message_lines: dict[Writer, int] = {}
        """How many more of a writer's lines may be the message of its last exception."""
        self._chained: set[Writer] = set()
        self._announced: dict[Writer, str] = {}
        self._last_was_handled: set[Writer] = set()

    @property
    def are_open(self) -> bool:
        return bool(self._open or self._chained)

    @property
    def held(self) -> int:
        """How many errors it keeps, ended or not."""
        return len(self.errors) + sum(map(len, (self._open, self._chained, self._announced, self._last_was_handled)))

    def is_printing(self, writer: Writer) -> bool:
        return writer in self._open or writer in self._chained

    def forget_open(self) -> None:
        """Drops the tracebacks that have not ended, since lines were skipped."""
        for unended in (self._open, self._chained, self._message_lines):
            unended.clear()

    def take(self, line: LogLine) -> Error | None:
        """Takes the next line. Returns the error that it adds or changes, if any."""
        text, writer = line.text.strip(), line.writer
        indent, traceback = len(line.text) - len(line.text.lstrip()), self._open.get(writer)
        announcement = self._announced.pop(writer, "") if self._announced else ""
        if text.startswith(_CHAINED):
            self._chained.add(writer)
        if "NCCL WARN " in text:
            return self._of_message(line)
        if "Traceback (most recent call last)" in text:
            self._begin(line, indent if text.startswith(("Traceback", "Original")) else 2, announcement)
        elif _announcement_in(text):
            self._announced[writer] = text
        elif traceback and (frame := _frame_in(text)):
            traceback.other_lines = 0
            traceback.frames[MAX_FRAMES:] = [frame]
        elif of_cpp := _cpp_error_in(text):
            message = _GROUP_PREFIX.sub("", of_cpp[of_cpp.lastindex or 0], count=1)
            return self._add(self._error(message, line), None)
        elif self._continues(text, writer):
            return self._of_message(line)
        elif self._is_exception(text, indent, writer):
            return self._end(line)
        elif not traceback:
            return self._of_message(line)
        elif not text.startswith(_BOX):
            traceback.other_lines += 1
            if traceback.other_lines > MAX_OTHER_LINES:
                del self._open[writer]
        return None

    def _begin(self, line: LogLine, indent: int, announcement: str) -> None:
        writer = line.writer
        traceback = self._open.setdefault(writer, _Open(indent))
        traceback.count = 1 if writer.rank is not None else traceback.count + 1
        is_chained = writer in self._chained
        is_announced = bool(_HANDLED.match(announcement)) or line.is_warning
        traceback.is_handled = is_announced or (is_chained and writer in self._last_was_handled)
        traceback.is_aside = bool(announcement)
        traceback.follows = self._last.get(writer) if is_chained else None
        self._chained.discard(writer)

    def _continues(self, text: str, writer: Writer) -> bool:
        """Returns whether the line is NCCL's description of its error, which looks like an exception of its own."""
        return text.startswith("nccl") and self._message_lines.get(writer, 0) > 0

    def _is_exception(self, text: str, indent: int, writer: Writer) -> bool:
        traceback, name = self._open.get(writer), _EXCEPTION.match(text)
        if not name:
            return False
        is_usual = bool(_USUAL_NAME.fullmatch(name[2]))
        if traceback is None:  # people paste an error without its traceback, and the start of a log may be cut off
            if not is_usual or name[2] == "Error" or _METRIC.match(text):
                return False
            is_first_of_rank = not indent and writer.rank is not None and writer not in self._last
            return is_first_of_rank or bool(_OF_GPUS.search(text) or echo_in(text) or signature_in(text))
        is_next = bool(traceback.frames) and traceback.other_lines <= 3
        is_named = is_usual or (is_next and bool(name[1] or re.match(r"[A-Z][a-z]+[A-Z]", name[2])))
        return is_named and indent <= traceback.indent

    @staticmethod
    def _error(text: str, line: LogLine) -> Error:
        return Error(sys.intern(text), line.number, line.writer, signed=signature_in(text), time=line.time)

    def _of_message(self, line: LogLine) -> Error | None:
        """Takes a line outside any traceback. It may tell more of the last exception, or be an error by itself."""
        text, writer = line.text.strip(), line.writer
        last, room = self._last.get(writer), self._message_lines.pop(writer, 0)
        is_of_last = last is not None and room > 0 and "NCCL WARN " not in text
        if room > 1:
            self._message_lines[writer] = room - 1
        if last and is_of_last and (last.cause in ("library", "setup") or last.text.endswith("Error:")):
            signed = signature_in(text)
            if signed and (not last.signed or last.signed[0].is_generic):
                last.signed, last.detail = signed, text
            elif not last.detail and text != "Last error:" and not text.startswith(("nccl", ".. ")) and room > 3:
                last.detail = text
            return last
        if not (signed := signature_in(text, is_exception=False)):
            return None
        if (
            (line.is_warning or _SAYS_IT_GOES_ON.search(text))
            and "NCCL WARN " not in text
            and signed[0].cause in ("own", "device memory")
        ):
            return None  # a library has tried something, and goes on without it
        if rank := signed[1].get("rank"):
            writer = Writer(rank=int(rank), host=writer.host)
        if warning := _NCCL_WARNING.search(text):
            text, writer = text[warning.end() :], line.nccl_writer
        elif (start := signed[0].regex.search(text)) and "|" in text[: start.start()]:  # after a progress bar
            text = text[start.start() :]
        self.errors.append(error := Error(text, line.number, writer, [], signed, time=line.time, is_exception=False))
        return error

    def _end(self, line: LogLine) -> Error | None:
        traceback = self._open.get(line.writer) or _Open(0, is_handled=line.is_warning)
        error = self._error(line.text.strip(), line)
        error.frames, error.is_aside = traceback.frames, traceback.is_aside
        traceback.count -= 1
        if traceback.count <= 0:
            self._open.pop(line.writer, None)
        if traceback.is_handled or any(f"{one.path}:{one.name}".endswith(_CLEANERS) for one in error.frames[:1]):
            self._last_was_handled.add(line.writer)
            return None
        self._last_was_handled.discard(line.writer)
        return self._add(error, traceback.follows)

    def _add(self, error: Error, earlier: Error | None) -> Error:
        if earlier is None or error.is_of_launcher:
            self.errors.append(error)
            self._last[error.writer], self._message_lines[error.writer] = error, MAX_MESSAGE_LINES
            return error
        is_telling = earlier.cause in ("own", "passed on") and error.cause not in ECHOES and not earlier.signed
        if _ONLY_SIGNALS_END.match(earlier.text) or is_telling or (error.signed and earlier.cause == "passed on"):
            earlier.text, earlier.signed = error.text, error.signed
            earlier.frames = error.frames if error.line else earlier.frames
        return earlier
