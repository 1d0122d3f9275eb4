"""Compares two nodes or two periods, and lists their differences with the most significant first."""

import dataclasses
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from statistics import fmean

from msgspec.structs import replace

from stallwatch.analyzers.history.request_changes import have_requests, most_changed, request_changes, requests_headline
from stallwatch.analyzers.history.slim import SlimDigest
from stallwatch.analyzers.history.step_changes import are_comparable, step_changes, steps_headline
from stallwatch.analyzers.history.summary import spans_of
from stallwatch.analyzers.registry import CASES
from stallwatch.schema.differences import Change, Difference, Side
from stallwatch.schema.signals import LEDGER_PARTS, JobSignal, LedgerShares
from stallwatch.schema.verdicts import Answer, Verdict, without_share
from stallwatch.text import count, figure, percent, some_of
from stallwatch.util.profiles import Folded, count_heaviest

UNCHANGED = "By verdicts and configuration, the host is unchanged; look at the workload"
LEAST_SHARE = 0.05
MOST_FRAMES = 5
# If the two sides have fewer cases and settings in common, finding no difference means nothing.
LEAST_COMPARED = 3
# Equal nodes differ by this much: firmware reserves more or less memory, and a rated clock is rounded.
TOLERANCES = {"memory_gib": 0.02, "cpu_max_mhz": 0.02}
_LISTS = {"kernel_arguments": "kernel argument", "nccl_settings": "setting"}
_FACTS = {
    ("NCCL log", "version"): "nccl_version",
    ("nvidia-smi -q", "cuda"): "cuda",
    ("nvidia-smi -q", "vbios"): "vbios",
}
# Prefixes of settings, ordered by how often each explains a slow node. The rest, such as versions, come last.
_SIGNIFICANT_SETTINGS = (
    *("iommu", "gpus", "pci", "gpu_links", "nvlinks", "rdma_ports", "acs", "cpu_", "turbo", "max_perf", "cpufreq"),
    *("gpu_power", "gpu_max", "gpu_bar1", "nccl", "nvidia_peermem", "kernel_arguments", "cmdqv", "cpus", "smt", "numa"),
    *("memory", "idle", "nic_", "clock_source", "transparent", "nvme_scheduler"),
)
_NODE_SPECIFIC = re.compile(r"(Xid \d+)|\([^)]*\)|\S*[\d/]\S*")


def without_node_details(summary: str) -> str:
    """Removes from a summary what differs between nodes with the same fault: numbers, addresses and paths."""
    return _NODE_SPECIFIC.sub(lambda found: found[1] or "", summary)


