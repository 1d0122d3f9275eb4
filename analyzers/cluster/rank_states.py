"""Joins what several sources show of the ranks of one job, and keeps different jobs and runs apart."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from stallwatch.samples.ranks import RankProgress, RankStates

Part = list[RankStates]
"""Sources that are known to be of one run."""


def _claims(states: RankStates) -> Iterator[tuple[Hashable, Hashable]]:
    """Yields what a source says that another of the same run could not say differently."""
    yield ("source", states.source), id(states)
    if states.world_size:  # a log may only print a figure of that name, so it is compared with other logs
        yield ("world size", states.ends is None), states.world_size
    if states.job:
        yield "job", states.job
    for one in states.progress:
        if one.is_whole:
            yield ("dump", one.rank), one.source
        elif one.calls and states.ends is not None:
            yield ("wait", one.rank), one.calls[0].number
    for end in states.ends or ():
        if end.rank is not None and end.pid:
            yield ("process", end.rank), end.pid
            if end.local_rank is not None:
                yield ("launcher", end.rank - end.local_rank), states.source
    errors = {end.rank: end.error for end in reversed(states.ends or ()) if end.rank is not None and end.error}
    yield from ((("error", rank), error.partition(":")[0]) for rank, error in errors.items())


def by_run(parts: Iterable[Part]) -> list[Part]:
    """Adds each part to the first run that it does not contradict, as a second dump of the same rank would."""
    runs: list[tuple[Part, dict[Hashable, Hashable]]] = []
    for part in parts:
        claims = dict(claim for states in part for claim in _claims(states))
        fitting = (run for run in runs if all(run[1].get(key, value) == value for key, value in claims.items()))
        if run := next(fitting, None):
            run[0].extend(part)
            run[1].update(claims)
        else:
            runs.append((list(part), claims))
    return [run for run, _ in runs]


def _with_timeout(dump: RankProgress, log: RankProgress) -> RankProgress:
    """Returns a rank's dump with the call open that its log says has timed out."""
    dump = replace(dump, has_timed_out=dump.has_timed_out or log.has_timed_out)
    if not log.has_timed_out or any(call.is_open for call in dump.calls):
        return dump
    if dump.calls and dump.calls[-1].state == "over":
        return replace(dump, calls=(*dump.calls[:-1], replace(dump.calls[-1], state="open")))
    return replace(dump, calls=(*dump.calls, *log.calls))


def joined(run: Sequence[RankStates]) -> RankStates:
    """Returns one sample for the sources of one run. A rank's dump tells more than its log."""
    progress: dict[int, RankProgress] = {}
    for one in sorted((one for states in run for one in states.progress), key=lambda one: not one.is_whole):
        known = progress.setdefault(one.rank, one)
        if known is not one:
            progress[one.rank] = _with_timeout(known, one) if known.is_whole else known if known.calls else one
    # A dump lists the job's ranks. A log may only print a figure of that name.
    sizes = [states.world_size for states in sorted(run, key=lambda one: one.ends is not None) if states.world_size]
    pids = {rank: pid for states in run for rank, pid in states.pids.items()}
    times_seen = Counter(pids.values())
    rank_of = {pid: rank for rank, pid in pids.items() if rank >= 0 and times_seen[pid] == 1}
    stacks = [replace(stack, rank=rank_of.get(stack.pid or 0, stack.rank)) for states in run for stack in states.stacks]
    has_ends = any(states.ends is not None for states in run)
    groups = sorted((group for states in run for group in states.groups), key=lambda group: bool(group.ranks))
    return RankStates(
        source=run[0].source,
        job=next((states.job for states in run if states.job), None),
        world_size=sizes[0] if sizes else None,
        min_world_size=max(states.min_world_size or 0 for states in run) or None,
        hosts={stack.rank: stack.host for stack in stacks if stack.rank is not None and stack.host}
        | {rank: host for states in run for rank, host in states.hosts.items()},
        pids=pids,
        groups=tuple({group.name: group for group in groups}.values()),
        progress=tuple(progress.values()),
        is_stuck=any(states.is_stuck for states in run),
        stuck_s=max(states.stuck_s or 0 for states in run) or None,
        is_moving=any(states.is_moving for states in run),
        stacks=tuple(stacks),
        ends=tuple(end for states in run for end in states.ends or ()) if has_ends else None,
        stop=next((states.stop for states in run if states.stop), None),
        survived=tuple(match for states in run for match in states.survived),
        timed_out_at=min((states.timed_out_at for states in run if states.timed_out_at), default=None),
        gpus={rank: address for states in run for rank, address in states.gpus.items()},
        has_started_nccl=any(states.has_started_nccl for states in run),
    )
