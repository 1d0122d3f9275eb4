"""Reads `perf report --stdio`, with or without children and call graphs, and gives a `Profile` sample."""

import re
from dataclasses import dataclass, field

from stallwatch.probes.files.profiles.perf_script import PerfScript, why_partial
from stallwatch.probes.files.reader import CommandOutputReader, Reading, known
from stallwatch.probes.symbols.kallsyms import is_idle
from stallwatch.samples import Profile, Stack

# The scale of the counts where the number of samples is not given.
PARTS = 10_000
MAX_PATHS = 256
_SHARE = r"(\d{1,3}[.,]\d\d)%"
_ENTRY = re.compile(rf"\s*(?:[+-] +)?{_SHARE}(?: +{_SHARE})?\s(.*?)\[([k.gu])\] +(\S+)")
_NODE = re.compile(rf"[ |]*(?:---|--{_SHARE}-- ?)?([\w.$\[][^ ]*)")
_SAMPLES = re.compile(r"Samples: (\d{1,12})([KMG]?) +of events? '([^']*)'")
_IDLE_LOOPS = re.compile(r"idle|mwait|safe_halt|cpuidle")


@dataclass
class _Entry:
    """Holds one symbol's row of the report, and the call graph below it."""

    line: int
    own: float
    symbol: str
    in_kernel: bool
    of_idle_task: bool
    nodes: list[tuple[int, float | None, str]] = field(default_factory=list)
    """Its graph: each frame's column, the share if a branch starts there, and its name."""

    def paths(self) -> list[tuple[float, tuple[str, ...]]]:
        """Returns each path from the root of the graph to a leaf, with the leaf's share."""
        paths, path = [], list[tuple[int, float, str]]()
        for column, share, name in self.nodes:
            if path and (column < path[-1][0] or (share is not None and column == path[-1][0])):
                paths.append((path[-1][1], tuple(node[2] for node in path)))
                path = [node for node in path if node[0] < column]
            path.append((column, path[-1][1] if share is None and path else share or self.own, name))
        return [*paths, (path[-1][1], tuple(node[2] for node in path))][:MAX_PATHS] if path else []


@dataclass
class _Table:
    samples: int | None = None
    with_children: bool = False
    entries: list[_Entry] = field(default_factory=list)


class PerfReport(CommandOutputReader):
    """Rebuilds the kernel's stacks and their counts from the report's tables of cycles or clock events."""

    kind = "perf report"
    hint = PerfScript.hint
    marks = ("  [k] ", "# Overhead ", "# Children ")
    shape = re.compile(rf"{_SHARE}\s[^\n]{{0,120}}\[[k.]\] ")
    start = re.compile(
        rf"(?:# )?(?<!Lost )Samples: \d|# (?:Overhead|Children) |(?<![\d.]){_SHARE}\s[^\n]{{0,120}}\[[k.]\] "
    )

    def parse(self) -> Reading | None:
        tables, skipping = [_Table()], False
        for number, line in self.lines():
            table = tables[-1]
            if total := _SAMPLES.search(line):  # a hybrid CPU has a table for each kind of core
                skipping = not re.search(r"cycles|clock", total[3], re.IGNORECASE)
                tables += [] if skipping else [_Table(int(total[1]) * 1000 ** " KMG".index(total[2] or " "))]
            elif skipping or line.startswith("#"):
                continue
            elif entry := _ENTRY.match(line):
                table.with_children |= bool(entry[2])
                own = float((entry[2] or entry[1]).replace(",", "."))
                table.entries.append(_Entry(number, own, entry[5], entry[4] in "kg", "swapper" in entry[3]))
            elif table.entries and line.startswith((" ", "\t", "|")) and (node := _NODE.match(line)):
                share = float(node[1].replace(",", ".")) if node[1] else None
                table.entries[-1].nodes.append((node.start(1) - 2 if node[1] else node.start(2), share, node[2]))
        if not (tables := [table for table in tables if table.entries]):
            return None
        stacks, rest, whole = list[Stack](), 0, sum(table.samples or PARTS for table in tables)
        for table in tables:
            size = table.samples or PARTS
            stacks += (stack for entry in table.entries for stack in _stacks(entry, size, table.with_children))
            rest += round(size * max(0.0, 1 - sum(entry.own for entry in table.entries) / 100))
        partial = "the report lists under half of its samples" if rest > whole / 2 else why_partial(stacks)
        # What the tables leave out counts as busy, so that no share is overstated.
        stacks.append(Stack(pid=0, tid=0, name="", frames=(), count=rest))
        counted = all(table.samples for table in tables)
        profile = Profile(source=self.name, hz=1.0, stacks=tuple(stacks), partial=partial, in_shares=not counted)
        facts = known(samples=whole if counted else None, symbols=sum(len(table.entries) for table in tables))
        return Reading(facts, [profile])


def _stacks(entry: _Entry, whole: int, with_children: bool) -> list[Stack]:
    """Returns the stacks that end in the entry's symbol, among which its own samples are divided.

    With children, a graph that starts at the symbol shows its callees; without, its callers.
    """
    paths = entry.paths() if entry.in_kernel else []
    own = [(share, path) for share, path in paths if path[-1] == entry.symbol and len(path) > 1]
    if not with_children:
        own += [(share, path[::-1]) for share, path in paths if path[0] == entry.symbol]
    own = [(share, path) for share, path in own if share] or [(1.0, (entry.symbol,) if entry.in_kernel else ())]
    each = whole * entry.own / 100 / sum(share for share, _ in own)
    return [
        Stack(pid=0, tid=0, name="", frames=path, count=round(each * share), line=entry.line)
        for share, path in own
        if not (entry.of_idle_task and is_idle(path) and any(map(_IDLE_LOOPS.search, path)))
    ]
