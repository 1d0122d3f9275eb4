"""Detects a rank that is behind the node's other ranks, which wait or spin for it."""

from collections import Counter, defaultdict
from functools import cache
from itertools import islice, takewhile
from math import sqrt
from typing import NamedTuple

from stallwatch.analyzers.case import CannotTell, Case, Finding, NotApplicable, Outcome, Page, combine, fact
from stallwatch.analyzers.findings.traced_ranks import judge_traced_ranks
from stallwatch.analyzers.findings.traces import TraceLimits
from stallwatch.analyzers.loss import Loss, ThreadInterval, by_launch, job_history, report_loss
from stallwatch.analyzers.pauses.hangs import since_hang_s
from stallwatch.analyzers.pauses.ranks import has_stopped
from stallwatch.analyzers.queries import phases, python
from stallwatch.analyzers.queries.jobs import ledger_source, require_jobs, without_servers
from stallwatch.analyzers.queries.slack import Slack
from stallwatch.analyzers.queries.spinning import COLLECTIVE_LIBRARIES
from stallwatch.analyzers.queries.steps import PAUSED, ranks_with_new_work, steps_of
from stallwatch.analyzers.window import KEEP_S, Window
from stallwatch.config import Count, Share
from stallwatch.samples import Job, Jobs, Profile, Rank
from stallwatch.samples.traces import Traces
from stallwatch.schema.signals import rank_label

LOOK_BACK_S = 10.0
# Spins are known from samples, and a wide node has few. They are pooled over ever longer times, until a gap between
# ranks is so many standard errors wide, or there are enough to show that there is none.
POOLS_S = (6.0, 12.0, 25.0, KEEP_S)
MIN_STANDARD_ERRORS = 4.0
ENOUGH_SAMPLES = 100
# A function is named if the late rank's extra samples in it are so many standard errors.
MIN_FUNCTION_ERRORS = 2.5
# With no profiler only waits are known, and those are timed. They count as samples at this rate.
EXACT_HZ = 100.0
# A rank that computes for this long with no backward pass, and writes and evaluates nothing, is simply late.
NO_STEPS_INTERVALS = 10
# Ranks that share CPUs slow each other, so their gap understates the loss. This part of `min_share` is enough if the
# late rank has new work of its own, and the steps have grown by so much.
MILD_PART, MILD_GROWTH = 2 / 3, 0.07


class StragglerLimits(TraceLimits, frozen=True):
    """Sets how late a rank must be, and for how long."""

    # How much more of their time the others wait than it does. Equal ranks differ by a few percent.
    min_share: Share = 0.12
    # Ranks that share a slow disk take turns at being late, and so do equal ranks on cores whose speed varies. So a
    # rank must be late for this many intervals, unless it has work that the others lack or is late by `plain_share`.
    waiting_intervals: Count = 10
    plain_share: Share = 0.35


class _ExtraWork(NamedTuple):
    """Names the function in which the late rank spends more time than the others."""

    frame: str
    is_its_own: bool
    """The other ranks spend little or no time in it."""


def judge(window: Window, limits: StragglerLimits) -> Outcome:
    if traces := window.latest(Traces):
        return judge_traced_ranks(traces, limits.min_share)
    jobs = without_servers(window, require_jobs(window))
    jobs, latest = [job for job in jobs if len(job.ranks) > 1], window.latest(Jobs)
    if not jobs:
        return NotApplicable()
    if latest is None or latest.waiting is None:
        return CannotTell("whom the ranks wait for is unknown", "look with eBPF, as root")
    launches = ((job, threads[0].rank.launcher) for job in jobs for threads in _launches(window, job))
    return combine([_judge_ranks(window, job, launcher, limits) for job, launcher in launches])


def _launches(window: Window, job: Job) -> list[list[ThreadInterval]]:
    return [threads for threads in by_launch(next(job_history(window, job))) if len(threads) > 1 and job.lockstep]


