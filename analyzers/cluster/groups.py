"""Merges the equal findings of many nodes, for `fleet` and for `analyze`."""

from collections.abc import Iterable, Mapping

from stallwatch.analyzers.history.comparison import without_node_details
from stallwatch.schema.fleets import Group, named
from stallwatch.schema.verdicts import Verdict, worst_first


def _share(verdict: Verdict) -> float:
    return verdict.lost.share if verdict.lost else 0.0


def _severity(group: Group) -> tuple[object, ...]:
    """Returns a sort key that puts the most serious group first."""
    verdict, nodes = group.verdict, len(group.nodes)
    kind = ("stall", "risk", "note").index(verdict.kind)
    return not verdict.alarming, not verdict.drain, kind, -nodes * _share(verdict), -nodes


def _group(verdicts: Mapping[str, Verdict]) -> Group:
    worst = max(verdicts, key=lambda node: _share(verdicts[node]))
    least = min(map(_share, verdicts.values())) if verdicts[worst].lost else None
    return Group(**named(verdicts), case=verdicts[worst].case, worst=worst, verdict=verdicts[worst], least_share=least)


def equal_findings(verdicts: Mapping[str, Iterable[Verdict]]) -> list[Group]:
    """Groups the nodes by finding, given each node's verdicts. The most serious group comes first.

    All stalls of a case are one finding. Other verdicts are one where they read the same without their numbers and
    names.
    """
    found: dict[tuple[object, ...], dict[str, Verdict]] = {}
    for node, its in verdicts.items():
        for verdict in reversed(worst_first(its)):
            words = "" if verdict.lost or verdict.job else without_node_details(verdict.summary)
            key = verdict.case, verdict.kind, verdict.state, verdict.drain, verdict.alarming, words
            found.setdefault(key, {})[node] = verdict
    return sorted(map(_group, found.values()), key=_severity)
