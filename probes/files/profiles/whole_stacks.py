"""Reads whole stacks for flame graphs, from `perf script` text or folded stacks.

Names are tidied as the usual folding tools do it, so that our output can stand in for theirs.
"""

import os
import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import ClassVar

from stallwatch.probes.files.intake.streams import Refused
from stallwatch.probes.files.profiles.folded import Folded
from stallwatch.probes.files.profiles.perf_script import PerfScript
from stallwatch.probes.files.profiles.sorted_stacks import MAX_CHARS, SortedStacks, Weighted
from stallwatch.probes.files.reader import Block, Reader, Reading
from stallwatch.text import size

# perf records 127 frames by default, and async-profiler 2,048.
MAX_DEPTH = 10_000
MAX_STACK_CHARS = 1 << 20
MAX_FRAME_CHARS, SHORT_FRAME_CHARS = 4000, 200
TOO_DEEP = f"a stack has more than {MAX_DEPTH:,} frames"
TOO_LONG = f"a stack or a line is longer than {size(MAX_STACK_CHARS)}"
_WEIGHT = re.compile(r"[0-9]{1,18}(\.[0-9]*)?")
_HEADER = re.compile(
    r"[ \t]*(?P<name>\S.{0,63}?) +(?P<pid>-?\d+)(?:/(?P<tid>-?\d+))? +(?:\[\d+\] +)?(?:[KUHGg]\w{0,3} +)?"
    r"(?P<time>\d+\.\d+:(?: +|$))?(?:(?P<period>\d{1,19})(?: +|$))?"
    r"(?:(?P<event>[A-Za-z]\S{0,99}):(?:\s+|$)|(?(time)|(?!)))(?P<rest>.*)$"
)
_FRAME = re.compile(r"[0-9a-f]{1,16} (.+?)(?: \(((?:[^()]|\([^()]*\))*)\))?$")
_OFFSET = re.compile(r"\+0x[0-9a-f]+$")
_BRACKET = re.compile(r"\(anonymous namespace\)|\.\(|[<{\[>}\]()]")


def _without_arguments(name: str) -> str:
    depth = 0
    for bracket in _BRACKET.finditer(name):
        if bracket[0] == "(" and depth <= 0:
            return name[: bracket.start()]
        depth += -1 if bracket[0] in ">}])" else bracket[0] != "(anonymous namespace)"
    return name


def _names(line: str, in_java: bool) -> str:
    """Returns the name of one line's frame, and of those that were inlined into it, joined by semicolons."""
    if not (match := _FRAME.match(line)) or match[1].startswith("("):
        return ""
    symbol, module = _OFFSET.sub("", match[1]), match[2] or "[unknown]"
    if symbol == "[unknown]" and module != "[unknown]":
        return f"[{module.rpartition('/')[2]}]".replace(";", ":")
    names = (_without_arguments(name.replace(";", ":")) for name in symbol.split("->"))
    bare = (name[1:] if in_java and name.startswith("L") and "/" in name else name for name in names)
    return ";".join(f"{name}_[i]" if index else name for index, name in enumerate(bare))


# Fewer long lines are remembered, so that the memory is bounded.
_names_of_short, _names_of_long = lru_cache(maxsize=1 << 16)(_names), lru_cache(maxsize=1 << 11)(_names)


@lru_cache(maxsize=64)
def _event_of(name: str) -> str:
    """Returns an event's name without its modifiers, and without the kind of core that counted it."""
    return re.sub(r"^cpu\w*/|[:/][ukhpPHGISDW]*$", "", name)


class StackCollector:
    """Sums the stacks of all the files and hosts that its `readers` are given, so that they share one memory limit.

    Stacks whose unit differs from the first one's are left out, and so are those of other processes than `pids`.
    """

    def __init__(self, pids: Collection[int] = ()) -> None:
        self.pids = pids
        self.stacks = SortedStacks()
        self.unit: str | None = None
        self.unfinished: set[StackReader] = set()
        """The readers of inputs that are being read, or that were refused part of the way through."""
        self.readers: tuple[type[StackReader], ...] = tuple(
            type(kind.__name__, (kind,), {"collector": self}) for kind in STACK_READERS
        )


