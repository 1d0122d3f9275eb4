"""Turns the events of `queue.bpf.c` into the stretches of a rank's time, cut to whole steps where those show."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from stallwatch.probes.bpf.maps import QueueEvent

FED, DRAINED, RESUMED = range(3)
# The slowest that a copy between host and GPU is taken to be. A wait for the copy itself is no sign of queued work.
COPIED_BYTES_PER_S = 4e9
# A pause that is this many times as long as any other is no part of every step.
HICCUP_FACTOR = 1.5


class Stretch(NamedTuple):
    """Describes what a rank did between two events: it launched, then paused, then perhaps waited for all its work."""

    launches: int = 0
    launching_s: float = 0.0
    pause_s: float = 0.0
    drains: bool = False
    blocked_s: float = 0.0
    copying_s: float = 0.0

    @property
    def span_s(self) -> float:
        return self.launching_s + self.pause_s + self.blocked_s + self.copying_s


def stretches_of(events: Sequence[QueueEvent], asleep_share: float = 0.0) -> list[Stretch]:
    """Returns the stretches between events. `asleep_share` is the rank's sleep in the driver, which no timer sees."""
    stretches, copies_s = [], 0.0
    for before, event in pairwise(events):
        span_s, blocked_s = max(0, event.at_ns - before.at_ns) / 1e9, (event.blocked_ns - before.blocked_ns) / 1e9
        copies_s += (event.copied_bytes - before.copied_bytes) / COPIED_BYTES_PER_S
        blocked_s = min(span_s, blocked_s)
        if event.kind == RESUMED:
            copying_s, copies_s = min(blocked_s, copies_s), 0.0
            stretches.append(Stretch(pause_s=span_s - blocked_s, blocked_s=blocked_s - copying_s, copying_s=copying_s))
        else:
            pause_s, launches = min(span_s - blocked_s, event.pause_ns / 1e9), event.launches - before.launches
            stretches.append(Stretch(launches, span_s - blocked_s - pause_s, pause_s, event.kind == DRAINED, blocked_s))
    return _with_sleep(_whole_steps(_without_hiccup(stretches)), asleep_share)


def _without_hiccup(stretches: list[Stretch]) -> list[Stretch]:
    """Returns the longer side of a pause that stands out. A burst speaks for many seconds, which lack that one."""
    second_s, longest_s = sorted((0.0, 0.0, *(one.pause_s for one in stretches)))[-2:]
    if longest_s <= HICCUP_FACTOR * second_s:
        return stretches
    at = [one.pause_s for one in stretches].index(longest_s)
    return max(stretches[:at], stretches[at + 1 :], key=lambda side: sum(one.span_s for one in side))


def _whole_steps(stretches: list[Stretch]) -> list[Stretch]:
    """Cuts from the first long pause to the last, or else likewise by the waits, if that keeps half of the time."""
    longest_s = max((one.pause_s for one in stretches), default=0.0)
    long_pauses = [at for at, one in enumerate(stretches) if one.pause_s > longest_s / 2]
    waits = [at for at, one in enumerate(stretches) if one.drains]
    for marks in filter(None, (long_pauses, waits)):
        kept = stretches[marks[0] + 1 : marks[-1] + 1]
        if 2 * sum(one.span_s for one in kept) >= sum(one.span_s for one in stretches):
            return kept
    return stretches


def _with_sleep(stretches: list[Stretch], asleep_share: float) -> list[Stretch]:
    """Moves the time that a rank slept in its waits, from what looks like a pause after them to its blocked time."""
    after_waits = [at for at in range(len(stretches)) if stretches[at - 1].drains]
    if not asleep_share or not (paused_s := sum(stretches[at].pause_s for at in after_waits)):
        return stretches
    part, moved = min(1.0, asleep_share * sum(one.span_s for one in stretches) / paused_s), list(stretches)
    for at in after_waits:
        one = moved[at]
        moved[at] = one._replace(pause_s=one.pause_s * (1 - part), blocked_s=one.blocked_s + one.pause_s * part)
    return moved
