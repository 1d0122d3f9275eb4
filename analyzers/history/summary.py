"""Builds one answer from the digests of a period."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import concerns, explained_cases
from stallwatch.analyzers.engine.neighbours import without_neighbours
from stallwatch.analyzers.engine.repeats import without_repeats
from stallwatch.analyzers.history.job_sums import JobSum
from stallwatch.analyzers.history.slim import SlimDigest
from stallwatch.config import PriceConfig
from stallwatch.schema.history import Digest, VerdictSpan
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.verdicts import Answer, Unchecked, Verdict, worst_first
from stallwatch.util.profiles import pids_of


def spans_of(digests: Iterable[SlimDigest]) -> dict[str, VerdictSpan]:
    """Merges the spans of all the digests into one for each verdict, by its id."""
    spans: dict[str, VerdictSpan] = {}
    for one in (span for digest in digests for span in digest.spells):
        if earlier := spans.get(one.id):
            lost_s, lost_gpu_s = earlier.lost_s + one.lost_s, earlier.lost_gpu_s + one.lost_gpu_s
            one = replace(one, first_time=earlier.first_time, lost_s=lost_s, lost_gpu_s=lost_gpu_s)
        spans[one.id] = one
    return spans


class PeriodSum:
    """Sums the digests of a period, oldest first, and keeps none of them."""

    def __init__(self) -> None:
        self._last = Answer(host="", time="")
        self._jobs: dict[str, JobSum] | None = None
        self._results: dict[str, Unchecked | bool] = {}
        """By case, why it is unchecked, or else whether it applies."""
        self._coverage: dict[str, int] = {}
        self._symptoms: dict[tuple[str, str], None] = {}
        self._configuration: dict[str, str] = {}

    def add(self, digest: Digest) -> None:
        self._last = answer = digest.answer
        self._configuration.update(answer.configuration)
        self._add_results(answer, digest.sight)
        if answer.signals.jobs is not None:
            self._jobs = self._jobs or {}
            for job in answer.signals.jobs:
                if job.id not in self._jobs:
                    self._jobs[job.id] = JobSum(job)
                self._jobs[job.id].add(job)

    def _add_results(self, answer: Answer, sight: Mapping[str, int]) -> None:
        """Updates how each case ends, by the rule of `AnswerBuilder`."""
        results, coverage = self._results, self._coverage
        said: dict[str, Unchecked | bool] = dict.fromkeys((*answer.ruled_out, *(v.case for v in answer.verdicts)), True)
        said |= dict.fromkeys(answer.not_applicable, False) | {entry.case: entry for entry in answer.unjudged}
        for entry in answer.explained:
            said[entry.case] = True
            self._symptoms.pop(symptom := (entry.case, entry.explained_by or ""), None)
            self._symptoms[symptom] = None
        for case, result in said.items():
            if case in sight:
                coverage[case] = balance = coverage.get(case, 0) + sight[case]
                if balance >= 0 or isinstance(result, Unchecked) or case not in results:
                    results[case] = result
            elif case not in coverage:
                results[case] = result

    def _job_signals(
        self, spans: Iterable[VerdictSpan], wanted: Collection[str], price: PriceConfig
    ) -> tuple[JobSignal, ...] | None:
        if self._jobs is None:
            return None
        by_job: defaultdict[str | None, list[VerdictSpan]] = defaultdict(list)
        for span in spans:
            by_job[span.job].append(span)
        return tuple(
            job.signal(by_job[name], price) for name, job in self._jobs.items() if not wanted or name in wanted
        )

    def answer(
        self, verdicts: Iterable[Verdict], spans: Iterable[VerdictSpan], jobs: Collection[str], price: PriceConfig
    ) -> Answer:
        """Returns the answer on the period, for these `jobs` or else for all. Each span must name its job.

        The jobs' figures cover all of the period. The other signals and the configuration are those of its end.
        """
        listed = worst_first(without_repeats([verdict for verdict in verdicts if concerns(verdict, jobs)], jobs))
        raised = {verdict.case for verdict in listed}
        explained = explained_cases(self._symptoms, raised)
        results = {case: result for case, result in (self._results | explained).items() if case not in raised}
        answer = replace(
            self._last,
            verdicts=listed,
            ruled_out=tuple(case for case, result in results.items() if result is True),
            not_applicable=tuple(case for case, result in results.items() if result is False),
            unchecked=tuple(result for result in results.values() if isinstance(result, Unchecked)),
            signals=replace(self._last.signals, jobs=self._job_signals(spans, jobs, price)),
            configuration=self._configuration,
        )
        return without_neighbours(answer, jobs)


def matching_jobs(members: Mapping[str, Collection[int]], wanted: str) -> list[str]:
    """Returns the jobs that `wanted` names.

    It may be a job's id, the part of that after the colon, its cgroup's folder, or else one of its processes.
    """
    kind, _, rest = wanted.partition(":")
    if named := [job for job in members if wanted in (job, job.partition(":")[2])]:
        return named
    if kind == "cgroup":
        folder = "/" + rest.strip("/")
        return sorted((j for j in members if j.startswith("cgroup:") and folder.endswith(j[7:])), key=len)[-1:]
    return [job for job, pids in members.items() if kind == "pid" and rest.isdecimal() and int(rest) in pids]


def pids_wanted(members: Mapping[str, Collection[int]], wanted: Collection[str]) -> set[int] | None:
    """Returns the processes of the wanted jobs, or None for all. `pid:N` picks one process, unless it is a job."""
    if not wanted:
        return None
    named = [job for one in wanted for job in matching_jobs(members, one) if job == one or one[:4] != "pid:"]
    return {pid for job in named for pid in members[job]} | pids_of(wanted)
