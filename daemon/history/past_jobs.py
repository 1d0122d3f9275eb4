"""Reads what earlier runs of the daemon saw of Slurm jobs, so that a job's summary covers its time before a restart."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from stallwatch.analyzers.history.summary import answer_of, spans_by_job
from stallwatch.config import PriceConfig
from stallwatch.daemon.history import storefile
from stallwatch.daemon.history.reader import History
from stallwatch.daemon.history.storefile import Damaged, Segment, explained
from stallwatch.schema.history import Digest, VerdictSpan
from stallwatch.schema.signals import Signals
from stallwatch.schema.verdicts import Answer

SLURM = "slurm:"
# A week has ten thousand digests, so they are joined in batches as they are read.
BATCH = 64
# Once enough jobs are found, the reading ends after this many digests with none of them.
LONGEST_GAP = 60


class _DigestHead(msgspec.Struct):
    """Holds the fields of a digest that a summary needs.

    The stacks and series, which are most of it, are not decoded.
    """

    first_time: float
    last_time: float
    watched_s: float
    answer: Answer
    sight: dict[str, int] = {}
    spells: tuple[VerdictSpan, ...] = ()


def join_digests(digests: Sequence[Digest], job: str, price: PriceConfig) -> Digest:
    """Returns one digest of a job for several, which are given oldest first."""
    verdicts = {verdict.id: verdict for digest in digests for verdict in digest.answer.verdicts}
    coverage: Counter[str] = Counter()
    for digest in digests:
        coverage.update(digest.sight)
    spans, first, last = spans_by_job(digests)[job], digests[0].first_time, digests[-1].last_time
    lost_s, lost_gpu_s = sum(one.lost_s for one in spans), sum(one.lost_gpu_s for one in spans)
    return Digest(
        first_time=first,
        last_time=last,
        watched_s=sum(digest.watched_s for digest in digests),
        answer=answer_of(digests, verdicts.values(), (job,), price),
        sight=dict(coverage),
        spells=(VerdictSpan(id="", first_time=first, last_time=last, lost_s=lost_s, lost_gpu_s=lost_gpu_s, job=job),),
    )


def _with_slurm_jobs(history: History, segment: Segment) -> Digest | None:
    """Returns a segment's digest without its signals of the node, or None if it has no Slurm job or is damaged."""
    with suppress(Damaged), explained(history.path):
        text = storefile.inflate(history.packed_digest(segment))
        if f'"{SLURM}'.encode() not in text:
            return None
        return Digest(**msgspec.structs.asdict(msgspec.json.decode(text, type=_DigestHead)))
    with suppress(Damaged):  # it may have its samples all the same, as when a crash cut it off
        return part.digest if (part := history.part(segment)) else None
    return None


def past_slurm_jobs(
    history: History, own_runs: Collection[int], most_jobs: int, price: PriceConfig
) -> dict[str, list[Digest]]:
    """Returns a few digests, oldest first, for each of the Slurm jobs that other runs saw last."""
    batches: dict[str, list[Digest]] = {}
    unjoined: dict[str, list[Digest]] = {}
    gap = 0
    for segment in (one for one in reversed(history.segments) if one.run not in own_runs):
        gap += 1
        digest = _with_slurm_jobs(history, segment)
        for job in (digest.answer.signals.jobs or ()) if digest else ():
            if digest and job.id.startswith(SLURM) and (job.id in batches or len(batches) < most_jobs):
                gap = 0
                answer = replace(digest.answer, signals=Signals(jobs=(job,)), configuration={}, headroom={})
                batch = unjoined.setdefault(job.id, [])
                batch.insert(0, replace(digest, answer=answer))
                batches.setdefault(job.id, [])
                if len(batch) == BATCH:
                    batches[job.id].insert(0, join_digests(unjoined.pop(job.id), job.id, price))
        if gap > LONGEST_GAP and len(batches) == most_jobs:
            break
    for name, batch in unjoined.items():
        batches[name].insert(0, join_digests(batch, name, price))
    return batches
