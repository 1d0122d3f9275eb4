"""Draws stalls and risks in a trace, as slices on a track for each case."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from stallwatch.cli.reports.timeline import held_times
from stallwatch.cli.step_text import MAX_RANKS, what_rows
from stallwatch.cli.traces.events import Details, TraceWriter, Track
from stallwatch.daemon.sampling.budget import LONGEST_TICK_S
from stallwatch.schema.history import VerdictSpan
from stallwatch.schema.verdicts import Verdict
from stallwatch.text import printable, some_of


@dataclass
class Bouts:
    """Collects the times in which one verdict held for one job, or for the node."""

    verdict: Verdict
    """As it ended, or as it now is."""
    times: list[tuple[float, float]] = field(default_factory=list)

    def add(self, span: VerdictSpan, shift_s: float, earliest: float) -> None:
        """`shift_s` turns a wall time into one in the trace, which begins at `earliest`."""
        if held := held_times(self.verdict, span, is_first=not self.times):
            start, end = max(earliest, held[0] + shift_s), held[1] + shift_s
            if self.times and start - self.times[-1][1] <= LONGEST_TICK_S + 1:
                start = self.times.pop()[0]
            self.times.append((start, end))


def _title(verdict: Verdict) -> str:
    ranks = some_of(map(str, verdict.ranks), MAX_RANKS)
    return f"{verdict.case}: {'ranks' if verdict.ranks[1:] else 'rank'} {ranks}" if ranks else verdict.case


def _details(verdict: Verdict) -> Details:
    texts = {"id": verdict.id, "subject": verdict.subject, **dict(what_rows(verdict)), "next": verdict.remedy}
    return {name: printable(text) for name, text in texts.items() if text}


def draw_verdicts(writer: TraceWriter, pid: int, every: Iterable[Bouts], hide: Callable[[Verdict], Verdict]) -> None:
    """Adds verdicts to a process. Those of one case share a track, unless they hold at the same time."""
    tracks: defaultdict[str, list[tuple[Track, float]]] = defaultdict(list)
    slices = ((start, end, hide(bouts.verdict)) for bouts in every for start, end in bouts.times)
    for start, end, verdict in sorted(slices, key=lambda one: one[:2]):
        of_case = tracks[verdict.case]
        free = next((index for index, (_, busy_until) in enumerate(of_case) if busy_until <= start), None)
        track = writer.track(pid, verdict.case) if free is None else of_case.pop(free)[0]
        of_case.append((track, end))
        writer.slice(track, verdict.kind, (_title(verdict), start, end), _details(verdict))
