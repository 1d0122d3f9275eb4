"""Joins what each node says of one job's hang or crash, and names the rank and its host."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from stallwatch.analyzers.case import fact
from stallwatch.analyzers.cases import collective_hang
from stallwatch.analyzers.cluster.node_answers import NodeAnswers
from stallwatch.analyzers.pauses.blame import Blame, blame, is_hung, stop_text
from stallwatch.analyzers.pauses.crash_findings import FAILED_AT
from stallwatch.analyzers.pauses.hangs import VERIFY, remedy_for
from stallwatch.analyzers.registry import CASES
from stallwatch.schema.fleets import fold
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.stacks import PauseSignal
from stallwatch.schema.verdicts import Answer, Verdict
from stallwatch.text import some_of
from stallwatch.util.ids import id_of
from stallwatch.util.stacks import merge_groups, ranges_text

SOURCE = "the nodes' answers"


class Failure(NamedTuple):
    """Holds a job's hang or crash as all its nodes show it."""

    verdict: Verdict | None = None
    overrules: tuple[str, ...] = ()
    """The cases whose verdicts on single nodes it replaces, or shows to be false."""
    remark: str | None = None


def _failed_at(verdict: Verdict) -> float:
    return next((float(one.value) for one in verdict.evidence if one.name == FAILED_AT), float("inf"))


def _first_crash(wanted: str, answers: Mapping[str, Answer], jobs: Mapping[str, JobSignal]) -> Failure | None:
    """Returns the earliest crash. One by a signal goes before any error within a second, as clocks differ a little."""
    crashes = [
        (node, verdict)
        for node, answer in answers.items()
        for verdict in answer.verdicts
        if verdict.job
        and _failed_at(verdict) < float("inf")
        and verdict.alarming
        and (verdict.job == jobs[node].id if node in jobs else wanted in (verdict.job, verdict.job.partition(":")[2]))
    ]
    if not crashes:
        return None

    def order(row: tuple[str, Verdict]) -> float:
        by_signal = any(one.name == "signal" and one.value != "SIGABRT" for one in row[1].evidence)
        return _failed_at(row[1]) - by_signal

    node, first = min(crashes, key=order)
    if not first.ranks:  # it only gave up on ranks that hang elsewhere
        return None
    later = {other for other, _ in crashes} - {node}
    summary = f"On {node}: {first.summary}" + (f". The ranks on {fold(later)} failed after it" if later else "")
    return Failure(replace(first, hosts=(node,), summary=summary), (first.case, collective_hang.CASE.id))


