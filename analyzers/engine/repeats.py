"""Counts a fault once where several jobs are made of the same processes.

A client may name a part of a job that the daemon has found by itself, as `run` and `check --pid` do. Both jobs are then
judged, since the client wants a verdict on its own. But there is one fault, and the node has lost the time only once.
"""

from collections.abc import Collection, Iterable, Sequence

from stallwatch.analyzers.engine.charges import Charge
from stallwatch.analyzers.window import KEEP_S
from stallwatch.samples import Job
from stallwatch.schema.verdicts import Verdict


def overlaps_among(jobs: Sequence[Job]) -> dict[str, tuple[str, ...]]:
    """Returns, for each named job that shares processes with others, those that go before it.

    A job that was found goes before a named one, and a larger named job before a smaller.
    """
    if len(jobs) < 2 or all(job.origin != "named" for job in jobs):
        return {}
    ordered = sorted(jobs, key=lambda job: (job.origin == "named", -len(job.pids), job.id))
    overlaps = {}
    for position, job in enumerate(ordered):
        if job.origin == "named":
            pids = set(job.pids)
            if before := tuple(other.id for other in ordered[:position] if not pids.isdisjoint(other.pids)):
                overlaps[job.id] = before
    return overlaps


def _share_a_cause(one: Verdict, other: Verdict) -> bool:
    return one.case == other.case and (other.job in one.overlaps or one.job in other.overlaps)


def _stands_for(one: Verdict, other: Verdict) -> bool:
    """Tells whether a reader of `one` misses nothing if `other` is left out."""
    at_one_time = one.since <= (other.until or one.since) and other.since <= (one.until or other.since)
    as_urgent = one.drain >= other.drain and one.alarming >= other.alarming
    return _share_a_cause(one, other) and at_one_time and as_urgent


def without_repeats(verdicts: Collection[Verdict], wanted: Collection[str] = ()) -> list[Verdict]:
    """Returns one verdict for each fault: that on a `wanted` job, or else that on the job that goes first."""
    if not any(verdict.overlaps for verdict in verdicts):
        return list(verdicts)
    kept: list[Verdict] = []
    for verdict in sorted(verdicts, key=lambda one: (one.job not in wanted, len(one.overlaps))):
        if verdict.job in wanted or not any(_stands_for(one, verdict) for one in kept):
            kept.append(verdict)
    return kept


class JournalFilter:
    """Picks the verdict changes for the journal.

    A fault's first verdict is reported to its end, and a repeat of it on an overlapping job is held back.
    """

    def __init__(self) -> None:
        self._held: set[str] = set()
        self._reported: set[str] = set()

    def is_held(self, verdict: Verdict) -> bool:
        return verdict.id in self._held

    def of(self, changes: Sequence[Verdict], open_verdicts: Sequence[Verdict], seen: Collection[str]) -> list[Verdict]:
        """Returns the changes of one step to report. `seen` are the ids of the verdicts whose cause showed in it."""
        held_before, self._held = self._held, set()
        reported = [verdict for verdict in open_verdicts if verdict.id in self._reported]
        unreported = (verdict for verdict in open_verdicts if verdict.id not in self._reported)
        released = []
        for verdict in sorted(unreported, key=lambda one: len(one.overlaps)):
            is_only_closing = verdict.id in held_before and verdict.id not in seen
            if is_only_closing or any(_stands_for(one, verdict) for one in reported):
                self._held.add(verdict.id)
            else:
                reported.append(verdict)
                if verdict.id in held_before:
                    released.append(verdict)
        self._reported = {verdict.id for verdict in reported}
        return [*(one for one in changes if one.id not in held_before and one.id not in self._held), *released]


class DistinctCharges:
    """Passes a charge on unless the same cause has already been charged for the same tick and processes."""

    def __init__(self) -> None:
        self._charged: dict[float, list[Verdict]] = {}
        """By tick, the verdicts that have been charged for it."""

    def of(self, charges: Iterable[Charge], verdicts: Iterable[Verdict]) -> list[tuple[Charge, Verdict]]:
        """Returns the charges that are no repeats, each with its verdict."""
        by_id = {verdict.id: verdict for verdict in verdicts}
        distinct = []
        for charge in sorted(charges, key=lambda one: len(by_id[one.verdict].overlaps)):
            verdict, earlier = by_id[charge.verdict], self._charged.setdefault(charge.clock, [])
            if not any(_share_a_cause(verdict, other) for other in earlier):
                earlier.append(verdict)
                distinct.append((charge, verdict))
        oldest = max(self._charged, default=0.0) - KEEP_S
        self._charged = {clock: charged for clock, charged in self._charged.items() if clock >= oldest}
        return distinct
