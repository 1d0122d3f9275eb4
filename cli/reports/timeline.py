"""Lays out a report's verdicts and figures along one time axis, from 0 to 1.

A stretch is a run of the history with no break in it. Stretches follow each other in the order in which they were
recorded, and a break takes a fixed width. So neither a clock that was set back nor a week's gap distorts the picture.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from stallwatch.analyzers.history.figures import STEP_MS
from stallwatch.analyzers.history.request_series import IN_FLIGHT, P50_MS, P99_MS
from stallwatch.analyzers.history.slim import SlimDigest
from stallwatch.cli.render import job_title
from stallwatch.cli.reports.cards import Card
from stallwatch.daemon.sampling.budget import LONGEST_TICK_S
from stallwatch.schema.history import VerdictSpan
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.verdicts import Verdict, unix_time
from stallwatch.text import figure, percent, step_time
from stallwatch.util.times import local_time, zone_name

COLUMNS = 400
MAX_VERDICTS, MAX_SUBJECTS = 24, 3
BREAK_WIDTH = 0.012
LABEL_WIDTH = 0.11
MS_A_STEP, MS_A_REQUEST = "ms a step", "ms a request"
_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
# The figures, in the order in which they are drawn. Each has a label, a unit, and a peak below which it is left out.
_FIGURES = {
    STEP_MS: ("step time", MS_A_STEP, 0.0),
    P99_MS: ("p99 latency", MS_A_REQUEST, 0.0),
    IN_FLIGHT: ("requests in flight", "", 0.0),
    "held_up": ("held up", "%", 0.0),
    "running": ("running", "%", 0.0),
    "sm_active": ("GPUs' SM activity", "%", 0.0),
    "utilisation": ("GPU utilisation", "%", 0.0),
    "sm_mhz": ("slowest busy GPU", "MHz", 0.0),
    "cpu_busy": ("CPUs busy", "%", 0.0),
    "kernel": ("of that in the kernel", "%", 0.0),
    "steal": ("steal", "%", 0.03),
    "cpu_mhz": ("clock of busy CPUs", "MHz", 0.0),
    "memory_pressure": ("memory pressure", "%", 0.01),
    "rebuilt": ("synced", "%", 0.0),
    "disk_ms": ("latency", "ms", 0.0),
    "disk_mb_per_s": ("traffic", "MB/s", 0.05),
    "sent_gbit_per_s": ("sent", "Gb/s", 0.01),
    "port_events_per_s": ("congestion events", "a second", 0.01),
}
_OF_JOBS = (STEP_MS, P99_MS, IN_FLIGHT, "held_up", "running")
_KNOWN_AT_THE_END = (STEP_MS, P50_MS, P99_MS)
# Further from a stored span than this, a verdict's own times are those of another bout, or of a clock that was set.
_MAX_LAG_S = 120

Span = tuple[float, float]
"""A start and an end on the axis."""
SeriesKey = tuple[str, str]
"""A figure's name, and its subject, such as a disk or a job."""


def held_times(verdict: Verdict, part: VerdictSpan, *, is_first: bool) -> tuple[float, float] | None:
    """Returns when a verdict held within a stored span. It opens and closes some seconds late, which this corrects.

    None if the cause had ended, and the verdict was only waiting to close.
    """
    since, until = unix_time(verdict.since), unix_time(verdict.until) + 1 if verdict.until else math.inf
    first = since if is_first and 0 < part.first_time - since < _MAX_LAG_S else part.first_time
    last = min(part.last_time, until) if part.last_time - until < _MAX_LAG_S else part.last_time
    return (first, last) if first <= last else None


@dataclass(frozen=True)
class Track:
    """Holds one figure over time, such as a disk's latency, as points on the axis."""

    label: str
    unit: str
    points: list[list[tuple[float, float]]]
    """Runs of (place, value). A run ends at an unknown value or a break."""
    top: float | None = None
    """The value at full height, where several tracks share a scale."""

    @property
    def values(self) -> list[float]:
        return [value for run in self.points for _, value in run]

    @property
    def full(self) -> float:
        """Returns the value that is drawn at full height."""
        return self.top or (1.0 if self.unit == "%" else max(self.values) or 1.0)

    def text(self, value: float) -> str:
        if self.unit in (MS_A_STEP, MS_A_REQUEST):
            return step_time(value / 1000)
        return percent(value) if self.unit == "%" else f"{figure(value)} {self.unit}".strip()


