"""Defines an error in a job's log, and tells a rank's own from those that only follow from another rank's."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from stallwatch.probes.files.jobs.log_lines import Writer
from stallwatch.probes.files.jobs.names import CodeFrame, collective_name, own_line
from stallwatch.samples.ranks import EndCause
from stallwatch.signatures.jobs import SIGNATURES
from stallwatch.signatures.jobs.signature import JobSignature

MAX_ERROR_CHARS = 200

# The errors that follow from what happened elsewhere. They need no remedy of their own, and so no signature.
_ECHOES: dict[EndCause, str] = {
    "timeout": r"Watchdog caught collective|Timed out waiting \d+ms for|failed to pass monitoredBarrier"
    r"|retrieving ncclUniqueId.*(?:[Tt]imeout|timed out)|Detected mismatch between collectives"
    r"|successfully reached monitoredBarrier|gloo.*Read timeout|[Ww]ork ran for \d+ milliseconds before timing out"
    r"|Termination timeout for `",
    "mismatch": r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match expected",
    "library": r"[NR]CCL [Ee]rror|nccl(?:Remote|System|Internal|UnhandledCuda)Error|ncclInvalid|Test NCCL failure"
    r"|NCCL operation .* failed",
    "rendezvous": r"RendezvousTimeoutError|Timed out after \d+ seconds waiting for clients|client socket has timed out"
    r"|Timed out initializing process group|DistStoreError.*[Tt]imeout|^RuntimeError: Socket Timeout"
    r"|DEADLINE_EXCEEDED: (?:Barrier timed out|Deadline Exceeded)",
    "peer lost": r"(?:gloo|^RuntimeError|Dist\w+Error).*(?:Connection (?:closed|reset) by (?:remote )?peer|Broken pipe)"
    r"|gloo.*(?:Read error|Socket closed|unexpectedly closed|pair closure)|Application timeout caused pair closure"
    r"|NCCL communicator was aborted|Rendezvous(?:Connection|Closed)Error|DistNetworkError.*[Ff]ailed to recv"
    r"|retrieving ncclUniqueId|JAX distributed service detected fatal errors",
    "passed on": r"EngineDeadError|(?:Engine core|WorkerProc) initialization failed|Engine process failed to start"
    r"|MQEngineDeadError|Background loop (?:has errored|is stopped)|^RuntimeError: cancelled$|TrainingFailedError"
    r"|^subprocess\.CalledProcessError: Command .*(?:python|torchrun|deepspeed)|WorkerGroupError",
}
_ECHO_PATTERNS = {cause: re.compile(pattern) for cause, pattern in _ECHOES.items()}
ECHOES = frozenset(_ECHOES)
STANDALONE_WORDS = frozenset(word for one in SIGNATURES if not one.needs_exception for word in one.words)
_ANY_WORD = re.compile("|".join(re.escape(word) for signature in SIGNATURES for word in signature.words))
_OF_LAUNCHER = re.compile(
    r"[\w.]*(?:ChildFailedError|SignalException|Process(?:Raised|Exited)Exception)"
    r"|RuntimeError: \w+ (?:job )?detected that one or more processes exited"
)
_BY_FUNCTION = {function: one for one in SIGNATURES for function in one.raised_under}
_NOISE = re.compile(r"^(?:\w+\.)+(?=[A-Z]\w*(?:Error|Exception))|\[[^\]]{0,300}\.(?:cc|cpp|h):\d+\] (?:\. )?")

Signed = tuple[JobSignature, dict[str, str]]
"""A signature that matches, with the values of its groups."""


@lru_cache(maxsize=4096)
def signature_in(text: str, *, is_exception: bool = True) -> Signed | None:
    """Returns the first signature that matches a line."""
    for signature in SIGNATURES if _ANY_WORD.search(text) else ():
        may_match = (is_exception or not signature.needs_exception) and any(map(text.__contains__, signature.words))
        if may_match and (match := signature.regex.search(text)):
            return signature, {name: value for name, value in match.groupdict().items() if value}
    return None


@lru_cache(maxsize=4096)
def echo_in(text: str) -> EndCause | None:
    """Returns the kind of echo that the text of an error is, if it is one."""
    return next((cause for cause, pattern in _ECHO_PATTERNS.items() if pattern.search(text)), None)


@dataclass(slots=True)
class Error:
    """Holds an exception or a fatal message, with the lines of code that led to it."""

    text: str
    number: int
    writer: Writer
    frames: list[CodeFrame] = field(default_factory=list)
    signed: Signed | None = None
    detail: str = ""
    """A further line of its message that tells more than the first, such as NCCL's last error."""
    time: int | None = None
    is_exception: bool = True
    is_aside: bool = False
    """It ended a thread or a child process, and so may not have ended the rank."""
    is_survived: bool = False
    """The log goes on with steps after it."""
    lines_after: int = 0
    """How many ordinary lines follow it, up to the next error or a launcher's report."""

    @property
    def signature(self) -> JobSignature | None:
        if self.signed:
            return self.signed[0]
        if echo_in(self.text) != "library" or "remote process" in self.text:
            return None
        return next((_BY_FUNCTION[frame.name] for frame in self.frames if frame.name in _BY_FUNCTION), None)

    @property
    def cause(self) -> EndCause:
        if signature := self.signature:
            return signature.cause
        cause = echo_in(self.text) or "own"
        if cause != "rendezvous" or not self.frames:
            return cause
        is_at_start = any(frame.name in ("init_process_group", "next_rendezvous") for frame in self.frames)
        is_of_torch = any("torch/distributed" in frame.path for frame in self.frames)
        return "timeout" if is_of_torch and not is_at_start else cause

    @property
    def is_plain(self) -> bool:
        """Nothing marks it as an error of a job, so it may be any program's."""
        return self.cause == "own" and not self.signed

    @property
    def brief(self) -> str:
        """The exception's name and the start of its message."""
        text = _NOISE.sub("", self.text)
        if self.detail:
            text = f"{text.partition(':')[0]}: {self.detail}"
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
