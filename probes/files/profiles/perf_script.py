"""Reads the output of `perf script`, with or without call graphs, and gives a `Profile` of the kernel's stacks."""

import re
import sys
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from stallwatch.probes.files.reader import Block, Hint, Reader, Reading
from stallwatch.probes.symbols.kallsyms import is_idle
from stallwatch.samples import Profile, Stack

# Past so many stacks only the innermost frames are kept, and past twice as many only the count.
MAX_STACKS, KEPT_FRAMES = 10_000, 4
MAX_CACHED_CHARS = 8 << 20
MAX_SAMPLE_CHARS = 1 << 16
_EVENT = r"[\w/-]{0,40}(?:cycles|CYCLES|cpu-clock|task-clock)[\w/:=,-]{0,40}:"
# `re` is faster at `(?:x|)` than at `(?:x)?`.
_SAMPLE = re.compile(
    r"^[ \t]*\S[^\n]{0,30}? +(-?\d+)(?:/-?\d+|) +(?:\[\d+\] +|)(?:\d+\.\d+: +|)(?:\d+ +|)"
    rf"{_EVENT}(?:[ \t]*\n((?:[ \t].+\n|[0-9a-f]{6, 16} .+\n)*)|([^\n]+\n))",
    re.MULTILINE | re.ASCII,
)
_KERNEL_FRAME = re.compile(r"ff[0-9a-f]{14} ([^ \n+]+)")
# A frame, or a sample's first line from the last word of the program's name on.
LINE_START = re.compile(
    r"(?<![ \t])[ \t]{1,40}[0-9a-f]{6,16} [^\s\d][^\n]{0,2000} \([/\[][^\n]{1,300}\)[ \t]*\n"
    r"|(?<![\w./-])[\w./-]{1,32} +\d+(?:/\d+)? +(?:\[\d+\] +)?\d+\.\d{6,9}: "
)
_UNSEEN = "\n"


def _frames(key: str) -> tuple[str, ...]:
    return tuple(map(sys.intern, reversed(key.split(" ")))) if key else ()


@lru_cache(maxsize=4096)
def _is_idle(key: str) -> bool:
    return is_idle(_frames(key))


def why_partial(stacks: Iterable[Stack]) -> str | None:
    """Returns why a profile cannot show what the kernel did, or None if it can."""
    leaves = Counter[bool]()
    for stack in (stack for stack in stacks if stack.frames):
        leaves[stack.frames[-1].startswith(("[unknown]", "0x"))] += stack.count
    if not leaves.total():
        return "the profile has no samples of the kernel"
    return "the profile's kernel symbols are hidden" if leaves[True] > leaves.total() / 4 else None


class PerfScript(Reader):
    """Counts the samples of cycles or clock events by their kernel frames."""

    kind = "perf script"
    command = "`sudo perf record -ag sleep 10; sudo perf script`"
    source_of = Profile
    hint = Hint("profile", r"perf script", "it has to be of all CPUs, with call graphs, and taken as root")
    priority = 5
    shape = re.compile(rf"\d\]?:? +(?:\d+ +)?{_EVENT}\s+[0-9a-f]{{3,16}} ")
    start = LINE_START
    of_node = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._rest = Block("")
        self._frames: dict[str, str] = {}
        self._cached_chars = self._idle = 0
        self._stacks: dict[str, list[int]] = {}
        """By the kernel's frames, innermost first and as one string: the count and the first line."""

    def feed(self, block: Block) -> None:
        whole = Block(self._rest.text + block.text, [*self._rest.numbers[:-1], *block.numbers])
        end = whole.text.rfind("\n\n", -MAX_SAMPLE_CHARS) + 1 or len(whole.text)  # the last sample may go on
        self._read(whole, end)
        self._rest = whole.since(end)

    def _read(self, block: Block, end: int) -> None:
        stacks, cache, missed, names_in = self._stacks, self._frames, 0, _KERNEL_FRAME.findall
        for seen, match in enumerate(_SAMPLE.finditer(block.text, 0, end)):
            body = match[2] or match[3] or ""
            # Where frames seldom repeat, remembering them costs more than it saves.
            if seen % 32 and missed > 200 and missed > 0.9 * seen:
                missed, key = missed + 1, " ".join(names_in(body))
            elif (key := cache.get(body, _UNSEEN)) is _UNSEEN:
                if (chars := self._cached_chars + len(body)) > MAX_CACHED_CHARS:
                    cache.clear()
                missed, self._cached_chars = missed + 1, chars if cache else 0
                key = cache[body] = " ".join(names_in(body))
            if match[1] == "0" and _is_idle(key):
                self._idle += 1
                continue
            if (tally := stacks.get(key)) is None and len(stacks) >= MAX_STACKS:
                key = " ".join(key.split(" ", KEPT_FRAMES)[:KEPT_FRAMES]) if len(stacks) < 2 * MAX_STACKS else ""
                tally = stacks.get(key)
            if tally:
                tally[0] += 1
            else:
                stacks[key] = [1, block.line_at(match.start())]

    def finish(self) -> Reading | None:
        self._read(self._rest, len(self._rest.text))
        busy = tuple(
            Stack(pid=0, tid=0, name="", frames=_frames(key), count=count, line=line)
            for key, (count, line) in self._stacks.items()
        )
        samples = self._idle + sum(stack.count for stack in busy)
        facts: dict[str, float | str] = {"samples": samples, "busy_samples": samples - self._idle}
        profile = Profile(source=self.name, hz=1.0, stacks=busy, partial=why_partial(busy))
        return Reading(facts, [profile]) if samples else None
