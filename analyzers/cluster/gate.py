"""Compares a node's results with a reference, and explains the gap as far as the evidence goes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, stdev
from typing import Literal

from msgspec.structs import asdict, replace

from stallwatch.analyzers.case import fact
from stallwatch.analyzers.cases.below_reference import CASE, ReferenceLimits
from stallwatch.analyzers.history.comparison import setting_changes
from stallwatch.errors import StallwatchError
from stallwatch.schema.acceptance import Acceptance, Accepted, Measure, Outcome, Reference
from stallwatch.schema.differences import Change
from stallwatch.schema.verdicts import Answer, Lost, Unchecked, Verdict, worst_first
from stallwatch.text import figure, some_of
from stallwatch.util.ids import id_of

# If the reference has one of these settings and the node does not, a device is missing: it was not merely unread.
_INVENTORY = ("gpus", "rdma_ports", "nic_mbit_per_s", "nvme_firmware")


def merged(measures: Iterable[Measure]) -> tuple[Measure, ...]:
    """Merges measures of the same kind, name, unit and shape into one, as repeated runs."""
    found: dict[object, Measure] = {}
    for one in measures:
        key = one.kind, one.name, one.unit, tuple(sorted(one.shape.items()))
        earlier = found.get(key)
        found[key] = (
            replace(one, values=earlier.values + one.values, seconds=earlier.seconds + one.seconds) if earlier else one
        )
    return tuple(found.values())


def causes_of(answer: Answer) -> dict[str, float]:
    """Returns, by case, the share of the whole run that it took. The answer has to be on one job."""
    watched, causes = {job.id: job.watched_s for job in answer.signals.jobs or ()}, dict[str, float]()
    for verdict in (one for one in answer.verdicts if one.kind != "note"):
        lost, watched_s = verdict.lost, watched.get(verdict.job or "")
        share = lost.share if lost else 0.0
        if lost and watched_s:
            share = min(share, lost.seconds / watched_s)
        causes[verdict.case] = round(min(1.0, causes.get(verdict.case, 0.0) + share), 3)
    return causes


def merged_answers(answers: Sequence[Answer]) -> Answer:
    """Returns the last run's answer, with each cause's worst verdict of all runs and its mean share over them."""
    shares = [causes_of(answer) for answer in answers]
    every = [verdict for answer in answers for verdict in answer.verdicts]
    verdicts = {(one.case, "" if one.lost else one.subject): one for one in reversed(worst_first(every))}
    for key, verdict in verdicts.items():
        if verdict.lost:
            share = round(sum(one.get(verdict.case, 0.0) for one in shares) / len(shares), 3)
            seconds = sum(one.lost.seconds for one in every if one.lost and one.case == verdict.case)
            verdicts[key] = replace(verdict, lost=replace(verdict.lost, share=share, seconds=round(seconds, 1)))
    last, raised = answers[-1], {case for case, _ in verdicts}
    return replace(
        last,
        verdicts=worst_first(verdicts.values()),
        ruled_out=tuple(case for case in last.ruled_out if case not in raised),
        unchecked=tuple(one for one in last.unchecked if one.case not in raised),
        configuration={name: value for answer in answers for name, value in answer.configuration.items()},
    )


def _mismatches(good: Measure, own: Measure) -> list[str]:
    """Returns the reasons for which two measures cannot be compared."""
    differing = (name for name in good.shape if own.shape.get(name, good.shape[name]) != good.shape[name])
    reasons = [f"{name} is {own.shape[name]}, and {good.shape[name]} in the reference" for name in differing]
    if own.unit != good.unit:
        reasons.append(f"it is in {own.unit or 'no unit'}, and the reference in {good.unit or 'none'}")
    return reasons


def _pairs(reference: Sequence[Measure], results: Sequence[Measure]) -> Iterator[tuple[Measure, Measure]]:
    """Pairs the reference's measures with the node's, and raises if the runs are not alike.

    For each kind that the results have, every measure of the reference needs its match. For a training log, only the
    figures that both have are paired.
    """
    if not (kinds := {one.kind for one in results} & {one.kind for one in reference}):
        raise StallwatchError(
            f"unlike runs: the result is of {results[0].kind}, and the reference of {reference[0].kind}"
        )
    wanted = [one for one in reference if one.kind in kinds - {"training"}]
    if "training" in kinds:
        steps = [one for one in reference if one.kind == "training"]
        wanted += [one for one in steps if any(own.name == one.name for own in results)] or steps
    for good in wanted:
        of_kind = [own for own in results if own.kind == good.kind]
        # fio's jobs are named by the user, so one that is alone may go by any name.
        alone = good.kind == "fio" and all(
            len({one.name.rpartition(" ")[0] for one in side if one.kind == "fio"}) == 1 for side in (wanted, results)
        )
        named = [own for own in of_kind if own.name == good.name]
        named = named or [own for own in of_kind if alone and own.name.split()[-1] == good.name.split()[-1]]
        if not named:
            raise StallwatchError(
                f"unlike runs: the result has no {good.name}, only {some_of(one.name for one in of_kind)}"
            )
        like = [own for own in named if not _mismatches(good, own)]
        strays = [own for own in named if all(_mismatches(one, own) for one in wanted)]
        if strays or not like:
            raise StallwatchError(f"unlike runs of {good.name}: {'; '.join(_mismatches(good, (strays or named)[0]))}")
        # A reference with no `scale` holds the numbers of the user's pattern as they were printed.
        scales = [own.scale if own.scale and good.scale is None else 1.0 for own in like]
        values = (value / scale for own, scale in zip(like, scales, strict=True) for value in own.values)
        yield good, replace(like[0], values=tuple(values))


def _noise(good: Sequence[float], own: Sequence[float]) -> float | None:
    """Returns two standard errors of the ratio. A side with one run is taken to scatter as the other does."""
    scatters = [stdev(runs) / fmean(runs) if len(runs) > 1 and any(runs) else None for runs in (good, own)]
    if (known := next((one for one in scatters if one is not None), None)) is None:
        return None
    sides = zip(scatters, (good, own), strict=True)
    errors = ((known if scatter is None else scatter) / math.sqrt(len(runs)) for scatter, runs in sides)
    return 2 * math.hypot(*errors)


def _refuse_if_far_faster(good: Measure, own: Measure, limits: ReferenceLimits) -> None:
    """Raises if the node is implausibly faster than the reference.

    It compares the fastest runs, so that one in another unit cannot hide among its repeats.
    """
    usual, measured = (min(one.values) if good.is_time else max(one.values) for one in (good, own))
    speedup = usual / (measured or math.inf) if good.is_time else measured / usual
    if speedup > limits.max_speedup:
        raise StallwatchError(
            f"unlike runs of {good.name}: {f'{figure(measured)} {good.unit}'.strip()} against {figure(usual)} would be"
            f" {figure(speedup)} times the reference's speed; check that both ran the same work and log the same unit"
        )


def _outcome(good: Measure, own: Measure, limits: ReferenceLimits) -> Outcome:
    usual, measured = fmean(good.values), fmean(own.values)
    if not usual:
        raise StallwatchError(f"the reference's {good.name} is 0, so nothing can be measured against it")
    _refuse_if_far_faster(good, own, limits)
    ratio = usual / (measured or math.inf) if good.is_time else measured / usual
    noise = _noise(good.values, own.values)
    # Erratic runs do not excuse a node whose best one is under the bar of the reference's worst.
    if good.is_time:
        best = max(good.values) / (min(own.values) or math.inf)
    else:
        best = max(own.values) / (min(good.values) or 1)
    result: Literal["passed", "within noise", "too noisy", "below"] = "below"
    if ratio >= limits.min_share - 1e-9:
        result = "passed"
    elif noise is not None and 1 - ratio <= noise:
        result = "too noisy" if noise > limits.max_noise or best < limits.min_share else "within noise"
    return Outcome(
        name=good.name,
        unit=good.unit,
        reference=float(f"{usual:.6g}"),
        measured=float(f"{measured:.6g}"),
        ratio=round(ratio, 4),
        noise=noise and round(noise, 4),
        runs=len(own.values),
        reference_runs=len(good.values),
        result=result,
    )


def _changes(reference: Reference, seen: Answer) -> tuple[Change, ...]:
    """Returns the settings in which the node differs from the reference."""
    own = seen.configuration
    if reference.configuration and "kernel" in own:  # a whole node was looked at
        own = {name: "none" for name in _INVENTORY if name in reference.configuration} | own
    changes = setting_changes(reference.configuration, own)
    return tuple(
        replace(one, summary=f"{one.name}: {one.b or 'not set'}, and {one.a or 'not set'} in the reference")
        for one in changes
    )


def outcome_text(one: Outcome) -> str:
    text = f"{one.name} is {figure(one.measured)} {one.unit}".strip()
    ratio = math.floor(1000 * one.ratio + 1e-6) / 10  # so that what fails never reads as the bar itself
    return f"{text} against {figure(one.reference)}: {ratio:g}% of the reference's speed"


def _verdict(seen: Answer, worst: Outcome, seconds: float, acceptance: Acceptance, drain: bool) -> Verdict:
    """Builds the verdict for a node that is slower than the reference."""
    gap, rest = acceptance.gap or 0.0, acceptance.unexplained or 0.0
    causes = [one for one in seen.verdicts if one.kind != "note"]
    steps = [f"mend {some_of(dict.fromkeys(one.case for one in causes))}"] if causes else []
    if acceptance.changes:
        steps.append(f"set {some_of(one.name for one in acceptance.changes)} as on the reference")
    fallback = "record both nodes with `stallwatch run --record FILE -- CMD`, and compare them with `stallwatch diff`"
    remedy = "; ".join(steps) or fallback
    return Verdict(
        id=id_of(seen.host, worst.name, seen.time),
        case=CASE.id,
        kind="stall",
        owner="node",
        state="open",
        since=seen.time,
        subject=worst.name,
        summary=f"{outcome_text(worst)}; of the gap of {100 * gap:.1f} points, {100 * rest:.1f} are unexplained",
        lost=Lost(round(gap, 3), round(gap * seconds, 1), round(gap, 3)),
        evidence=(
            fact("measured", worst.measured, worst.unit, "the result"),
            fact("reference", worst.reference, worst.unit, "the reference"),
            *([fact("noise", 100 * worst.noise, "%", "the repeats")] if worst.noise is not None else []),
            fact("unexplained", 100 * rest, "%", "the gap, less the stalls"),
        ),
        remedy=f"{remedy[0].upper()}{remedy[1:]}.",
        verify="`stallwatch accept` passes.",
        drain=drain,
    )


def accept(
    reference: Reference, results: Sequence[Measure], seen: Answer, limits: ReferenceLimits, *, drain: bool = False
) -> Accepted:
    """Judges a node's results against the reference. `seen` is what is known of the node during the runs."""
    pairs = list(_pairs(reference.measures, merged(results)))
    outcomes = sorted((_outcome(good, own, limits) for good, own in pairs), key=lambda one: one.ratio)
    below, noisy = ([one for one in outcomes if one.result == result] for result in ("below", "too noisy"))
    first = (below or noisy or outcomes)[0]
    word = {"below": "Failed", "too noisy": "Too noisy to tell", "within noise": "Passed, within the noise"}
    remarks = [
        f"the reference's {kind} is not compared"
        for kind in {one.kind for one in reference.measures} - {one.kind for one in results}
    ]
    if not (reference.configuration and seen.configuration):
        remarks.append("the configuration is not compared: that takes a command, --here or --node, on both nodes")
    acceptance = Acceptance(
        summary=f"{word.get(first.result, 'Passed')}: {outcome_text(first)}",
        passed=not (below or noisy),
        min_share=limits.min_share,
        outcomes=tuple(outcomes),
        changes=_changes(reference, seen),
        remarks=tuple(remarks),
    )
    if below:
        gap = round(1 - first.ratio, 4)
        # A run that loses a share s of its time is as fast as 1 - s.
        own, theirs = (min(0.999, sum(causes.values())) for causes in (causes_of(seen), reference.causes))
        explained = round(min(gap, max(0.0, 1 - (1 - own) / (1 - theirs))), 4)
        acceptance = replace(acceptance, gap=gap, explained=explained, unexplained=round(gap - explained, 4))
        seconds = next(own.seconds for good, own in pairs if good.name == first.name)
        watched_s = max((job.watched_s for job in seen.signals.jobs or ()), default=0.0)
        verdicts = (_verdict(seen, first, seconds or watched_s, acceptance, drain), *seen.verdicts)
    else:
        # The result shows that its stalls do no harm, and a risk that the good node has too is none of this node's.
        verdicts = worst_first(
            one if one.drain or not (one.lost or one.case in reference.causes) else replace(one, kind="note")
            for one in seen.verdicts
        )
        if faults := [one.case for one in verdicts if one.alarming]:
            text = f"Failed: the node has {some_of(dict.fromkeys(faults))}, though {outcome_text(first)}"
            acceptance = replace(acceptance, summary=text, passed=False)
    if acceptance.passed and acceptance.changes:
        differing = some_of(one.name for one in acceptance.changes)
        acceptance = replace(acceptance, summary=f"{acceptance.summary}; but it differs in {differing}")
    why = Unchecked(CASE.id, "the runs scatter too much", "repeat them more often, on a quiet node")
    return replace(
        Accepted(**asdict(seen), acceptance=acceptance),
        verdicts=verdicts,
        ruled_out=seen.ruled_out if below or noisy else (CASE.id, *seen.ruled_out),
        not_applicable=tuple(case for case in seen.not_applicable if case != CASE.id),
        unchecked=(why, *seen.unchecked) if noisy and not below else seen.unchecked,
    )
