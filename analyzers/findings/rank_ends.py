"""Finds the first of a job's ranks to fail, among the reports of those that only followed it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import TypeVar

from msgspec.structs import replace

from stallwatch.analyzers.case import Finding, fact
from stallwatch.analyzers.findings.rank_words import hosts_of, known_ranks, name_ranks, sentences
from stallwatch.samples.ranks import EndCause, RankEnd, RankStates
from stallwatch.schema.verdicts import Evidence, Owner
from stallwatch.signatures.jobs import BY_ID
from stallwatch.signatures.jobs.signature import JobSignature

T = TypeVar("T")

SUBJECT = "job"
VERIFY = "The job gets past that point."
ECHOES: tuple[EndCause, ...] = ("peer lost", "timeout", "mismatch", "library", "rendezvous", "watchdog", "passed on")
"""A rank that ends so has failed because of other ranks, or of what joins them."""
_BEFORE_TIMEOUTS: tuple[EndCause, ...] = ("device fault", "fabric", "setup")


@dataclass(frozen=True)
class Failure:
    """Holds the first failure of a job."""

    first: RankEnd
    ranks: tuple[int, ...]
    """The rank of `first`, and any that the same report names."""
    alike: tuple[int, ...]
    """The ranks that later failed in the same way."""
    followers: tuple[int, ...]
    """The ranks that then timed out, or lost their peer."""

    @property
    def case(self) -> str | None:
        """The case of its signature, if it has one."""
        return signature.case if (signature := signature_of(self.first)) else None


def signature_of(end: RankEnd) -> JobSignature | None:
    return BY_ID.get(end.match.signature) if end.match else None


def _once_for_a_job(compute: Callable[[RankStates], T]) -> Callable[[RankStates], T]:
    """Keeps a function's result for the latest job, which several cases and its timeline ask for in turn."""
    latest: tuple[RankStates, T] | None = None

    @wraps(compute)
    def cached(job: RankStates) -> T:
        nonlocal latest
        if (known := latest) is None or known[0] is not job:
            known = latest = job, compute(job)
        return known[1]

    return cached


@_once_for_a_job
def ends_by_rank(job: RankStates) -> list[RankEnd]:
    """Returns one end for each rank, which joins its first error with its exit, and then the ends of unknown ranks."""
    joined: dict[int, RankEnd] = {}
    for end in sorted(job.ends or (), key=lambda end: end.error is None):
        if end.rank is None:
            continue
        known = joined.setdefault(end.rank, end)
        # An error inside NCCL may come before the report of what caused it on the same rank.
        is_vague = (known.cause in ECHOES and known.cause != "timeout") or _may_follow(known)
        if is_vague and end.cause not in ("own", *ECHOES) and not (_may_follow(end) and known.match):
            known = joined[end.rank] = end
        if end.error is None and known.error is not None:
            joined[end.rank] = replace(
                known,
                pid=end.pid or known.pid,
                host=end.host or known.host,
                signal=end.signal,
                status=end.status,
                time=known.time or end.time,
            )
    return [*joined.values(), *(end for end in job.ends or () if end.rank is None)]


def _may_follow(end: RankEnd) -> bool:
    return bool((signature := signature_of(end)) and signature.may_follow)


def _without_followers(ends: list[RankEnd]) -> list[RankEnd]:
    """Leaves out the errors that a peer's death also causes, if some rank has died of something else.

    A later error of CUDA or NCCL is not something else: a broken communicator leads to it.
    """
    firsts = {_file_of(end.source): end.order for end in sorted(filter(_may_follow, ends), key=lambda end: -end.order)}

    def is_independent(end: RankEnd) -> bool:
        is_later = end.order > firsts.get(_file_of(end.source), end.order)
        is_vague = end.cause == "own" and any(name in (end.error or "") for name in ("CUDA", "HIP", "NCCL"))
        return not _may_follow(end) and not (is_later and is_vague)

    return [end for end in ends if not _may_follow(end)] if firsts and any(map(is_independent, ends)) else ends


def _strength(end: RankEnd) -> int:
    """Returns 0 for an end that tells its own cause. A bare abort or status may be that of any rank that followed."""
    if end.error or end.cause != "own" or end.signal not in (None, "SIGABRT", "SIGTERM"):
        return 0
    return 1 if end.signal == "SIGABRT" else 2


def _candidates(job: RankStates, ends: Sequence[RankEnd]) -> list[RankEnd]:
    """Returns the ends that may be the first. A rank that has timed out is torn down, and may then fail in any way."""
    timed_out = {one.rank for one in job.progress if one.has_timed_out}
    own = [end for end in ends if end.cause not in ECHOES]
    own = [end for end in own if end.rank not in timed_out or end.cause in _BEFORE_TIMEOUTS]
    echoes = [end for end in ends if end.cause in ECHOES]
    if any(end.rank is None for end in echoes if end.error) or min(timed_out, default=0) < 0:
        return [end for end in own if not _strength(end)]  # any bare exit may be that of a rank which only followed
    with_calls = {one.rank for one in job.progress}
    files = {_file_of(one.source) for one in job.progress}

    def may_follow(end: RankEnd) -> bool:
        if end.rank is None:
            return bool(echoes or job.progress)
        # Only in one file does the order of the lines show that an exit came before the timeouts.
        return end.rank in with_calls or (job.is_stuck and _file_of(end.source) not in files)

    return [end for end in own if not (_strength(end) and may_follow(end))]


def _file_of(source: str) -> str:
    return source.rpartition(":")[0]


