"""Sums many nodes' answers up: equal findings, odd nodes, and a job's straggler."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import concerns
from stallwatch.analyzers.cluster.failures import Failure, judge_failure
from stallwatch.analyzers.cluster.node_answers import NodeAnswers
from stallwatch.analyzers.cluster.peers import hardware_of, kinds_of_hardware, odd_nodes
from stallwatch.analyzers.cluster.replicas import is_replica, services_of
from stallwatch.analyzers.cluster.stragglers import find_job, judge_job
from stallwatch.analyzers.history.comparison import without_node_details
from stallwatch.errors import StallwatchError
from stallwatch.schema.fleets import Fleet, FleetJob, Group, Nodes, Service, named, remarks_of
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.verdicts import Answer, Verdict, iso_time, worst_first
from stallwatch.text import count, some_of


def _share(verdict: Verdict) -> float:
    return verdict.lost.share if verdict.lost else 0.0


def _groups(answers: Mapping[str, Answer], jobs: Mapping[str, JobSignal]) -> Iterator[Group]:
    """Groups the nodes by finding.

    All stalls of a case are one finding. Other verdicts are one where they read the same without their numbers and
    names.
    """
    found: dict[tuple[object, ...], dict[str, Verdict]] = {}
    for node, answer in answers.items():
        own = [one.id for one in answer.signals.jobs or () if is_replica(one, jobs[node])] if jobs else []
        for verdict in reversed(worst_first(answer.verdicts)):
            if concerns(verdict, own):
                words = "" if verdict.lost or verdict.job else without_node_details(verdict.summary)
                key = verdict.case, verdict.kind, verdict.state, verdict.drain, verdict.alarming, words
                found.setdefault(key, {})[node] = verdict
    for verdicts in found.values():
        worst = max(verdicts, key=lambda node: _share(verdicts[node]))
        least = min(map(_share, verdicts.values())) if verdicts[worst].lost else None
        yield Group(
            **named(verdicts), case=verdicts[worst].case, worst=worst, verdict=verdicts[worst], least_share=least
        )


def _jobs(answers: Mapping[str, Answer], wanted: str) -> dict[str, JobSignal]:
    if jobs := {node: job for node, answer in answers.items() if (job := find_job(answer, wanted))}:
        return jobs
    known = sorted({job.id for answer in answers.values() for job in answer.signals.jobs or ()})
    raise StallwatchError(f"no node has job {wanted}" + (f"; they have {some_of(known, 8)}" if known else ""))


def _severity(group: Group) -> tuple[object, ...]:
    """Returns a sort key that puts the most serious group first."""
    verdict, nodes = group.verdict, len(group.nodes)
    kind = ("stall", "risk", "note").index(verdict.kind)
    return not verdict.alarming, not verdict.drain, kind, -nodes * _share(verdict), -nodes


def _as_replicas(wanted: str, services: Sequence[Service], unseen: int) -> FleetJob:
    """Describes a job whose nodes are servers. They do not wait for each other, so none is a straggler."""
    summary = f"Job {wanted} is a server, " + (
        "so its replicas are compared by their latency" if services else "and its requests are unknown"
    )
    settled = any(one.replicas[0].slow for one in services) or (not unseen and any(one.compared for one in services))
    return FleetJob(id=wanted, summary=summary, straggler=None, straggler_nodes=(), settled=settled, nodes=())


def survey(gathered: NodeAnswers, wanted: str | None = None) -> Fleet:
    """Builds the result of `fleet`. With a `wanted` job, it covers that job's nodes and looks for its straggler."""
    doubts, jobs = gathered.doubts(), _jobs(gathered.answers, wanted) if wanted else {}
    if wanted:
        doubts |= {node: "its jobs are unknown" for node, one in gathered.answers.items() if one.signals.jobs is None}
    answers = {node: answer for node, answer in gathered.answers.items() if node in jobs or not wanted}
    trusted = {node: answer for node, answer in answers.items() if node not in doubts}
    silent = {node for node, _ in gathered.unanswered}
    is_service = 2 * sum(job.is_server and not job.steps for job in jobs.values()) > len(jobs)
    failure = judge_failure(wanted, gathered.answers, jobs, silent) if wanted and not is_service else Failure()
    kinds = kinds_of_hardware(trusted)
    groups = sorted((one for one in _groups(answers, jobs) if one.case not in failure.overrules), key=_severity)
    odd = tuple(odd_nodes(trusted, kinds, of_one_job=bool(wanted)))
    unanswered = [*gathered.unanswered, *doubts.items()]
    on_time = {node: job for node, job in jobs.items() if node in trusted} or jobs
    services = services_of(trusted, kinds, jobs)
    job = judge_job(wanted, answers, on_time, len(unanswered)) if wanted and not is_service else None
    job = _as_replicas(wanted, services, len(unanswered)) if wanted and is_service else job
    if job and (failure.verdict or failure.remark):
        summary, settled = failure.verdict.summary if failure.verdict else failure.remark, bool(failure.overrules)
        job = replace(
            job, summary=summary, failure=failure.verdict, settled=settled, straggler=None, straggler_nodes=()
        )
    alarmed = {node for group in groups if group.verdict.alarming for node in group.nodes}
    standing_out = {node for one in odd for node in one.nodes}
    standing_out |= {one.node for service in services for one in service.replicas if one.slow} - alarmed
    slow = set(job.straggler_nodes if job else ()) | (jobs.keys() if failure.verdict else set())
    healthy = trusted.keys() - alarmed - standing_out - slow
    counts = {
        "healthy": healthy,
        "with a stall or risk": alarmed | slow,
        "standing out": standing_out,
        "unknown": {node for node, _ in unanswered},
    }
    totals = ", ".join(f"{len(nodes)} {label}" for label, nodes in counts.items() if nodes or label == "healthy")
    remarks = [*gathered.remarks, *gathered.other_versions()]
    remarks += [
        (node, f"it does not run job {wanted}") for node in gathered.answers.keys() - answers.keys() - doubts.keys()
    ]
    for nodes in sorted(kinds, key=len)[:-1]:
        remarks += [(node, f"another model, {hardware_of(trusted[nodes[0]])}, compared among itself") for node in nodes]
    return Fleet(
        summary=f"{count(len(answers.keys() | counts['unknown']), 'node')}: {totals}",
        time=iso_time(gathered.time) if gathered.time else None,
        answered=len(gathered.answers),
        healthy=Nodes(**named(healthy)),
        groups=tuple(groups),
        odd=odd,
        unanswered=remarks_of(unanswered),
        remarks=remarks_of(remarks),
        job=job,
        services=services,
    )
