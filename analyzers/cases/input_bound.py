"""Detects a training loop that waits for its data loaders, loads its data itself, or loses its CPUs to the loaders."""

import re
from functools import partial

from stallwatch.analyzers.case import CannotTell, Case, Finding, Outcome, Page, combine
from stallwatch.analyzers.findings.input_bound import (
    CROWDED,
    LOADERS,
    OWN_LOADING,
    crowded_finding,
    own_loading_finding,
    waiting_finding,
)
from stallwatch.analyzers.findings.traced_input import judge_traced_input
from stallwatch.analyzers.findings.traces import TraceLimits
from stallwatch.analyzers.loss import Loss, ThreadInterval, measure, rank_loss, recent_intervals
from stallwatch.analyzers.queries import phases, python
from stallwatch.analyzers.queries.jobs import cpus_of, require_jobs, steal_and_busy, unexplained_s, without_servers
from stallwatch.analyzers.queries.loading import asleep_s, crowded_s, loads_a_batch, own_loading_s
from stallwatch.analyzers.queries.spinning import unless_spinning, working_share
from stallwatch.analyzers.queries.steady import measure_steady
from stallwatch.analyzers.window import Window
from stallwatch.config import Share
from stallwatch.samples import DATA_WORKER, GIL, Job, Jobs, Profile, Rank, Spied, Stack
from stallwatch.samples.traces import Traces

LOOK_BACK_S = 10.0
# A loop counts as started once it has been handed batches in this many recent intervals.
MIN_HANDOVERS = 2
STEPS_WITHIN_S = 30.0
# A thread with a smaller share of own work takes no training steps: it hands out work, and gathers results.
MIN_STEP_SHARE = 0.01
# A loop that sleeps for no longer than this at a time may be polling. A thread that runs for that share never rests.
POLL_S, SATURATED_SHARE = 0.02, 0.75
BUSY_LOADER_SHARE = 0.5
_TAKES_A_BATCH = re.compile(
    r"\b(get|next|recv|result|_try_get_data) \(.*/(queues?|pool|connection|_base|dataloader)\.py:"
)
_WRITES_OR_SLEEPS = re.compile(r"pipe_write|sendmsg|nanosleep")
_NOT_LOADING = re.compile(r"\((asyncio/base_events|_inductor/\w+|_dynamo/\w+|datasets/arrow_dataset)\.py:")


class InputLimits(TraceLimits, frozen=True):
    """Sets how much time the loading of data may take."""

    # The least share of a loader's busy time in which it computes. With less, what it waits for is the cause.
    min_computing_share: Share = 0.5
    # Every job spends some time on its data. This is the least share of a loop's time in which it loads by itself.
    min_own_loading_share: Share = 0.2
    # The least share of a loop's time in which it waits for a CPU behind its own loaders.
    min_crowded_share: Share = 0.2
    # In a trace, the least share of the steps' time in which the GPU waits for a loader, or for a pageable copy.
    min_traced_share: Share = 0.1


def judge(window: Window, limits: InputLimits) -> Outcome:
    if traces := window.latest(Traces):
        return judge_traced_input(traces, limits.min_traced_share)
    jobs = without_servers(window, require_jobs(window))
    if window.snapshots:
        return CannotTell("a copied tree does not show whom a thread waits for", "run stallwatch on the node itself")
    return combine([check(window, job, limits) for job in jobs for check in (_judge_loaders, _judge_own_loading)])


