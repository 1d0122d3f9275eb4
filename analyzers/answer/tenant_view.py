"""Cuts an answer down to what a job's owner may see: nothing of other users' jobs, processes or paths."""

from msgspec.structs import replace

from stallwatch.analyzers.registry import CASES
from stallwatch.schema.signals import JobSignal, LedgerDetail, Signals
from stallwatch.schema.verdicts import Answer, Unchecked, Verdict
from stallwatch.text import percent

WITHHELD = "the operator can see why"


def _is_shown_in_full(verdict: Verdict, job: str) -> bool:
    """Tells whether the job's owner may see a verdict's own sentences, and not only the words of its page."""
    case = CASES[verdict.case]
    return case.tenant_safe and (verdict.job == job or case.of_node)


def _is_shown(verdict: Verdict, job: str) -> bool:
    """Tells whether the job's owner hears of a verdict, in its own words or in those of its page."""
    if verdict.case not in CASES:  # the history may be another version's
        return False
    if verdict.job is not None:
        return verdict.job == job
    # A job's own fault that names no job is of one that has just ended. Most advice on the node is for its operator.
    return verdict.owner != "job" and (verdict.kind != "note" or _is_shown_in_full(verdict, job))


def _tenant_verdict(verdict: Verdict, job: str) -> Verdict:
    verdict = replace(verdict, silenced=None, drain=False, overlaps=())
    verdict = verdict if verdict.job else replace(verdict, steps=None, requests=None)
    if _is_shown_in_full(verdict, job):
        return verdict
    page, lost = CASES[verdict.case].page, verdict.lost
    cost = f", which cost the job {percent(lost.share)} of its time while it lasted" if lost else ""
    is_own_fault = verdict.owner == "job"
    return replace(
        verdict,
        subject="the job" if is_own_fault else "the node",
        culprit=None,
        summary=page.title + cost,
        evidence=(),
        remedy=page.fix if is_own_fault else f"Send the operator this verdict's id, {verdict.id}, and the node's name.",
        verify=f"`stallwatch explain {verdict.case}` tells more.",
    )


def _tenant_details(details: tuple[LedgerDetail, ...]) -> tuple[LedgerDetail, ...]:
    """Drops the waits for other threads that may name another user's process."""
    return tuple(one for one in details if one.part != "thread" or one.own)


def _tenant_job(job: JobSignal) -> JobSignal:
    ranks = tuple(replace(rank, details=_tenant_details(rank.details)) for rank in job.ranks)
    # Jobs share libraries and their probes, so the reason may tell of another job's files or calls.
    unknown = job.steps_unknown and WITHHELD
    return replace(job, details=_tenant_details(job.details), ranks=ranks, overlaps=(), steps_unknown=unknown)


def for_owner(answer: Answer, job: str) -> Answer:
    """Returns the answer as the owner of `job` may see it.

    A case with a verdict that they are not told of is ruled out only if that verdict was of another job's own work.
    """
    verdicts = [_tenant_verdict(one, job) for one in answer.verdicts if _is_shown(one, job)]
    raised = {verdict.case for verdict in verdicts}
    hidden = [one for one in answer.verdicts if one.case not in raised and one.case in CASES]
    withheld = {one.case for one in hidden if one.job is None or CASES[one.case].of_node}
    explained = [one for one in answer.explained if one.explained_by in raised]
    of_others = {one.case for one in hidden} - withheld
    of_others |= {one.case for one in answer.explained if one not in explained}
    return Answer(
        host=answer.host,
        time=answer.time,
        version=answer.version,
        verdicts=tuple(verdicts),
        ruled_out=(*answer.ruled_out, *sorted(of_others)),
        not_applicable=answer.not_applicable,
        unchecked=(
            *(Unchecked(one.case, WITHHELD) for one in answer.unjudged),
            *(Unchecked(case, "it has a finding on the node, which the operator can see") for case in sorted(withheld)),
            *explained,
        ),
        signals=Signals(jobs=tuple(_tenant_job(one) for one in answer.signals.jobs or () if one.id == job)),
    )
