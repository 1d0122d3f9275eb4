"""Merges the samples of one node's files for the cases, and merges the cases' answers for the user."""

from collections.abc import Iterator, Sequence

from msgspec import json
from msgspec.structs import replace

from stallwatch.analyzers.registry import CASES
from stallwatch.probes.files.reader import Reading
from stallwatch.probes.files.registry import READERS
from stallwatch.probes.registry import PROBES
from stallwatch.samples import AnySample, Frame, Missing
from stallwatch.samples.devices import Gpus
from stallwatch.samples.environment import Views
from stallwatch.samples.ranks import RankStates
from stallwatch.schema.verdicts import NO_FILE, Answer, Unchecked, Verdict, worst_first
from stallwatch.text import some_of
from stallwatch.util.ids import id_of

TREE = "copied /proc and /sys"
MAX_EVIDENCE = 16
WRAPPED = "the lines of its file are wrapped"


def _missing_sample(sample_type: type) -> Missing:
    """Returns the `Missing` for a sample that no file gave, with the command whose output would give it."""
    command = next((reader.command for reader in READERS if reader.source_of is sample_type), None)
    enable = f"add the output of {command}" if command else "run `stallwatch check` beside the job"
    return Missing(kind=sample_type.__name__, reason=NO_FILE, enable=enable)


def _joined(sets: list[list[AnySample]]) -> list[list[AnySample]]:
    """Merges the samples that describe different things: all `Views`, and `Gpus` that share no address."""
    views = [sample for samples in sets for sample in samples if isinstance(sample, Views)]
    gpu_samples = [sample for samples in sets for sample in samples if isinstance(sample, Gpus)]
    gpus = tuple(gpu for sample in gpu_samples for gpu in sample.gpus)
    joined: list[AnySample] = []
    if views:
        lists = {
            name: sum((getattr(one, name) for one in views), ()) for name in ("collectives", "cufile", "topologies")
        }
        joined.append(replace(views[0], **lists))
    if gpu_samples and len({gpu.address for gpu in gpus}) == len(gpus):
        joined.append(replace(gpu_samples[0], gpus=gpus, unlisted=max(one.unlisted for one in gpu_samples)))
    kinds = tuple(map(type, joined))
    return [joined, *([sample for sample in samples if not isinstance(sample, kinds)] for samples in sets)]


def rounds(tree: Frame, readings: Sequence[Reading]) -> Iterator[tuple[AnySample, ...]]:
    """Yields the sets of samples on which to run the cases, since a case sees only one sample of each type.

    The first set has the largest sample of each type. Each further set puts one other file's samples in their place.
    """
    of_files = [samples for reading in readings for samples in (reading.samples_among(readings), *reading.repeats)]
    sets = _joined(
        [
            [sample for sample in tree.samples if not isinstance(sample, Missing)],
            *([replace(sample, clock=tree.clock) for sample in samples] for samples in of_files),
        ]
    )
    largest: dict[str, AnySample] = {probe.yields.__name__: _missing_sample(probe.yields) for probe in PROBES}
    largest[RankStates.__name__] = _missing_sample(RankStates)
    largest |= {sample.kind: sample for sample in tree.samples if isinstance(sample, Missing)}
    for samples in sorted(sets, key=lambda samples: len(json.encode(samples))):
        largest |= {type(sample).__name__: sample for sample in samples}
    if tree.samples:  # some probes give no sample from a tree's first snapshot
        sampled = {sample.kind if isinstance(sample, Missing) else type(sample).__name__ for sample in tree.samples}
        largest = {kind: one for kind, one in largest.items() if kind in sampled or not isinstance(one, Missing)}
    yield tuple(largest.values())
    for samples in sets:
        if any(largest[type(sample).__name__] is not sample for sample in samples):
            yield tuple((largest | {type(sample).__name__: sample for sample in samples}).values())