def _judge_loaders(window: Window, job: Job, limits: InputLimits) -> Finding | CannotTell | None:
    is_open = window.is_open(CASE.id, job.id, LOADERS, CROWDED)
    crowded = _is_crowded(window, job, limits, is_open)

    def lost_s(thread: ThreadInterval) -> float:
        if thread.loader_of and (computing_s := _computing_s(window, thread, limits)):
            return computing_s
        return _behind_loaders_s(window, thread) if crowded and thread.rank.pid == thread.owning_rank.pid else 0.0

    def is_stalled(thread: ThreadInterval) -> bool:
        return rank_loss(thread, lost_s, guesses=True)[0].lost_s >= window.min_loss_share * thread.ledger.wall_s

    loss = measure(window, job, lost_s, guesses=True)
    if loss is None:
        if measure(window, job, lambda thread: _unseen_s(window, thread), guesses=True):
            return CannotTell("a rank waits beside busy threads, and for what is unknown", "look with eBPF, as root")
        if all(any(map(_may_poll, threads)) for threads in recent_intervals(window, job)):
            return CannotTell("a rank may be polling for busy loaders, with short sleeps", "see flame --off-cpu")
        return None
    if phase := phases.phase_during(window, loss, is_stalled, is_open=is_open):
        return phases.in_phase("the loop waits for its loaders", phase)
    waited_share = loss.mean_share(lambda thread: sum(one.waited_s for one in thread.owning_rank.loaders))
    if crowded and loss.mean_share(lambda thread: crowded_s(thread.owning_rank)) > waited_share:
        return crowded_finding(window, job, loss)
    if phases.waits_for_toolchain(loss):
        return phases.in_phase("the loop waits for other processes", phases.COMPILATION)
    if not is_open and loss.share - loss.mean_share(partial(_stolen_s, window)) < window.min_loss_share:
        return CannotTell("steal time may explain a rank's wait for its loaders", "look again when less is stolen")
    if not _waits_for_batches(window, loss):
        return CannotTell("a rank waits for others, but not for batches", "see flame --off-cpu", idle=True)
    if not _takes_steps(window, loss.threads[-1]):
        return CannotTell("a rank waits for its workers, but takes no steps", "look again while it trains", idle=True)
    return waiting_finding(window, job, loss)


def _judge_own_loading(window: Window, job: Job, limits: InputLimits) -> Finding | CannotTell | None:
    loading_s, is_open = partial(own_loading_s, window), window.is_open(CASE.id, job.id, OWN_LOADING)
    loss = measure_steady(window, job, loading_s, least_share=limits.min_own_loading_share, lasts_s=0, is_open=is_open)
    if not isinstance(loss, Loss):
        return loss or _why_loading_is_unseen(window, job)
    if phase := phases.phase_during(window, loss, lambda thread: loading_s(thread) > 0, is_open=is_open):
        return phases.in_phase("the loop loads its data by itself", phase)
    return own_loading_finding(window, job, loss)


def _why_loading_is_unseen(window: Window, job: Job) -> CannotTell | None:
    """Returns why a loop with no workers is unchecked: without Python frames, any of its time may be loading."""
    if not job.has_framework or all(rank.workers for rank in job.ranks) or python.is_read(window):
        return None
    return CannotTell("what the loop computes is unknown", python.how_to_read(window))


def _behind_loaders_s(window: Window, thread: ThreadInterval) -> float:
    """Returns a thread's wait for a CPU that is due to data loaders.

    If the ranks' threads would each have a CPU without the loaders, their waits behind each other count too.
    """
    behind_s = crowded_s(thread.rank)
    return unless_spinning(window, thread, thread.rank.own_wait_s if _ranks_fit(thread.job) and behind_s else behind_s)


def _ranks_fit(job: Job) -> bool:
    return sum(rank.busy_threads for rank in job.ranks) <= cpus_of(job)


def _queued_s(thread: ThreadInterval) -> float:
    """Returns a loader's wait for a CPU behind its own job, if that limits the loading.

    Where the ranks alone overfill the CPUs, even a batch that is ready is handed over late, and another rank runs
    meanwhile. The loading is then at fault only if a loader has little time to spare.
    """
    busiest_s = max(one.busy_s for one in thread.owning_rank.loaders)
    is_limit = busiest_s >= BUSY_LOADER_SHARE * thread.ledger.wall_s or _ranks_fit(thread.job)
    return thread.rank.own_wait_s if is_limit else 0.0


