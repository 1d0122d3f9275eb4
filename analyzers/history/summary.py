"""Builds one answer, and one profile, from the digests of a period."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import concerns, explained_cases
from stallwatch.analyzers.answer.ledgers import LEAST_DETAIL_SHARE, MAX_DETAILS, MAX_PAST_RANKS, with_cost
from stallwatch.analyzers.answer.requests import merge_servers
from stallwatch.analyzers.answer.steps import merge_steps
from stallwatch.analyzers.answer.usage import WeightedMeans
from stallwatch.analyzers.engine.neighbours import without_neighbours
from stallwatch.analyzers.engine.repeats import without_repeats
from stallwatch.config import PriceConfig
from stallwatch.schema.history import Digest, VerdictSpan
from stallwatch.schema.signals import JobSignal, LedgerDetail, LedgerShares, RankSignal
from stallwatch.schema.verdicts import Answer, Unchecked, Verdict, worst_first
from stallwatch.util.profiles import line_of, pids_of

Weighted = Sequence[tuple[float, JobSignal | RankSignal]]


def spans_of(digests: Iterable[Digest]) -> dict[str, VerdictSpan]:
    """Merges the spans of all the digests into one for each verdict, by its id."""
    spans: dict[str, VerdictSpan] = {}
    for one in (span for digest in digests for span in digest.spells):
        if earlier := spans.get(one.id):
            lost_s, lost_gpu_s = earlier.lost_s + one.lost_s, earlier.lost_gpu_s + one.lost_gpu_s
            one = replace(one, first_time=earlier.first_time, lost_s=lost_s, lost_gpu_s=lost_gpu_s)
        spans[one.id] = one
    return spans


def spans_by_job(digests: Iterable[Digest]) -> defaultdict[str | None, list[VerdictSpan]]:
    """Groups the digests' verdict spans by the job that lost the time."""
    spans: defaultdict[str | None, list[VerdictSpan]] = defaultdict(list)
    for digest in digests:
        job_of = {verdict.id: verdict.job for verdict in digest.answer.verdicts}
        for span in digest.spells:
            spans[span.job or job_of.get(span.id)].append(span)
    return spans


def _ledger(parts: Weighted) -> LedgerShares | None:
    """Returns the time-weighted mean of the parts' ledgers."""
    known = [(seconds, one.ledger) for seconds, one in parts if one.ledger and seconds]
    if not known:
        return None
    whole_s, means = sum(seconds for seconds, _ in known), {}
    for name in LedgerShares.__struct_fields__:
        seen = [seconds * share for seconds, ledger in known if (share := getattr(ledger, name)) is not None]
        means[name] = round(sum(seen) / whole_s, 3) if seen else None
    return replace(known[0][1], **means)


def _details(parts: Weighted) -> tuple[LedgerDetail, ...]:
    whole_s = sum(seconds for seconds, one in parts if one.ledger) or 1.0
    shares: defaultdict[tuple[str, str], float] = defaultdict(float)
    own = {(detail.part, detail.name) for _, one in parts for detail in one.details if detail.own}
    for seconds, one in parts:
        for detail in one.details:
            shares[detail.part, detail.name] += detail.share * seconds / whole_s
    ranked = sorted(shares.items(), key=lambda item: -item[1])[:MAX_DETAILS]
    return tuple(
        LedgerDetail(*key, round(share, 3), key in own) for key, share in ranked if share >= LEAST_DETAIL_SHARE
    )


def _rank(parts: Sequence[tuple[float, RankSignal]]) -> RankSignal:
    means = WeightedMeans(
        (seconds, {name: value})
        for seconds, rank in parts
        for name, value in (("sm_active", rank.sm_active), ("sm_mhz", rank.sm_mhz))
        if value is not None
    )
    steps = merge_steps([rank.steps for _, rank in parts])
    return replace(parts[-1][1], ledger=_ledger(parts), details=_details(parts), steps=steps, **means.values())


def _goodput(parts: Sequence[JobSignal]) -> float | None:
    known = [(part.steps.span_s, part.goodput) for part in parts if part.steps and part.goodput is not None]
    whole_s = sum(seconds for seconds, _ in known)
    return round(sum(seconds * share for seconds, share in known) / whole_s, 3) if whole_s else None