def _judge_ranks(
    window: Window, job: Job, launcher: int | None, limits: StragglerLimits
) -> Finding | CannotTell | None:
    """Judges the ranks of one launch, on ever longer pools of samples until the result is beyond their noise."""
    shortest_s, longest_s = window.ticks_s(window.confirm_intervals), since_hang_s(window, job) - window.ticks_s(1)
    if has_stopped(window, job) or longest_s < shortest_s:
        return PAUSED
    grown = () if window.is_open(CASE.id, job.id) else ranks_with_new_work(window, job, MILD_GROWTH, LOOK_BACK_S)
    min_share = limits.min_share * (MILD_PART if len(grown) == 1 else 1.0)
    for pool_s in (shortest_s, *(seconds for seconds in POOLS_S if shortest_s < seconds <= longest_s)):
        slack = Slack(window, CASE.id, job, launcher, min_share, pool_s)
        error, measured = slack.standard_error(), slack.measure()
        loss, is_exact = measured.loss, error <= sqrt(0.5 / ENOUGH_SAMPLES)
        stays_open = loss and slack.is_blamed(loss.threads[-1]) and (is_exact or pool_s == KEEP_S)
        is_settled = (stays_open or loss.share >= MIN_STANDARD_ERRORS * error) if loss else is_exact
        if is_settled:  # only then is it reported: noise is no reason for short ticks
            report_loss(job, measured)
            return _confirm(window, slack, loss, limits, grown) if loss else None
    return CannotTell("too few samples to compare the ranks' spinning", "watch for longer", look_closer=bool(loss))


def _confirm(
    window: Window, slack: Slack, loss: Loss, limits: StragglerLimits, grown: tuple[int, ...]
) -> Finding | CannotTell | None:
    """Returns the finding, unless the late rank has a reason or a role of its own. The `grown` ranks have new work."""
    job, late = slack.job, loss.threads[-1]
    history = {threads[0].clock: threads for threads in islice(job_history(window, job), round(KEEP_S))}

    @cache
    def was_late(clock: float) -> bool:
        if clock not in history:
            return False
        interval, thread = slack.estimate(history[clock])
        return bool(interval.lost_s) and thread.rank.pid == late.rank.pid

    is_open = window.is_open(CASE.id, job.id)
    phase = phases.phase_during(window, loss, lambda thread: was_late(thread.clock), is_open=is_open)
    hangs = loss.mean_share(lambda one: one.ledger.running_s + (one.ledger.disk_s or 0.0)) < window.min_loss_share
    if phase and not (phase == phases.NO_STEPS and (hangs or slack.measure(NO_STEPS_INTERVALS).loss)):
        return phases.in_phase("the others wait for a rank", phase)
    if saved_share := _saving_share(window, loss):
        if loss.share - saved_share < limits.min_share:
            return phases.in_phase("the others wait for a rank", phases.CHECKPOINT)
        loss = loss.scaled(1 - saved_share / loss.share)
    if not _has_same_role(window, late):
        return None
    if not _exchanges_data(window, late.job):
        return CannotTell("the ranks differ, but may be replicas", "start them with WORLD_SIZE set", idle=True)
    late_s = window.ticks_s(sum(was_late(clock) for clock in history if clock > late.clock - LOOK_BACK_S))
    extra = _extra_function(window, late, max(late_s, loss.span_s))
    has_own_work = extra is not None and extra.is_its_own
    has_new_work = has_own_work and grown == (late.rank.rank,)
    if grown and loss.share < limits.min_share and not has_new_work:
        return None
    is_clear = loss.share >= limits.plain_share or has_own_work
    # Ranks that share CPUs always wait for them, which explains no new work.
    shared_share = loss.mean_share(lambda one: _shared_wait_s(one) - has_new_work * one.ledger.cpu_wait_s)
    may_be_chance = shared_share >= loss.share / 2 or not is_clear
    if may_be_chance and not slack.is_blamed(late) and not slack.measure(limits.waiting_intervals).loss:
        enough_s = (limits.waiting_intervals + 2) * window.interval_s
        return CannotTell("a rank is late, perhaps by chance", f"watch for {enough_s:.0f} s", look_closer=True)
    return _finding(window, slack, loss, extra.frame if extra else None)