@dataclasses.dataclass(frozen=True)
class ComparedSide:
    """Holds one side of a comparison, and derives what is compared from it."""

    name: str
    answer: Answer
    digests: Sequence[SlimDigest] = ()
    profile: Folded | None = None
    profile_stride: int = 1
    job_id: str | None = None
    """The job to compare, if not the most prominent one."""

    @cached_property
    def job(self) -> JobSignal | None:
        """Returns the side's main job, whose steps and ledger are compared."""

        def weight(job: JobSignal) -> tuple[object, ...]:
            prominence = job.watched_s * job.gpus, job.origin == "named", bool(job.steps)
            requests = job.requests.count if job.requests else 0
            return job.id == self.job_id, *prominence, requests, job.lost_s, job.watched_s, len(job.ranks)

        return max((job for job in self.answer.signals.jobs or () if job.ledger), key=weight, default=None)

    @cached_property
    def checked(self) -> set[str]:
        """Returns the cases that were judged, whatever the result."""
        answer = self.answer
        found = (*(verdict.case for verdict in answer.verdicts), *(entry.case for entry in answer.explained))
        return {*answer.ruled_out, *answer.not_applicable, *found}

    @cached_property
    def configuration(self) -> dict[str, str]:
        """Returns the node's settings, with the versions that its input files show."""
        found: defaultdict[str, set[str]] = defaultdict(set)
        for entry in self.answer.inputs:
            for fact, value in entry.facts.items():
                if name := _FACTS.get((entry.kind.removesuffix(" -x"), fact)):
                    found[name].add(str(value))
        return {name: ", ".join(sorted(values)) for name, values in found.items()} | self.answer.configuration

    @property
    def side(self) -> Side:
        answer, job = self.answer, self.job
        side = Side(self.name, answer.host, answer.time, answer.period, None, profile_stride=self.profile_stride)
        if not job:
            return replace(side, server=next(iter(answer.signals.servers), None))
        return replace(side, job=job.id, steps=job.steps, goodput=job.goodput, requests=job.requests, server=job.server)

    def verdicts(self, case: str) -> list[Verdict]:
        return [verdict for verdict in self.answer.verdicts if verdict.case == case and verdict.kind != "note"]

    @cached_property
    def shares(self) -> dict[str, float]:
        """Returns, by case, the share that its worst hit job lost. For a period, only the loss within it counts."""
        spans, watched = spans_of(self.digests), {job.id: job.watched_s for job in self.answer.signals.jobs or ()}
        lost: defaultdict[tuple[str, str | None], float] = defaultdict(float)
        for verdict in self.answer.verdicts:
            span, watched_s = spans.get(verdict.id), watched.get(verdict.job or "")
            if verdict.lost:
                lost[verdict.case, verdict.job] += span.lost_s / watched_s if span and watched_s else verdict.lost.share
        return {case: min(1.0, share) for (case, _), share in sorted(lost.items(), key=lambda item: item[1])}

    def faults(self, case: str) -> Counter[tuple[bool, str]]:
        """Counts a case's risks by whether they warrant a drain and by their wording."""
        risks = {v.subject: v for v in self.verdicts(case) if not v.lost}.values()
        return Counter((v.drain, without_node_details(v.summary)) for v in risks)

    def state(self, case: str) -> str:
        """Returns a few words on how a case ended."""
        if case in self.shares:
            return f"stall of {percent(self.shares[case])}"
        if risks := self.faults(case).total():
            return "risk" if risks == 1 else count(risks, "risk")
        if case in self.answer.not_applicable:
            return "not applicable"
        if cause := next((entry.explained_by for entry in self.answer.explained if entry.case == case), None):
            return f"explained by {cause}"
        return "ruled out" if case in self.checked else "unchecked"

    @cached_property
    def _series_means(self) -> dict[str, float]:
        values: dict[str, list[float]] = {"cpu_mhz": [], "steal": []}
        for series in (one for digest in self.digests for one in digest.series if one.name in values):
            values[series.name] += (value for value in series.values if value is not None)
        return {name: fmean(some) for name, some in values.items() if some}

    def mean(self, figure_name: str) -> float | None:
        """Returns the mean of `cpu_mhz` or `steal` over the digests, or else its value in the answer."""
        if (mean := self._series_means.get(figure_name)) is not None:
            return mean
        clocks, cpu = self.answer.signals.clocks, self.answer.signals.cpu
        if figure_name == "steal":
            return fmean(cpu.steal) if cpu and cpu.steal else None
        return clocks.busy_mhz if clocks else None

    def bandwidth(self) -> dict[object, float]:
        """Returns the bus bandwidth of nccl-tests, keyed by the ranks and size that make runs comparable."""
        runs = (entry.facts for entry in self.answer.inputs if "busbw_at_largest" in entry.facts)
        return {(run.get("ranks"), run.get("largest_bytes")): float(run["busbw_at_largest"]) for run in runs}


def _verdict_changes(a: ComparedSide, b: ComparedSide) -> Iterator[Change]:
    """Yields the cases whose verdicts differ. It goes by case, as subjects and jobs are named differently elsewhere."""

    def gap(case: str) -> float:
        return b.shares.get(case, 0.0) - a.shares.get(case, 0.0)

    cases = {verdict.case for side in (a, b) for verdict in side.answer.verdicts if verdict.kind != "note"}
    drains = {verdict.case for side in (a, b) for verdict in side.answer.verdicts if verdict.drain}
    for case in sorted(cases, key=lambda case: (case not in drains, -abs(gap(case)), case)):
        if case in a.shares and case in b.shares:
            alike = abs(gap(case)) < LEAST_SHARE
        else:
            alike = case not in a.shares and case not in b.shares and a.faults(case) == b.faults(case)
        if alike:
            continue
        label, worse = ("B", b) if gap(case) > 0 or (not gap(case) and b.faults(case) - a.faults(case)) else ("A", a)
        verdict = (worse.verdicts(case) or b.verdicts(case) or a.verdicts(case))[0]
        states = a.state(case), b.state(case)
        text = "another risk" if states[0] == states[1] else states[1]
        cause = without_share(verdict.summary)
        yield Change("verdict", case, *states, f"{case}: {states[0]} in A, {text} in B. In {label}: {cause}")


