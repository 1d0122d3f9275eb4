"""Defines variants of the stored types that decode faster, because they leave the frames of stacks as JSON text.

Frames are nine tenths of a history, and the same ones recur in every minute. As text they can be compared and looked up
without making a string of each. The variants encode to the same JSON as the types that they stand for.
"""

from functools import cache
from typing import Any, Union, get_args

import msgspec
from msgspec import Raw

from stallwatch.samples import AnySample, Frame, Jobs, Profile, Spied, Stack
from stallwatch.samples.records import Sample
from stallwatch.schema.history import Digest, Tick

NO_FRAMES = Raw(b"[]")
decode_frames = msgspec.json.Decoder(tuple[str, ...]).decode


class PackedStack(Stack, frozen=True):
    """Holds a stack whose kernel and Python frames are each one JSON array."""

    frames: Raw  # type: ignore[assignment]
    python: Raw = NO_FRAMES  # type: ignore[assignment]


class PackedDigest(Digest, frozen=True):
    """Holds a digest with packed stacks."""

    on_cpu: tuple[PackedStack, ...] = ()
    off_cpu: tuple[PackedStack, ...] | None = None


class _Profile(Profile, frozen=True, tag="Profile"):
    stacks: tuple[PackedStack, ...] = ()


class _Spied(Spied, frozen=True, tag="Spied"):
    stacks: tuple[PackedStack, ...] = ()
    anywhere: tuple[PackedStack, ...] = ()


class _Jobs(Jobs, frozen=True, tag="Jobs"):
    waiting: tuple[PackedStack, ...] | None = None


_PACKED: dict[type, type] = {Profile: _Profile, Spied: _Spied, Jobs: _Jobs}
EVERY_KIND: tuple[type[Sample], ...] = get_args(AnySample)


def packed_digest(digest: Digest) -> PackedDigest:
    return msgspec.json.decode(msgspec.json.encode(digest), type=PackedDigest)


def without_stacks(digest: bytes) -> bytes:
    """Cuts the stacks out of a digest's JSON, which is faster than to parse past them.

    They lie between the series and the members. A quote inside a string is escaped, so only keys can match.
    """
    start, end = digest.find(b',"on_cpu":[{'), digest.rfind(b',"members":{')
    return digest[:start] + digest[end:] if 0 < start < end else digest


@cache
def packed_tick(*kinds: type[Sample]) -> type[Tick]:
    """Returns a type of tick with packed stacks. Samples of other than these `kinds` decode as empty placeholders."""
    variants = tuple(
        _PACKED.get(kind, kind) if kind in kinds else msgspec.defstruct(kind.__name__, (), tag=True, gc=False)
        for kind in EVERY_KIND
    )
    samples: Any = tuple[Union[variants], ...]  # type: ignore[valid-type]  # noqa: UP007
    frame = msgspec.defstruct("PackedFrame", [("samples", samples)], bases=(Frame,))
    tick: Any = msgspec.defstruct("PackedTick", [("frame", frame), ("carried", samples, ())], bases=(Tick,))
    return tick  # type: ignore[no-any-return]