def _is_crowded(window: Window, job: Job, limits: InputLimits, is_open: bool) -> bool:
    """Tells whether a rank waits much for its CPU behind the job's data loaders."""
    threads = [thread for interval in recent_intervals(window, job) for thread in interval]
    for rank in job.ranks:
        own = [thread for thread in threads if thread.rank.pid == rank.pid] if rank.behind_loaders else []
        behind_s = sum(crowded_s(thread.rank) for thread in own)
        waited_s = sum(one.waited_s for thread in own for one in thread.rank.loaders)
        least_share = limits.min_crowded_share / (2 if is_open and behind_s > waited_s else 1)
        if own and behind_s >= least_share * sum(thread.ledger.wall_s for thread in own):
            return _are_loaders(window, rank)
    return False


def _are_loaders(window: Window, rank: Rank) -> bool:
    """Tells whether the processes that take a rank's CPU load data, as opposed to compiling or other work."""
    holders = [one for one in rank.behind_loaders if one.pid]
    loading_s = sum(
        holder.wait_s
        for holder in holders
        if holder.name == DATA_WORKER
        or any(loads_a_batch(stack.python) for stack, _ in python.running(window, holder.pid or 0, LOOK_BACK_S))
    )
    return 2 * loading_s > crowded_s(rank)


def _may_poll(thread: ThreadInterval) -> bool:
    """Tells whether a loop keeps taking short sleeps while another thread of its job never rests.

    A sleep has no waker, so nothing shows whether the loop polls for that thread.
    """
    short_sleeps = [wait for wait in thread.rank.waits if wait.kind == "sleep" and wait.wait_s <= POLL_S * wait.count]
    if sum(wait.wait_s for wait in short_sleeps) < 0.1 * thread.ledger.wall_s:
        return False
    others_s = (thread.job.running_s or 0.0) - sum(rank.ledger.running_s for rank in thread.job.ranks if rank.ledger)
    return others_s >= SATURATED_SHARE * thread.ledger.wall_s


def _computing_s(window: Window, thread: ThreadInterval, limits: InputLimits) -> float:
    """Returns the time that a loader spends on its batches, unless it mostly waits for something else."""
    loader = next((one for one in thread.owning_rank.loaders if one.thread is thread.rank), None)
    computing_s = thread.ledger.running_s + _queued_s(thread)
    if thread.rank.name == DATA_WORKER:  # it sleeps only where its data set does
        computing_s += asleep_s(thread.rank)
    if loader is None or computing_s < limits.min_computing_share * loader.busy_s:
        return 0.0
    if thread.rank.pid == thread.owning_rank.pid and not _is_python_thread(window, thread):
        return 0.0
    if loader.guessed and not _waits_on_a_queue(window, thread.owning_rank.tid):
        return 0.0
    return computing_s if working_share(window, thread) > 0.9 else 0.0  # else it drives an accelerator


def _stolen_s(window: Window, thread: ThreadInterval) -> float:
    """Returns the steal time of a thread's CPU. A ledger counts it as running."""
    steal, _ = steal_and_busy(window, thread)
    return steal * thread.ledger.wall_s


def _is_python_thread(window: Window, thread: ThreadInterval) -> bool:
    """Tells whether Python started a thread. Native threads do the step itself: OpenMP, backward, collectives."""
    roots = (stack.python[0] for stack, _ in python.running(window, thread.rank.tid, LOOK_BACK_S) if stack.python)
    return any("/threading.py:" in root for root in roots)


def _waits_on_a_queue(window: Window, tid: int) -> bool:
    stacks = (stack for one in window.last(Spied, LOOK_BACK_S) for stack in one.anywhere if stack.tid == tid)
    return any(_TAKES_A_BATCH.search(frame) for stack in stacks for frame in stack.python)


def _unseen_s(window: Window, thread: ThreadInterval) -> float:
    """Returns the time that may be a wait for data loaders, where no probe can tell."""
    if thread.loader_of is None:
        may_wait = thread.job.busy_threads > len(thread.job.ranks) or not thread.ledger.running_s
        return unexplained_s(thread.rank) if may_wait else 0.0
    profile = window.latest(Profile)
    has_frames = (profile and profile.sees_python) or any(one.anywhere for one in window.last(Spied, LOOK_BACK_S))
    doubtful = thread.rank.pid == thread.owning_rank.pid or any(one.guessed for one in thread.owning_rank.loaders)
    return thread.ledger.running_s if doubtful and not has_frames else 0.0


