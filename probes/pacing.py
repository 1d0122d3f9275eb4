"""Limits a probe's overhead: by the rates that the daemon sets, and by reading only part of a large node at a time."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

FEW_PORTS = 4
FIRST_READS = 3


class Rates(NamedTuple):
    """Says how much to sample at present. A probe whose overhead grows with its rate follows `Context.rates`."""

    tick_s: float = 0.0
    """The present length of a tick, or 0 where no daemon runs."""
    burst: bool = False
    """Whether to sample at the higher rate."""
    stack_divisor: int = 1
    """By how much to divide the rate at which stacks are taken, to stay within the CPU budget."""


def spread(items: Sequence[T], most: int, offset: int = 0) -> Sequence[T]:
    """Returns at most `most` evenly spaced items. Successive offsets cover all of them."""
    # An odd step does not line up with the layout of sockets and ranks.
    step = -(-len(items) // most) | 1
    return items[offset % step :: step]


class EveryOther:
    """Skips every other read on a node with many ports, where each counter costs a command to the firmware."""

    def __init__(self) -> None:
        self._reads, self._skipped_s = 0, 0.0
        self.span_s: float | None = None
        """The time since the last read that was not skipped."""

    def skips(self, ports: int, span_s: float | None) -> bool:
        """Returns whether to skip this read. The first few are never skipped, so that a short check has enough."""
        self._reads += 1
        if span_s and ports > FEW_PORTS and self._reads > FIRST_READS and not self._skipped_s:
            self._skipped_s = span_s
            return True
        self.span_s, self._skipped_s = span_s and round(span_s + self._skipped_s, 6), 0.0
        return False
