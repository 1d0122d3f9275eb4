"""Words the findings on those errors of a job's log that have a signature."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from stallwatch.analyzers.case import Finding
from stallwatch.analyzers.findings.matches import evidence_of
from stallwatch.analyzers.findings.rank_ends import (
    Failure,
    evidence_on,
    failure_finding,
    first_failure,
    how_it_ended,
)
from stallwatch.analyzers.findings.rank_words import hosts_of, name_ranks, sentences
from stallwatch.analyzers.window import Window
from stallwatch.samples.matches import Match
from stallwatch.samples.ranks import RankStates
from stallwatch.schema.verdicts import Evidence
from stallwatch.signatures.jobs import BY_ID
from stallwatch.text import count

# What a sentence says where an older version's message, or a line with no label, leaves a value out.
_UNNAMED = {"device": "a port", "host": "a host", "peer": "its peer"}


def _values(match: Match, error: str) -> Mapping[str, str]:
    return defaultdict(str, _UNNAMED | match.values, error=error, times=count(match.count, "time"))


def _of_match(match: Match, error: str, evidence: tuple[Evidence, ...]) -> Finding:
    """Returns a finding that blames no rank."""
    signature, values = BY_ID[match.signature], _values(match, error)
    host, subject = match.values.get("host"), signature.subject.format_map(values)
    what = signature.what if "device" in match.values else signature.what_with_no_device or signature.what
    return Finding(
        subject=subject,
        key=f"{subject} {host}",
        owner=signature.owner,
        what=what.format_map(values),
        evidence=evidence,
        remedy=signature.remedy,
        verify=signature.verify,
        hosts=(host,) if host else (),
        inconclusive=True,
    )


def finding_of_failure(job: RankStates, failure: Failure) -> Finding:
    """Returns the finding on a job's first failure, which has a signature."""
    first, match = failure.first, failure.first.match
    assert match
    signature, error = BY_ID[match.signature], how_it_ended(first)
    if signature.names_rank:
        what = signature.what.format_map(_values(match, error))
        return failure_finding(job, failure, what, signature.owner, signature.remedy, signature.verify)
    counted = next((one for one in job.survived if one.source == match.source), match)
    finding = _of_match(counted, error, evidence_on(first))
    hit = sorted({*failure.ranks, *failure.alike})
    consequences = (
        f"it was reported by {name_ranks(hit)}" if hit else "",
        f"{name_ranks(failure.followers)} failed only because of that" if failure.followers else "",
    )
    hosts = finding.hosts if signature.cause == "fabric" else hosts_of(hit, job) or finding.hosts
    return replace(finding, what=sentences(finding.what, *consequences), hosts=hosts)


def findings_of_job(window: Window) -> dict[str, list[Finding]]:
    """Returns, by case, the findings on a job's errors that have a signature."""
    if not (job := window.latest(RankStates)):
        return {}
    findings: defaultdict[str, list[Finding]] = defaultdict(list)
    failure = first_failure(job)
    if failure and failure.case:
        findings[failure.case].append(finding_of_failure(job, failure))
    for match in job.survived:
        if not (failure and failure.first.source == match.source):
            finding = _of_match(match, match.text, (evidence_of(match),))
            findings[BY_ID[match.signature].case].append(finding)
    return dict(findings)
