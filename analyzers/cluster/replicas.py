"""Finds the replicas of a server that are slower than their equals, at no more load."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from stallwatch.analyzers.cluster.peers import MIN_PEERS, OTHER_WORKLOAD_SHARE, beyond
from stallwatch.analyzers.cluster.stragglers import VERSION_CHARS
from stallwatch.schema.fleets import Replica, Service, named
from stallwatch.schema.requests import RequestSignal
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.verdicts import Answer, Verdict, worst_first
from stallwatch.text import count, rate_text, step_time
from stallwatch.util.request_bounds import PERCENTILES, bounds_s
from stallwatch.util.request_text import percentiles_text

# By percentile, how many times its equals' latency makes a replica slow. A tail scatters more.
SLOW_RATIOS = {"p50_s": 1.4, "p99_s": 2.0}
# Even the lowest value that chance allows must be this far over its equals'.
SURE_RATIO = 1.15
# A replica with more than this many times its equals' requests, or replies that much longer, is no equal of theirs.
MOST_WORK_RATIO = 1.15
_OF_THE_WORKLOAD = ("load", "longer replies")


class _Member(NamedTuple):
    """Holds one server whose requests are known, and its worst stall."""

    node: str
    job: JobSignal
    requests: RequestSignal
    stall: Verdict | None


def _kind(job: JobSignal) -> tuple[object, ...]:
    """Returns what replicas have in common: the program, the GPUs' number, and the workload that owns their pods."""
    return job.name.rstrip(VERSION_CHARS), job.gpus, job.namespace, job.pod and job.pod.rpartition("-")[0]


def is_replica(job: JobSignal, of: JobSignal) -> bool:
    """Tells whether a job is the other one, or a server of the same kind."""
    return job.id == of.id or (job.is_server and of.is_server and _kind(job) == _kind(of))


def _members(node: str, answer: Answer, only: JobSignal | None) -> Iterator[_Member]:
    jobs = answer.signals.jobs or ()
    listed = {job.id for job in jobs}
    for job in jobs:
        if job.requests and listed.isdisjoint(job.overlaps) and (not only or is_replica(job, only)):
            stalls = worst_first(one for one in answer.verdicts if one.job == job.id and one.lost)
            yield _Member(node, job, job.requests, stalls[0] if stalls else None)


def _does_more_work(member: _Member, per_s: float, reply_bytes: float) -> bool:
    if member.stall and member.stall.requests and member.stall.requests.cause in _OF_THE_WORKLOAD:
        return True
    own = member.requests
    return own.arrived_per_s > MOST_WORK_RATIO * per_s or (own.mean_reply_bytes or 0) > MOST_WORK_RATIO * reply_bytes


def _slow(members: Sequence[_Member], name: str) -> Iterator[tuple[int, str]]:
    """Yields the index of each member that one percentile shows to be slow, with the words for it."""
    bounds = {index: found for index, one in enumerate(members) if (found := bounds_s(one.requests, name))}
    times = {index: seconds for index in bounds if (seconds := getattr(members[index].requests, name))}
    if len(times) < MIN_PEERS:
        return
    logs = {str(index): math.log(seconds) for index, seconds in times.items()}
    far = list(map(int, beyond(logs, math.log(SLOW_RATIOS[name]))))
    equals = [members[index].requests for index in times.keys() - set(far)]
    usual_s, per_s = median(getattr(one, name) for one in equals), median(one.arrived_per_s for one in equals)
    reply_bytes = median(one.mean_reply_bytes or 0 for one in equals)
    far = [index for index in far if not _does_more_work(members[index], per_s, reply_bytes)]
    # Many that are slow with no cause serve another model.
    are_many = len(far) > max(1, OTHER_WORKLOAD_SHARE * len(times))
    for index in far:
        own, stall = members[index].requests, members[index].stall
        if bounds[index][0] >= SURE_RATIO * usual_s and (stall or not are_many):
            slow = f"{name.removesuffix('_s')} {step_time(times[index])}, against {step_time(usual_s)}"
            load = f"at {rate_text(own.arrived_per_s, 'request')} against {rate_text(per_s)}"
            cause = f"The cause is {stall.case}" if stall else "No cause shows on its node"
            yield index, f"{slow} on {count(len(equals), 'other replica')}, {load}. {cause}"


def _service(members: Sequence[_Member]) -> Service:
    slow = dict(_slow(members, "p99_s")) | dict(_slow(members, "p50_s"))
    replicas = [
        Replica(
            node=node,
            job=job.id,
            pod=job.pod,
            count=requests.count,
            arrived_per_s=requests.arrived_per_s,
            in_flight=requests.in_flight,
            p50_s=requests.p50_s,
            p99_s=requests.p99_s,
            case=stall.case if stall else None,
            slow=slow.get(index),
        )
        for index, (node, job, requests, stall) in enumerate(members)
    ]
    replicas.sort(key=lambda one: (not one.slow, not one.case, -(one.p50_s or 0.0), one.node))
    compared = [one.requests for one in members if one.requests.count >= PERCENTILES["p50_s"][1]]
    program = members[0].job.name
    summary = f"{count(len(members), 'replica')} of {program}"
    if len(compared) < MIN_PEERS:
        summary += f": comparing takes {MIN_PEERS} with {PERCENTILES['p50_s'][1]} requests each"
    else:
        usual = (median(getattr(one, name) or 0.0 for one in compared) for name in PERCENTILES)
        summary += f", typically {percentiles_text(*usual)}: "
        summary += f"{len(slow)} {'is' if len(slow) == 1 else 'are'} slow" if slow else "none is slow for its load"
        summary += f", and {few} had too few requests to tell" if (few := len(members) - len(compared)) else ""
    return Service(
        **named(one.node for one in members),
        program=program,
        summary=summary,
        compared=len(compared) if len(compared) >= MIN_PEERS else 0,
        replicas=tuple(replicas),
    )


def services_of(
    answers: Mapping[str, Answer], kinds: Sequence[Sequence[str]], wanted: Mapping[str, JobSignal]
) -> tuple[Service, ...]:
    """Groups the servers on each kind of hardware into replicas, and compares those.

    `wanted` has, by node, the job that was asked for. Then only its replicas are compared.
    """
    groups: defaultdict[tuple[object, ...], list[_Member]] = defaultdict(list)
    for hardware, nodes in enumerate(kinds):
        for member in (one for node in nodes for one in _members(node, answers[node], wanted.get(node))):
            groups[hardware, _kind(member.job)].append(member)
    services = (_service(members) for members in groups.values() if wanted or len(members) > 1)
    return tuple(sorted(services, key=lambda one: (not one.replicas[0].slow, -len(one.replicas))))