def _suspects(gathered: NodeAnswers, nodes: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yields each of these nodes that has a fault of its own or an odd port, and what that is."""
    for node in nodes:
        verdicts = gathered.briefs[node].verdicts
        faults = (one for one in verdicts if one.alarming and one.case in CASES and CASES[one.case].of_node)
        yield from ((node, f"{node} has {one.case} on {one.subject}") for one in faults)
    rates, signs = [], []
    ports = ((node, port) for node in nodes for port in gathered.answers[node].signals.rdma or ())
    for node, port in ports:
        rates += [port.sent_bytes_per_s] if port.active and port.sent_bytes_per_s is not None else []
        if risen := [name for name, rise in (port.events or {}).items() if rise]:
            signs.append((node, f"on {node}, {some_of(risen, 2)} rose on {port.name}", False))
        elif port.active and port.sent_bytes_per_s == 0:
            signs.append((node, f"on {node}, {port.name} has stopped sending", True))
    most_send = bool(rates) and median(rates) > 0
    yield from ((node, text) for node, text, is_silence in signs if most_send or not is_silence)


def _explain(
    whole: PauseSignal, host_of: Mapping[int, str], suspects_if_fabric: Iterable[tuple[str, str]], silent: set[str]
) -> tuple[Blame, set[str]]:
    """Returns the blame for a hang with its hosts named, and those hosts."""
    found = blame(whole)
    if found.at_fault:
        hosts = {host_of[id(rank)] for rank in found.at_fault}
        return found._replace(text=f"{found.text} That is on {fold(hosts)}."), hosts
    if found.kind == "missing":
        waits, ranks = found.text.rpartition(". Rank")[0], ranges_text(found.missing)
        if silent:
            text = f"{waits}. {fold(silent)} gave no answer, and no other node has rank {ranks}."
            return found._replace(text=text), silent
        return found._replace(text=f"{waits}. None of the nodes that were asked has rank {ranks}."), set()
    suspects = list(suspects_if_fabric) if found.kind == "fabric" else []
    if suspects:
        found = found._replace(text=f"{found.text} But {some_of((text for _, text in suspects), 3)}.")
    return found, {node for node, _ in suspects}


def judge_failure(wanted: str, gathered: NodeAnswers, jobs: Mapping[str, JobSignal], silent: set[str]) -> Failure:
    """Tells whether a job has crashed or hangs. The `silent` nodes gave no usable answer."""
    answers = gathered.briefs
    if crash := _first_crash(wanted, answers, jobs):
        return crash
    hangs = {
        node: verdict
        for node, job in jobs.items()
        for verdict in answers[node].verdicts
        if verdict.job == job.id and verdict.stacks and verdict.state == "open" and verdict.alarming
    }
    waiting = [verdict for verdict in hangs.values() if verdict.case == collective_hang.CASE.id]
    if not waiting:
        return Failure()
    pauses = {node: job.pause for node, job in jobs.items() if job.pause and job.pause.ranks}
    host_of = {id(rank): node for node, pause in pauses.items() for rank in pause.ranks}
    ranks = tuple(rank for pause in pauses.values() for rank in pause.ranks)
    cases = tuple({verdict.case for verdict in hangs.values()})
    if working := next((rank for rank in ranks if rank.state == "working"), None):
        node = host_of[id(working)]
        return Failure(None, cases, f"Job {wanted} does not hang: rank {working.rank} on {node} {working.what}")
    whole = PauseSignal(
        stopped_s=min((pause.stopped_s for pause in pauses.values()), default=0.0),
        has_stepped=any(pause.has_stepped for pause in pauses.values()),
        world_size=max((pause.world_size or 0 for pause in pauses.values()), default=0),
        spans_nodes=False,
        # The nodes do not all reach their verdicts in the same second.
        ranks=tuple(replace(rank, state="waiting") if rank.collective else rank for rank in ranks),
    )
    if unseen := jobs.keys() - pauses.keys():
        return Failure(
            remark=f"Ranks of job {wanted} wait, but {fold(unseen)} shows no pause, or cannot read its ranks"
        )
    if not is_hung(whole):
        return Failure(remark=f"Ranks of job {wanted} wait for one that has only just stopped; ask again in 20 s")
    host_of = {id(new): host_of[id(old)] for new, old in zip(whole.ranks, ranks, strict=True)}
    found, hosts = _explain(whole, host_of, _suspects(gathered, jobs), silent)
    first = min(waiting, key=lambda verdict: verdict.since)
    groups = (replace(group, hosts=(node,)) for node, verdict in hangs.items() for group in verdict.stacks)
    verdict = replace(
        first,
        id=id_of(wanted, collective_hang.CASE.id, first.since),
        owner="shared" if found.kind == "fabric" else "job",
        subject=fold(hosts) or first.subject,
        culprit=found.at_fault[0].function if found.at_fault else None,
        summary=f"Job {wanted} {stop_text(whole)} {found.text}".removesuffix("."),
        lost=first.lost and replace(first.lost, gpu_hours=_gpu_hours(first, jobs), money=None, currency=None),
        evidence=(fact("ranks seen", len(ranks), "", SOURCE), fact("world size", whole.world_size or 0, "", SOURCE)),
        ranks=found.ranks,
        hosts=tuple(sorted(hosts)),
        stacks=merge_groups(groups),
        remedy="See whether that node is up, and what its ranks printed." if silent & hosts else remedy_for(found),
        verify=VERIFY,
    )
    return Failure(verdict, cases)


def _gpu_hours(verdict: Verdict, jobs: Mapping[str, JobSignal]) -> float | None:
    gpus = sum(job.gpus for job in jobs.values())
    return round(verdict.lost.seconds * gpus / 3600, 3) if verdict.lost and gpus else None