def _saving_share(window: Window, loss: Loss) -> float:
    """Returns the share of a loss's time in which the late rank alone wrote checkpoints between its steps."""
    late, last = loss.threads[-1], loss.intervals[-1].end
    steps, first = steps_of(window, late.job), loss.intervals[0].end - window.ticks_s(1)
    own = [one for one in steps.checkpoints if one.rank == late.rank.rank is not None] if steps else []
    saved_s = sum(one.span_s for one in own if one.end > first)
    # One that is under way is not listed yet. If they come often, it is taken to be there.
    is_due = len(own) > 1 and 0.5 < (last - own[-1].end) / (own[-1].end - own[-2].end) < 1.5
    return min(loss.share, (saved_s + is_due * own[-1].span_s) / loss.span_s) if own else 0.0


def _shared_wait_s(thread: ThreadInterval) -> float:
    """Returns a rank's waits for what the ranks may share: data, CPUs and memory."""
    ledger, rank = thread.ledger, thread.rank
    for_data_s = sum(one.waited_s for one in rank.loaders) + (ledger.disk_s or 0.0)
    for_data_s += sum(wait.wait_s for wait in rank.waits if wait.kind in ("file system", "network"))
    return for_data_s + ledger.cpu_wait_s + ledger.quota_s + (ledger.memory_s or 0.0)


def _exchanges_data(window: Window, job: Job) -> bool:
    """Tells whether the ranks use a collective library, as opposed to being independent replicas."""
    if job.collective:
        return True
    profiles = window.last(Profile, KEEP_S)
    libraries = (stack.library or "" for profile in profiles for stack in profile.stacks if stack.pid in job.pids)
    return any(library.startswith(COLLECTIVE_LIBRARIES) for library in libraries)


def _python_stacks(window: Window, tid: int, seconds: float) -> Counter[tuple[str, ...]]:
    """Returns the microseconds that a thread spent in each Python stack, running or waiting."""

    def count() -> Counter[tuple[str, ...]]:
        paths: defaultdict[tuple[str, ...], int] = defaultdict(int)
        for stack, spent_s in (*python.running(window, tid, seconds), *python.waiting(window, tid, seconds)):
            if stack.python and not stack.python[0].startswith("["):
                paths[stack.python] += round(1e6 * spent_s)
        return Counter(paths)

    return window.per_tick(("python stacks", tid, seconds), count)


