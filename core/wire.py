"""Defines the socket's messages: a four-byte big-endian length, then a msgpack map with a `type`.

`docs/api.md` describes the protocol.
"""

from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from stallwatch.schema.stacks import JobStacks
from stallwatch.schema.status import Status
from stallwatch.schema.verdicts import Answer, Pin, Silence, Verdict

PROTOCOL = 1
DEFAULT_SOCKET = "/run/stallwatch/stallwatch.sock"
MAX_REQUEST_BYTES = 64 << 10
MAX_REPLY_BYTES = 64 << 20
MAX_SILENCE_S = 366 * 86400
MAX_REPORTED_RUNS, MAX_STEPS_IN_RUN = 512, 10**9
MIN_SPAN_S, MAX_SPAN_S = 1e-6, 7 * 86400

Seconds = Annotated[float, Meta(ge=0, le=MAX_SILENCE_S)]


class Message(Struct, frozen=True):
    """Base class of requests and replies. Each one names its own `tag`, which is sent as its `type`."""


class Hello(Message, frozen=True, tag="hello"):
    """Opens a connection. It is the first message of each side."""

    protocol: int
    version: str = ""


class Check(Message, frozen=True, tag="check"):
    """Asks for an answer: on the present, or on the coming `duration_s`."""

    duration_s: Seconds = 0.0
    jobs: tuple[str, ...] = ()


class Begin(Message, frozen=True, tag="begin"):
    """Starts a period. Nothing is sent back."""

    jobs: tuple[str, ...] = ()


class End(Message, frozen=True, tag="end"):
    """Asks for the answer on the period since `Begin`."""


class Watch(Message, frozen=True, tag="watch"):
    """Asks for a `Changed` for each open verdict, then for each one that opens, changes or closes."""

    jobs: tuple[str, ...] = ()


class Follow(Message, frozen=True, tag="follow"):
    """Asks for an `Answered` after every tick."""

    jobs: tuple[str, ...] = ()


class Track(Message, frozen=True, tag="track"):
    """Names jobs for as long as the connection lasts."""

    pids: tuple[int, ...] = ()
    cgroups: tuple[str, ...] = ()


class ReportedRun(Struct, frozen=True):
    """Sums consecutive steps of a job, of which the last ended `ago_s` before the request."""

    steps: Annotated[int, Meta(ge=1, le=MAX_STEPS_IN_RUN)]
    span_s: Annotated[float, Meta(ge=MIN_SPAN_S, le=MAX_SPAN_S)]
    ago_s: Seconds = 0.0


class ReportSteps(Message, frozen=True, tag="report_steps"):
    """Gives the latest steps of a job that this connection has named by its PID, oldest first."""

    job: str
    runs: Annotated[tuple[ReportedRun, ...], Meta(max_length=MAX_REPORTED_RUNS)] = ()
    series: int = 0
    """Another number than before says that steps are now counted in another way, which needs a new baseline."""
    wait: bool = False
    """Puts off the reply until all reported steps are part of a tick."""


class Reported(Message, frozen=True, tag="reported"):
    """Replies to `ReportSteps`."""


class Flame(Message, frozen=True, tag="flame"):
    """Asks for folded stacks: of the last minute, or of the coming `duration_s`."""

    duration_s: Seconds = 0.0
    jobs: tuple[str, ...] = ()
    off_cpu: bool = False


class GetStacks(Message, frozen=True, tag="get_stacks"):
    """Asks for the stacks of the jobs' ranks now. `name` chooses a job by its id, number, program or pod."""

    jobs: tuple[str, ...] = ()
    name: str | None = None


class RankStacks(Message, frozen=True, tag="rank_stacks"):
    """Replies to `GetStacks`."""

    jobs: tuple[JobStacks, ...]


class GetAccount(Message, frozen=True, tag="get_account"):
    """Asks for the answer on a Slurm job's whole time, as its owner may see it."""

    job: str


