"""Makes one answer, and one profile, of the digests of a period."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import concerns, explained_cases
from stallwatch.analyzers.answer.ledgers import LEAST_DETAIL_SHARE, MAX_DETAILS, MAX_PAST_RANKS, with_cost
from stallwatch.analyzers.answer.usage import Means
from stallwatch.analyzers.engine.neighbours import without_neighbours
from stallwatch.analyzers.engine.repeats import without_repeats
from stallwatch.config import PriceConfig
from stallwatch.schema.history import Digest, VerdictSpan
from stallwatch.schema.signals import JobSignal, LedgerDetail, LedgerShares, RankSignal
from stallwatch.schema.verdicts import Answer, Unchecked, Verdict, worst_first
from stallwatch.util.profiles import line_of, pids_of

Weighed = Sequence[tuple[float, JobSignal | RankSignal]]


def spells_of(digests: Iterable[Digest]) -> dict[str, VerdictSpan]:
    """By verdict, over all of them."""
    spells: dict[str, VerdictSpan] = {}
    for one in (spell for digest in digests for spell in digest.spells):
        if earlier := spells.get(one.id):
            lost_s, lost_gpu_s = earlier.lost_s + one.lost_s, earlier.lost_gpu_s + one.lost_gpu_s
            one = replace(one, first_time=earlier.first_time, lost_s=lost_s, lost_gpu_s=lost_gpu_s)
        spells[one.id] = one
    return spells


def spells_by_job(digests: Iterable[Digest]) -> defaultdict[str | None, list[VerdictSpan]]:
    spells: defaultdict[str | None, list[VerdictSpan]] = defaultdict(list)
    for digest in digests:
        job_of = {verdict.id: verdict.job for verdict in digest.answer.verdicts}
        for spell in digest.spells:
            spells[spell.job or job_of.get(spell.id)].append(spell)
    return spells


def _ledger(parts: Weighed) -> LedgerShares | None:
    known = [(seconds, one.ledger) for seconds, one in parts if one.ledger and seconds]
    if not known:
        return None
    whole_s, means = sum(seconds for seconds, _ in known), {}
    for name in LedgerShares.__struct_fields__:
        seen = [seconds * share for seconds, ledger in known if (share := getattr(ledger, name)) is not None]
        means[name] = round(sum(seen) / whole_s, 3) if seen else None
    return replace(known[0][1], **means)


def _details(parts: Weighed) -> tuple[LedgerDetail, ...]:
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
    means = Means(
        (seconds, {name: value})
        for seconds, rank in parts
        for name, value in (("sm_active", rank.sm_active), ("sm_mhz", rank.sm_mhz))
        if value is not None
    )
    return replace(parts[-1][1], ledger=_ledger(parts), details=_details(parts), **means.values())


def _job(parts: Sequence[JobSignal], spells: Sequence[VerdictSpan], price: PriceConfig) -> JobSignal:
    by_rank: defaultdict[int, list[tuple[float, RankSignal]]] = defaultdict(list)
    for part in parts:
        for rank in part.ranks:
            by_rank[rank.pid].append((part.watched_s, rank))
    longest = set(sorted(by_rank, key=lambda pid: -sum(seconds for seconds, _ in by_rank[pid]))[:MAX_PAST_RANKS])
    weighed, watched_s = [(part.watched_s, part) for part in parts], sum(part.watched_s for part in parts)
    hours = sum((part.productive_gpu_hours or 0) + (part.lost_gpu_hours or 0) for part in parts)
    whole = replace(
        next((part for part in reversed(parts) if part.ranks), parts[-1]),
        ledger=_ledger(weighed),
        details=_details(weighed),
        ranks=tuple(_rank(of) for pid, of in by_rank.items() if pid in longest),
        usage=Means((part.watched_s, part.usage) for part in parts).values(),
        watched_s=round(watched_s, 1),
        gpus=max(part.gpus for part in parts),
        overlaps=tuple(dict.fromkeys(job for part in parts for job in part.overlaps)),
    )
    return with_cost(whole, hours, sum(one.lost_s for one in spells), sum(one.lost_gpu_s for one in spells), price)


def _jobs(digests: Sequence[Digest], wanted: Collection[str], price: PriceConfig) -> tuple[JobSignal, ...] | None:
    if all(digest.answer.signals.jobs is None for digest in digests):
        return None
    parts: defaultdict[str, list[JobSignal]] = defaultdict(list)
    for job in (job for digest in digests for job in digest.answer.signals.jobs or ()):
        if not wanted or job.id in wanted:
            parts[job.id].append(job)
    spells = spells_by_job(digests)
    return tuple(_job(of, spells[name], price) for name, of in parts.items())


def _ends(digests: Iterable[Digest]) -> dict[str, Unchecked | bool]:
    """By case, why it is unchecked, or else whether it applies. The rule is that of `AnswerBuilder`."""
    ends: dict[str, Unchecked | bool] = {}
    sight: Counter[str] = Counter()
    for digest in digests:
        answer = digest.answer
        said: dict[str, Unchecked | bool] = dict.fromkeys((*answer.ruled_out, *(v.case for v in answer.verdicts)), True)
        said |= dict.fromkeys(answer.not_applicable, False) | {entry.case: entry for entry in answer.unjudged}
        said |= {entry.case: True for entry in answer.explained}
        for case, end in said.items():
            if case in digest.sight:
                sight[case] += digest.sight[case]
            elif case in sight:
                continue
            if isinstance(end, Unchecked) or sight[case] >= 0 or case not in ends:
                ends[case] = end
    return ends


def answer_of(
    digests: Sequence[Digest], verdicts: Iterable[Verdict], jobs: Collection[str], price: PriceConfig
) -> Answer:
    """The jobs' figures cover all of it; the other signals and the configuration are those of its end."""
    last = digests[-1].answer
    listed = worst_first(without_repeats([verdict for verdict in verdicts if concerns(verdict, jobs)], jobs))
    raised = {verdict.case for verdict in listed}
    symptoms = ((one.case, one.explained_by or "") for digest in digests for one in digest.answer.explained)
    explained = explained_cases(symptoms, raised)
    ends = {case: end for case, end in (_ends(digests) | explained).items() if case not in raised}
    configuration = {name: value for digest in digests for name, value in digest.answer.configuration.items()}
    answer = replace(
        last,
        verdicts=listed,
        ruled_out=tuple(case for case, end in ends.items() if end is True),
        not_applicable=tuple(case for case, end in ends.items() if end is False),
        unchecked=tuple(end for end in ends.values() if isinstance(end, Unchecked)),
        signals=replace(last.signals, jobs=_jobs(digests, jobs, price)),
        configuration=configuration,
    )
    return without_neighbours(answer, jobs)


def matching_jobs(members: Mapping[str, Collection[int]], wanted: str) -> list[str]:
    """By its id, or what follows the colon in that; by its cgroup's folder; or else by one of its processes."""
    kind, _, rest = wanted.partition(":")
    if named := [job for job in members if wanted in (job, job.partition(":")[2])]:
        return named
    if kind == "cgroup":
        folder = "/" + rest.strip("/")
        return sorted((j for j in members if j.startswith("cgroup:") and folder.endswith(j[7:])), key=len)[-1:]
    return [job for job, pids in members.items() if kind == "pid" and rest.isdecimal() and int(rest) in pids]


def add_profile(folded: Counter[str], digest: Digest, wanted: Collection[str], *, off_cpu: bool) -> None:
    """Of the wanted jobs; `pid:N` picks one process, unless it is a job."""
    named = [job for one in wanted for job in matching_jobs(digest.members, one) if job == one or one[:4] != "pid:"]
    pids = {pid for job in named for pid in digest.members[job]} | pids_of(wanted)
    for stack in (digest.off_cpu or ()) if off_cpu else digest.on_cpu:
        if not wanted or stack.pid in pids:
            folded[line_of(stack)] += stack.count
