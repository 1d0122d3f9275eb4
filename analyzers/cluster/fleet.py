"""Sums many nodes' answers up: equal findings, odd nodes, and a job's straggler."""

from collections.abc import Sequence

from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import concerns
from stallwatch.analyzers.cluster.failures import Failure, judge_failure
from stallwatch.analyzers.cluster.groups import equal_findings
from stallwatch.analyzers.cluster.node_answers import NodeAnswers
from stallwatch.analyzers.cluster.peers import hardware_of, kinds_of_hardware, odd_nodes
from stallwatch.analyzers.cluster.replicas import is_replica, services_of
from stallwatch.analyzers.cluster.stragglers import compared_part, find_job, job_row, judge_job
from stallwatch.errors import StallwatchError
from stallwatch.schema.fleets import Fleet, FleetJob, JobNode, Nodes, Service, named, remarks_of
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.verdicts import Answer, Verdict, iso_time
from stallwatch.text import count, some_of


def _verdicts_on(answer: Answer, job: JobSignal | None) -> list[Verdict]:
    """Returns the verdicts that concern the node, or this job and its replicas."""
    own = [one.id for one in answer.signals.jobs or () if is_replica(one, job)] if job else []
    return [verdict for verdict in answer.verdicts if concerns(verdict, own)]


def _on_its_nodes(gathered: NodeAnswers, wanted: str) -> tuple[dict[str, JobSignal], dict[str, JobNode]]:
    """Returns the job on each node that runs it, and its figures there."""
    jobs, rows = {}, {}
    for node, answer in gathered.answers.items():
        if job := find_job(answer, wanted):
            jobs[node], rows[node] = compared_part(job), job_row(node, answer, job)
    if not jobs:
        known = sorted({job.id for answer in gathered.briefs.values() for job in answer.signals.jobs or ()})
        raise StallwatchError(f"no node has job {wanted}" + (f"; they have {some_of(known, 8)}" if known else ""))
    return jobs, rows


def _as_replicas(wanted: str, services: Sequence[Service], unseen: int) -> FleetJob:
    """Describes a job whose nodes are servers. They do not wait for each other, so none is a straggler."""
    summary = f"Job {wanted} is a server, " + (
        "so its replicas are compared by their latency" if services else "and its requests are unknown"
    )
    settled = any(one.replicas[0].slow for one in services) or (not unseen and any(one.compared for one in services))
    return FleetJob(id=wanted, summary=summary, straggler=None, straggler_nodes=(), settled=settled, nodes=())


def survey(gathered: NodeAnswers, wanted: str | None = None) -> Fleet:
    """Builds the result of `fleet`. With a `wanted` job, it covers that job's nodes and looks for its straggler."""
    doubts, (jobs, rows) = gathered.doubts(), _on_its_nodes(gathered, wanted) if wanted else ({}, {})
    if wanted:
        doubts |= {node: "its jobs are unknown" for node, one in gathered.briefs.items() if one.signals.jobs is None}
    answers = {node: answer for node, answer in gathered.briefs.items() if node in jobs or not wanted}
    trusted = {node: answer for node, answer in answers.items() if node not in doubts}
    silent = {node for node, _ in gathered.unanswered}
    is_service = 2 * sum(job.is_server and not job.steps for job in jobs.values()) > len(jobs)
    failure = judge_failure(wanted, gathered, jobs, silent) if wanted and not is_service else Failure()
    kinds = kinds_of_hardware(trusted)
    verdicts = {node: _verdicts_on(answer, jobs.get(node)) for node, answer in answers.items()}
    groups = [one for one in equal_findings(verdicts) if one.case not in failure.overrules]
    odd = tuple(odd_nodes(trusted, gathered.figures, kinds, of_one_job=bool(wanted)))
    unanswered = [*gathered.unanswered, *doubts.items()]
    on_time = {node: job for node, job in jobs.items() if node in trusted} or jobs
    services = services_of(trusted, kinds, jobs)
    job = judge_job(wanted, answers, on_time, rows, len(unanswered)) if wanted and not is_service else None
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
