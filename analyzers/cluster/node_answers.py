"""Collects the answers of many nodes, and tells which of them cannot be relied on."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from statistics import median_high

from stallwatch.analyzers.cases import gpu_fault
from stallwatch.analyzers.cluster.packed_answers import PackedAnswer, Unpacked, pack
from stallwatch.schema.verdicts import Answer, unix_time
from stallwatch.text import duration

LATE_S = 3600.0


class NodeAnswers:
    """Holds each node's answer, and the nodes that gave none."""

    def __init__(
        self, answers: Mapping[str, Answer | PackedAnswer], unanswered: Iterable[tuple[str, str]] = ()
    ) -> None:
        self.packed = {node: pack(one) if isinstance(one, Answer) else one for node, one in answers.items()}
        self.answers = Unpacked(self.packed)
        self.briefs = {node: one.brief for node, one in self.packed.items()}
        """The answers without their devices and ranks, which need no unpacking."""
        self.figures = {node: one.figures for node, one in self.packed.items()}
        self.unanswered = list(unanswered)
        """Each node that gave no answer, with the reason."""
        self.remarks: list[tuple[str, str]] = []
        self.now = math.inf

    @cached_property
    def _times(self) -> dict[str, float]:
        times = {}
        for node, answer in self.briefs.items():
            with suppress(ValueError, OverflowError):
                times[node] = unix_time(answer.time)
        return times

    @property
    def time(self) -> float | None:
        """Returns the time of the median answer, leaving out those that are dated in the future."""
        past = [time for time in self._times.values() if time < self.now + LATE_S]
        return median_high(past) if past else None

    def doubts(self) -> dict[str, str]:
        """Returns, by node, why its answer does not show that it is healthy now."""
        answers, usual, doubts = self.briefs, self.time or 0.0, {}
        usual_coverage = median_high([one.coverage for one in self.packed.values()] or [0])
        most_see_gpus = 2 * sum(gpu_fault.CASE.id in one.ruled_out for one in answers.values()) > len(answers)
        for node, answer in answers.items():
            time, unchecked = self._times.get(node, usual), {one.case: one.reason for one in answer.unjudged}
            if usual - time > LATE_S:
                doubts[node] = f"its answer is late: {duration(usual - time)} older than the others'"
            elif time >= self.now + LATE_S:
                doubts[node] = "its answer is dated in the future"
            elif not answer.verdicts and (not answer.ruled_out or 2 * self.packed[node].coverage < usual_coverage):
                doubts[node] = f"it could check {'too little' if answer.ruled_out else 'nothing'}"
            elif most_see_gpus and gpu_fault.CASE.id in unchecked:
                doubts[node] = f"unlike its peers, it cannot see its GPUs: {unchecked[gpu_fault.CASE.id]}"
        return doubts

    def other_versions(self) -> Iterator[tuple[str, str]]:
        """Yields a node and a remark for each answer that is from another version than most."""
        versions = Counter(answer.version for answer in self.briefs.values() if answer.version)
        usual = max(versions, key=versions.__getitem__, default=None)
        for node, answer in self.briefs.items():
            if answer.version != usual:
                which = f"stallwatch {answer.version}" if answer.version else "an older version of stallwatch"
                yield node, f"its answer is from {which}, and most are from {usual}"
