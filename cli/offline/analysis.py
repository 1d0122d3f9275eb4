"""Runs `analyze`: sorts the files that were found by node, judges each node, and merges the results into one answer."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from stallwatch.cli.offline import collected, snapshots
from stallwatch.cli.offline.collected import TREE
from stallwatch.cli.offline.cross_node import judge_across
from stallwatch.cli.offline.file_nodes import Node, sort_by_node
from stallwatch.cli.offline.hints import most_helpful, without_requests_for
from stallwatch.cli.offline.stories import with_stories
from stallwatch.cli.offline.traces import with_traces
from stallwatch.cli.offline.whole_jobs import judge_jobs
from stallwatch.config import Config
from stallwatch.daemon.history.excerpt import read_excerpt
from stallwatch.daemon.history.reader import ALL
from stallwatch.daemon.history.replay import rejudge
from stallwatch.errors import StallwatchError
from stallwatch.probes.files.intake.walk import UNKNOWN, CopiedTree, FilePart, Found, Recording, walk
from stallwatch.probes.files.reader import known
from stallwatch.probes.files.registry import READERS
from stallwatch.probes.processes.targets import resolve_targets
from stallwatch.probes.system import identity
from stallwatch.samples import AnySample, Frame, Missing
from stallwatch.schema.verdicts import Answer, Input, Skipped, Verdict
from stallwatch.text import printable, some_of
from stallwatch.util.times import Range

INSTEAD = (
    "For a job that failed, give its whole log, and `sudo dmesg -T` and `nvidia-smi -q` of its nodes; for a slow one,"
    " a trace of PyTorch's profiler, or run `stallwatch check` beside it"
)


@dataclass(frozen=True)
class AnalyzeOptions:
    """Holds what the user asked of `analyze`: the config, the jobs and the range of time."""

    config: Config
    pids: Sequence[int] = ()
    cgroups: Sequence[str] = ()
    within: Range = ALL
    rejudge: bool = False
    own_config: bool = False
    """The user gave the config, so it also overrides the one stored in a recording."""
    jobs: Sequence[str] = ()

    @property
    def job_ids(self) -> tuple[str, ...]:
        return (*(f"pid:{pid}" for pid in self.pids), *(f"cgroup:{path}" for path in self.cgroups), *self.jobs)


@dataclass(frozen=True)
class Analysis:
    """Holds the answer for some files, and the answer on each of their nodes by itself."""

    answer: Answer
    nodes: Sequence[tuple[str, Answer]]
    """Each node's host name, or else its folder or file, with its own verdicts and settings."""


def analyze_paths(paths: Sequence[str], options: AnalyzeOptions) -> Answer:
    """Returns one answer for these files, folders and archives."""
    return analyze_found(paths, list(walk(paths, READERS)), options)


def _answer_of_recording(path: Path, jobs: tuple[str, ...], options: AnalyzeOptions) -> Answer:
    if options.rejudge:
        return rejudge(path, options.within, jobs, options.config if options.own_config else None)
    return read_excerpt(path, options.within, jobs).answer


def analyze_found(paths: Sequence[str], found: Sequence[Found], options: AnalyzeOptions) -> Answer:
    """Returns one answer for what `walk` found under the paths. Raises `StallwatchError` if nothing can be read."""
    return analysis_of(paths, found, options).answer


def analysis_of(paths: Sequence[str], found: Sequence[Found], options: AnalyzeOptions) -> Analysis:
    """Returns what `analyze_found` does, with the answer on each node."""
    config, pids, cgroups = options.config, options.pids, options.cgroups
    if (options.within or options.jobs) and not any(isinstance(one, Recording) for one in found):
        raise StallwatchError("--since, --until and --job choose from a recording, and there is none")
    skipped = [one for one in found if isinstance(one, Skipped)]
    parts = [one for one in found if isinstance(one, FilePart)]
    inputs, answers = _inputs(parts), []
    jobs = options.job_ids
    for recording in (one for one in found if isinstance(one, Recording)):
        try:
            answers.append(_answer_of_recording(Path(recording.name), jobs, options))
            inputs.append(Input(recording.name, "recording"))
        except StallwatchError as error:
            skipped.append(Skipped(recording.name, str(error).removeprefix(f"{recording.name}: ")))
    has_recording, by_node = bool(answers), [(answer.host, answer) for answer in answers]
    nodes, names = [], {id(one.tree): one.name for one in found if isinstance(one, CopiedTree)}
    for trees in snapshots.by_boot(one.tree for one in found if isinstance(one, CopiedTree)):
        last, where = trees[-1], names[id(trees[-1])]
        frames = snapshots.read_trees(trees, config, resolve_targets(last, pids, cgroups))
        if not any(map(_is_result, (sample for frame in frames for sample in frame.samples))):
            skipped.append(Skipped(where, "its /proc and /sys hold nothing that a case reads"))
            continue
        inputs += [Input(names[id(tree)], TREE) for tree in trees]
        host = identity.host_name(last)
        nodes.append(Node(host or where, frames, where, identity.configuration(last), host=host))
    if not inputs:
        raise StallwatchError(_why_nothing(paths, skipped))
    if jobs and not (answers or nodes):
        raise StallwatchError("--pid and --cgroup name jobs in a recording or a copied /proc, and there is none")
    nodes = sort_by_node(parts, nodes, paths)
    nodes = [node for node in nodes if not node.may_be_early_boot or _judge_parts(node, node.parts, config).verdicts]
    answers += [_judge(node, config, is_one_of_several=len(answers) + len(nodes) > 1) for node in nodes]
    for node, its in zip(nodes, answers[len(by_node) :], strict=True):
        by_node.append((node.host or node.name, replace(its, inputs=tuple(_inputs(node.parts)))))
    answer = collected.of_nodes(answers, judge_across(nodes, config))
    answer = with_traces(_with_jobs(answer, parts, skipped, config), parts, config)
    shows_no_cause = not any(verdict.alarming for verdict in answer.verdicts) and (parts or nodes)
    readings = [reading for part in parts for reading in part.readings]
    answer = replace(
        answer,
        inputs=tuple(inputs),
        skipped=tuple(skipped),
        collect=most_helpful(readings, has_recording=has_recording) if shows_no_cause else None,
        period=answer.period if len(answers) == 1 else None,
    )
    return Analysis(answer, by_node)


