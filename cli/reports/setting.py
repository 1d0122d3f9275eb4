"""Holds what the cards of one node share: its jobs, the report's period, and what has happened since."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stallwatch.analyzers.queries.jobs import label
from stallwatch.cli.reports.aftermath import Aftermath
from stallwatch.samples import Job
from stallwatch.schema.history import VerdictSpan
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.verdicts import Break, Verdict, unix_time
from stallwatch.text import count
from stallwatch.util.times import time_text

# A verdict that was last seen this near to a break in the history may have gone on unseen.
NEAR_A_BREAK_S = 3.0


@dataclass(frozen=True)
class Setting:
    """Answers a card's questions on what lies around its verdicts."""

    host: str
    aftermath: Aftermath
    jobs: Mapping[str, JobSignal] = field(default_factory=dict)
    spans: Mapping[str, VerdictSpan] = field(default_factory=dict)
    breaks: Sequence[Break] = ()
    of_files: bool = False

    def end_of(self, verdict: Verdict) -> float:
        """Returns the last time at which a verdict is known to have held."""
        return unix_time(verdict.until) if verdict.until else max(self.aftermath.time, unix_time(verdict.since))

    def is_at_a_break(self, moment: float) -> bool:
        """Tells whether the node stopped being watched at that time."""
        unwatched = (one for one in self.breaks if one.kind != "clock step")
        return any(abs(unix_time(one.since) - moment) <= NEAR_A_BREAK_S for one in unwatched)

    def fate_of(self, jobs: Sequence[str], *, is_ongoing: bool) -> str:
        """Returns a sentence on whether these jobs still run. It is empty if that is unknown, or obvious."""
        aftermath = self.aftermath
        if ended := [job for job in jobs if aftermath.has_job_ended(job)]:
            if len(ended) < len(jobs):
                return f"Of these {len(jobs)} jobs, {len(ended)} {'have' if ended[1:] else 'has'} ended."
            if jobs[1:]:
                return "These jobs have ended."
            is_sure = aftermath.is_this_boot or not self._may_be_dropped(jobs[0])
            return "The job has ended." if is_sure else "The job has ended, or is no longer watched."
        if len(jobs) != 1 or aftermath.jobs is None:
            return ""
        if aftermath.is_job_gone(jobs[0]):
            return "The job's processes can no longer be found."
        return "" if is_ongoing else f"The job was running at {time_text(aftermath.time)}."

    def _may_be_dropped(self, job_id: str) -> bool:
        """Tells whether a job was watched only while a client asked for it, or while it was the busiest."""
        job = self.jobs.get(job_id)
        return job is not None and job.origin in ("named", "busiest") and not job_id.startswith(("slurm:", "pod:"))

    def job_label(self, job_id: str) -> str:
        """Names a job as the subject of a sentence, as verdicts do."""
        job = self.jobs.get(job_id)
        names = {name: getattr(job, name) for name in ("user", "part_of", "namespace", "pod")} if job else {}
        return label(Job(id=job_id, name=job.name if job else "", origin="named", **names))

    def job_name(self, job_id: str) -> str:
        """Names a job under a heading that says `job`."""
        return self.job_label(job_id).removeprefix("Job ")

    def job_in_full(self, job_id: str) -> str:
        """Names a job with its program, its user and its size."""
        text = self.job_name(job_id)
        if not (job := self.jobs.get(job_id)):
            return text
        if f"({job.name}" not in text and (program := ", ".join(filter(None, (job.name, job.user)))):
            text += f" ({program})"
        ranks = len({rank.rank for rank in job.ranks if rank.rank is not None} or job.ranks)
        sizes = [*([count(ranks, "rank")] if ranks > 1 else []), *([count(job.gpus, "GPU")] if job.gpus else [])]
        return f"{text}, with {' and '.join(sizes)} on this node" if sizes else text
