"""Works out a report's sections on stacks: a flame graph, and the heaviest stacks in a few lines."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import filterfalse, islice

from stallwatch.analyzers.history.attribution import blamed_by
from stallwatch.cli.flames.svg import Graph, graph_of
from stallwatch.cli.reports.waits import Waits
from stallwatch.schema.verdicts import Verdict
from stallwatch.text import duration, percent
from stallwatch.util.profiles import MICROSECONDS, NO_WAITS, Folded, count_heaviest

MAX_STACKS, LEAST_STACK_SHARE = 5, 0.01
# With less of the time in waits, they did not hold anything up.
LEAST_WAITING_SHARE = 0.01
STANDARD_LIBRARY = re.compile(r"\((?:<frozen |python3[\d.]*t?/|(?:multiprocessing|futures|asyncio|importlib)/)")
ALL_WAITS = "`stallwatch flame --off-cpu` draws the waits of all threads"


def scaling_note(strides: Mapping[str, int]) -> str:
    """Says which of the named periods have a profile from only some of their minutes. It is empty if none has."""
    scaled = " and ".join(f"one minute in {stride} of {name}" for name, stride in strides.items() if stride > 1)
    return scaled and f"The stacks are scaled up from {scaled}; `stallwatch flame` reads them all."


def _shorten_stack(stack: str) -> str:
    """Keeps a stack's process, its two innermost Python functions, and its innermost frame if that is the kernel's.

    Functions of the standard library tell little, and are passed over if there are others.
    """
    process, *frames = stack.split(";")
    every = [frame for frame in frames if frame.endswith(")")]
    python = (list(islice(filterfalse(STANDARD_LIBRARY.search, reversed(every)), 2))[::-1] or every)[-2:]
    leaf = frames[-1:] if not every or not (frames[-1].startswith("[") or frames[-1] == every[-1]) else []
    return " → ".join(name[:80] for name in (process, *python, *leaf))


@dataclass(frozen=True)
class FlameSection:
    """Holds one profile of a report."""

    title: str
    about: str
    """Which threads and which time it covers, or why there is no profile."""
    folded: Folded | None = None
    verdicts: Sequence[Verdict] = ()
    unit: str = MICROSECONDS
    off_cpu: bool = False

    @cached_property
    def graph(self) -> Graph | None:
        """Returns its flame graph, in which the frames that a verdict is about are marked."""
        if not self.folded:
            return None
        distinct = {(v.case, v.subject, v.culprit, v.kind): v for v in self.verdicts}.values()

        @cache
        def case_of(name: str, is_process: bool) -> str | None:
            return blamed_by(distinct, name, is_process=is_process, off_cpu=self.off_cpu)

        graph = graph_of(self.folded, self.unit, off_cpu=self.off_cpu)
        graph = replace(graph, blame=lambda node: case_of(node.name, node.depth == 1) if node.depth else None)
        cases = sorted({case for node in graph.nodes() if (case := graph.blame(node))})
        notes = f" Dark red frames are those of {', '.join(cases)}." if cases else ""
        return replace(graph, caption=graph.caption + notes)

    def heaviest(self) -> list[tuple[str, str]]:
        """Returns the share and the short form of each of the heaviest stacks."""
        stacks = (self.folded or {}).items()
        weights, total = count_heaviest((_shorten_stack(stack), weight) for stack, weight in stacks if weight > 0)
        shares = ((weight / total, stack) for stack, weight in weights.most_common(MAX_STACKS))
        return [
            (percent(share), stack) for at, (share, stack) in enumerate(shares) if not at or share >= LEAST_STACK_SHARE
        ]


def waits_section(waits: Waits, verdicts: Sequence[Verdict]) -> FlameSection:
    """Returns the section on the stacks that held the jobs up, or on why there are none."""
    title = "Off the CPU: what held the jobs up" if waits.of_stalls else "Off the CPU: where the jobs waited"
    if not waits.seconds:
        why = "the history keeps only digests of that time, which do not tell critical threads from idle ones"
        return FlameSection(title, f"There is no profile: {why}. {ALL_WAITS}.")
    if not waits.is_traced:
        return FlameSection(title, f"There is no profile: {NO_WAITS}.")
    time = f"{'a sample of ' if waits.is_sample else 'the '}{duration(waits.seconds)}"
    time += " in which a job lost time" if waits.of_stalls else "" if waits.is_sample else " with a job"
    if waits.folded.total() < LEAST_WAITING_SHARE * waits.seconds * 1e6:
        no_stack = " A wait for a CPU, or under a quota, has no such stack." if waits.of_stalls else ""
        return FlameSection(title, f"In {time}, the threads that do the work were hardly ever blocked.{no_stack}")
    threads = (
        (waits.has_ranks, "each rank's critical thread"),
        (waits.has_loader, "the loaders and other threads that it waited for, as far as it did"),
        (waits.has_server, "a server's threads, where they waited for storage or memory"),
    )
    whose = "; and of ".join(words for is_there, words in threads if is_there)
    about = f"These are the waits in {time}, with no idle threads. They are those of {whose}."
    return FlameSection(title, about, waits.folded, verdicts, off_cpu=True)