def _with_jobs(of_nodes: Answer, parts: Sequence[FilePart], skipped: Sequence[Skipped], config: Config) -> Answer:
    """Adds what the files show of whole jobs. A wrapped file rules no case out."""

    def judged(some: Sequence[FilePart]) -> Answer:
        return with_stories(of_nodes, judge_jobs(some, skipped, config, of_nodes.host), some)

    unwrapped = [part for part in parts if not part.is_wrapped]
    if len(unwrapped) == len(parts):
        return judged(parts)
    return collected.settled_only_by(judged(unwrapped), judged(parts))


def _inputs(parts: Sequence[FilePart]) -> list[Input]:
    """Lists what was read. Where a file has the lines of several hosts, each entry says whose it is."""
    parts_in_file = Counter(part.name for part in parts)
    return [
        Input(
            part.name,
            reader.kind,
            (known(host=part.host, of=part.label) if parts_in_file[part.name] > 1 else {}) | reading.facts,
        )
        for part in parts
        for reader, reading in part.readings
    ]


def _is_result(sample: AnySample) -> bool:
    """Returns whether a probe has read something, or has found its hardware to be absent."""
    return not isinstance(sample, Missing) or sample.absent


def _why_nothing(paths: Sequence[str], skipped: Sequence[Skipped]) -> str:
    """Returns the error message for paths of which nothing could be read."""
    reasons = some_of((f"{one.path}: {one.reason}" for one in skipped), 3)
    why = reasons if len(skipped) == 1 else f"nothing in {some_of(paths)} can be read; {reasons}"
    return f"{why}. {INSTEAD}" if any(one.reason == UNKNOWN for one in skipped) else why


def _judge_parts(node: Node, parts: Sequence[FilePart], config: Config) -> Answer:
    """Runs the cases on the node's trees together with these of its files."""
    *earlier, last = node.frames or [Frame(time=time.time(), clock=1.0, samples=())]
    name = printable(node.name if node.frames or node.label else os.path.basename(node.name.rstrip("/")) or node.name)
    return collected.of_one_node(
        [
            snapshots.judge_frames([*earlier, replace(last, samples=samples)], config, name, node.configuration)
            for samples in collected.rounds(last, [reading for part in parts for _, reading in part.readings])
        ]
    )


def _judge(node: Node, config: Config, *, is_one_of_several: bool) -> Answer:
    """Returns one node's answer.

    A wrapped file rules no case out, and a verdict names the host only if the files that are surely that host's show
    it.
    """
    answer = _judge_parts(node, node.parts, config)
    if len(unwrapped := [part for part in node.parts if not part.is_wrapped]) < len(node.parts):
        answer = collected.settled_only_by(_judge_parts(node, unwrapped, config), answer)
    verdicts = [_with_tree_paths(verdict, node.tree) for verdict in answer.verdicts]
    of_host = verdicts
    if verdicts and len(named := [part for part in node.parts if not part.is_host_presumed]) < len(node.parts):
        of_host = list(_judge_parts(node, named, config).verdicts)
    verdicts = [_with_hosts(one, node, is_one_of_several) if _is_among(one, of_host) else one for one in verdicts]
    return without_requests_for(node.readers, replace(answer, verdicts=tuple(verdicts)))


def _is_among(verdict: Verdict, others: Iterable[Verdict]) -> bool:
    """Returns whether one of the others tells of the same fault, and takes it to be at least as bad."""
    alike = (other for other in others if (other.case, other.subject) == (verdict.case, verdict.subject))
    return any((other.drain, other.alarming) >= (verdict.drain, verdict.alarming) for other in alike)


def _with_hosts(verdict: Verdict, node: Node, is_one_of_several: bool) -> Verdict:
    """Returns the verdict with its node's hosts, unless a job's log has named some. Among several, it says so first."""
    if verdict.hosts:
        return verdict
    where = node.host or node.label
    summary = f"{printable(where)}: {verdict.summary}" if where and is_one_of_several else verdict.summary
    return replace(verdict, hosts=node.hosts, summary=summary)


def _with_tree_paths(verdict: Verdict, tree: str) -> Verdict:
    """Returns the verdict with the tree's path before each source, since probes name a file as it was on the node."""
    inside = ("/proc/", "/sys/") if tree.strip("/") else ()
    evidence = (
        replace(one, source=tree + one.source) if one.source.startswith(inside) else one for one in verdict.evidence
    )
    return replace(verdict, evidence=tuple(evidence))
