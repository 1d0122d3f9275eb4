"""Turns the messages that match a signature into findings of that signature's case."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from stallwatch.analyzers.case import Finding, Outcome, fact
from stallwatch.analyzers.queries.kernel_log.matches import kernel_matches
from stallwatch.analyzers.window import Window
from stallwatch.samples.devices import KernelLog
from stallwatch.samples.matches import Match, Matches
from stallwatch.schema.verdicts import Evidence
from stallwatch.signatures.table import SIGNATURES

MAX_EVIDENCE = 6
_PLACES = {name: place for place, name in enumerate(SIGNATURES)}


def filled(sentence: str, match: Match) -> str:
    """Returns one of a signature's sentences with the match's values in it."""
    return sentence.format_map(defaultdict(lambda: "unknown", match.values, count=f"{match.count:,}"))


def evidence_of(match: Match) -> Evidence:
    name = "message" if match.count == 1 else f"first of {match.count:,} messages"
    return fact(name, match.text or match.signature, "", match.source)


def finding_of(match: Match) -> Finding:
    signature = SIGNATURES[match.signature]
    what, later = filled(signature.what, match), match.over or match.since
    return Finding(
        subject=filled(signature.subject, match),
        owner=signature.owner,
        what=f"{what}; {later}" if later else what,
        evidence=(evidence_of(match),),
        remedy=filled(signature.remedy, match),
        verify=filled(signature.verify, match),
        hosts=tuple(match.values.get("hosts", "").split()),
        advice=signature.severity == "note" or bool(match.over),
        inconclusive=signature.severity != "drain" or bool(match.since),
    )


def one_for_each_subject(findings: Iterable[Finding]) -> list[Finding]:
    """Keeps the worst finding on each subject, and the first among equals. It gets the others' evidence too."""
    worst: dict[tuple[str, str | None], Finding] = {}
    for finding in sorted(findings, key=lambda one: (not one.loss, one.advice, one.inconclusive)):
        key = finding.subject, finding.job.id if finding.job else None
        if (known := worst.setdefault(key, finding)) is not finding:
            room, cited = max(0, MAX_EVIDENCE - len(known.evidence)), {(e.value, e.source) for e in known.evidence}
            more = [one for one in finding.evidence if (one.value, one.source) not in cited]
            worst[key] = replace(known, evidence=(*known.evidence, *more[:room]))
    return list(worst.values())


def _by_case(matches: Sequence[Match]) -> dict[str, list[Finding]]:
    findings: defaultdict[str, list[Finding]] = defaultdict(list)
    # A recording of a later version may hold a signature that this one lacks.
    for match in sorted((one for one in matches if one.signature in _PLACES), key=lambda one: _PLACES[one.signature]):
        findings[SIGNATURES[match.signature].case].append(finding_of(match))
    return dict(findings)


def matched_findings(window: Window) -> dict[str, list[Finding]]:
    """Returns, by case, the findings on the matches in the kernel's log and in tools' output."""
    log, tools = window.latest(KernelLog), window.latest(Matches)
    matches = (*(kernel_matches(window, log) if log else ()), *(tools.matches if tools else ()))
    return _by_case(matches) if matches else {}


def with_matches(outcome: Outcome, matched: Sequence[Finding]) -> Outcome:
    """Returns a case's outcome with the findings of its signatures added."""
    if not matched:
        return outcome
    own = outcome if isinstance(outcome, list) else []
    subjects = {finding.subject for finding in matched}
    alike = [finding for finding in own if finding.subject in subjects]
    return [*(one for one in own if one.subject not in subjects), *one_for_each_subject([*alike, *matched])]
