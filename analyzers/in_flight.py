"""Cuts a server's ledgers down to the time in which it had requests in flight. Nothing else of its time can be lost."""

from msgspec.structs import replace

from stallwatch.analyzers.window import Window
from stallwatch.samples import Holder, Ledger, Rank
from stallwatch.samples.requests import Requests

# An interval with no request keeps this length, so that shares of it are still defined.
IDLE_S = 1e-6


def is_server(window: Window, job: str) -> bool:
    sample = window.latest(Requests)
    return sample is not None and bool(sample.jobs) and any(one.id == job for one in sample.jobs)


def busy_s(window: Window, job: str, clock: float) -> float | None:
    """Returns for how long a server had requests in flight in an interval, or None if they cannot be told apart."""
    sample = window.at(Requests, clock)
    requests = next((one for one in sample.jobs if one.id == job), None) if sample else None
    return 0.0 if requests is None else None if requests.reason else requests.busy_s


def active_s(rank: Rank) -> float:
    """Returns the time in which a rank ran, or waited for a CPU, for memory or for storage."""
    storage_s = sum(wait.wait_s for wait in rank.waits if wait.kind == "file system")
    return rank.ledger.wall_s - rank.ledger.other_s + storage_s if rank.ledger else 0.0


def working_share(rank: Rank, ledger: Ledger, in_flight_s: float) -> float:
    """Returns the most of a rank's runnable time that can have gone to requests. With the rest, it polled for them."""
    runnable_s = rank.pool.longest_runnable_s if rank.pool else ledger.running_s + ledger.cpu_wait_s + ledger.quota_s
    return min(1.0, in_flight_s / runnable_s) if runnable_s else 1.0


def while_in_flight(rank: Rank, ledger: Ledger, in_flight_s: float) -> tuple[Rank, Ledger]:
    """Returns a rank and its ledger over that time alone. Threads that worked at once are scaled down to fit it."""
    wall_s = max(IDLE_S, min(in_flight_s, ledger.wall_s))
    working = working_share(rank, ledger, in_flight_s)
    runnable_s = ledger.running_s + ledger.cpu_wait_s + ledger.quota_s
    whole_s = active_s(rank) - (1 - working) * runnable_s
    blocked = wall_s / max(wall_s, whole_s) if in_flight_s else 0.0
    runnable = blocked * working

    def held(holder: Holder) -> Holder:
        return replace(holder, wait_s=runnable * holder.wait_s)

    ledger_in_flight = Ledger(
        wall_s=wall_s,
        running_s=runnable * ledger.running_s,
        cpu_wait_s=runnable * ledger.cpu_wait_s,
        quota_s=runnable * ledger.quota_s,
        disk_s=ledger.disk_s and blocked * ledger.disk_s,
        memory_s=ledger.memory_s and blocked * ledger.memory_s,
        kernel_s=ledger.kernel_s and runnable * ledger.kernel_s,
    )
    share = wall_s / ledger.wall_s
    rank_in_flight = replace(
        rank,
        ledger=ledger_in_flight,
        holders=tuple(map(held, rank.holders)),
        own_wait_s=runnable * rank.own_wait_s,
        # Its waits for the network, for other threads and for timers are those for work.
        waits=tuple(replace(one, wait_s=blocked * one.wait_s) for one in rank.waits if one.kind == "file system"),
        loaders=(),
        grown_pages=rank.grown_pages and int(share * rank.grown_pages),
    )
    return rank_in_flight, ledger_in_flight
