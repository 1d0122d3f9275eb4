"""Reads a range of a history one segment at a time, and writes it as a trace."""

from collections.abc import Collection
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import concerns
from stallwatch.analyzers.history.summary import matching_jobs
from stallwatch.cli.render import job_title
from stallwatch.cli.traces.events import TraceWriter
from stallwatch.cli.traces.steps import COUNTERS, JobTrace
from stallwatch.cli.traces.verdicts import Bouts, draw_verdicts
from stallwatch.daemon.history.export import redactable_entry, redactor_for
from stallwatch.daemon.history.packed import packed_tick
from stallwatch.daemon.history.reader import History, OnProgress, Part, not_watched, open_history
from stallwatch.daemon.history.redaction.fields import Text
from stallwatch.daemon.history.redaction.redactor import Redactor
from stallwatch.daemon.history.store import CLOCK_STEP_S
from stallwatch.daemon.history.storefile import Segment
from stallwatch.samples import Steps
from stallwatch.schema.history import Digest
from stallwatch.schema.verdicts import Verdict
from stallwatch.util.times import Range
from stallwatch.version import VERSION

T = TypeVar("T")
SCHEMATIC = "The lengths of a step's phases are measured. Their order is schematic."


@dataclass
class Contents:
    """Tells what a trace holds, and what it lacks."""

    jobs_with_steps: int = 0
    verdicts: int = 0
    digests_s: float = 0.0
    """The time of which only digests are left."""
    damaged: int = 0
    """The segments that could not be read."""
    shifted_s: float = 0.0
    """How much later than its wall time the end is drawn, since the clock was set back."""


class _Axis:
    """Maps the monotonic clock to the trace's times. Those are Unix times, except that they never go back."""

    def __init__(self) -> None:
        self.offset_s = self.earliest = 0.0
        self._last: Segment | None = None

    def enter(self, segment: Segment) -> float:
        """Moves on to a segment, and returns what to add to its wall times."""
        wall_offset_s, last = segment.first_time - segment.first_clock, self._last
        if not last:
            self.offset_s, self.earliest = wall_offset_s, segment.first_time
        elif last.boot != segment.boot or segment.first_clock < last.last_clock:
            self.offset_s = max(wall_offset_s, self.offset_s + last.last_clock - segment.first_clock + CLOCK_STEP_S)
        elif wall_offset_s - self.offset_s > CLOCK_STEP_S:
            self.offset_s = wall_offset_s
        self._last = segment
        return self.offset_s - wall_offset_s


class _Export:
    """Holds the little that a trace needs to remember from one segment to the next."""

    def __init__(self, history: History, writer: TraceWriter, wanted: Collection[str], redactor: Redactor | None):
        self._history, self._writer, self._redactor = history, writer, redactor
        self._matches = {one: set[str]() for one in wanted}
        self._watched, self._chosen, self._host = set[str](), set(wanted), ""
        self._axis, self._contents = _Axis(), Contents()
        self._titles: dict[str, str] = {}
        self._jobs: dict[str, JobTrace] = {}
        self._bouts: dict[tuple[str | None, str], Bouts] = {}

    def _hide(self, value: T) -> T:
        return self._redactor.of(value) if self._redactor else value

    def _name(self, kind: Text, name: str) -> str:
        return self._redactor.alias(kind, name) if self._redactor else name

    def _is_wanted(self, job: str) -> bool:
        return not self._chosen or job in self._chosen

    def _job(self, job: str) -> JobTrace:
        if job not in self._jobs:
            self._jobs[job] = JobTrace(self._writer, self._titles.get(job) or self._name(Text.JOB, job))
        return self._jobs[job]

    def add(self, part: Part) -> None:
        if not (digest := part.digest):
            self._contents.damaged += 1
            return
        self._note_jobs(digest)
        self._host, shift_s = part.run.host, self._axis.enter(part.segment)
        self._contents.shifted_s = shift_s if shift_s > CLOCK_STEP_S else 0.0
        ticks = self._history.ticks_of(part, packed_tick(Steps))
        for sample in (sample for tick in ticks for sample in tick.frame.samples if isinstance(sample, Steps)):
            for job in sample.jobs:
                if self._is_wanted(job.id) and any(rank.counted_by for rank in job.ranks):
                    self._job(job.id).add_steps(job, sample.clock, self._axis.offset_s)
        if not ticks:
            self._contents.digests_s += digest.watched_s
            for series in (one for one in digest.series if one.name in COUNTERS and self._is_wanted(one.subject)):
                self._job(series.subject).add_series(digest, series, shift_s)
        self._note_verdicts(digest, shift_s)

    def _note_jobs(self, digest: Digest) -> None:
        self._watched.update(digest.members)
        for wanted, found in self._matches.items():
            found.update(matching_jobs(digest.members, wanted))
            self._chosen |= found
        for job in digest.answer.signals.jobs or ():
            if job.id not in self._jobs:
                self._titles[job.id] = job_title(self._hide(job))

    def _as_it_ended(self, verdict: Verdict) -> Verdict:
        if not (found := self._history.entry(verdict.id)):
            return verdict
        return (redactable_entry(self._history, *found, verdict) if self._redactor else found[0]).verdict

    def _note_verdicts(self, digest: Digest, shift_s: float) -> None:
        given = {verdict.id: verdict for verdict in digest.answer.verdicts if verdict.kind != "note"}
        for span in (span for span in digest.spells if span.id in given):
            verdict = given[span.id]
            job = span.job or verdict.job
            if concerns(replace(verdict, job=job), self._chosen):
                if (job, span.id) not in self._bouts:
                    self._bouts[job, span.id] = Bouts(self._as_it_ended(verdict))
                self._bouts[job, span.id].add(span, shift_s, self._axis.earliest)

    def finish(self) -> Contents:
        if unknown := [wanted for wanted, found in self._matches.items() if not found]:
            raise not_watched(unknown[0], self._watched)
        held = {key: bouts for key, bouts in self._bouts.items() if bouts.times}
        host = self._name(Text.HOST, self._host)
        for job in dict.fromkeys(job for job, _ in held):
            pid = self._job(job).pid if job else self._writer.process(f"node {host}")
            draw_verdicts(self._writer, pid, (bouts for key, bouts in held.items() if key[0] == job), self._hide)
        self._writer.close({"host": host, "version": f"stallwatch {VERSION}", "note": SCHEMATIC})
        self._contents.jobs_with_steps = sum(job.has_steps for job in self._jobs.values())
        self._contents.verdicts = len({name for _, name in held})
        return self._contents


def write_trace(
    path: Path,
    within: Range,
    out: BufferedIOBase,
    wanted: Collection[str] = (),
    *,
    redact: bool = False,
    on_progress: OnProgress | None = None,
) -> Contents:
    """Writes a range of the history at `path` as a trace, of the `wanted` jobs or else of all."""
    with open_history(path, on_progress) as history:
        export = _Export(history, TraceWriter(out), wanted, redactor_for(history, within) if redact else None)
        for part in history.parts(within, stacks=False):
            export.add(part)
        return export.finish()
