"""Reads whole stacks for flame graphs, from `perf script` text or folded stacks. It gives `Reading.stacks`.

Names are tidied as the usual folding tools do it, so that our output can stand in for theirs.
"""

import re
from collections import Counter
from functools import lru_cache

from stallwatch.probes.files.profiles.folded import Folded
from stallwatch.probes.files.profiles.perf_script import PerfScript
from stallwatch.probes.files.reader import Block, Reader, Reading

MAX_CHARS = 256 << 20
MAX_DEPTH = 1024
FURTHER_STACKS = "[further stacks]"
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


@lru_cache(maxsize=1 << 16)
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


@lru_cache(maxsize=64)
def _event_of(name: str) -> str:
    """Returns an event's name without its modifiers, and without the kind of core that counted it."""
    return re.sub(r"^cpu\w*/|[:/][ukhpPHGISDW]*$", "", name)


class _StackReader(Reader):
    """Sums weights by stack. Past a limit on memory, new stacks are summed as one."""

    kind = "whole stacks"
    of_node = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._stacks: Counter[tuple[int, int, str]] = Counter()
        self._chars = 0
        self._unit = "samples"

    def _add(self, pid: int, tid: int, stack: str, weight: int) -> None:
        if (key := (pid, tid, stack)) not in self._stacks:
            self._chars += len(stack) + 200
            key = key if self._chars < MAX_CHARS else (0, 0, FURTHER_STACKS)
        self._stacks[key] += weight

    def finish(self) -> Reading | None:
        return Reading({"unit": self._unit}, stacks=dict(+self._stacks)) if +self._stacks else None


class PerfStacks(_StackReader):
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
        for line in block.text.splitlines():
            if ": " in f"{line} " and line[0] != "#" and (header := _HEADER.match(line, 0, 2000)):
                self._end_sample()
                self._header = header
            elif not (bare := line.strip()):
                self._end_sample()
            elif self._header and len(self._frames) < MAX_DEPTH:
                self._frames.append(bare[:4000])

    def _end_sample(self) -> None:
        header, lines, self._header, self._frames = self._header, self._frames, None, []
        if not header or any((header[group] or "").startswith("PERF_RECORD_") for group in ("rest", "event")):
            return
        event = _event_of(header["event"] or "events")
        if self._event is None:
            self._event = event
            self._unit = event if header["period"] else "samples"
        if event == self._event:
            name, pid = header["name"].replace(" ", "_").replace(";", ":"), int(header["pid"])
            frames = (_names(line, name == "java") for line in reversed(lines or [header["rest"].rstrip()]))
            stack = ";".join((name, *filter(None, frames)))
            self._add(pid, int(header["tid"] or pid), stack, int(header["period"] or 1))

    def finish(self) -> Reading | None:
        self._end_sample()
        return super().finish()


class FoldedStacks(_StackReader):
    """Reads stacks that are already folded."""

    shape = re.compile(r"\A(?:[^\n;]*\n){0,5}?[^\s;][^\n;]{0,64};[^\s;][^\n]* \d+ *\n(?:[^\n]+ \d+ *\n|\s*\Z)")
    start = Folded.start

    def feed(self, block: Block) -> None:
        for stack, _, weight in (line.rstrip().rpartition(" ") for line in block.text.splitlines()):
            if stack and re.fullmatch(r"[0-9]{1,18}(\.[0-9]*)?", weight):
                self._add(0, 0, stack, int(weight.partition(".")[0]))


STACK_READERS = (PerfStacks, FoldedStacks)
