"""The loading of data holds up the training loop: it waits for loaders, loads by itself, or loses its CPUs to them."""

import re
from functools import partial

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page
from stallwatch.analyzers.findings.input_bound import (
    CROWDED,
    LOADERS,
    OWN_LOADING,
    crowded_finding,
    own_loading_finding,
    waiting_finding,
)
from stallwatch.analyzers.loss import Loss, ThreadInterval, measure, of_rank, recent_turns
from stallwatch.analyzers.queries import phases, python
from stallwatch.analyzers.queries.jobs import cpus_of, measured_jobs, unexplained_s
from stallwatch.analyzers.queries.loading import asleep_s, crowded_s, loads_a_batch, own_loading_s
from stallwatch.analyzers.queries.spinning import unless_spinning, working_share
from stallwatch.analyzers.queries.steady import measure_steady
from stallwatch.analyzers.window import Window
from stallwatch.config import Share
from stallwatch.samples import DATA_WORKER, GIL, Job, Jobs, Profile, Rank, Spied, Stack

LOOK_BACK_S = 10.0
# A loop has been handed batches in this many intervals lately. Until then it is starting.
MIN_HANDOVERS = 2
STEPS_WITHIN_S = 30.0
# With less of its own time, a thread takes no steps: it hands out work, and gathers results.
MIN_STEP_SHARE = 0.01
# A loop that sleeps for no longer than this at a time may be polling. A thread that runs for that share never rests.
POLL_S, SATURATED_SHARE = 0.02, 0.75
_TAKES_A_BATCH = re.compile(
    r"\b(get|next|recv|result|_try_get_data) \(.*/(queues?|pool|connection|_base|dataloader)\.py:"
)
_GIVES_OR_RESTS = re.compile(r"pipe_write|sendmsg|nanosleep")
_OTHER_BUSINESS = re.compile(r"\((asyncio/base_events|_inductor/\w+|_dynamo/\w+|datasets/arrow_dataset)\.py:")


class InputLimits(Limits, frozen=True):
    # Of a loader's busy time. With less, what it waits for is the cause.
    min_computing_share: Share = 0.5
    # Every job spends some time on its data. These are the least shares of a loop's time in which it loads by itself,
    min_own_loading_share: Share = 0.2
    # and in which it waits for a CPU behind its own loaders.
    min_crowded_share: Share = 0.2


def judge(window: Window, limits: InputLimits) -> Outcome:
    jobs = measured_jobs(window)
    if not isinstance(jobs, list):
        return jobs
    if window.snapshots:
        return CannotTell("a copied tree does not show whom a thread waits for", "run stallwatch on the node itself")
    ends = [end for job in jobs for end in (_by_loaders(window, job, limits), _by_own_loading(window, job, limits))]
    unsure = next((end for end in ends if isinstance(end, CannotTell)), None)
    return [end for end in ends if isinstance(end, Finding)] or unsure or []


def _by_loaders(window: Window, job: Job, limits: InputLimits) -> Finding | CannotTell | None:
    is_open = window.is_open(CASE.id, job.id, LOADERS, CROWDED)
    crowded = _is_crowded(window, job, limits, is_open)

    def lost_s(turn: ThreadInterval) -> float:
        if turn.feeds and (computing_s := _computing_s(window, turn, limits)):
            return computing_s
        return _behind_loaders_s(window, turn) if crowded and turn.rank.pid == turn.top.pid else 0.0

    def is_stalled(turn: ThreadInterval) -> bool:
        return of_rank(turn, lost_s, guesses=True)[0].lost_s >= window.min_loss_share * turn.ledger.wall_s

    loss = measure(window, job, lost_s, guesses=True)
    if loss is None:
        if measure(window, job, lambda turn: _unseen_s(window, turn), guesses=True):
            return CannotTell("a rank waits beside busy threads, and for what is unknown", "look with eBPF, as root")
        if all(any(map(_may_poll, turns)) for turns in recent_turns(window, job)):
            return CannotTell("a rank may be polling for busy loaders, with short sleeps", "see flame --off-cpu")
        return None
    if phase := phases.phase_during(window, loss, is_stalled, is_open=is_open):
        return phases.in_phase("the loop waits for its loaders", phase)
    waited_share = loss.mean_share(lambda turn: sum(one.waited_s for one in turn.top.loaders))
    if crowded and loss.mean_share(lambda turn: crowded_s(turn.top)) > waited_share:
        return crowded_finding(window, job, loss)
    if not _fetches(window, loss):
        return CannotTell("a rank waits for others, but not for batches", "see flame --off-cpu", idle=True)
    if not _steps(window, loss.turns[-1]):
        return CannotTell("a rank waits for its workers, but takes no steps", "look again while it trains", idle=True)
    return waiting_finding(window, job, loss)


