"""Drops the findings that are only symptoms of another finding, and records which case explains them."""

from collections.abc import Mapping
from dataclasses import replace

from stallwatch.analyzers.case import CannotTell, Finding, Outcome, symptom_of
from stallwatch.analyzers.loss import LARGE_SHARE
from stallwatch.analyzers.registry import CASES


def suppress_symptoms(outcomes: Mapping[str, Outcome]) -> dict[str, Outcome]:
    """Drops the findings that another one explains. A case that has only such findings is not ruled out."""
    found = {case: outcome for case, outcome in outcomes.items() if isinstance(outcome, list) and outcome}
    causes = [(case, finding) for case, findings in found.items() for finding in findings if finding.symptoms]
    hangs = {one.job.id: (case, one) for case, findings in found.items() for one in findings if one.halts and one.job}

    def cause_of(case: str, symptom: Finding) -> str | None:
        is_of_job = symptom.loss and not symptom.halts and not CASES[case].of_node
        if is_of_job and symptom.job and symptom.job.id in hangs:
            name, hang = hangs[symptom.job.id]
            if not (hang.of_one_worker and _is_large_delay(symptom)):
                return name
        if symptom.last_resort:
            return next((name for name in found if name != case and _accounts_for(name, found[name], symptom)), None)
        for name, cause in causes:
            same_job = not cause.job or not symptom.job or cause.job.id == symptom.job.id
            if same_job and (case, symptom.subject) in cause.symptoms:
                return name
        return None

    remaining = dict(outcomes)
    for case, findings in found.items():
        own = [_with_ruled_out(finding, outcomes) for finding in findings if not cause_of(case, finding)]
        remaining[case] = own or symptom_of(cause_of(case, findings[0]) or case)
    return remaining


def trace_causes(outcomes: Mapping[str, Outcome]) -> dict[str, Outcome]:
    """Points each explained case at the case that has the verdict, where its own cause is only a symptom too.

    If the trail ends at no verdict, nothing explains the case, and it is unchecked.
    """
    traced = dict(outcomes)
    for case, outcome in outcomes.items():
        if isinstance(outcome, CannotTell) and outcome.explained_by:
            trail = [case]
            while isinstance(last := outcomes[trail[-1]], CannotTell) and last.explained_by not in (None, *trail):
                trail.append(last.explained_by or case)
            has_verdict = isinstance(last, list) and bool(last)
            traced[case] = symptom_of(trail[-1]) if has_verdict else replace(outcome, explained_by=None)
    return traced


def _is_large_delay(finding: Finding) -> bool:
    """Tells whether a stall is more than a hung worker explains, whose load slows the others and grows small delays."""
    return bool(finding.loss and finding.loss.share >= LARGE_SHARE and not finding.is_slowdown)


def _accounts_for(case: str, findings: list[Finding], symptom: Finding) -> bool:
    """Tells whether a case has a stall, or a risk that idles GPUs, that explains a finding of last resort."""
    same_job = (one for one in findings if not one.job or not symptom.job or one.job.id == symptom.job.id)
    same_job = (one for one in same_job if not one.is_slowdown)
    return any(one.loss or (CASES[case].idles_gpus and not one.advice) for one in same_job)


def _with_ruled_out(finding: Finding, outcomes: Mapping[str, Outcome]) -> Finding:
    """Adds the cases that were ruled out to the remedy of a finding of last resort."""
    ruled_out = [case for case, outcome in outcomes.items() if outcome == []] if finding.last_resort else []
    return replace(finding, remedy=f"{finding.remedy} Ruled out: {', '.join(ruled_out)}.") if ruled_out else finding
