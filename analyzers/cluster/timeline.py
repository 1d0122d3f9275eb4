"""Lists what a job's log tells of its failure, in order: the first rank to fail, and the groups that followed."""

from collections.abc import Iterator, Sequence

from stallwatch.analyzers.findings.rank_ends import ends_by_rank, first_failure
from stallwatch.analyzers.findings.rank_words import name_ranks, sentences, verb
from stallwatch.samples.ranks import RankEnd, RankStates
from stallwatch.schema.verdicts import Event, Verdict
from stallwatch.util.year_times import year_time_text

MAX_ERROR_CHARS = 80
MAX_NAMED_RANKS = 8


def job_events(job: RankStates, first: RankEnd | None, verdict: Verdict) -> tuple[Event, ...]:
    """Returns the events of a job that has this verdict. `first` is None for one that hung."""
    later = [*_ends_after(job, first), *_timeouts(job, first)]
    later.sort(key=lambda event: _line_in(event.source))
    return (*([_first_failure(job, first)] if first else _start_of_hang(job, verdict)), *later)


def _line_in(source: str) -> int:
    number = source.rpartition(":")[2]
    return int(number) if number.isdecimal() else 0


def _first_failure(job: RankStates, end: RankEnd) -> Event:
    who = (end.process or "a process") if end.rank is None else f"rank {end.rank}"
    if end.error:
        what = f"fails: {end.error[:MAX_ERROR_CHARS]}{'...' * (len(end.error) > MAX_ERROR_CHARS)}"
    elif end.signal:
        what = f"is ended by {end.signal}"
    else:
        what = "stops answering" if end.status is None else f"exits with status {end.status}"
    host = end.host or (None if end.rank is None else job.hosts.get(end.rank))
    time = end.time
    # A traceback has no time, and its launcher's report can come long after. The others began to wait right then.
    if end.error and job.timed_out_at and job.stuck_s and (time or job.timed_out_at) >= job.timed_out_at:
        time = job.timed_out_at - job.stuck_s
    return Event(time=year_time_text(time), host=host, what=sentences(f"{who} {what}"), source=end.source)


def _start_of_hang(job: RankStates, verdict: Verdict) -> Iterator[Event]:
    if job.timed_out_at and job.stuck_s:
        late = f"{name_ranks(verdict.ranks)} {verb(verdict.ranks, 'does', 'do')} not join a collective"
        yield Event(
            time=year_time_text(job.timed_out_at - job.stuck_s),
            host=verdict.hosts[0] if len(verdict.hosts) == 1 else None,
            what=sentences(late if verdict.ranks else "a collective begins that never ends"),
            source=verdict.evidence[0].source,
        )


def _who(ranks: Sequence[int | None]) -> str:
    if len(ranks) > MAX_NAMED_RANKS:
        return f"{len(ranks):,} others"
    return name_ranks({-1 - at if rank is None else rank for at, rank in enumerate(ranks)})


def _ends_after(job: RankStates, first: RankEnd | None) -> Iterator[Event]:
    failure, waiting = first_failure(job), {one.rank for one in job.progress if one.has_timed_out}
    alike, others = set(failure.alike if failure else ()), [end for end in ends_by_rank(job) if end != first]
    groups = {
        ("fails in the same way", "fail in the same way"): [end for end in others if end.rank in alike],
        ("loses a connection", "lose their connections"): [
            end for end in others if end.cause in ("peer lost", "library") and end.rank not in waiting
        ],
    }
    for words, ends in groups.items():
        if ends:
            yield Event(
                time=year_time_text(min((end.time for end in ends if end.time), default=None)),
                what=sentences(f"{_who([end.rank for end in ends])} {verb(ends, *words)}"),
                source=min(ends, key=lambda end: end.order).source,
            )


def _timeouts(job: RankStates, first: RankEnd | None) -> Iterator[Event]:
    if waits := [one for one in job.progress if one.has_timed_out and not (first and one.rank == first.rank)]:
        sources = (call.source for one in waits for call in one.calls if _line_in(call.source))
        yield Event(
            time=year_time_text(job.timed_out_at),
            what=sentences(f"{_who([one.rank for one in waits])} {verb(waits, 'times', 'time')} out"),
            source=min(sources, key=_line_in, default=waits[0].source),
        )
