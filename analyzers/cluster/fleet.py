"""Sums many nodes' answers up: equal findings, odd nodes, and a job's straggler."""

from collections.abc import Iterator, Mapping

from stallwatch.analyzers.answer.builder import concerns
from stallwatch.analyzers.cluster.node_answers import NodeAnswers
from stallwatch.analyzers.cluster.peers import hardware_of, kinds_of_hardware, odd_nodes
from stallwatch.analyzers.cluster.stragglers import find_job, judge_job
from stallwatch.analyzers.history.comparison import without_particulars
from stallwatch.errors import StallwatchError
from stallwatch.schema.fleets import Fleet, Group, Nodes, named, remarks_of
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.verdicts import Answer, Verdict, iso_time, worst_first
from stallwatch.text import count, some_of


def _share(verdict: Verdict) -> float:
    return verdict.lost.share if verdict.lost else 0.0


def _groups(answers: Mapping[str, Answer], jobs: Mapping[str, JobSignal]) -> Iterator[Group]:
    """Stalls of a case are one finding. Others are, where they read the same without their numbers and names."""
    found: dict[tuple[object, ...], dict[str, Verdict]] = {}
    for node, answer in answers.items():
        for v in reversed(worst_first(answer.verdicts)):
            if not jobs or concerns(v, [jobs[node].id]):
                words = "" if v.lost or v.job else without_particulars(v.summary)
                found.setdefault((v.case, v.kind, v.state, v.drain, v.alarming, words), {})[node] = v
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


def _weight(group: Group) -> tuple[object, ...]:
    v = group.verdict
    return (
        not v.alarming,
        not v.drain,
        ("stall", "risk", "note").index(v.kind),
        -len(group.nodes) * _share(v),
        -len(group.nodes),
    )


def survey(roll: NodeAnswers, wanted: str | None = None) -> Fleet:
    doubts, jobs = roll.doubts(), _jobs(roll.answers, wanted) if wanted else {}
    if wanted:
        doubts |= {node: "its jobs are unknown" for node, one in roll.answers.items() if one.signals.jobs is None}
    answers = {node: answer for node, answer in roll.answers.items() if node in jobs or not wanted}
    sound = {node: answer for node, answer in answers.items() if node not in doubts}
    kinds, groups = kinds_of_hardware(sound), sorted(_groups(answers, jobs), key=_weight)
    odd = tuple(odd_nodes(sound, kinds, of_one_job=bool(wanted)))
    unanswered = [*roll.unanswered, *doubts.items()]
    on_time = {node: job for node, job in jobs.items() if node in sound} or jobs
    job = judge_job(wanted, answers, on_time, len(unanswered)) if wanted else None
    alarmed = {node for group in groups if group.verdict.alarming for node in group.nodes}
    standing_out = {node for one in odd for node in one.nodes}
    slow = set(job.straggler_nodes if job else ())
    healthy = sound.keys() - alarmed - standing_out - slow
    counts = {
        "healthy": healthy,
        "with a stall or risk": alarmed | slow,
        "standing out": standing_out,
        "unknown": {node for node, _ in unanswered},
    }
    told = ", ".join(f"{len(nodes)} {label}" for label, nodes in counts.items() if nodes or label == "healthy")
    remarks = [*roll.remarks, *roll.other_versions()]
    remarks += [
        (node, f"it does not run job {wanted}") for node in roll.answers.keys() - answers.keys() - doubts.keys()
    ]
    for nodes in sorted(kinds, key=len)[:-1]:
        remarks += [(node, f"another model, {hardware_of(sound[nodes[0]])}, compared among itself") for node in nodes]
    return Fleet(
        summary=f"{count(len(answers.keys() | counts['unknown']), 'node')}: {told}",
        time=iso_time(roll.time) if roll.time else None,
        answered=len(roll.answers),
        healthy=Nodes(**named(healthy)),
        groups=tuple(groups),
        odd=odd,
        unanswered=remarks_of(unanswered),
        remarks=remarks_of(remarks),
        job=job,
    )
