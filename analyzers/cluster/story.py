"""Ties a job's failure to the fault of a node that caused it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from stallwatch.analyzers.cluster.timeline import job_events
from stallwatch.analyzers.findings.rank_ends import ECHOES, ends_by_rank, first_failure
from stallwatch.analyzers.findings.rank_words import name_ranks
from stallwatch.analyzers.registry import CASES
from stallwatch.samples.ranks import RankStates
from stallwatch.schema.verdicts import Event, Verdict
from stallwatch.util.year_times import year_time_text

# A fault is a cause if it came at most so long before the job stopped, or so long after. The launcher's report may be
# a failure's only time, and comes late; and the clocks of two hosts differ.
BEFORE_S, AFTER_S = 300, 60
# A container's clock is often in UTC, and its node's is not. Times that differ by whole hours, give or take so many
# seconds, are taken as one.
MAX_ZONE_HOURS, ZONE_SLACK_S = 14, 30
# PyTorch's longest default, for a timeout whose length is not logged.
USUAL_TIMEOUT_S = 1800
# By what a node's fault breaks, the words of a job's failure that can follow from it.
_SIGNS = {
    "gpu": r"CUDA|HIP|NCCL|(?i:cu(?:blas|dnn))|GPU|SIG(?:ABRT|SEGV|BUS)|^device fault",
    "network": r"NCCL|^fabric",
    "storage": r"OSError|IOError|Errno|SIGBUS|Bus error|failed (?:writing|reading)",
    "memory": r"SIGKILL|signal: Killed|exited unexpectedly|^host memory",
    "process": r"SIG(?:BUS|KILL|SEGV)",
}


@dataclass(frozen=True)
class NodeFault:
    """Holds a verdict on a node, with what places it in time."""

    verdict: Verdict
    moments: Sequence[tuple[int, str]]
    """The time, in seconds into the year, and the source of each of its bouts."""
    hosts: frozenset[str]
    """The short names of its hosts, from its lines or from the name of its file."""
    pid: int | None = None
    """The process that it ended."""


def short_name(host: str) -> str:
    return host.lower() if host.replace(".", "").isdecimal() else host.partition(".")[0].lower()


def _are_hours_apart(one: float, other: float) -> bool:
    hours = round((one - other) / 3600)
    return abs(hours) <= MAX_ZONE_HOURS and abs(one - other - hours * 3600) <= ZONE_SLACK_S


class Story:
    """Tells the story of one run of a job, given the verdict on its failure."""

    def __init__(self, job: RankStates, verdict: Verdict) -> None:
        self._job, self._verdict, self._ends = job, verdict, ends_by_rank(job)
        failure = first_failure(job)
        sources = {one.source for one in verdict.evidence}
        of_verdict = (
            end for end in self._ends if end.source in sources and not (job.is_stuck and end.cause == "timeout")
        )
        self._first = failure.first if failure else next(of_verdict, None)

    def with_timeline(self) -> Verdict:
        """Returns the job's verdict, with a timeline if its events have more than one time."""
        events = job_events(self._job, self._first, self._verdict)
        return (
            replace(self._verdict, timeline=events) if len({one.time for one in events} - {None}) > 1 else self._verdict
        )

    def first_cause(self, faults: Sequence[NodeFault]) -> tuple[NodeFault, Verdict] | None:
        """Returns the earliest fault that explains the failure, and its verdict with the job's story in it."""
        causes = [(fault, moment) for fault in faults if (moment := self._moment_of(fault))]
        if not causes:
            return None
        # Among those of one minute, a lasting fault is the one to act on.
        earliest = min((time for _, (time, _) in causes if time is not None), default=0)
        fault, (time, source) = min(
            causes,
            key=lambda one: ((one[1][0] or earliest) > earliest + AFTER_S, not one[0].verdict.drain, one[1][0] or 0),
        )
        verdict, job = fault.verdict, self._job
        of_job = (host for host in (*self._verdict.hosts, *job.hosts.values()) if short_name(host) in fault.hosts)
        hosts = verdict.hosts or tuple(dict.fromkeys(of_job))[:1]
        summary, file_name = verdict.summary, source.rpartition(":")[0].rpartition("/")[2]
        if hosts and summary.startswith(f"{file_name}: "):  # the job's files tell whose that file is
            summary = hosts[0] + summary.removeprefix(file_name)
        what = summary.removeprefix(f"{hosts[0]}: " if hosts else "")
        first = Event(time=year_time_text(time), host=hosts[0] if hosts else None, what=what, source=source)
        ranks = self._ranks_hit(fault)
        return fault, replace(
            verdict,
            summary=f"{summary}. That {'most likely ' * (not self._is_placed(fault, time))}{self._effect(ranks)}",
            hosts=hosts,
            ranks=ranks,
            evidence=(*verdict.evidence, *self._verdict.evidence[:1]),
            timeline=(first, *job_events(job, self._first, self._verdict)),
        )

    def _is_placed(self, fault: NodeFault, time: int | None) -> bool:
        """Returns whether a time, a host or a process ties the fault to the job, and not only its kind."""
        span = self._span()
        if span and time is not None:
            return span[0] - BEFORE_S <= time <= span[1] + AFTER_S
        return bool(fault.hosts or fault.pid)

    def _effect(self, ranks: Sequence[int]) -> str:
        if self._first is None:
            return f"stopped {name_ranks(ranks)}, and the job hung" if ranks else "made the job hang"
        ended = f"{name_ranks(ranks)}, and with it the job" if ranks else "the job"
        return f"ended {ended}: {self._first.error or self._first.signal or 'it has died'}"

    def _ranks_hit(self, fault: NodeFault) -> tuple[int, ...]:
        """Returns the ranks that the job's files blame, or else the one whose GPU or process the fault is of."""
        job = self._job
        if self._verdict.ranks:
            return self._verdict.ranks
        on_host = [rank for rank, host in job.hosts.items() if short_name(host) in fault.hosts]
        device = fault.verdict.subject.rpartition(".")[0]
        of_device = [rank for rank in on_host if device and job.gpus.get(rank, "").startswith(device)]
        return tuple(
            of_device or [end.rank for end in self._ends if end.rank is not None and end.pid == (fault.pid or -1)]
        )

    def _span(self) -> tuple[float, float] | None:
        """Returns the earliest and the latest time at which the job's trouble can have begun."""
        job = self._job
        if self._first and self._first.time:
            is_after_wait = bool(job.timed_out_at and job.timed_out_at <= self._first.time + AFTER_S)
            if not is_after_wait:
                return self._first.time, self._first.time
        if job.timed_out_at:
            return job.timed_out_at - (job.stuck_s or USUAL_TIMEOUT_S), job.timed_out_at
        times = [end.time for end in self._ends if end.time]
        return (min(times), min(times)) if times else None

    def _can_cause(self, case: str) -> bool:
        first, breaks = self._first, CASES[case].breaks if case in CASES else ()
        if not breaks or (first and first.cause in ("device memory", "rendezvous")):
            return False
        if first is None or first.cause in ("unreachable", *ECHOES):
            return True
        return any(re.search(_SIGNS[broken], f"{first.cause} {first.message or first.signal}") for broken in breaks)

    def _moment_of(self, fault: NodeFault) -> tuple[int | None, str] | None:
        """Returns the time and source of the bout with which a fault caused the failure, or None if it did not."""
        verdict = fault.verdict
        if not self._can_cause(verdict.case):
            return None
        # A path between two ports can fail at either end.
        is_of_path = self._first is not None and self._first.cause == "fabric"
        blamed = set() if is_of_path else set(map(short_name, self._verdict.hosts))
        if blamed and fault.hosts and not blamed & fault.hosts:
            return None
        if (span := self._span()) and fault.moments:
            begin, end = span[0] - BEFORE_S, span[1] + AFTER_S
            is_of_job = not (fault.hosts and self._has_all_hosts()) or any(
                short_name(host) in fault.hosts for host in self._job.hosts.values()
            )
            within = (one for one in sorted(fault.moments) if begin <= one[0] <= end and is_of_job)
            is_sure = verdict.drain and blamed & fault.hosts
            in_other_zone = (one for one in fault.moments if is_sure and _are_hours_apart(one[0], span[0]))
            return next(within, None) or next(in_other_zone, None)
        # With no times, it takes the same process, or a fault that lasts on the very host.
        is_same_process = fault.pid is not None and any(end.pid == fault.pid for end in self._ends)
        is_same_kind = verdict.case == self._verdict.case and (not blamed or not fault.hosts or blamed & fault.hosts)
        # A kernel log that names no host was given as that of the job's node.
        is_of_lost_gpu = not fault.hosts and "gpu" in CASES[verdict.case].breaks and self._looks_like_lost_gpu()
        if is_same_process or (verdict.drain and (blamed & fault.hosts or is_same_kind or is_of_lost_gpu)):
            time, source = max(fault.moments, default=(None, verdict.evidence[0].source if verdict.evidence else ""))
            return time, source
        return None

    def _looks_like_lost_gpu(self) -> bool:
        """Returns whether one rank has stopped with no error, or with one that CUDA gives for a failed device."""
        if self._first is None:
            return len(self._verdict.ranks) == 1
        return bool(self._first.match and self._first.match.signature == "job-gpu-error")

    def _has_all_hosts(self) -> bool:
        return len(self._job.hosts) >= (self._job.world_size or len(self._job.hosts) + 1)
