"""The socket's messages: a four-byte big-endian length, then a msgpack map with a `type`. See `docs/api.md`."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from stallwatch.schema.status import Status
from stallwatch.schema.verdicts import Answer, Pin, Silence, Verdict

PROTOCOL = 1
DEFAULT_SOCKET = "/run/stallwatch/stallwatch.sock"
MAX_REQUEST_BYTES = 64 << 10
MAX_REPLY_BYTES = 64 << 20
MAX_SILENCE_S = 366 * 86400

Seconds = Annotated[float, Meta(ge=0, le=MAX_SILENCE_S)]


class Message(Struct, frozen=True, tag=str.lower):
    """Base of requests and replies."""


class Hello(Message, frozen=True):
    """The first message of each side."""

    protocol: int
    version: str = ""


class Check(Message, frozen=True):
    duration_s: Seconds = 0.0
    jobs: tuple[str, ...] = ()


class Begin(Message, frozen=True):
    """Starts a period. Nothing is sent back."""

    jobs: tuple[str, ...] = ()


class End(Message, frozen=True):
    """Asks for the answer on the period since `Begin`."""


class Watch(Message, frozen=True):
    """Asks for a `Changed` for each open verdict, then for each one that opens, changes or closes."""

    jobs: tuple[str, ...] = ()


class Follow(Message, frozen=True):
    """Asks for an `Answered` after every tick."""

    jobs: tuple[str, ...] = ()


class Track(Message, frozen=True):
    """Names jobs for as long as the connection lasts."""

    pids: tuple[int, ...] = ()
    cgroups: tuple[str, ...] = ()


class Flame(Message, frozen=True):
    duration_s: Seconds = 0.0
    jobs: tuple[str, ...] = ()
    off_cpu: bool = False


class GetAccount(Message, frozen=True, tag="get_account"):
    """Asks for the answer on a Slurm job's whole time, as its owner may see it."""

    job: str


class GetStatus(Message, frozen=True, tag="get_status"):
    pass


class AddSilence(Message, frozen=True, tag="add_silence"):
    reason: str
    duration_s: Seconds
    case: str | None = None
    subject: str | None = None
    job: str | None = None


class RemoveSilence(Message, frozen=True, tag="remove_silence"):
    id: str


class ListSilences(Message, frozen=True, tag="list_silences"):
    pass


class Pause(Message, frozen=True):
    """Has a probe let go of its device; a duration of 0 ends that. The reply comes once it has."""

    probe: str
    duration_s: Seconds


class Paused(Message, frozen=True):
    probe: str
    until: str | None


class Flush(Message, frozen=True):
    """Has all that was sampled written to the store, so that the client can read it there."""


class Flushed(Message, frozen=True):
    store: str
    error: str | None = None
    """Why the latest samples could not be written."""


class AddPin(Message, frozen=True, tag="add_pin"):
    """Of a verdict, or else of a range of Unix times."""

    reason: str = ""
    verdict: str | None = None
    since: float | None = None
    until: float | None = None


class RemovePin(Message, frozen=True, tag="remove_pin"):
    id: str


class ListPins(Message, frozen=True, tag="list_pins"):
    pass


class Pins(Message, frozen=True):
    pins: tuple[Pin, ...]


class Answered(Message, frozen=True, tag="answer"):
    answer: Answer


class Changed(Message, frozen=True, tag="verdict"):
    verdict: Verdict


class Tracking(Message, frozen=True):
    jobs: tuple[str, ...]


class Stacks(Message, frozen=True):
    folded: dict[str, int]


class StatusReport(Message, frozen=True, tag="status"):
    status: Status


class Silences(Message, frozen=True):
    silences: tuple[Silence, ...]


class Refused(Message, frozen=True, tag="error"):
    message: str


_Command = AddSilence | RemoveSilence | ListSilences | Pause | Flush | AddPin | RemovePin | ListPins
Request = Hello | Check | Begin | End | Watch | Follow | Track | Flame | GetAccount | GetStatus | _Command
Reply = Hello | Answered | Changed | Tracking | Stacks | StatusReport | Silences | Paused | Flushed | Pins | Refused


class BadFrame(ValueError):
    """The peer does not speak this protocol."""


def encode(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4, "big") + body


def take_frame(buffer: bytearray, max_bytes: int) -> bytes | None:
    """Removes the first frame from `buffer` and returns its body; None while it is incomplete."""
    if len(buffer) < 4:
        return None
    size = int.from_bytes(buffer[:4], "big")
    if size > max_bytes:
        raise BadFrame(f"a frame of {size} bytes is over the limit of {max_bytes}")
    if len(buffer) < 4 + size:
        return None
    body = bytes(buffer[4 : 4 + size])
    del buffer[: 4 + size]
    return body
