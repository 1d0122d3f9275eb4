"""Advises on the number of a DataLoader's workers, by the CPUs that are free for them."""

from math import ceil

from stallwatch.analyzers.loss import Loss
from stallwatch.analyzers.window import Window
from stallwatch.samples import CpuLoad
from stallwatch.text import count, figure
from stallwatch.util.cpulist import parse_cpulist

MAX_SHARE = 0.95


def free_cpus(window: Window, loss: Loss) -> float | None:
    """Returns how many of the CPUs that a rank's loaders may use were idle during a loss, within the job's quota."""
    last = loss.threads[-1]
    mask = parse_cpulist(last.rank.allowed_cpus)
    loads = [load for thread in loss.threads if (load := window.at(CpuLoad, thread.clock))]
    if not (loads and mask):
        return None
    idle = sum(1 - busy for load in loads for cpu, busy in zip(load.cpus, load.busy, strict=True) if cpu in mask)
    used = (last.job.running_s or 0.0) / last.ledger.wall_s
    left = [max(0.0, quota.cpus - used) for quota in last.job.quotas or () if quota.cpus]
    return min([idle / len(loads), *left])


def advice_on_workers(window: Window, loss: Loss, workers: int, *, asleep: bool) -> str:
    """Returns a sentence on whether to add to the `workers` that each rank has, and how many.

    Loading that is mostly `asleep` takes no CPU.
    """
    last, free, share = loss.threads[-1], free_cpus(window, loss), min(MAX_SHARE, loss.share)
    needed = max(workers + 1, ceil((workers or share) / (1 - share)))
    if asleep:
        return f"It mostly sleeps, so more workers need no more CPUs: set num_workers={needed}."
    if free is None:
        return "More workers (num_workers=) help only while CPUs are free, which is unknown here."
    sharing = sum(rank.allowed_cpus == last.owning_rank.allowed_cpus for rank in last.job.ranks)
    room_for_workers = int(free / sharing + 0.5)
    if not room_for_workers:
        return "No CPU is free, so more workers would not help: the job needs more CPUs, or less work."
    wanted = min(needed, workers + room_for_workers)
    idle = f"{figure(round(free, 1))} CPU{'s are' if round(free, 1) > 1 else ' is'} free"
    if not workers:
        return f"Or load in worker processes, beside the loop: {idle}, so set num_workers={wanted}."
    return f"Or add {count(wanted - workers, 'worker')}: {idle}, so set num_workers={wanted}."