def _may_fetch(stack: Stack) -> bool:
    """Tells whether a wait may be for a batch. An event loop, a compiler or a data set's preparation waits too."""
    elsewhere = any(map(_WRITES_OR_SLEEPS.search, stack.frames)) or any(map(_NOT_LOADING.search, stack.python))
    return stack.symbol != GIL and not elsewhere


def _waits_for_batches(window: Window, loss: Loss) -> bool:
    """Tells whether the rank waits for batches, as far as its stacks show.

    A process with neither Python nor an accelerator is taken to be a stage of some other pipeline.
    """
    rank, seconds = loss.threads[-1].owning_rank, loss.span_s
    if not rank.accelerators and python.is_python(window, rank, LOOK_BACK_S) is False:
        return False
    waits = list(python.waiting(window, rank.tid, seconds))
    # Until its interpreter is known, a wait for the lock looks like any other.
    waits = [(stack, wait_s) for stack, wait_s in waits if stack.python] or waits
    fetching_s = sum(wait_s for stack, wait_s in waits if _may_fetch(stack))
    return not waits or fetching_s >= max(window.min_loss_share, loss.share / 5) * seconds


def _takes_steps(window: Window, thread: ThreadInterval) -> bool:
    """Tells whether the rank takes training steps: it has work of its own, and has been handed batches lately."""
    samples = window.last(Jobs, STEPS_WITHIN_S)
    past = [rank for one in samples for job in one.jobs for rank in job.ranks if rank.tid == thread.owning_rank.tid]
    if sum(any(one.handovers for one in rank.loaders) for rank in past) < MIN_HANDOVERS:
        return False
    if thread.owning_rank.accelerators or thread.owning_rank.workers:
        return True
    ledgers = [rank.ledger for rank in past if rank.ledger]
    own_s = sum(one.running_s for one in ledgers)
    own_s += sum(wait.wait_s for rank in past for wait in rank.waits if wait.kind in ("sleep", "accelerator"))
    return own_s >= MIN_STEP_SHARE * sum(one.wall_s for one in ledgers)


CASE = Case(
    "input-bound",
    InputLimits,
    judge,
    Page(
        title="The loading of data holds up the training loop",
        raised="Between its steps, a training loop waits for data loaders that spend most of their time computing."
        " They may be child processes or Python threads. The verdict names the Python function that takes the time."
        " Without eBPF, a waiting loop is assumed to wait for those workers that are always busy."
        "\nIt is also raised if the loop spends at least 20% of its time inside a DataLoader that has no workers, or"
        " waiting for a CPU that its own workers occupy."
        "\nIn a profiler trace, it is raised if the GPU waits for input for at least 10% of the step time. It is then"
        " idle while the host is in a DataLoader, or only copies from pageable memory.",
        quiet="The workers keep ahead of the loop, or the loop does not wait for the busy threads. Data loaders that"
        " mostly wait for storage are reported by the storage cases. A rank's native threads, such as those of OpenMP"
        " and the backward pass, are not data loaders."
        "\nIt does not count waits for the first batch, for the GIL, for a write, for torch.compile or in an event"
        " loop. Start-up, evaluation and checkpoints are left out. So are servers, and programs that use neither"
        " Python nor an accelerator. If a loop polls for busy data loaders with short sleeps, or steal may"
        " explain its wait, the case is unchecked.",
        cost="The part of the loop's wait that the data loaders' computing explains, minus what other verdicts"
        " explain. In the other two forms, it is the loop's own time in the DataLoader, or its wait for a CPU behind"
        " the workers.",
        fix="Make the transform cheaper, or add data loader workers if CPUs are free.",
        proof="lab",
        proof_detail="PyTorch's DataLoader with a slow transform and 0, 1 and 4 workers, both with eBPF and as an"
        " ordinary user. Our own data loaders, as processes and as threads. An evaluation and a checkpoint with"
        " unusual function names raise nothing. Real traces of one job with 0 and 4 workers.",
    ),
    tenant_safe=True,
    culprit_kind="function",
    cause=lambda one: f"slow data loading in {one.culprit}" if one.culprit else "slow data loading",
)
