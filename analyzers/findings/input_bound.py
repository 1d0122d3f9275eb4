"""Builds the three findings of `input-bound`, with their advice on the number of workers."""

from collections.abc import Iterable
from functools import partial
from math import ceil

from stallwatch.analyzers.case import Finding, fact
from stallwatch.analyzers.loss import Loss
from stallwatch.analyzers.pauses.ranks import pause_of
from stallwatch.analyzers.queries import python
from stallwatch.analyzers.queries.jobs import ledger_source
from stallwatch.analyzers.queries.loading import (
    asleep_in_loading_s,
    asleep_s,
    crowded_s,
    loads_a_batch,
    own_loading_s,
    sleeps,
)
from stallwatch.analyzers.window import Window
from stallwatch.samples import CpuLoad, Job, Rank, Spied
from stallwatch.schema.verdicts import Evidence
from stallwatch.text import count, figure
from stallwatch.util.cpulist import parse_cpulist

# The subjects of the three findings.
LOADERS, CROWDED, OWN_LOADING = "loaders", "loaders on its CPUs", "loading in the loop"
MAX_SHARE = 0.95


def waiting_finding(window: Window, job: Job, loss: Loss) -> Finding:
    """Builds the finding for a training loop that waits for its data loaders."""
    rank, source = loss.threads[-1].owning_rank, ledger_source(window)
    awaited = [
        one for thread in loss.threads if thread.owning_rank.pid == rank.pid for one in thread.owning_rank.loaders
    ]
    busy = [one.thread for one in awaited if one.waited_s >= one.busy_s / 20 >= 0.01 * window.interval_s]
    busy = busy or [loss.threads[-1].rank]
    loaders = rank.workers or len(_loaders_of(rank, busy))
    hot = _hot_functions(window, {loader.tid for loader in busy}, loss)
    waiting = loss.mean_share(lambda thread: sum(one.waited_s for one in thread.owning_rank.loaders))
    evidence = (
        fact("critical thread waiting for loaders", 100 * waiting, "%", source),
        fact("loader running", 100 * loss.mean_share(lambda thread: thread.ledger.running_s), "%", source),
    )
    asleep = sum(map(asleep_s, busy)) > sum(one.ledger.running_s for one in busy if one.ledger)
    doing = f"busy in {hot[0].frame}" if hot else "mostly asleep" if asleep else "busy computing"
    what = f"waiting for {count(loaders, 'loader')}, {doing}"
    advice = advice_on_workers(window, loss, loaders, asleep=asleep)
    return _finding(window, job, loss, LOADERS, what, evidence, hot, advice)


def crowded_finding(window: Window, job: Job, loss: Loss) -> Finding:
    """Builds the finding for a training loop whose own data loaders take its CPUs."""
    rank = loss.threads[-1].owning_rank
    pids = {holder.pid for holder in rank.behind_loaders if holder.pid}
    hot, share = _hot_functions(window, pids, loss), loss.mean_share(lambda thread: crowded_s(thread.owning_rank))
    what = f"to its own loaders, which take its CPUs{f', busy in {hot[0].frame}' if hot else ''}"
    evidence = (
        fact("critical thread waiting for a CPU behind loaders", 100 * share, "%", ledger_source(window)),
        fact("loaders that take its CPU", len(pids), "", ledger_source(window)),
        fact("allowed CPUs", rank.allowed_cpus, "", f"/proc/{rank.pid}/status"),
    )
    advice = "The workers and the loop share these CPUs, so more workers would not help: the job needs more CPUs."
    return _finding(window, job, loss, CROWDED, what, evidence, hot, advice)