class GetStatus(Message, frozen=True, tag="get_status"):
    """Asks for the daemon's status."""


class AddSilence(Message, frozen=True, tag="add_silence"):
    """Asks to silence the matching verdicts for a time."""

    reason: str
    duration_s: Seconds
    case: str | None = None
    subject: str | None = None
    job: str | None = None


class RemoveSilence(Message, frozen=True, tag="remove_silence"):
    """Asks to end a silence."""

    id: str


class ListSilences(Message, frozen=True, tag="list_silences"):
    """Asks for the silences that hold now."""


class Pause(Message, frozen=True, tag="pause"):
    """Asks a probe to release its device; a duration of 0 ends the pause. The reply comes once it has."""

    probe: str
    duration_s: Seconds


class Paused(Message, frozen=True, tag="paused"):
    """Replies to `Pause` with when the pause ends."""

    probe: str
    until: str | None


class Flush(Message, frozen=True, tag="flush"):
    """Asks to write all that was sampled to the store, so that the client can read it there."""


class Flushed(Message, frozen=True, tag="flushed"):
    """Replies to `Flush` with the store's path."""

    store: str
    error: str | None = None
    """Why the latest samples could not be written."""


class AddPin(Message, frozen=True, tag="add_pin"):
    """Asks to retain the history of a verdict, or else of a range of Unix times."""

    reason: str = ""
    verdict: str | None = None
    since: float | None = None
    until: float | None = None


class RemovePin(Message, frozen=True, tag="remove_pin"):
    """Asks to remove a pin."""

    id: str


class ListPins(Message, frozen=True, tag="list_pins"):
    """Asks for all pins."""


class Pins(Message, frozen=True, tag="pins"):
    """Replies to a request on pins."""

    pins: tuple[Pin, ...]


class Answered(Message, frozen=True, tag="answer"):
    """Carries an answer."""

    answer: Answer


class Changed(Message, frozen=True, tag="verdict"):
    """Carries a verdict to a client that watches."""

    verdict: Verdict


class Tracking(Message, frozen=True, tag="tracking"):
    """Replies to `Track` with the ids of the named jobs."""

    jobs: tuple[str, ...]


class Stacks(Message, frozen=True, tag="stacks"):
    """Replies to `Flame` with microseconds by folded stack."""

    folded: Mapping[str, int]


class StatusReport(Message, frozen=True, tag="status"):
    """Replies to `GetStatus`."""

    status: Status


class Silences(Message, frozen=True, tag="silences"):
    """Replies to a request on silences."""

    silences: tuple[Silence, ...]


class Refused(Message, frozen=True, tag="error"):
    """Tells why a request or a client was refused."""

    message: str


_Command = AddSilence | RemoveSilence | ListSilences | Pause | Flush | AddPin | RemovePin | ListPins
_Question = Check | Flame | GetStacks | GetAccount | GetStatus
Request = Hello | Begin | End | Watch | Follow | Track | ReportSteps | _Question | _Command
Reply = (
    Hello
    | Answered
    | Changed
    | Tracking
    | Stacks
    | RankStacks
    | StatusReport
    | Silences
    | Paused
    | Flushed
    | Pins
    | Reported
    | Refused
)


class BadMessage(ValueError):
    """The peer does not speak this protocol."""


def encode(message: Message) -> bytes:
    """Returns a message as it is sent, with its length in front."""
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4, "big") + body


def take_message(buffer: bytearray, max_bytes: int) -> bytes | None:
    """Removes the first message from `buffer` and returns its body, or returns None while it is incomplete."""
    if len(buffer) < 4:
        return None
    size = int.from_bytes(buffer[:4], "big")
    if size > max_bytes:
        raise BadMessage(f"a frame of {size} bytes is over the limit of {max_bytes}")
    if len(buffer) < 4 + size:
        return None
    body = bytes(buffer[4 : 4 + size])
    del buffer[: 4 + size]
    return body
