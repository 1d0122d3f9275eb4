"""Works out what a report on one node says, for both the HTML and the Markdown page."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from stallwatch.analyzers.history.summary import spans_of
from stallwatch.cli.render import cost_text, headline, is_of_files, job_title, period_lines
from stallwatch.cli.reports.aftermath import Aftermath, read_aftermath
from stallwatch.cli.reports.cards import Card, Row, length_text
from stallwatch.cli.reports.causes import causes_of
from stallwatch.cli.reports.profiles import FlameSection, scaling_note, waits_section
from stallwatch.cli.reports.requests import RequestSection, request_section
from stallwatch.cli.reports.setting import Setting
from stallwatch.cli.reports.steps import StepSection, step_section
from stallwatch.cli.reports.timeline import Timeline
from stallwatch.cli.reports.waits import Waits, read_waits
from stallwatch.daemon.history.excerpt import Excerpt, read_excerpt
from stallwatch.daemon.history.pins import list_pins
from stallwatch.daemon.history.reader import OnProgress, open_history
from stallwatch.daemon.history.storefile import Damaged, explained
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.verdicts import Pin, unix_time
from stallwatch.text import count, duration, figure, percent, some_of, step_time
from stallwatch.util.request_text import idle_text
from stallwatch.util.times import Range, span_text, time_text

MAX_JOBS, MAX_CHARTS, MAX_PINS = 8, 4, 5
OVERVIEW_COLUMNS = ("cause", "job", "lost", "status", "who should act")


class Incident:
    """Provides the contents of a report on one node: its first screen, cards, jobs, charts and profiles."""

    def __init__(self, excerpt: Excerpt, aftermath: Aftermath | None = None, pins: Sequence[Pin] = ()) -> None:
        self.excerpt, self.answer, self._pins = excerpt, excerpt.answer, pins
        self.waits: Waits | None = None
        answer, spans = excerpt.answer, spans_of(excerpt.digests)
        aftermath, of_files = aftermath or Aftermath(unix_time(answer.time)), is_of_files(answer)
        verdicts = [aftermath.settled(one, spans.get(one.id)) for one in answer.verdicts]
        self.causes = causes_of(verdicts, spans, of_files=of_files)
        self.verdicts = [verdict for cause in self.causes for verdict in cause.all_verdicts]
        jobs, breaks = {job.id: job for job in answer.signals.jobs or ()}, answer.period.breaks if answer.period else ()
        setting = Setting(answer.host, aftermath, jobs, spans, breaks, of_files)
        self.cards = [Card(cause, setting) for cause in self.causes]
        self.alarms = [card for card in self.cards if card.lead.alarming]
        first = self.alarms[0].lead.job if self.alarms else None
        self.all_jobs = sorted(
            (job for job in jobs.values() if job.ledger or job.steps or job.is_server),
            key=lambda job: (job.id != first, -job.lost_s, -job.gpus * job.watched_s, -job.watched_s),
        )
        self.jobs = self.all_jobs[:MAX_JOBS]

    @property
    def title(self) -> str:
        """Returns the report's first sentence: what the worst cause did, or that there is none."""
        return self.alarms[0].headline if self.alarms else headline(self.answer)

    @property
    def lead(self) -> str:
        """Returns the sentences that follow the title."""
        if others := self.alarms[1:]:
            ongoing = sum(card.state == "ongoing" for card in others)
            still = f", and {ongoing} of the others {'is' if ongoing == 1 else 'are'} not over" if ongoing else ""
            return f"That is the worst of {count(len(self.alarms), 'cause')} in this report{still}."
        if self.alarms:
            return ""
        unjudged = len(self.answer.unjudged)
        unchecked = f"{count(unjudged, 'possible cause')} could not be checked. " if unjudged else ""
        return (unchecked + (f"Collect next: {self.answer.collect}." if self.answer.collect else "")).strip()

    @property
    def _is_healthy(self) -> bool:
        """Tells whether a node was judged, and has no stall or risk: no silenced one, and no hang in the making."""
        may_hang = any(job.pause and job.pause.may_hang for job in self.all_jobs)
        is_judged = bool(self.answer.ruled_out) and not is_of_files(self.answer)
        return is_judged and not may_hang and all(verdict.kind == "note" for verdict in self.verdicts)

    def facts(self) -> list[Row]:
        """Returns the rows of the first screen."""
        if self.alarms:
            rows = self.alarms[0].facts(in_full=True)
        else:
            jobs = some_of(map(job_title, self.all_jobs), 3)
            rows = [("Jobs" if self.all_jobs[1:] else "Job", jobs)] if jobs else []
            if self._is_healthy:
                rows.append(("Who should act", "Nobody, as far as it could be checked."))
        for pin in self._pins[:MAX_PINS]:
            kept = span_text(unix_time(pin.since), unix_time(pin.until))
            rows.append(
                (
                    "Pinned",
                    f"{pin.reason} ({kept})" if pin.reason else f"{kept}; no reason was given, or it is redacted",
                )
            )
        return rows + [("Pinned", f"and {len(self._pins) - MAX_PINS} more")] * (len(self._pins) > MAX_PINS)

    def ids(self, card: Card) -> list[Row]:
        """Returns the row with a lone verdict's id, which `pin` takes. Several have theirs in a table."""
        return [("Verdict", card.lead.id)] if self.answer.period and len(card.cause.verdicts) == 1 else []

    @property
    def when(self) -> list[str]:
        """Returns the lines that say which time the report covers. Loose files have none."""
        if self.answer.period:
            return list(period_lines(self.answer.period))
        return [] if is_of_files(self.answer) else [time_text(unix_time(self.answer.time))]

    @property
    def subject(self) -> str:
        """Returns what the report is on: the host, or the names of loose files, which do not name their node."""
        if not (names := [entry.path for entry in self.answer.inputs]):
            return self.answer.host
        from stallwatch.cli.offline.collected import TREE  # it imports every probe and reader

        has_node = any(entry.kind in ("recording", TREE) for entry in self.answer.inputs)
        return self.answer.host if has_node else some_of(dict.fromkeys(map(os.path.basename, names)), 3)

    def totals(self) -> Iterator[tuple[str, str]]:
        """Yields the few figures on the whole period, each with its label."""
        listed = {job.id for job in self.all_jobs}
        jobs = [job for job in self.all_jobs if listed.isdisjoint(job.overlaps)]  # the same processes count once
        hours = [job.lost_gpu_hours for job in jobs if job.lost_gpu_hours is not None]
        if jobs:
            lost_s = sum(job.lost_s for job in jobs)
            yield length_text(lost_s) if lost_s else "no time", f"lost by {'the job' if len(jobs) == 1 else 'all jobs'}"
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
        if money := [job.lost_money for job in jobs if job.lost_money is not None]:
            yield f"{sum(money):,.2f}", f"{next(job.currency for job in jobs if job.lost_money is not None)} lost"
        yield str(len(self.answer.ruled_out)), "causes ruled out"
        yield str(len(self.answer.unjudged)), "unchecked"

    @staticmethod
    def job_line(job: JobSignal) -> str:
        ranks = [count(len(job.ranks), "rank")] if len(job.ranks) > 1 else []
        gpus = [count(job.gpus, "GPU")] if job.gpus else []
        lost = f"{length_text(job.lost_s)} lost{cost_text(job.lost_gpu_hours, job.lost_money, job.currency)}"
        watched = f"watched for {duration(job.watched_s)}{idle_text(job)}"
        return ", ".join([*ranks, *gpus, watched, lost if job.lost_s else "no stall"])

    @cached_property
    def timeline(self) -> Timeline | None:
        return Timeline(self.excerpt.stretches, self.verdicts, self.all_jobs) if self.excerpt.stretches else None

    @cached_property
    def steps(self) -> list[StepSection]:
        jobs = [(job, job.steps) for job in self.jobs if job.steps][:MAX_CHARTS]
        return [step_section(job, steps, self.excerpt.stretches, self.verdicts) for job, steps in jobs]

    @cached_property
    def requests(self) -> list[RequestSection]:
        servers = [job for job in self.jobs if job.is_server]
        return [request_section(job, self.excerpt.stretches, self.verdicts) for job in servers]

    @property
    def jobs_with_no_chart(self) -> int:
        """Returns how many jobs have steps that the report leaves out."""
        return sum(bool(job.steps) for job in self.all_jobs) - len(self.steps)

    def flames(self) -> list[FlameSection]:
        answer, excerpt, title = self.answer, self.excerpt, "On a CPU"
        about = (
            "These are all processes of the node, or of the chosen jobs, over the whole period."
            if answer.period
            else ""
        )
        if note := scaling_note({"that period": excerpt.profile_stride}):
            about += f" {note}"
        if excerpt.on_cpu:
            running = [FlameSection(title, about, excerpt.on_cpu, self.verdicts, excerpt.unit)]
        else:
            why = answer.signals.missing.get("kernel", "nothing ran")
            running = [FlameSection(title, f"There is no profile: {why}.")] if answer.period else []
        return [*([waits_section(self.waits, self.verdicts)] if self.waits else []), *running]


def read_incident(
    path: Path,
    within: Range,
    jobs: Collection[str] = (),
    on_progress: OnProgress | None = None,
    boot: str | None = None,
) -> Incident:
    """Returns the report on a range of a store or a recording. `boot` is as for `read_aftermath`."""
    excerpt = read_excerpt(path, within, jobs, profiles=True, waits=False, on_progress=on_progress)
    period, pins = excerpt.answer.period, list[Pin]()
    with open_history(path) as history:
        with suppress(Damaged), explained(path):
            pins = [one for one in list_pins(history.database) if period and _overlaps(one, period.since, period.until)]
        incident = Incident(excerpt, read_aftermath(history, excerpt.answer, boot), pins)
        if incident.all_jobs:
            watched = {job.id for job in incident.all_jobs}
            incident.waits = read_waits(history, history.bounds(within), incident.causes, watched)
    return incident


def _overlaps(pin: Pin, since: str, until: str) -> bool:
    return pin.since <= until and since <= pin.until