def _merged(answers: Sequence[Answer], verdicts: Sequence[Verdict], ruled_out: set[str], absent: set[str]) -> Answer:
    """Returns one answer with these verdicts, in which each other case is in exactly one list."""
    raised = {verdict.case for verdict in verdicts}
    reasons = {entry.case: entry for answer in reversed(answers) for entry in answer.unchecked}
    return replace(
        answers[0],
        host=some_of(dict.fromkeys(answer.host for answer in answers)),
        verdicts=worst_first(verdicts),
        ruled_out=tuple(case for case in CASES if case in ruled_out - raised),
        not_applicable=tuple(case for case in CASES if case in absent - ruled_out - raised),
        unchecked=tuple(reasons[case] for case in CASES if case in reasons.keys() - ruled_out - absent - raised),
    )


def of_one_node(answers: Sequence[Answer]) -> Answer:
    """Merges the answers of one node's rounds.

    A case that any of its files rules out is ruled out, and a fault that two of them show is one verdict.
    """
    verdicts: dict[tuple[str, str], Verdict] = {}
    for verdict in worst_first(verdict for answer in answers for verdict in answer.verdicts):
        name = id_of(verdict.id, verdict.summary)
        first = verdicts.setdefault((verdict.case, verdict.summary), replace(verdict, id=name))
        more = [one for one in verdict.evidence[:1] if one not in first.evidence]
        if more and len(first.evidence) < MAX_EVIDENCE:
            verdicts[verdict.case, verdict.summary] = replace(first, evidence=(*first.evidence, *more))
    ruled_out = {case for answer in answers for case in answer.ruled_out}
    return _merged(answers, list(verdicts.values()), ruled_out, set(answers[0].not_applicable))


def settled_only_by(trusted: Answer, answer: Answer) -> Answer:
    """Returns the answer, with a case unchecked where it takes a wrapped file to rule it out.

    `trusted` is the answer without such files.
    """
    settled = {*trusted.ruled_out, *trusted.not_applicable}
    doubted = [case for case in (*answer.ruled_out, *answer.not_applicable) if case not in settled]
    wrapped = (Unchecked(case, WRAPPED, "save it with its lines unbroken") for case in doubted)
    return replace(
        answer,
        ruled_out=tuple(case for case in answer.ruled_out if case in settled),
        not_applicable=tuple(case for case in answer.not_applicable if case in settled),
        unchecked=(*answer.unchecked, *wrapped),
    )


def of_nodes(answers: Sequence[Answer], across_nodes: Sequence[Verdict]) -> Answer:
    """Merges the nodes' answers and the verdicts of the cross-node steps into one answer.

    A case that is unchecked on any node is unchecked, except that a job's log need not be among each node's files.
    """
    unseen = [{entry.case for entry in answer.unchecked if entry.reason == NO_FILE} for answer in answers]
    seen_by_some = {case.id for case in CASES.values() if case.in_job_log} - set.intersection(*unseen)
    answers = [
        replace(answer, unchecked=tuple(one for one in answer.unchecked if one.case not in cases & seen_by_some))
        for answer, cases in zip(answers, unseen, strict=True)
    ]
    unchecked = {entry.case for answer in answers for entry in answer.unchecked}
    ruled_out = {case for answer in answers for case in answer.ruled_out} - unchecked
    absent = {case for answer in answers for case in answer.not_applicable} - unchecked
    verdicts = [verdict for answer in answers for verdict in answer.verdicts]
    return _merged(answers, [*verdicts, *across_nodes], ruled_out, absent)


def with_jobs(answer: Answer, jobs: Sequence[Answer]) -> Answer:
    """Adds the answers on whole jobs to that on their nodes. They settle the cases that judge all ranks together."""
    if not jobs:
        return answer
    of_ranks = {case.id for case in CASES.values() if case.of_ranks}
    unchecked = [entry for job in jobs for entry in job.unchecked if entry.case in of_ranks]
    ruled_out = {case for job in jobs for case in job.ruled_out if case in of_ranks}
    ruled_out -= {entry.case for entry in unchecked if entry.reason != NO_FILE}
    unchecked.sort(key=lambda entry: entry.reason != NO_FILE)  # the last reason for a case is the one that is given
    of_nodes = replace(answer, unchecked=(*answer.unchecked, *unchecked))
    verdicts = [*answer.verdicts, *of_one_node(jobs).verdicts]
    return _merged([of_nodes], verdicts, {*answer.ruled_out} - of_ranks | ruled_out, set(answer.not_applicable))