@_once_for_a_job
def first_failure(job: RankStates) -> Failure | None:
    """Returns the first failure that does not follow from another, if there is one."""
    ends = ends_by_rank(job)
    if not (own := _candidates(job, ends)):
        return None
    least = min(map(_strength, own))
    own = _without_followers([end for end in own if _strength(end) == least])
    files = {_file_of(end.source) for end in own}
    by_time = all(end.time is not None for end in own) and (len(files) > 1 or not any(end.error for end in own))
    first = min(own, key=lambda end: (end.time if by_time else 0, end.order))
    # A scheduler may name only the task or the node, and the launcher under it the rank.
    named = (end for end in own if end.rank is not None and (end.cause, end.error) == (first.cause, first.error))
    first = next(named, first) if first.rank is None and first.error is None else first
    # NCCL or a loader's worker may print the error with no label, before the rank's own exception repeats it.
    if first.rank is None and (signature := signature_of(first)) and signature.names_rank and first.line is None:
        first = next((end for end in own if end.rank is not None and signature_of(end) is signature), first)
    alike = [
        end for end in own if end.rank is not None and (end.cause, _kind_of(end)) == (first.cause, _kind_of(first))
    ]
    ranks = {end.rank for end in alike if end.rank is not None and end.source == first.source}
    if len(ranks) > 1 and least:  # one line of srun's, which cannot tell the first from the rest
        first, ranks = replace(first, rank=None), set()
    followers = {end.rank for end in ends if end.rank is not None and end.cause in ECHOES}
    followers |= {one.rank for one in job.progress if one.has_timed_out and one.rank >= 0}
    others = {end.rank for end in alike if end.rank is not None} - ranks
    return Failure(first, tuple(sorted(ranks)), tuple(sorted(others)), tuple(sorted(followers - ranks - others)))


def left_early(job: RankStates) -> list[RankEnd]:
    """Returns the ends of ranks that did not wait with the others, and left only NCCL's or a supervisor's report."""
    waiting = {None, *(one.rank for one in job.progress)}
    gone = (end for end in ends_by_rank(job) if end.cause in ("library", "passed on") and end.rank not in waiting)
    return [end for end in gone if not is_remote(end)]


def is_remote(end: RankEnd) -> bool:
    """Returns whether NCCL says that its error may be a peer's."""
    return "remote process exit" in (end.message or "") or "ncclRemoteError" in (end.message or "")


def _kind_of(end: RankEnd) -> str:
    """Returns the name of an end's exception, its signal or its status."""
    if end.error:
        return end.error.partition(":")[0]
    return end.signal or (end.cause if end.status is None else f"exit status {end.status}")


def how_it_ended(end: RankEnd) -> str:
    """Returns the error, the signal or the status of an end, as it reads after "failed with"."""
    if end.error:
        return f"{end.error}{f', in {end.line}' if end.line else ''}"
    return _kind_of(end)


def name_failed(job: RankStates, failure: Failure) -> str:
    """Names the rank that failed, as closely as it is known."""
    first = failure.first
    if failure.ranks:
        return name_ranks(failure.ranks)
    if first.process:
        return f"the process {first.process} (PID {first.pid})"
    if first.local_rank is not None:
        return f"local rank {first.local_rank}" + (f" (PID {first.pid})" if first.pid else "")
    if first.cause == "unreachable" and first.host:
        return f"the job's part on {first.host}"
    if not _has_ranks(job):
        return "the job"
    return f"the rank with PID {first.pid}" if first.pid else "a rank"


def _has_ranks(job: RankStates) -> bool:
    """Returns whether anything shows that the job is more than one process."""
    ends = job.ends or ()
    is_numbered = any(end.rank is not None or end.local_rank is not None for end in ends)
    has_peers = any(end.cause in ECHOES and end.cause != "passed on" for end in ends)
    has_exits = any(end.status is not None for end in ends)
    return bool(
        is_numbered or has_peers or has_exits or job.progress or (job.world_size or 0) > 1 or job.min_world_size
    )


def evidence_on(end: RankEnd) -> tuple[Evidence, ...]:
    """Returns the line that tells of an end, and its process."""
    pid = (fact("PID", end.pid, "", end.source),) if end.pid else ()
    before = (fact("logged before it", end.complaint.value, "", end.complaint.source),) if end.complaint else ()
    return (fact("first failure", end.message or _kind_of(end), "", end.source), *before, *pid)


def failure_finding(job: RankStates, failure: Failure, what: str, owner: Owner, remedy: str, verify: str) -> Finding:
    """Returns the finding on a job's first failure. `what` follows the rank's name."""
    first, alike, followers = failure.first, failure.alike, failure.followers
    is_unknown = first.rank is first.local_rank is first.pid is None and _has_ranks(job)
    what = what if _has_ranks(job) else what.replace("failed first", "failed", 1)
    if len(failure.ranks) > 1 and what.startswith("was "):
        what = f"were {what.removeprefix('was ')}"
    return Finding(
        subject=SUBJECT,
        owner=owner,
        what=sentences(
            f"{name_failed(job, failure)} {what}",
            f"{name_ranks(alike)} {'also ' * bool(failure.ranks)}ended that way" if alike else "",
            f"{name_ranks(followers)} failed only because of that" if followers else "",
            "nothing tells which rank was first" if is_unknown else "",
        ),
        evidence=evidence_on(first),
        remedy=remedy,
        verify=verify,
        ranks=failure.ranks,
        hosts=hosts_of(failure.ranks, job) or ((first.host,) if first.host else ()),
        inconclusive=True,
    )


def error_finding(job: RankStates, first: RankEnd, what: str, remedy: str, blamed: Collection[int]) -> Finding:
    """Returns a finding that rests on an error which is not that of a rank's own code."""
    return Finding(
        subject=SUBJECT,
        owner="job",
        what=sentences(what),
        evidence=evidence_on(first),
        remedy=remedy,
        verify=VERIFY,
        ranks=known_ranks(blamed),
        hosts=hosts_of(blamed, job),
    )