def _job(parts: Sequence[JobSignal], spans: Sequence[VerdictSpan], price: PriceConfig) -> JobSignal:
    """Merges one job's signals from several digests."""
    by_rank: defaultdict[int, list[tuple[float, RankSignal]]] = defaultdict(list)
    for part in parts:
        for rank in part.ranks:
            by_rank[rank.pid].append((part.watched_s, rank))
    longest = set(sorted(by_rank, key=lambda pid: -sum(seconds for seconds, _ in by_rank[pid]))[:MAX_PAST_RANKS])
    weighted, watched_s = [(part.watched_s, part) for part in parts], sum(part.watched_s for part in parts)
    hours = sum(part.gpu_hours or (part.productive_gpu_hours or 0) + (part.lost_gpu_hours or 0) for part in parts)
    steps = merge_steps([part.steps for part in parts])
    unknown = next(filter(None, (part.steps_unknown for part in reversed(parts))), None)
    whole = replace(
        next((part for part in reversed(parts) if part.ranks), parts[-1]),
        ledger=_ledger(weighted),
        details=_details(weighted),
        ranks=tuple(_rank(signals) for pid, signals in by_rank.items() if pid in longest),
        usage=WeightedMeans((part.watched_s, part.usage) for part in parts).values(),
        watched_s=round(watched_s, 1),
        gpus=max(part.gpus for part in parts),
        steps=steps,
        steps_unknown=None if steps and steps.phases else unknown,
        goodput=_goodput(parts),
        overlaps=tuple(dict.fromkeys(job for part in parts for job in part.overlaps)),
    )
    whole = merge_servers(whole, parts)
    return with_cost(whole, hours, sum(one.lost_s for one in spans), sum(one.lost_gpu_s for one in spans), price)


def _jobs(digests: Sequence[Digest], wanted: Collection[str], price: PriceConfig) -> tuple[JobSignal, ...] | None:
    if all(digest.answer.signals.jobs is None for digest in digests):
        return None
    parts: defaultdict[str, list[JobSignal]] = defaultdict(list)
    for job in (job for digest in digests for job in digest.answer.signals.jobs or ()):
        if not wanted or job.id in wanted:
            parts[job.id].append(job)
    spans = spans_by_job(digests)
    return tuple(_job(signals, spans[name], price) for name, signals in parts.items())


def _case_results(digests: Iterable[Digest]) -> dict[str, Unchecked | bool]:
    """Returns, by case, why it is unchecked, or else whether it applies. The rule is that of `AnswerBuilder`."""
    results: dict[str, Unchecked | bool] = {}
    coverage: Counter[str] = Counter()
    for digest in digests:
        answer = digest.answer
        said: dict[str, Unchecked | bool] = dict.fromkeys((*answer.ruled_out, *(v.case for v in answer.verdicts)), True)
        said |= dict.fromkeys(answer.not_applicable, False) | {entry.case: entry for entry in answer.unjudged}
        said |= {entry.case: True for entry in answer.explained}
        for case, result in said.items():
            if case in digest.sight:
                coverage[case] += digest.sight[case]
            elif case in coverage:
                continue
            if isinstance(result, Unchecked) or coverage[case] >= 0 or case not in results:
                results[case] = result
    return results


def answer_of(
    digests: Sequence[Digest], verdicts: Iterable[Verdict], jobs: Collection[str], price: PriceConfig
) -> Answer:
    """Builds the answer on a period.

    The jobs' figures cover all of it. The other signals and the configuration are those of its end.
    """
    last = digests[-1].answer
    listed = worst_first(without_repeats([verdict for verdict in verdicts if concerns(verdict, jobs)], jobs))
    raised = {verdict.case for verdict in listed}
    symptoms = ((one.case, one.explained_by or "") for digest in digests for one in digest.answer.explained)
    explained = explained_cases(symptoms, raised)
    results = {case: result for case, result in (_case_results(digests) | explained).items() if case not in raised}
    configuration = {name: value for digest in digests for name, value in digest.answer.configuration.items()}
    answer = replace(
        last,
        verdicts=listed,
        ruled_out=tuple(case for case, result in results.items() if result is True),
        not_applicable=tuple(case for case, result in results.items() if result is False),
        unchecked=tuple(result for result in results.values() if isinstance(result, Unchecked)),
        signals=replace(last.signals, jobs=_jobs(digests, jobs, price)),
        configuration=configuration,
    )
    return without_neighbours(answer, jobs)


def matching_jobs(members: Mapping[str, Collection[int]], wanted: str) -> list[str]:
    """Returns the jobs that `wanted` names.

    It may be a job's id, the part of that after the colon, its cgroup's folder, or else one of its processes.
    """
    kind, _, rest = wanted.partition(":")
    if named := [job for job in members if wanted in (job, job.partition(":")[2])]:
        return named
    if kind == "cgroup":
        folder = "/" + rest.strip("/")
        return sorted((j for j in members if j.startswith("cgroup:") and folder.endswith(j[7:])), key=len)[-1:]
    return [job for job, pids in members.items() if kind == "pid" and rest.isdecimal() and int(rest) in pids]


def add_profile(folded: Counter[str], digest: Digest, wanted: Collection[str], *, off_cpu: bool) -> None:
    """Adds a digest's stacks of the wanted jobs to `folded`. `pid:N` picks one process, unless it is a job."""
    named = [job for one in wanted for job in matching_jobs(digest.members, one) if job == one or one[:4] != "pid:"]
    pids = {pid for job in named for pid in digest.members[job]} | pids_of(wanted)
    for stack in (digest.off_cpu or ()) if off_cpu else digest.on_cpu:
        if not wanted or stack.pid in pids:
            folded[line_of(stack)] += stack.count
