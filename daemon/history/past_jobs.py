"""Reads what earlier runs of the daemon saw of Slurm jobs, so that a job's summary covers its time before a restart."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec.structs import replace

from stallwatch.analyzers.history.slim import spans_with_jobs
from stallwatch.analyzers.history.summary import PeriodSum
from stallwatch.config import PriceConfig
from stallwatch.daemon.history.reader import History
from stallwatch.daemon.history.storefile import Damaged, Segment
from stallwatch.schema.history import Digest, VerdictSpan
from stallwatch.schema.signals import Signals

SLURM = "slurm:"
# A week has ten thousand digests, so they are joined in batches as they are read.
BATCH = 64
# Once enough jobs are found, the reading ends after this many digests with none of them.
LONGEST_GAP = 60


def join_digests(digests: Sequence[Digest], job: str, price: PriceConfig) -> Digest:
    """Returns one digest of a job for several, which are given oldest first."""
    verdicts = {verdict.id: verdict for digest in digests for verdict in digest.answer.verdicts}
    coverage, sums = Counter[str](), PeriodSum()
    for digest in digests:
        sums.add(digest)
        coverage.update(digest.sight)
    spans = [span for digest in digests for span in spans_with_jobs(digest) if span.job == job]
    first, last = digests[0].first_time, digests[-1].last_time
    lost_s, lost_gpu_s = sum(one.lost_s for one in spans), sum(one.lost_gpu_s for one in spans)
    return Digest(
        first_time=first,
        last_time=last,
        watched_s=sum(digest.watched_s for digest in digests),
        answer=sums.answer(verdicts.values(), spans, (job,), price),
        sight=dict(coverage),
        spells=(VerdictSpan(id="", first_time=first, last_time=last, lost_s=lost_s, lost_gpu_s=lost_gpu_s, job=job),),
    )


def _digest(history: History, segment: Segment) -> Digest | None:
    """Returns a segment's digest without what is large in it, or None if it is damaged."""
    with suppress(Damaged):
        if (part := history.part(segment, stacks=False)) and part.digest:
            return replace(part.digest, series=(), on_cpu=(), off_cpu=None, members={}, names={})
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
        digest = _digest(history, segment)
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