def _parse_settings(text: str) -> dict[str, str]:
    """Parses a list of `name=value` words, such as a kernel's command line."""
    try:
        words = shlex.split(text)
    except ValueError:
        words = text.split()
    values: dict[str, list[str]] = {}
    for name, sign, value in (word.partition("=") for word in words):
        values.setdefault(name, []).append(value if sign else "set")
    return {name: ",".join(dict.fromkeys(given)) for name, given in values.items()}


def _is_same(name: str, old: str, new: str) -> bool:
    try:
        return old == new or abs(float(old) - float(new)) <= TOLERANCES[name] * float(old)
    except (KeyError, ValueError):
        return False


def significance_order(name: str) -> tuple[int, str]:
    """Returns a sort key that puts the settings first which most often explain a slow node."""
    places = (index for index, start in enumerate(_SIGNIFICANT_SETTINGS) if name.startswith(start))
    return next(places, len(_SIGNIFICANT_SETTINGS)), name


def setting_changes(a: Mapping[str, str], b: Mapping[str, str]) -> Iterator[Change]:
    """Yields the differences in the settings that both sides have."""
    for name in sorted(a.keys() & b.keys(), key=significance_order):
        old, new = (_parse_settings(side[name]) if name in _LISTS else {name: side[name]} for side in (a, b))
        for key in sorted(old | new):
            if not (key in old and key in new and _is_same(key, old[key], new[key])):
                label = f"{_LISTS[name]} {key}" if name in _LISTS else key
                text = f"{label}: {old.get(key, 'not set')} in A, {new.get(key, 'not set')} in B"
                yield Change("configuration", key, old.get(key), new.get(key), text)


def _signal_changes(a: ComparedSide, b: ComparedSide) -> Iterator[Change]:
    old, new = a.mean("cpu_mhz"), b.mean("cpu_mhz")
    if old and new and abs(new - old) >= 2 * LEAST_SHARE * old:
        text = f"clock of busy CPUs: {old:.0f} MHz in A, {new:.0f} MHz in B"
        yield Change("signal", "busy_mhz", round(old), round(new), text)
    old, new = a.mean("steal"), b.mean("steal")
    if old is not None and new is not None and abs(new - old) >= 2 * LEAST_SHARE:
        text = f"steal: {percent(old)} in A, {percent(new)} in B"
        yield Change("signal", "steal", round(old, 3), round(new, 3), text)
    for run, old in a.bandwidth().items():
        if (new := b.bandwidth().get(run)) is not None and abs(new - old) >= LEAST_SHARE * old:
            text = f"bus bandwidth: {figure(old)} GB/s in A, {figure(new)} GB/s in B"
            yield Change("signal", "busbw", old, new, text)


def _ledger_changes(a: JobSignal | None, b: JobSignal | None) -> Iterator[Change]:
    parts = LedgerShares.__struct_fields__ if a and b else ()
    pairs = {part: (getattr(a and a.ledger, part), getattr(b and b.ledger, part)) for part in parts}
    known = {part: pair for part, pair in pairs.items() if None not in pair}
    if any((old is None) != (new is None) for old, new in pairs.values()):
        del known["other"]  # it holds what one side cannot tell apart
    for part, (old, new) in sorted(known.items(), key=lambda item: -abs(item[1][1] - item[1][0])):
        if abs(new - old) >= LEAST_SHARE:
            yield Change("ledger", part, old, new, f"{LEDGER_PARTS[part]}: {percent(old)} in A, {percent(new)} in B")


def _self_times(folded: Folded) -> Iterator[tuple[str, int]]:
    """Yields each stack's innermost frame, or Python function, and weight, without idle CPUs and stallwatch."""
    for stack, weight in folded.items():
        frames = stack.split(";")
        while len(frames) > 1 and frames[-1].startswith("[") and any(frame.endswith(")") for frame in frames):
            frames.pop()
        if frames[0] != "stallwatch" and not (frames[0].startswith("swapper") and "irq" not in stack):
            yield frames[-1] if not frames[-1].startswith("[") else f"{frames[-1]} in {frames[0]}", weight