@dataclass(frozen=True)
class _Stretch:
    """Maps the times of one unbroken run of digests to places on the axis."""

    digests: Sequence[SlimDigest]
    left: float
    per_s: float

    def x(self, moment: float) -> float:
        first, last = self.digests[0].first_time, self.digests[-1].last_time
        return self.left + (min(max(moment, first), last) - first) * self.per_s

    def columns(self, only: Collection[SeriesKey]) -> tuple[Mapping[SeriesKey, Mapping[int, list[float]]], set[int]]:
        """Returns the sum and the count of each series' values by column, and the columns that any digest reaches."""
        columns: dict[SeriesKey, dict[int, list[float]]] = defaultdict(lambda: defaultdict(lambda: [0.0, 0]))
        used: set[int] = set()
        for digest in self.digests:
            times = digest.times
            ends = {round(COLUMNS * self.x(moment)) for moment in (min(times), max(times))} if times else set()
            is_in_one_column = len(ends) == 1  # as most are, in a long period
            places = [*ends] * len(times) if is_in_one_column else [round(COLUMNS * self.x(one)) for one in times]
            used.update(places)
            for series in digest.series:
                key, values = (series.name, series.subject), series.values
                if only and key not in only:
                    continue
                if is_in_one_column and values and None not in values:
                    cell = columns[key][places[0]]
                    cell[0] += sum(filter(None, values))
                    cell[1] += len(values)
                    continue
                for place, value in zip(places, values, strict=False):
                    if value is not None:
                        cell = columns[key][place]
                        cell[0] += value
                        cell[1] += 1
        return columns, used


