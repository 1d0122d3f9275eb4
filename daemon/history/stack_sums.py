"""Sums the stacks of a long period in bounded memory."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import chain

import msgspec

from stallwatch.analyzers.history.digest import OTHER_PROCESSES, RARE
from stallwatch.daemon.history.packed import PackedStack, decode_frames
from stallwatch.samples import Stack
from stallwatch.util.profiles import COLLECTING, line_of

Leaf = tuple[str, str | None, str | None, bytes]
"""All of a stack but its Python frames: its process's name, its library and symbol, and its kernel frames."""

LEAF_BYTES = 400
STACKS_PER_CHECK = 20_000
_RARE_FRAMES = msgspec.json.encode([RARE])


class StackSums:
    """Sums equal stacks, exactly while their folded lines fit in `most_bytes`.

    Beyond that, the lightest lose their innermost frames, and show as `[rarer stacks]` under the frames that are left.
    So no time is lost, and none goes to a function that did not take it.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._unchecked = most_bytes, 0
        self._sums: defaultdict[bytes, defaultdict[Leaf, int]] = defaultdict(partial(defaultdict, int))
        """Microseconds by Python frames, and then by leaf. Many leaves share the same long frames."""

    def add(self, stacks: Sequence[PackedStack], pids: Collection[int] | None, each_us: int = 1) -> None:
        """Adds the stacks of these processes, or of all. One count stands for `each_us`."""
        sums = self._sums
        for one in stacks if pids is None else (stack for stack in stacks if stack.pid in pids):
            python = b"" + one.python  # faster than `bytes()`
            if one.collection:
                python = msgspec.json.encode((*decode_frames(python), COLLECTING))
            sums[python][one.name, one.library, one.symbol, b"" + one.frames] += one.count * each_us
        self._unchecked += len(stacks)
        if self._unchecked > STACKS_PER_CHECK:
            self._unchecked = 0
            if self._size_bytes() > 2 * self._most_bytes:
                self._shrink()

    def _size_bytes(self) -> int:
        return sum(len(leaves) * (len(python) + LEAF_BYTES) for python, leaves in self._sums.items())

    def _shrink(self) -> None:
        while (size_bytes := self._size_bytes()) > self._most_bytes:
            weights = sorted(chain.from_iterable(leaves.values() for leaves in self._sums.values()))
            light_us = weights[int(len(weights) * (1 - 0.8 * self._most_bytes / size_bytes))]
            for python, leaves in sorted(self._sums.items(), key=lambda item: len(item[0])):
                self._shorten(python, [(leaf, us) for leaf, us in leaves.items() if us <= light_us])

    def _shorten(self, python: bytes, light: Iterable[tuple[Leaf, int]]) -> None:
        """Takes these stacks' leaves off. One that has none left loses a third of its Python frames, or its process."""
        leaves = self._sums[python]
        for leaf, us in light:
            leaves[leaf] -= us
            if not leaves[leaf]:
                del leaves[leaf]
            name, outer = leaf[0], python
            if leaf[3] == _RARE_FRAMES:
                frames = decode_frames(python)
                name, outer = name if frames else OTHER_PROCESSES, msgspec.json.encode(frames[: len(frames) * 2 // 3])
            self._sums[outer][name, None, None, _RARE_FRAMES] += us
        if not leaves:
            del self._sums[python]

    def folded(self) -> dict[str, int]:
        """Returns the sums as folded lines, and forgets them."""
        self._shrink()
        lines: dict[str, int] = {}
        for packed in list(self._sums):
            python = decode_frames(packed)
            for (name, library, symbol, frames), us in self._sums.pop(packed).items():
                line = line_of(Stack(0, 0, name, decode_frames(frames), us, library, symbol, python))
                lines[line] = lines.get(line, 0) + us
        return lines