def _self_time_shares(folded: Folded) -> dict[str, float]:
    """Returns the share of CPU time by innermost frame or Python function."""
    own, total = count_heaviest(_self_times(folded))
    return {frame: round(weight / total, 3) for frame, weight in own.items() if weight}


def _profile_changes(a: Folded | None, b: Folded | None) -> Iterator[Change]:
    old, new = (_self_time_shares(a), _self_time_shares(b)) if a and b else ({}, {})
    pairs = ((frame, old.get(frame, 0.0), new.get(frame, 0.0)) for frame in sorted(old | new))
    for frame, before, after in sorted(pairs, key=lambda row: -abs(row[2] - row[1]))[:MOST_FRAMES]:
        if abs(after - before) >= 2 * LEAST_SHARE:
            text = f"CPU time in {frame}: {percent(before)} in A, {percent(after)} in B"
            yield Change("frame", frame, before, after, text)


def _if_alike(
    a: ComparedSide, b: ComparedSide, shared: Sequence[str], waits: Sequence[Change]
) -> tuple[str, bool | None]:
    """Returns the summary, and whether the host has changed, for two sides whose verdicts and settings agree."""
    for wait in waits:
        explaining = (case.id for case in CASES.values() if case.explains_wait == wait.name)
        if case := next((case for case in explaining if case not in shared), None):
            return f"No cause is found, but {case} is unchecked, and the job's time differs: {wait.summary}", None
    if faults := [v for v in b.answer.verdicts if v.alarming and v.owner != "job" and a.verdicts(v.case)]:
        return f"The two do not differ, and both have {some_of(dict.fromkeys(v.case for v in faults))}", False
    if len(shared) < LEAST_COMPARED:
        only = f", only {some_of(shared)}" if shared else ""
        return f"The two show too little of the host to be compared{only}", None
    return UNCHANGED, False


def _on_the_same_server(a: ComparedSide, b: ComparedSide) -> tuple[ComparedSide, ComparedSide]:
    """Returns the sides with one server picked on both, where they have the same ones. Else they stay as they are."""
    serves = a.job and b.job and a.job.is_server and b.job.is_server
    job = most_changed(a.answer.signals.jobs or (), b.answer.signals.jobs or ()) if serves else None
    return (dataclasses.replace(a, job_id=job), dataclasses.replace(b, job_id=job)) if job else (a, b)


def compare(a: ComparedSide, b: ComparedSide) -> Difference:
    """Returns all differences between two sides, and a summary that names the most significant one."""
    a, b = _on_the_same_server(a, b)
    settings = a.configuration.keys() & b.configuration.keys()
    shared = sorted({*a.checked & b.checked, *(name for name in settings if a.configuration[name])})
    verdicts, ledger = list(_verdict_changes(a, b)), list(_ledger_changes(a.job, b.job))
    causes = {v.case: v.requests.cause for side in (a, b) for v in side.answer.verdicts if v.requests}
    not_of_the_host = [change for change in verdicts if causes.get(change.name, "host") != "host"]
    verdicts = [change for change in verdicts if change not in not_of_the_host]
    # A verdict whose case the other side could not check may be on both.
    unsure = [change for change in verdicts if change.name not in shared]
    sure = [change for change in verdicts if change.name in shared]
    sure += (*setting_changes(a.configuration, b.configuration), *_signal_changes(a, b))
    changed: bool | None
    if sure:
        summary, changed = sure[0].summary, True
    else:
        summary, changed = (unsure[0].summary, None) if unsure else _if_alike(a, b, shared, ledger)
    one_sided = (a.checked ^ b.checked) | (a.configuration.keys() ^ b.configuration.keys())
    first, second = a.side, b.side
    if (first.steps or second.steps) and not are_comparable(first, second):
        one_sided.add("steps")
    if (first.requests or second.requests) and not have_requests(first, second):
        one_sided.add("requests")
    for headline_of in (steps_headline, requests_headline):
        if a.job and b.job and (headline := headline_of(first, second, (a.job.name, b.job.name))):
            summary = f"{headline}. {summary}"
    of_work = *not_of_the_host, *step_changes(first, second), *request_changes(first, second)
    return Difference(
        a=first,
        b=second,
        summary=summary,
        host_changed=changed,
        changes=(*sure, *unsure, *of_work, *ledger, *_profile_changes(a.profile, b.profile)),
        compared=tuple(shared),
        not_compared=tuple(sorted(one_sided - {change.name for change in unsure})),
    )
