"""Names ranks and collectives in the sentences on hangs and crashes."""

from collections.abc import Collection

from stallwatch.samples.ranks import Call, RankStates
from stallwatch.text import count, some_of
from stallwatch.util.cpulist import format_cpulist

MAX_RANGES = 8


def name_ranks(ranks: Collection[int], job: RankStates | None = None) -> str:
    """Returns `rank 2` or `ranks 0-1, 3`. Those of no known number are named by their processes, or counted."""
    if min(ranks, default=-1) >= 0:
        ranges = format_cpulist(ranks).split(",")
        if len(ranges) > MAX_RANGES:
            return f"{len(ranks):,} ranks ({', '.join(ranges[:MAX_RANGES])}, ...)"
        return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(ranges)}"
    if job and all(rank in job.pids for rank in ranks):
        pids = some_of(str(job.pids[rank]) for rank in sorted(ranks, reverse=True))
        return f"the ranks with PIDs {pids}" if len(ranks) > 1 else f"the rank with PID {pids}"
    return count(len(ranks), "rank")


def name_call(call: Call, *, sized: bool = False) -> str:
    """Returns `all-reduce 5,204`, or `an all-reduce` where its number is unknown."""
    name = {"recv": "receive", None: "collective"}.get(call.name, call.name) or ""
    text = f"{'an' if name.startswith('a') else 'a'} {name}" if call.number is None else f"{name} {call.number:,}"
    if sized and call.elements is not None:
        return (
            f"{text} of {call.elements:,} {f'{call.dtype} ' if call.dtype else ''}element{'s' * (call.elements != 1)}"
        )
    return text


def verb(ranks: Collection[object], singular: str, plural: str) -> str:
    return singular if len(ranks) == 1 else plural


def sentences(*parts: str) -> str:
    """Joins sentences into a summary, which has no final stop."""
    return ". ".join(part[0].upper() + part[1:] for part in parts if part)


def known_ranks(ranks: Collection[int]) -> tuple[int, ...]:
    """Returns those ranks whose global numbers are known, for a verdict's `ranks`."""
    return tuple(sorted(rank for rank in ranks if rank >= 0))


def hosts_of(ranks: Collection[int], job: RankStates) -> tuple[str, ...]:
    return tuple(sorted({job.hosts[rank] for rank in ranks if rank in job.hosts}))