class StackReader(Reader):
    """Passes whole stacks to a collector. Only the subclasses in `StackCollector.readers` have one."""

    kind = "whole stacks"
    of_node = True
    collector: ClassVar[StackCollector]

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._unit = "samples"
        self._has_stacks = self._is_within_line = False

    def _lines(self, block: Block) -> list[str]:
        """Returns a block's lines. Only a line that is longer than a whole block comes in parts."""
        if self._is_within_line:
            raise Refused(TOO_LONG)
        self._is_within_line = len(block.text) - block.text.rfind("\n") > MAX_STACK_CHARS // 4
        return block.text.removesuffix("\n").split("\n") if block.text else []

    def _add(self, stacks: Iterable[Weighted]) -> None:
        collector = self.collector
        if not self._has_stacks:
            self._has_stacks, collector.unit = True, collector.unit or self._unit
            collector.unfinished.add(self)
        if collector.unit == self._unit:
            collector.stacks.add(stacks)

    def finish(self) -> Reading | None:
        self.collector.unfinished.discard(self)
        if not self.collector.unfinished:
            self.collector.stacks.finish()
        return Reading({"unit": self._unit}) if self._has_stacks else None


def _check_size(stack: str) -> None:
    if len(stack) > MAX_STACK_CHARS:
        raise Refused(TOO_LONG)
    if len(stack) >= MAX_DEPTH and stack.count(";") >= MAX_DEPTH:
        raise Refused(TOO_DEEP)


class PerfStacks(StackReader):
    """Folds the samples of the first event in `perf script` text, weighted by their period."""

    shape = re.compile(
        r"(?:\d\]?:? +(?:\d+ +)?[A-Za-z]\S{0,99}:|\d\.\d{6,9}:(?: +\d+)?(?= *\n| +[0-9a-f]{6,16} \D[^\n:]*\n))"
        r"(?: +[0-9a-f]{6,16} [^\n]+\) *\n|[^\n]{0,300}\n[ \t]*[0-9a-f]{3,16} [^\n]+\n)"
    )
    start = PerfScript.start

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._event: str | None = None
        self._header: re.Match[str] | None = None
        self._frames: list[str] = []

    def feed(self, block: Block) -> None:
        for line in self._lines(block):
            if ": " in f"{line} " and line[0] != "#" and (header := _HEADER.match(line, 0, 2000)):
                self._end_sample()
                self._header = header
            elif not (bare := line.strip()):
                self._end_sample()
            elif self._header:
                self._frames.append(bare[:MAX_FRAME_CHARS])
        if len(self._frames) > MAX_DEPTH:
            raise Refused(TOO_DEEP)

    def _end_sample(self) -> None:
        header, lines, self._header, self._frames = self._header, self._frames, None, []
        if not header or any((header[group] or "").startswith("PERF_RECORD_") for group in ("rest", "event")):
            return
        event = _event_of(header["event"] or "events")
        if self._event is None:
            self._event = event
            self._unit = event if header["period"] else "samples"
        if event != self._event:
            return
        pids, weight = self.collector.pids, int(header["period"] or 1)
        if not weight or (pids and int(header["pid"]) not in pids and int(header["tid"] or header["pid"]) not in pids):
            self._add(())
            return
        name = header["name"].replace(" ", "_").replace(";", ":")
        in_java = name == "java"
        frames = [
            (_names_of_short if len(line) <= SHORT_FRAME_CHARS else _names_of_long)(line, in_java)
            for line in reversed(lines or [header["rest"].rstrip()])
        ]
        stack = ";".join((name, *filter(None, frames)))
        _check_size(stack)
        self._add(((stack, weight),))

    def finish(self) -> Reading | None:
        self._end_sample()
        return super().finish()


class FoldedStacks(StackReader):
    """Reads stacks that are already folded."""

    shape = re.compile(r"\A(?:[^\n;]*\n){0,5}?[^\s;][^\n;]{0,64};[^\s;][^\n]* \d+ *\n(?:[^\n]+ \d+ *\n|\s*\Z)")
    start = Folded.start

    def feed(self, block: Block) -> None:
        if not self._has_stacks and os.path.isfile(self.name) and os.path.getsize(self.name) > MAX_CHARS:
            raise Refused(f"it has more than {size(MAX_CHARS)} of folded stacks; record less")
        stacks = []
        for line in self._lines(block):
            stack, _, number = line.rstrip().rpartition(" ")
            if stack and _WEIGHT.fullmatch(number) and (weight := int(number.partition(".")[0])):
                stacks.append((stack, weight))
                if len(stack) >= MAX_DEPTH:
                    _check_size(stack)
        if stacks:
            self._add(() if self.collector.pids else stacks)


STACK_READERS = (PerfStacks, FoldedStacks)
