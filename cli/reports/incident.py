"""Works out what a report on one node says, for both the HTML and the Markdown page."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property

from stallwatch.analyzers.history.attribution import blamed_by
from stallwatch.analyzers.history.summary import spans_of
from stallwatch.cli.flames.svg import Graph, graph_of
from stallwatch.cli.offline.collected import TREE
from stallwatch.cli.render import cost_text, headline, is_of_files, is_timeless, period_lines, remarks
from stallwatch.cli.reports.requests import RequestSection, request_section
from stallwatch.cli.reports.steps import StepSection, step_section
from stallwatch.cli.reports.timeline import Timeline
from stallwatch.cli.step_text import cause_text, what_rows
from stallwatch.daemon.history.excerpt import Excerpt
from stallwatch.schema.history import VerdictSpan
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.verdicts import Verdict, unix_time, without_share
from stallwatch.text import count, duration, figure, percent, some_of, step_time
from stallwatch.util.profiles import NO_WAITS, Folded
from stallwatch.util.request_text import idle_text, replica_advice
from stallwatch.util.times import span_text, time_text

MAX_JOBS = 16


@dataclass(frozen=True)
class FlameSection:
    """Holds one flame graph of a report, or the reason why there is none."""

    title: str
    folded: Folded
    graph: Graph | None
    why_none: str


class Incident:
    """Provides the contents of a report on one node: its title, totals, verdicts, jobs, steps, timeline and flames."""

    def __init__(self, excerpt: Excerpt) -> None:
        self.excerpt, self.answer = excerpt, excerpt.answer
        self.spans = spans_of(excerpt.digests)
        self.verdicts = sorted(self.answer.verdicts, key=self._sort_key)
        jobs = (job for job in self.answer.signals.jobs or () if job.ledger or job.steps or job.is_server)
        self.all_jobs = sorted(jobs, key=lambda job: (-job.lost_s, -job.gpus * job.watched_s, -job.watched_s))
        self.jobs = self.all_jobs[:MAX_JOBS]

    def _sort_key(self, verdict: Verdict) -> tuple[object, ...]:
        """Orders verdicts by severity, then by their cost in the period. Being still open makes none rank higher."""
        span = self.spans.get(verdict.id)
        lost = (-span.lost_gpu_s, -span.lost_s) if span else (0.0, 0.0)
        return not verdict.alarming, not verdict.drain, ("stall", "risk", "note").index(verdict.kind), lost

    @property
    def alarms(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.alarming]

    @property
    def title(self) -> str:
        """Returns the report's first sentence: the summary of the worst verdict, or that there is none."""
        if not self.alarms:
            return headline(self.answer)
        first = self.alarms[0]
        cause = cause_text(first) if self._share_of_period(first) is None else without_share(cause_text(first))
        return f"{cause.removesuffix('.')}."

    def _share_of_period(self, verdict: Verdict) -> float | None:
        """Returns what a stall that reaches beyond the period cost within it. The lead gives this share alone."""
        span, job = self._partial_span(verdict), next((job for job in self.all_jobs if job.id == verdict.job), None)
        return min(1.0, span.lost_s / job.watched_s) if span and job and job.watched_s else None

    @property
    def lead(self) -> str:
        """Returns the sentences that follow the title."""
        if not self.alarms:
            unjudged = len(self.answer.unjudged)
            unchecked = f"{count(unjudged, 'case')} could not be checked. " if unjudged else ""
            return (unchecked + (f"Collect next: {self.answer.collect}." if self.answer.collect else "")).strip()
        first, others = self.alarms[0], len(self.alarms) - 1
        when = "" if is_of_files(self.answer) and is_timeless(first) else f", {remarks(first)[0]}"
        more = f" There {'is one more stall or risk' if others == 1 else f'are {others} more stalls or risks'}."
        share = self._share_of_period(first)
        part = "" if share is None else f" In this period it cost {percent(share)} of the job's time."
        steps = f"{sentence} " if (sentence := dict(what_rows(first)).get("steps") or replica_advice(first)) else ""
        return f"{steps}The case is {first.case}{when}.{part}{more if others else ''}"

    @property
    def when(self) -> list[str]:
        """Returns the lines that say which time the report covers. Loose files have none."""
        if self.answer.period:
            return list(period_lines(self.answer.period))
        return [] if is_of_files(self.answer) else [time_text(unix_time(self.answer.time))]

    def _partial_span(self, verdict: Verdict) -> VerdictSpan | None:
        """Returns the part within the period of a stall that reaches beyond it, and None for any other verdict."""
        span, lost = self.spans.get(verdict.id), verdict.lost
        return span if span and lost and lost.seconds - span.lost_s >= max(1.0, 0.02 * lost.seconds) else None

    @property
    def subject(self) -> str:
        """Returns what the report is on: the host, or the names of loose files, which do not name their node."""
        names = [entry.path for entry in self.answer.inputs]
        has_node = not names or any(entry.kind in ("recording", TREE) for entry in self.answer.inputs)
        return self.answer.host if has_node else some_of(dict.fromkeys(map(os.path.basename, names)), 3)

    def remarks(self, verdict: Verdict) -> str:
        notes = remarks(verdict, cited=is_of_files(self.answer), with_id=bool(self.answer.period))
        if span := self._partial_span(verdict):
            notes.insert(2, f"{figure(span.lost_s)} s of that in this period")
        return ", ".join(notes)

    def totals(self) -> Iterator[tuple[str, str]]:
        """Yields the few figures for the top of the page, each with its label."""
        listed = {job.id for job in self.all_jobs}
        jobs = [job for job in self.all_jobs if listed.isdisjoint(job.overlaps)]  # the same processes count once
        hours = [job.lost_gpu_hours for job in jobs if job.lost_gpu_hours is not None]
        if jobs:
            yield duration(sum(job.lost_s for job in jobs)), "lost by the job" if len(jobs) == 1 else "lost by all jobs"
        if len(jobs) == 1 and jobs[0].steps and jobs[0].steps.median_s:
            yield step_time(jobs[0].steps.median_s), "median step"
        if len(jobs) == 1 and jobs[0].goodput is not None:
            yield percent(jobs[0].goodput), "goodput"
        served = [job.requests for job in jobs if job.requests and job.requests.count]
        if len(served) == 1:
            yield f"{served[0].count:,}", "requests"
            times = {"median latency": served[0].p50_s, "p99 latency": served[0].p99_s}
            yield from ((step_time(seconds), label) for label, seconds in times.items() if seconds)
        if hours:
            yield figure(sum(hours)), "GPU-hours lost"
            yield figure(sum(job.productive_gpu_hours or 0 for job in jobs)), "GPU-hours productive"
        elif jobs:
            yield "none", "GPU-hours held"
        if money := [job.lost_money for job in jobs if job.lost_money is not None]:
            yield f"{sum(money):,.2f}", f"{next(job.currency for job in jobs if job.lost_money is not None)} lost"
        yield str(len(self.alarms)), "stall or risk" if len(self.alarms) == 1 else "stalls or risks"
        yield str(len(self.answer.ruled_out)), "ruled out"
        yield str(len(self.answer.unjudged)), "unchecked"

    @staticmethod
    def job_line(job: JobSignal) -> str:
        ranks = [count(len(job.ranks), "rank")] if len(job.ranks) > 1 else []
        gpus = [count(job.gpus, "GPU")] if job.gpus else []
        lost = f"{duration(job.lost_s)} lost{cost_text(job.lost_gpu_hours, job.lost_money, job.currency)}"
        return ", ".join(
            [
                *ranks,
                *gpus,
                f"watched for {duration(job.watched_s)}{idle_text(job)}",
                lost if job.lost_s else "no stall",
            ]
        )

    @cached_property
    def timeline(self) -> Timeline | None:
        return Timeline(self.excerpt.stretches, self.verdicts, self.all_jobs) if self.excerpt.stretches else None

    @cached_property
    def steps(self) -> list[StepSection]:
        return [step_section(job, job.steps, self.excerpt.stretches, self.verdicts) for job in self.jobs if job.steps]

    @cached_property
    def requests(self) -> list[RequestSection]:
        return [request_section(job, self.excerpt.stretches, self.verdicts) for job in self.jobs if job.is_server]

    def period_text(self, verdict: Verdict) -> str:
        since = unix_time(verdict.since)
        return span_text(since, unix_time(verdict.until)) if verdict.until else f"since {time_text(since)}, still open"

    def flames(self) -> list[FlameSection]:
        answer, excerpt = self.answer, self.excerpt
        if not answer.period:
            return [self._flame("On a CPU", excerpt.on_cpu, "", off_cpu=False)] if excerpt.on_cpu else []
        no_waits = NO_WAITS if excerpt.off_cpu is None else "no thread of a job was blocked"
        return [
            self._flame("On a CPU", excerpt.on_cpu, answer.signals.missing.get("kernel", "nothing ran"), off_cpu=False),
            self._flame("Off the CPU: where the jobs waited", excerpt.off_cpu, no_waits, off_cpu=True),
        ]

    def _flame(self, title: str, folded: Folded | None, why_none: str, *, off_cpu: bool) -> FlameSection:
        if not folded:
            return FlameSection(title, {}, None, why_none)
        distinct = {(v.case, v.subject, v.culprit, v.kind): v for v in self.verdicts}.values()

        @cache
        def case_of(name: str, is_process: bool) -> str | None:
            return blamed_by(distinct, name, is_process=is_process, off_cpu=off_cpu)

        graph = graph_of(folded, self.excerpt.unit, off_cpu=off_cpu)
        graph = replace(graph, blame=lambda node: case_of(node.name, node.depth == 1) if node.depth else None)
        cases = sorted({case for node in graph.nodes() if (case := graph.blame(node))})
        notes = f" Dark red frames are those of {', '.join(cases)}." if cases else ""
        return FlameSection(title, folded, replace(graph, caption=graph.caption + notes), why_none)
