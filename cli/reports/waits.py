"""Reads the off-CPU stacks that held jobs up: those of critical threads, and of the loaders that they waited for.

Digests sum the stacks of each process, idle threads included, so only a history's detailed minutes can tell.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest

from msgspec.structs import replace

from stallwatch.analyzers.registry import CASES
from stallwatch.cli.reports.causes import Cause
from stallwatch.daemon.history.reader import History
from stallwatch.daemon.history.storefile import Damaged, Segment
from stallwatch.samples import Job, Jobs, Stack
from stallwatch.schema.history import Tick
from stallwatch.schema.verdicts import unix_time
from stallwatch.util.profiles import line_of

MAX_SEGMENTS, MAX_CALM_SEGMENTS, MAX_CAUSES = 10, 3, 5
# A server has no critical thread, and most of its waits are for requests. Those for storage and memory count.
_SERVERS_WAITS = tuple({frame for case in CASES.values() for frame in case.off_cpu_frames} - {"sk_wait_data"})


@dataclass
class Waits:
    """Holds the summed stacks, and tells how much time they stand for."""

    of_stalls: bool
    """They are from the ticks in which a job lost time. Otherwise they are from any."""
    is_sample: bool = False
    """Not all of that time was read."""
    folded: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    """The time that was read. With no detail left, it is 0."""
    is_traced: bool = False
    has_ranks: bool = False
    has_loader: bool = False
    has_server: bool = False


def _holding_up(job: Job, by_thread: dict[int, list[Stack]], stacks: Iterable[Stack]) -> Iterator[tuple[Stack, float]]:
    """Yields the stacks that count for a job, each with the share of its time that does."""
    if pids := {rank.pid for rank in job.ranks if rank.pool}:
        for stack in stacks:
            if stack.pid in pids and any(frame.startswith(_SERVERS_WAITS) for frame in stack.frames):
                yield stack, 1.0
    for rank in (rank for rank in job.ranks if not rank.pool):
        yield from ((stack, 1.0) for stack in by_thread.get(rank.tid, ()))
        for loader in rank.loaders:
            share = min(1.0, loader.waited_s / rank.ledger.wall_s) if rank.ledger and rank.ledger.wall_s else 0.0
            for stack in by_thread.get(loader.thread.tid, ()):
                yield replace(stack, name=f"{stack.name} (waited for)"), share


def _add_tick(waits: Waits, tick: Tick, wanted: Collection[str | None]) -> None:
    for sample in (one for one in tick.frame.samples if isinstance(one, Jobs)):
        if not (jobs := [job for job in sample.jobs if job.id in wanted]):
            continue
        waits.seconds += sample.span_s or 0.0
        waits.is_traced |= sample.waiting is not None
        waits.has_ranks |= any(not rank.pool for job in jobs for rank in job.ranks)
        waits.has_loader |= any(rank.loaders for job in jobs for rank in job.ranks)
        waits.has_server |= any(rank.pool for job in jobs for rank in job.ranks)
        by_thread: defaultdict[int, list[Stack]] = defaultdict(list)
        for stack in sample.waiting or ():
            by_thread[stack.tid].append(stack)
        # A thread that is in two jobs counts once.
        shares = {stack: share for job in jobs for stack, share in _holding_up(job, by_thread, sample.waiting or ())}
        for stack, share in shares.items():
            if weight := round(stack.count * share):
                waits.folded[line_of(stack)] += weight


def _spread(segments: Sequence[Segment], most: int) -> Sequence[Segment]:
    """Returns at most `most` segments, evenly spaced."""
    return segments if len(segments) <= most else [segments[len(segments) * n // most] for n in range(most)]


def _during(cause: Cause, segments: Sequence[Segment]) -> list[Segment]:
    """Returns the segments in which a cause's worst verdicts held."""
    stalls = [one for one in cause.all_verdicts if one.lost]
    times = [(unix_time(one.since), unix_time(one.until) + 1 if one.until else 1e18) for one in stalls[:MAX_SEGMENTS]]
    return [
        one for one in segments if any(since <= one.last_time and one.first_time <= until for since, until in times)
    ]


def read_waits(history: History, bounds: tuple[float, float], causes: Sequence[Cause], jobs: Collection[str]) -> Waits:
    """Returns the waits during the worst stalls within `bounds`, or with no stall, those of `jobs` at any time."""
    since, until = bounds
    within = [one for one in history.segments if one.last_time >= since and one.first_time <= until]
    stalls = [cause for cause in causes if cause.loss.seconds]
    if stalls:
        wanted = [_during(cause, within) for cause in stalls[:MAX_CAUSES]]
        kept = (_spread([one for one in some if one.detail_bytes], MAX_SEGMENTS) for some in wanted)
        in_turn = filter(None, chain.from_iterable(zip_longest(*kept)))
        chosen: Sequence[Segment] = list(islice(dict.fromkeys(in_turn), MAX_SEGMENTS))
        is_sample = len(stalls) > MAX_CAUSES or len(chosen) < len(set(chain.from_iterable(wanted)))
    else:
        chosen = _spread([one for one in within if one.detail_bytes], MAX_CALM_SEGMENTS)
        is_sample = len(chosen) < len(within)
    waits, ids = Waits(bool(stalls), is_sample), {verdict.id for cause in stalls for verdict in cause.all_verdicts}
    for segment in chosen:
        try:
            ticks = history.ticks(segment)
        except Damaged:
            waits.is_sample = True
            continue
        for tick in (one for one in ticks if since <= one.frame.time <= until):
            losing = {one.job for one in tick.verdicts if one.id in ids and tick.lost_s.get(one.id)}
            _add_tick(waits, tick, losing if stalls else jobs)
    return waits
