"""Judges the profiler's traces of each job together, whichever ranks they are from."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import AnswerBuilder
from stallwatch.analyzers.engine.engine import Engine
from stallwatch.analyzers.findings.traces import TracedStall, TraceLimits
from stallwatch.analyzers.registry import CASES
from stallwatch.config import Config
from stallwatch.probes.files.intake.walk import FilePart
from stallwatch.samples import Frame
from stallwatch.samples.traces import RankTrace, Traces
from stallwatch.schema.verdicts import Answer, Lost, Unchecked, Verdict, worst_first
from stallwatch.text import printable
from stallwatch.util.ids import id_of


def _jobs(traces: Sequence[RankTrace]) -> list[list[RankTrace]]:
    """Groups the traces that have collectives by world size and last step. Where a rank repeats, by folder too."""
    alike: defaultdict[object, list[RankTrace]] = defaultdict(list)
    for trace in traces:
        has_peers = any(step.collectives for step in trace.steps)
        alike[(trace.world_size, trace.steps[-1].number) if has_peers else id(trace)].append(trace)
    jobs: defaultdict[object, list[RankTrace]] = defaultdict(list)
    for key, some in alike.items():
        repeats, seen = len({trace.rank for trace in some}) < len(some), Counter[object]()
        for trace in some:
            folder = trace.source.rpartition("/")[0] if repeats else ""
            seen[folder, trace.rank] += 1
            jobs[key, folder, seen[folder, trace.rank]].append(trace)
    return list(jobs.values())


def _judge(ranks: Sequence[RankTrace], config: Config, host: str, *, is_one_of_several: bool) -> Answer:
    """Returns the answer on one job, with the cost that its traces have measured."""
    engine = Engine(config, host, snapshots=True)
    engine.step(Frame(time=ranks[0].time or time.time(), clock=1.0, samples=(Traces(ranks=tuple(ranks)),)))
    answer = AnswerBuilder().add(engine).answer(engine, {}, 0)
    findings = [(case, one) for case, found in engine.outcomes.items() if isinstance(found, list) for one in found]
    costs = {(case, one.subject): one.cost for case, one in findings if isinstance(one, TracedStall)}

    def completed(verdict: Verdict) -> Verdict:
        if cost := costs.get((verdict.case, verdict.subject)):
            share = round(min(1.0, cost.share), 3)
            verdict = replace(verdict, lost=Lost(share, round(cost.seconds, 6), share))
        where = f"{printable(ranks[0].source.rpartition('/')[2])}: " if is_one_of_several else ""
        return replace(verdict, id=id_of(verdict.id, ranks[0].source), summary=where + verdict.summary)

    return replace(answer, verdicts=tuple(map(completed, answer.verdicts)))


def with_traces(answer: Answer, parts: Sequence[FilePart], config: Config) -> Answer:
    """Adds what the traces among these files show. They settle a case only if each job's traces do."""
    traces = [
        replace(one, partial="the lines of its file are wrapped") if part.is_wrapped else one
        for part in parts
        for _, reading in part.readings
        for one in reading.records
        if isinstance(one, RankTrace)
    ]
    if not traces:
        return answer
    jobs = _jobs(traces)
    judged = [_judge(ranks, config, answer.host, is_one_of_several=len(jobs) > 1) for ranks in jobs]
    verdicts = [*answer.verdicts, *(verdict for one in judged for verdict in one.verdicts)]
    cases = [case.id for case in CASES.values() if issubclass(case.limits, TraceLimits)]
    raised = {verdict.case for verdict in verdicts}
    reasons: dict[str, Unchecked] = {one.case: one for job in judged for one in job.unchecked if one.case in cases}
    ruled_out = {case for one in (answer, *judged) for case in one.ruled_out if case in cases} - reasons.keys()
    rest = [case for case in cases if case not in raised]
    return replace(
        answer,
        verdicts=worst_first(verdicts),
        ruled_out=_in_order({*answer.ruled_out} - {*cases} | ruled_out & {*rest}),
        not_applicable=_in_order({*answer.not_applicable} - {*cases} | {*rest} - ruled_out - reasons.keys()),
        unchecked=(
            *(reasons[case] for case in rest if case in reasons),
            *(one for one in answer.unchecked if one.case not in cases),
        ),
    )


def _in_order(cases: set[str]) -> tuple[str, ...]:
    return tuple(case for case in CASES if case in cases)