def _by_own_loading(window: Window, job: Job, limits: InputLimits) -> Finding | CannotTell | None:
    loading_s, is_open = partial(own_loading_s, window), window.is_open(CASE.id, job.id, OWN_LOADING)
    loss = measure_steady(window, job, loading_s, least_share=limits.min_own_loading_share, lasts_s=0, is_open=is_open)
    if not isinstance(loss, Loss):
        return loss or _why_loading_is_unseen(window, job)
    if phase := phases.phase_during(window, loss, lambda turn: loading_s(turn) > 0, is_open=is_open):
        return phases.in_phase("the loop loads its data by itself", phase)
    return own_loading_finding(window, job, loss)


def _why_loading_is_unseen(window: Window, job: Job) -> CannotTell | None:
    """With no Python frames, a loop with no workers may spend any part of its time on loading."""
    if not job.has_framework or all(rank.workers for rank in job.ranks) or python.is_read(window):
        return None
    return CannotTell("what the loop computes is unknown", python.how_to_read(window))


def _behind_loaders_s(window: Window, turn: ThreadInterval) -> float:
    """Where the ranks' threads would each have a CPU, they also wait behind each other only because of the loaders."""
    fits = sum(rank.busy_threads for rank in turn.job.ranks) <= cpus_of(turn.job)
    behind_s = crowded_s(turn.rank)
    return unless_spinning(window, turn, turn.rank.own_wait_s if fits and behind_s else behind_s)


def _is_crowded(window: Window, job: Job, limits: InputLimits, is_open: bool) -> bool:
    """Whether a rank waits much for its CPU behind the job's loaders."""
    turns = [turn for interval in recent_turns(window, job) for turn in interval]
    for rank in job.ranks:
        own = [turn for turn in turns if turn.rank.pid == rank.pid] if rank.behind_loaders else []
        behind_s = sum(crowded_s(turn.rank) for turn in own)
        waited_s = sum(one.waited_s for turn in own for one in turn.rank.loaders)
        least_share = limits.min_crowded_share / (2 if is_open and behind_s > waited_s else 1)
        if own and behind_s >= least_share * sum(turn.ledger.wall_s for turn in own):
            return _are_loaders(window, rank)
    return False


def _are_loaders(window: Window, rank: Rank) -> bool:
    """Whether the processes that take a rank's CPU load data, as opposed to compiling or doing the job's real work."""
    holders = [one for one in rank.behind_loaders if one.pid]
    loading_s = sum(
        holder.wait_s
        for holder in holders
        if holder.name == DATA_WORKER
        or any(loads_a_batch(stack.python) for stack, _ in python.running(window, holder.pid or 0, LOOK_BACK_S))
    )
    return 2 * loading_s > crowded_s(rank)


def _may_poll(turn: ThreadInterval) -> bool:
    """Whether a loop keeps taking short sleeps while another thread of its job never rests. No waker shows whom for."""
    naps = [wait for wait in turn.rank.waits if wait.kind == "sleep" and wait.wait_s <= POLL_S * wait.count]
    if sum(wait.wait_s for wait in naps) < 0.1 * turn.ledger.wall_s:
        return False
    others_s = (turn.job.running_s or 0.0) - sum(rank.ledger.running_s for rank in turn.job.ranks if rank.ledger)
    return others_s >= SATURATED_SHARE * turn.ledger.wall_s


def _computing_s(window: Window, turn: ThreadInterval, limits: InputLimits) -> float:
    """Returns the time that a loader spends on its batches, unless it mostly waits for something else."""
    loader = next((one for one in turn.top.loaders if one.thread is turn.rank), None)
    computing_s = turn.ledger.running_s + turn.rank.own_wait_s
    if turn.rank.name == DATA_WORKER:  # it sleeps only where its data set does
        computing_s += asleep_s(turn.rank)
    if loader is None or computing_s < limits.min_computing_share * loader.busy_s:
        return 0.0
    if turn.rank.pid == turn.top.pid and not _is_python_thread(window, turn):
        return 0.0
    if loader.guessed and not _waits_on_a_queue(window, turn.top.tid):
        return 0.0
    return computing_s if working_share(window, turn) > 0.9 else 0.0  # else it drives an accelerator