def own_loading_finding(window: Window, job: Job, loss: Loss) -> Finding:
    """Builds the finding for a training loop that has no workers, and loads its data itself."""
    tid, seconds = loss.threads[-1].rank.tid, loss.span_s + (2 if window.latest(Spied) else 0)
    sleeping = (row for row in python.waiting(window, tid, seconds) if sleeps(row[0]))
    stacks = (*python.running(window, tid, seconds), *sleeping)
    hot = python.hottest(row for row in stacks if loads_a_batch(row[0].python))
    share = loss.mean_share(partial(own_loading_s, window))
    evidence = (fact("critical thread inside the DataLoader", 100 * share, "%", python.source_of_frames(window)),)
    what = f"loading data in the training loop, with no workers{f', in {hot[0].frame}' if hot else ''}"
    asleep = 2 * loss.mean_share(partial(asleep_in_loading_s, window)) > share
    advice = advice_on_workers(window, loss, 0, asleep=asleep)
    return _finding(window, job, loss, OWN_LOADING, what, evidence, hot, advice)


def _loaders_of(rank: Rank, threads: Iterable[Rank]) -> set[int]:
    """Returns an id for each loader. The threads of a worker process are one loader."""
    return {thread.tid if thread.pid == rank.pid else thread.pid for thread in threads}


def _hot_functions(window: Window, tids: Iterable[int], loss: Loss) -> list[python.Hot]:
    seconds = loss.span_s + (2 if window.latest(Spied) else 0)
    return python.hottest(stack for tid in tids for stack in python.running(window, tid, seconds))


def _finding(
    window: Window,
    job: Job,
    loss: Loss,
    subject: str,
    what: str,
    evidence: tuple[Evidence, ...],
    hot: list[python.Hot],
    advice: str,
) -> Finding:
    function = python.name_of(hot[0].frame) if hot else None
    if function or python.is_read(window):
        where_to_look = (
            f"`stallwatch flame --pid {loss.threads[-1].owning_rank.pid} -o job.svg` shows all that the loading does."
        )
    else:
        where_to_look = f"To have the function named, {python.how_to_read(window)}."
    return Finding(
        key=subject if subject == OWN_LOADING else "",
        subject=subject,
        owner="job",
        job=job,
        loss=loss,
        rest_of="loaders",
        culprit=function,
        what=what,
        evidence=(
            *evidence,
            *(fact(f"of that in {one.frame}", 100 * one.share, "%", python.source_of_frames(window)) for one in hot),
        ),
        remedy=f"Make {function or 'the loading'} cheaper, do it once ahead of training, or move it to the GPU."
        f" {advice} {where_to_look}",
        verify="`stallwatch check` rules out input-bound.",
    )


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
    # While no batch comes, nothing shows how many workers would be enough.
    if loss.share >= MAX_SHARE and (pause := pause_of(window, last.job)) and pause.step_s:
        return "Its steps have stopped, and more workers do not help if the loading hangs: see `stallwatch stacks`."
    needed = max(workers + 1, ceil((workers or share) / (1 - share)))
    if asleep:
        return f"It mostly sleeps, so more workers need no more CPUs: set num_workers={needed}."
    if free is None:
        return "More workers (num_workers=) help only while CPUs are free, which is unknown here."
    sharing = sum(rank.allowed_cpus == last.owning_rank.allowed_cpus for rank in last.job.ranks)
    room_for_workers = int(free / sharing + 0.5)
    if not room_for_workers:
        return "No CPU is free, so more workers would not help: the job needs more CPUs, or less work."
    # Workers that are not always busy leave CPUs free, which is no reason to have more workers than CPUs.
    cpus_per_rank = len(parse_cpulist(last.rank.allowed_cpus)) // sharing
    wanted = min(needed, workers + room_for_workers, max(workers + 1, cpus_per_rank))
    idle = f"{figure(round(free, 1))} CPU{'s are' if round(free, 1) > 1 else ' is'} free"
    if not workers:
        return f"Or load in worker processes, beside the loop: {idle}, so set num_workers={wanted}."
    return f"Or add {count(wanted - workers, 'worker')}: {idle}, so set num_workers={wanted}."
