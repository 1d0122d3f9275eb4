"""Reads folded stacks, as flame graph tools write them, and gives a `Profile` sample.

The format does not tell kernel frames from others, so the profile is marked as partial.
"""

import re
import sys

from stallwatch.probes.files.reader import Block, Reader, Reading
from stallwatch.probes.symbols.kallsyms import is_idle
from stallwatch.samples import Profile, Stack

MAX_STACKS, KEPT_FRAMES = 20_000, 32
# The limit on the text of those kept frames that are not short.
MAX_CHARS, SHORT_FRAME_CHARS = 16 << 20, 50
# A weight may be a count or a time, so only few stacks show that there were few samples.
MIN_STACKS = 20
_LINE = re.compile(r"^([^\s;][^\n;]{0,64};[^\n]+) (\d{1,18})(?:\.\d+)?$", re.MULTILINE)


class Folded(Reader):
    """Keeps the innermost frames and the weight of each stack that is not idle."""

    kind = "folded stacks"
    shape = re.compile(r"\A(?:[^\n;]*\n){0,5}?(?:[^\s;][^\n;]{0,64};[^\s;][^\n]* \d+\n){2}")
    start = re.compile(r"(?<![\w.,/-])\w[\w./-]{0,63};[^\s;][^\n]{0,20000} \d+[ \t]*\n")
    of_node = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._stacks: list[Stack] = []
        self._lines = self._total = self._rest = self._kept_chars = 0

    def feed(self, block: Block) -> None:
        for match in _LINE.finditer(block.text):
            self._lines, self._total = self._lines + 1, self._total + int(match[2])
            if len(self._stacks) >= MAX_STACKS or self._kept_chars >= MAX_CHARS:
                self._rest += int(match[2])
                continue
            program, *frames = match[1].replace("_[k]", "").split(";")
            if not (program.startswith("swapper") and is_idle(tuple(frames))):
                kept, line = tuple(map(sys.intern, frames[-KEPT_FRAMES:])), block.line_at(match.start())
                self._kept_chars += sum(len(frame) for frame in kept if len(frame) > SHORT_FRAME_CHARS)
                self._stacks.append(Stack(pid=0, tid=0, name="", frames=kept, count=int(match[2]), line=line))

    def finish(self) -> Reading | None:
        stacks = (*self._stacks, Stack(pid=0, tid=0, name="", frames=(), count=self._rest))
        kept, partial = stacks if self._lines >= MIN_STACKS else (), "folded stacks may leave the kernel out"
        profile = Profile(source=self.name, hz=1.0, stacks=kept, partial=partial, in_shares=True)
        return Reading({"stacks": self._lines, "total": self._total}, [profile])