class Timeline:
    """Places a bar for each cause, a track for each figure, and the breaks and time labels on the axis."""

    def __init__(
        self,
        stretches: Sequence[Sequence[SlimDigest]],
        verdicts: Sequence[Verdict],
        jobs: Sequence[JobSignal],
    ) -> None:
        lengths = [max(1.0, one[-1].last_time - one[0].first_time) for one in stretches]
        gap = min(BREAK_WIDTH, 0.2 / len(stretches))
        per_s, left = (1 - gap * (len(stretches) - 1)) / sum(lengths), 0.0
        self._stretches: list[_Stretch] = []
        for digests, length_s in zip(stretches, lengths, strict=True):
            self._stretches.append(_Stretch(digests, left, per_s))
            left += length_s * per_s + gap
        self.breaks: list[Span] = [(one.left - gap, one.left) for one in self._stretches[1:]]
        self.zone = " and ".join(dict.fromkeys(zone_name(one[end].first_time) for one in stretches for end in (0, -1)))
        self._verdicts, self._jobs = verdicts, jobs

    @cached_property
    def tracks(self) -> list[Track]:
        return list(self._tracks(self._verdicts, self._jobs))

    @cached_property
    def _held(self) -> dict[str, list[Span]]:
        """Returns where each of its verdicts held, by the verdict's id."""
        verdicts = {verdict.id: verdict for verdict in self._verdicts if verdict.kind != "note"}
        held: defaultdict[str, list[Span]] = defaultdict(list)
        for stretch in self._stretches:
            for part in (part for digest in stretch.digests for part in digest.spells if part.id in verdicts):
                if times := held_times(verdicts[part.id], part, is_first=part.id not in held):
                    held[part.id].append((stretch.x(times[0]), stretch.x(times[1])))
        return dict(held)

    def spans(self, verdicts: Iterable[Verdict]) -> list[Span]:
        """Returns where any of these verdicts held. Spans that only a tick or a column parts are joined."""
        reach = max(1 / COLUMNS, (LONGEST_TICK_S + 1) * self._stretches[0].per_s)
        spans: list[Span] = []
        for start, end in sorted(span for verdict in verdicts for span in self._held.get(verdict.id, ())):
            if spans and start - spans[-1][1] <= reach:
                start, earlier_end = spans.pop()
                end = max(end, earlier_end)
            spans.append((start, end))
        return spans

    def bars(self, cards: Iterable[Card]) -> list[tuple[Card, list[Span]]]:
        """Returns the cards whose causes held on this axis, each with where. A crash is a moment."""
        bars = []
        for card in cards:
            if card.event == "crash":
                spans = [(start, start) for one in card.cause.verdicts for start, _ in self.spans([one])[:1]]
            else:
                spans = self.spans(card.cause.all_verdicts)
            if spans:
                bars.append((card, spans))
        return bars

    def points(self, only: Collection[SeriesKey] = ()) -> dict[SeriesKey, list[list[tuple[float, float]]]]:
        """Returns each series, or `only` these, as runs of points. The values that fall in one column are averaged."""
        tracks: defaultdict[SeriesKey, list[list[tuple[float, float]]]] = defaultdict(list)
        for stretch in self._stretches:
            columns, used = stretch.columns(only)
            order = {place: index for index, place in enumerate(sorted(used))}
            for key, values in columns.items():
                previous = None
                for place in sorted(values):
                    mean = values[place][0] / values[place][1]
                    # Some sources are read on every second tick, and a step's or request's time only as it ends.
                    reach = 2 * mean / 1000 * stretch.per_s * COLUMNS if key[0] in _KNOWN_AT_THE_END else 0
                    if previous is None or (order[place] - order[previous] > 2 and place - previous > reach):
                        tracks[key].append([])
                    tracks[key][-1].append((place / COLUMNS, mean))
                    previous = place
        return tracks

    def _tracks(self, verdicts: Sequence[Verdict], jobs: Sequence[JobSignal]) -> Iterator[Track]:
        """Yields the tracks worth drawing: for each figure, the subjects that verdicts mention, then the busiest."""
        first = sorted(jobs, key=lambda job: not (verdicts and job.id == verdicts[0].job))[:MAX_SUBJECTS]
        points, named = self.points(), {job.id: job_title(job) if jobs[1:] else "the job:" for job in first}
        mentioned = " ".join(f"{v.subject} {v.summary}" for v in verdicts[:MAX_VERDICTS] if v.kind != "note").split()
        traffic = {subject: Track("", "", runs) for (name, subject), runs in points.items() if name == "disk_mb_per_s"}
        for name, (label, unit, min_peak) in _FIGURES.items():
            tracks = {
                subject: Track(f"{named.get(subject, subject)} {label}".strip(), unit, runs)
                for (figure_name, subject), runs in points.items()
                if figure_name == name and (subject in named or name not in _OF_JOBS)
            }
            ranked = sorted(
                (subject not in mentioned, -sum(traffic.get(subject, track).values), subject)
                for subject, track in tracks.items()
                if subject in mentioned
                or max(traffic.get(subject, track).values) >= (0.05 if subject in traffic else min_peak)
            )
            yield from (tracks[subject] for _, _, subject in ranked[:MAX_SUBJECTS])

    def labels(self) -> Iterator[tuple[float, str]]:
        """Yields the place and the text of round local times that do not overlap."""
        step_s = next((step for step in _STEPS_S if step * self._stretches[0].per_s >= LABEL_WIDTH), 0)
        step_s = step_s or 86400 * math.ceil(LABEL_WIDTH / self._stretches[0].per_s / 86400)
        days = {local_time(one.digests[end].first_time, "%F") for one in self._stretches for end in (0, -1)}
        form, last_x = ("%m-%d " if len(days) > 1 else "") + ("%H:%M:%S" if step_s < 60 else "%H:%M"), -1.0
        for stretch in self._stretches:
            first, last = stretch.digests[0].first_time, stretch.digests[-1].last_time
            offset = datetime.fromtimestamp(first).astimezone().utcoffset()
            start = int(first) - (int(first) + int(offset.total_seconds() if offset else 0)) % step_s + step_s
            for moment in range(start, int(last) + 1, step_s) or [int(first)]:
                if last_x + 0.95 * LABEL_WIDTH <= (x := stretch.x(moment)) < 1 - LABEL_WIDTH / 2:
                    last_x = x
                    yield x, local_time(moment, form)
