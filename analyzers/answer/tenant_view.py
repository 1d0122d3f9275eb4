"""Cuts an answer down to what a job's owner may see: nothing of other users' jobs, processes or paths."""

from msgspec.structs import replace

from stallwatch.analyzers.registry import CASES
from stallwatch.schema.signals import JobSignal, LedgerDetail, Signals
from stallwatch.schema.verdicts import Answer, Unchecked, Verdict
from stallwatch.text import percent

# The cases whose sentences name only the job itself and the hardware. Of any other, only the page's words are given.
DISCREET = (
    *("cpu-affinity", "cpu-frequency", "cpu-quota", "gds-fallback", "gpu-throttle", "host-memory-bounce"),
    *("input-bound", "io-throttle", "nccl-queue-pairs", "nccl-socket-fallback", "nccl-topology-missing"),
    *("pcie-acs", "pcie-link", "python-gc", "rdma-link", "small-bar", "straggler"),
)


def _is_discreet(verdict: Verdict, job: str) -> bool:
    return verdict.case in DISCREET and (verdict.job == job or CASES[verdict.case].of_node)


def _is_told(verdict: Verdict, job: str) -> bool:
    """Tells whether the job's owner hears of a verdict, in its own words or in those of its page."""
    if verdict.case not in CASES:  # the history may be another version's
        return False
    if verdict.job is not None:
        return verdict.job == job
    # A job's own fault that names no job is of one that has just ended. Most advice on the node is for its operator.
    return verdict.owner != "job" and (verdict.kind != "note" or _is_discreet(verdict, job))


def _verdict(verdict: Verdict, job: str) -> Verdict:
    verdict = replace(verdict, silenced=None, drain=False, overlaps=())
    if _is_discreet(verdict, job):
        return verdict
    page, lost = CASES[verdict.case].page, verdict.lost
    cost = f", which cost the job {percent(lost.share)} of its time while it lasted" if lost else ""
    ours = verdict.owner == "job"
    return replace(
        verdict,
        subject="the job" if ours else "the node",
        culprit=None,
        summary=page.title + cost,
        evidence=(),
        remedy=page.fix if ours else f"Send the operator this verdict's id, {verdict.id}, and the node's name.",
        verify=f"`stallwatch explain {verdict.case}` tells more.",
    )


def _details(details: tuple[LedgerDetail, ...]) -> tuple[LedgerDetail, ...]:
    """A wait for another thread may name somebody else's."""
    return tuple(one for one in details if one.part != "thread" or one.own)


def _job(job: JobSignal) -> JobSignal:
    ranks = tuple(replace(rank, details=_details(rank.details)) for rank in job.ranks)
    return replace(job, details=_details(job.details), ranks=ranks, overlaps=())


def for_owner(answer: Answer, job: str) -> Answer:
    """Returns the answer as the owner of `job` may see it.

    A case with a verdict that they are not told of is ruled out only if that verdict was of another job's own work.
    """
    verdicts = [_verdict(one, job) for one in answer.verdicts if _is_told(one, job)]
    raised = {verdict.case for verdict in verdicts}
    untold = [one for one in answer.verdicts if one.case not in raised and one.case in CASES]
    withheld = {one.case for one in untold if one.job is None or CASES[one.case].of_node}
    explained = [one for one in answer.explained if one.explained_by in raised]
    of_others = {one.case for one in untold} - withheld
    of_others |= {one.case for one in answer.explained if one not in explained}
    return Answer(
        host=answer.host,
        time=answer.time,
        version=answer.version,
        verdicts=tuple(verdicts),
        ruled_out=(*answer.ruled_out, *sorted(of_others)),
        not_applicable=answer.not_applicable,
        unchecked=(
            *(Unchecked(one.case, "the operator can see why") for one in answer.unjudged),
            *(Unchecked(case, "it has a finding on the node, which the operator can see") for case in sorted(withheld)),
            *explained,
        ),
        signals=Signals(jobs=tuple(_job(one) for one in answer.signals.jobs or () if one.id == job)),
    )