def _common_start(paths: list[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(frames[0] for frames in takewhile(lambda frames: len(set(frames)) == 1, zip(*paths, strict=False)))


def _has_same_role(window: Window, thread: ThreadInterval) -> bool:
    """Tells whether a rank mostly runs in the function that holds all the work of another rank.

    With no Python frames it does, since the ranks run the same program.
    """
    own = _python_stacks(window, thread.rank.tid, LOOK_BACK_S)
    for rank in thread.job.ranks:
        if rank.pid != thread.rank.pid:
            theirs = list(_python_stacks(window, rank.tid, LOOK_BACK_S))
            theirs = theirs if len(theirs) > 1 else list(_python_stacks(window, rank.tid, KEEP_S))  # as in a hang
            loop = _common_start(theirs) if len(theirs) > 1 else theirs[0][:1] if theirs else ()
            if 2 * sum(weight for path, weight in own.items() if path[: len(loop)] == loop) >= own.total():
                return True
    return False


def _extra_function(window: Window, thread: ThreadInterval, seconds: float) -> _ExtraWork | None:
    """Returns the function in which a rank is most clearly seen more often than the others, if chance is no reason."""
    others = [one for one in thread.job.ranks if one.pid != thread.rank.pid and one.launcher == thread.rank.launcher]
    samples_per_us = (python.sampling_hz(window, thread.clock) or EXACT_HZ) / 1e6

    def samples_of(ranks: list[Rank]) -> defaultdict[str, float]:
        samples: defaultdict[str, float] = defaultdict(float)
        for rank in ranks:
            for path, spent_us in _python_stacks(window, rank.tid, seconds).items():
                samples[python.own_frames(path)[-1]] += spent_us * samples_per_us / len(ranks)
        return samples

    own, theirs = samples_of([thread.rank]), samples_of(others)
    scores = {frame: (count - theirs[frame]) / sqrt(count + theirs[frame]) for frame, count in own.items() if count}
    best = max(scores, key=lambda frame: scores[frame], default=None)
    return _ExtraWork(best, own[best] >= 3 * theirs[best]) if best and scores[best] >= MIN_FUNCTION_ERRORS else None


def _finding(window: Window, slack: Slack, loss: Loss, function: str | None) -> Finding:
    thread, source = loss.threads[-1], ledger_source(window)
    rank, own = thread.rank, loss.mean_share(slack.slack_s)
    who = rank_label(rank.rank, rank.pid) + (f" on {', '.join(rank.accelerators)}" if rank.accelerators else "")
    return Finding(
        subject=f"PID {rank.pid}",
        owner="job",
        job=slack.job,
        ranks=() if rank.rank is None else (rank.rank,),
        loss=loss,
        rest_of="ranks",
        culprit=f"{rank.name} (PID {rank.pid})",
        what=f"to {who}, which the others wait for" + (f"; its extra time is in {function}" if function else ""),
        evidence=(
            fact("each other rank waits or spins, at least", 100 * min(1.0, own + loss.share), "%", source),
            fact("this rank waits or spins", 100 * own, "%", source),
            fact("this rank runs", 100 * loss.mean_share(lambda one: one.ledger.running_s), "%", source),
        ),
        remedy=f"Compare it with another rank: `stallwatch flame --pid {rank.pid} -o slow.svg`, also with --off-cpu."
        " Look for work that only it does, such as logging, for longer samples in its shard, and for a slower core.",
        verify="The ranks' bars are alike in `stallwatch top`, under j.",
    )


CASE = Case(
    "straggler",
    StragglerLimits,
    judge,
    Page(
        title="One rank holds up the others",
        raised="The ranks on a node synchronise with each other, and the same rank keeps arriving last, or hangs. The"
        " others wait or spin for at least 12% more of their time than it does, or 8% if new work on that rank has"
        " slowed the steps by 7%. The verdict names that rank, and the"
        " Python function that takes its extra time. If another case explains why the rank is late, only that case is"
        " raised."
        "\nIn the profiler traces of several ranks, it is raised if the other ranks' GPUs spend 12% more of their time"
        " in collectives, step after step. To find a late node, use `stallwatch fleet --job`.",
        quiet="The ranks are equally slow, or take turns at being last. A rank may do the same work a little more"
        " slowly for up to 10 s, or compile, evaluate or write a checkpoint. Ranks that run a different program or"
        " Python loop are not compared. Nor are servers, or independent replicas that no launcher has numbered and that"
        " use no collective library."
        "\nSpinning is measured by sampling, so the gap between ranks must be at least four standard errors. On a node"
        " with many CPUs, that can take a minute. One slower GPU within a node shows only in traces.",
        cost="The difference between the wait of the second slowest rank and that of the late rank, minus what other"
        " verdicts explain.",
        fix="Spread the work evenly over the ranks.",
        proof="lab",
        proof_detail="Ranks at a barrier, and PyTorch ranks over gloo, of which one has extra work. They were started"
        " by torchrun, Lightning, accelerate, spawn, mpirun and srun. Spinning ranks use a stand-in for the CUDA"
        " library. Across nodes, a late host was staged. Slow GPUs, slow links and traces with a late rank are"
        " simulated.",
    ),
    tenant_safe=True,
    idles_gpus=True,
    cause=lambda one: f"a straggler ({f'rank {one.ranks[0]}' if len(one.ranks) == 1 else one.subject})",
)