def _is_python_thread(window: Window, turn: ThreadInterval) -> bool:
    """A rank's other threads do the step itself: OpenMP's, the backward pass, collectives."""
    roots = (stack.python[0] for stack, _ in python.running(window, turn.rank.tid, LOOK_BACK_S) if stack.python)
    return any("/threading.py:" in root for root in roots)


def _waits_on_a_queue(window: Window, tid: int) -> bool:
    stacks = (stack for one in window.last(Spied, LOOK_BACK_S) for stack in one.anywhere if stack.tid == tid)
    return any(_TAKES_A_BATCH.search(frame) for stack in stacks for frame in stack.python)


def _unseen_s(window: Window, turn: ThreadInterval) -> float:
    """What may be a wait for loaders, with nothing to tell by."""
    if turn.feeds is None:
        return (
            unexplained_s(turn.rank)
            if turn.job.busy_threads > len(turn.job.ranks) or not turn.ledger.running_s
            else 0.0
        )
    profile = window.latest(Profile)
    read = (profile and profile.sees_python) or any(one.anywhere for one in window.last(Spied, LOOK_BACK_S))
    doubtful = turn.rank.pid == turn.top.pid or any(one.guessed for one in turn.top.loaders)
    return turn.ledger.running_s if doubtful and not read else 0.0


def _may_fetch(stack: Stack) -> bool:
    """An event loop, a compiler and a data set's preparation wait for workers too."""
    elsewhere = any(map(_GIVES_OR_RESTS.search, stack.frames)) or any(map(_OTHER_BUSINESS.search, stack.python))
    return stack.symbol != GIL and not elsewhere


def _fetches(window: Window, loss: Loss) -> bool:
    """As far as its stacks show. With neither Python nor an accelerator, it is a stage of some pipeline."""
    rank, seconds = loss.turns[-1].top, loss.span_s
    if not rank.accelerators and python.is_python(window, rank, LOOK_BACK_S) is False:
        return False
    waits = list(python.waiting(window, rank.tid, seconds))
    # Until its interpreter is known, a wait for the lock looks like any other.
    waits = [(stack, wait_s) for stack, wait_s in waits if stack.python] or waits
    fetching_s = sum(wait_s for stack, wait_s in waits if _may_fetch(stack))
    return not waits or fetching_s >= max(window.min_loss_share, loss.share / 5) * seconds


def _steps(window: Window, turn: ThreadInterval) -> bool:
    samples = window.last(Jobs, STEPS_WITHIN_S)
    past = [rank for one in samples for job in one.jobs for rank in job.ranks if rank.tid == turn.top.tid]
    ledgers = [rank.ledger for rank in past if rank.ledger]
    own_s = sum(one.running_s for one in ledgers)
    own_s += sum(wait.wait_s for rank in past for wait in rank.waits if wait.kind in ("sleep", "accelerator"))
    takes_batches = turn.top.accelerators or turn.top.workers
    stepping = takes_batches or own_s >= MIN_STEP_SHARE * sum(one.wall_s for one in ledgers)
    return bool(stepping) and sum(any(one.handovers for one in rank.loaders) for rank in past) >= MIN_HANDOVERS


CASE = Case(
    "input-bound",
    InputLimits,
    judge,
    Page(
        title="The loading of data holds up the training loop",
        raised="A critical thread takes steps, and between them waits for child processes or Python threads that spend"
        " most of their time computing. Or it spends a fifth of its time inside a DataLoader with no workers, or"
        " waiting for a CPU behind its own workers. The verdict names the Python function. Without eBPF, the wait is"
        " taken to be for workers that never rest.",
        quiet="Workers that keep ahead; busy threads that the loop does not wait for; loaders that mostly wait for"
        " storage, which other cases judge; a rank's own native threads, such as OpenMP's and the backward pass; the"
        " wait for the first batch, for the interpreter's lock, to write, in an event loop or for torch.compile; a"
        " program with neither Python nor an accelerator; start-up, evaluation and checkpoints. A loop that polls for"
        " busy loaders with sleeps is unchecked.",
        cost="The wait for the loaders, as far as their computing explains it, less what other verdicts explain; the"
        " loop's own time in the DataLoader; its wait for a CPU behind loaders.",
        fix="A cheaper transform. More workers, where CPUs are free: the verdict says how many.",
        proof="lab",
        proof_detail="PyTorch's DataLoader with a slow transform and no, one and four workers, with eBPF and as an"
        " ordinary user; loader processes and threads of our own. An evaluation and a checkpoint under other names.",
    ),
)
