"""Joins the answers on jobs with that on their nodes, so that one failure is one verdict with its first cause."""

import re
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from stallwatch.analyzers.cluster.story import NodeFault, Story, short_name
from stallwatch.cli.offline import collected
from stallwatch.probes.files.intake.walk import FilePart
from stallwatch.samples.devices import KernelLog
from stallwatch.samples.ranks import RankStates
from stallwatch.schema.verdicts import Answer, Unchecked, Verdict


def _hosts_in_path(source: str, hosts: Collection[str]) -> frozenset[str]:
    """Returns the host that a file or its folder is named after. Of `gpu1` and `gpu1-2`, the longer name counts."""
    words = re.split(r"[^a-z\d]+", "/".join(source.rpartition(":")[0].lower().split("/")[-3:]))
    runs = {"-".join(words[start:end]) for start in range(len(words)) for end in range(start + 1, start + 7)}
    named = [host for host in hosts if re.sub(r"[^a-z\d]+", "-", host) in runs]
    return frozenset([max(named, key=len)] if named else ())


def _faults(verdicts: Sequence[Verdict], parts: Sequence[FilePart], hosts: Collection[str]) -> list[NodeFault]:
    """Returns the nodes' stalls and risks with their times. `hosts` are those that the jobs' files name."""
    readings = [reading for part in parts for _, reading in part.readings]
    moments = {source: its for reading in readings for source, its in reading.moments.items()}
    logs = (sample for reading in readings for sample in reading.samples if isinstance(sample, KernelLog))
    pids = {match.source: match.values.get("pid", "") for log in logs for match in log.matches}
    faults = []
    for verdict in (one for one in verdicts if one.alarming and one.evidence):
        sources = [one.source for one in verdict.evidence]
        pid = next((int(pids[source]) for source in sources if pids.get(source, "").isdecimal()), None)
        its_hosts = frozenset(map(short_name, verdict.hosts)) or _hosts_in_path(sources[0], hosts)
        faults.append(NodeFault(verdict, [one for at in sources for one in moments.get(at, ())], its_hosts, pid))
    return faults


def with_stories(of_nodes: Answer, jobs: Sequence[tuple[RankStates, Answer]], parts: Sequence[FilePart]) -> Answer:
    """Adds the answers on jobs to that on their nodes. A failure that a node's fault explains joins that verdict."""
    hosts = {short_name(host) for job, _ in jobs for host in job.hosts.values()}
    hosts |= {short_name(end.host) for job, _ in jobs for end in job.ends or () if end.host}
    faults = _faults(of_nodes.verdicts, parts, hosts) if jobs else []
    retold: dict[int, Verdict] = {}
    explained: dict[str, str] = {}
    answers = []
    for job, answer in jobs:
        survived = {match.source for match in job.survived} - {end.source for end in job.ends or ()}
        verdicts = []
        for verdict in answer.verdicts:
            if not verdict.alarming or survived & {one.source for one in verdict.evidence[:1]}:
                verdicts.append(verdict)
                continue
            story = Story(job, verdict)
            if cause := story.first_cause(faults):
                retold.setdefault(id(cause[0].verdict), cause[1])  # a later run may die of the same fault
                explained[verdict.case] = cause[1].case
            else:
                verdicts.append(story.with_timeline())
        answers.append(replace(answer, verdicts=tuple(verdicts)))
    of_nodes = replace(of_nodes, verdicts=tuple(retold.get(id(one), one) for one in of_nodes.verdicts))
    return _with_symptoms(collected.with_jobs(of_nodes, answers), explained)


def _with_symptoms(answer: Answer, explained: dict[str, str]) -> Answer:
    """Lists the cases that are explained, and those that these explained, as symptoms of the first cause."""
    raised = {verdict.case for verdict in answer.verdicts}
    causes = {case: cause for case, cause in explained.items() if case not in raised}
    causes |= {one.case: causes[one.explained_by] for one in answer.unchecked if one.explained_by in causes}
    symptoms = (Unchecked(case, f"seen only as a symptom of {cause}", None, cause) for case, cause in causes.items())
    return replace(
        answer,
        ruled_out=tuple(case for case in answer.ruled_out if case not in causes),
        unchecked=(*(one for one in answer.unchecked if one.case not in causes), *symptoms),
    )
