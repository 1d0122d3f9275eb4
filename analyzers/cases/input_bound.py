"""The training loop waits for loaders that are busy computing."""

import re

from stallwatch.analyzers import python
from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact
from stallwatch.analyzers.jobs import ledger_source, measured_jobs, unexplained_s, working_share
from stallwatch.analyzers.loss import Loss, Turn, measure
from stallwatch.analyzers.window import Window
from stallwatch.config import Share
from stallwatch.samples import GIL, Job, Jobs, Profile, Spied, Stack
from stallwatch.text import count

LOOK_BACK_S = 10.0
# A loop has been handed this many batches lately. Until then it is starting.
MIN_HANDOVERS = 2
STEPS_WITHIN_S = 30.0
# With less of its own time, a thread takes no steps: it hands out work, and gathers results.
MIN_STEP_SHARE = 0.01
_TAKES_A_BATCH = re.compile(
    r"\b(get|next|recv|result|_try_get_data) \(.*/(queues?|pool|connection|_base|dataloader)\.py:"
)
_GIVES_OR_RESTS = re.compile(r"pipe_write|sendmsg|nanosleep")
_OTHER_BUSINESS = re.compile(r"\((asyncio/base_events|_inductor/\w+|_dynamo/\w+|datasets/arrow_dataset)\.py:")


class InputLimits(Limits, frozen=True):
    # Of a loader's busy time. With less, what it waits for is the cause.
    min_computing_share: Share = 0.5


def judge(window: Window, limits: InputLimits) -> Outcome:
    jobs = measured_jobs(window)
    if not isinstance(jobs, list):
        return jobs
    if window.snapshots:
        return CannotTell("a copied tree does not show whom a thread waits for", "run stallwatch on the node itself")
    findings, unsure = [], None
    for job in jobs:
        loss = measure(window, job, lambda turn: _computing_s(window, turn, limits), guesses=True)
        if loss is None:
            if measure(window, job, lambda turn: _unseen_s(window, turn), guesses=True):
                unsure = CannotTell(
                    "a rank waits beside busy threads, and for what is unknown", "look with eBPF, as root"
                )
        elif phase := python.phase_during(window, loss):
            unsure = CannotTell(f"the loop waits for its loaders, but in {phase}", "look again while it trains")
        elif not _fetches(window, loss):
            unsure = CannotTell("a rank waits for others, but not for batches", "see flame --off-cpu", idle=True)
        elif _steps(window, loss.turns[-1]):
            findings.append(_finding(window, job, loss))
        else:
            unsure = CannotTell(
                "a rank waits for its workers, but takes no steps", "look again while it trains", idle=True
            )
    return findings or unsure or []


def _computing_s(window: Window, turn: Turn, limits: InputLimits) -> float:
    loader = next((one for one in turn.top.loaders if one.thread is turn.rank), None)
    computing_s = turn.ledger.running_s + turn.rank.own_wait_s
    if loader is None or computing_s < limits.min_computing_share * loader.busy_s:
        return 0.0
    if turn.rank.pid == turn.top.pid and not _is_python_thread(window, turn):
        return 0.0
    if loader.guessed and not _waits_on_a_queue(window, turn.top.tid):
        return 0.0
    return computing_s if working_share(window, turn) > 0.9 else 0.0  # else it drives an accelerator


def _is_python_thread(window: Window, turn: Turn) -> bool:
    """A rank's other threads do the step itself: OpenMP's, the backward pass, collectives."""
    roots = (stack.python[0] for stack, _ in python.running(window, turn.rank.tid, LOOK_BACK_S) if stack.python)
    return any("/threading.py:" in root for root in roots)


def _waits_on_a_queue(window: Window, tid: int) -> bool:
    stacks = (stack for one in window.last(Spied, LOOK_BACK_S) for stack in one.anywhere if stack.tid == tid)
    return any(_TAKES_A_BATCH.search(frame) for stack in stacks for frame in stack.python)


def _unseen_s(window: Window, turn: Turn) -> float:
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


def _steps(window: Window, turn: Turn) -> bool:
    samples = window.last(Jobs, STEPS_WITHIN_S)
    past = [rank for one in samples for job in one.jobs for rank in job.ranks if rank.tid == turn.top.tid]
    ledgers = [rank.ledger for rank in past if rank.ledger]
    own_s = sum(one.running_s for one in ledgers)
    own_s += sum(wait.wait_s for rank in past for wait in rank.waits if wait.kind in ("sleep", "accelerator"))
    stepping = turn.top.accelerators or own_s >= MIN_STEP_SHARE * sum(one.wall_s for one in ledgers)
    return bool(stepping) and sum(one.handovers for rank in past for one in rank.loaders) >= MIN_HANDOVERS


def _finding(window: Window, job: Job, loss: Loss) -> Finding:
    ranks, source = [turn.top for turn in loss.turns], ledger_source(window)
    busy = {
        one.thread.tid
        for rank in ranks
        for one in rank.loaders
        if one.waited_s >= one.busy_s / 20 >= 0.01 * window.interval_s
    }
    busy = busy or {turn.rank.tid for turn in loss.turns}
    seconds = loss.span_s + (2 if window.latest(Spied) else 0)
    hot = python.hottest(stack for tid in busy for stack in python.running(window, tid, seconds))
    profile = window.latest(Profile)
    frames_from = profile.source if profile and profile.sees_python else "py-spy"
    waiting = loss.mean_share(lambda turn: sum(one.waited_s for one in turn.top.loaders))
    where = f"in {hot[0].frame}" if hot else "computing"
    work = python.name_of(hot[0].frame) if hot else "their work"
    return Finding(
        key="",
        subject="loaders",
        owner="job",
        job=job,
        loss=loss,
        rest_of="loaders",
        culprit=python.name_of(hot[0].frame) if hot else None,
        what=f"waiting for {count(len(busy), 'loader')}, busy {where}",
        evidence=(
            fact("critical thread waiting for loaders", 100 * waiting, "%", source),
            fact("loader running", 100 * loss.mean_share(lambda turn: turn.ledger.running_s), "%", source),
            *(fact(f"of that in {one.frame}", 100 * one.share, "%", frames_from) for one in hot),
        ),
        remedy=f"Make {work} cheaper, do it once ahead of training, or move it to the GPU. More workers (num_workers=)"
        f" help only while CPUs are free. `stallwatch flame --pid {ranks[-1].pid} -o job.svg` shows all that they do.",
        verify="The job's wait for another thread falls in `stallwatch top`.",
    )


CASE = Case(
    "input-bound",
    InputLimits,
    judge,
    Page(
        title="The training loop waits for its loaders",
        raised="A critical thread takes steps, and between them waits for child processes or Python threads that spend"
        " most of their time computing. The verdict names the Python function. Without eBPF, the wait is taken to be"
        " for workers that never rest.",
        quiet="Workers that keep ahead; busy threads that the loop does not wait for; loaders that mostly sleep or"
        " wait; a rank's own native threads, such as OpenMP's and the backward pass; the wait for the first batch, for"
        " the interpreter's lock, to write, in an event loop or for torch.compile; a program with neither Python nor"
        " an accelerator; imports, evaluation and checkpoints, told by the names of the loop's Python frames.",
        cost="The wait for the loaders, as far as their computing explains it, less what other verdicts explain.",
        fix="A cheaper transform, or more workers.",
        proof="lab",
        proof_detail="Loader processes and threads with a slow transform, with eBPF and as an ordinary user;"
        " PyTorch's DataLoader.",
    ),
)
