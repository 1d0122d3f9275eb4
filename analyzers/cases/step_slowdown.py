"""Detects steps that have become slower than the job's own baseline, for a reason that no other case names."""

from itertools import takewhile
from statistics import fmean, median

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, combine, fact
from stallwatch.analyzers.loss import steady_loss
from stallwatch.analyzers.queries import core_speed
from stallwatch.analyzers.queries.gpus import shared_gpus, title
from stallwatch.analyzers.queries.step_lines import learn_usual_lines
from stallwatch.analyzers.queries.steps import PAUSED, change_of, stepping_jobs, stretches_of
from stallwatch.analyzers.window import Window
from stallwatch.config import Positive, Share
from stallwatch.samples import Baseline, Block, Job, JobSteps, RankSteps, Steps
from stallwatch.schema.steps import StepChange
from stallwatch.text import some_of, step_time

MIN_BLOCKS, RECENT_BLOCKS = 4, 3
# An open verdict stays so down to this part of the threshold.
STAYS_OPEN = 0.7
# A rank that has made no step for so many step times, and for so long, pauses or hangs. That is no slowdown.
PAUSED_STEPS, PAUSED_S = 3.0, 3.0
# After this long it has stopped training, as a notebook does, and the case is decided by the other jobs.
STOPPED_S = 60.0
# A change is described from the steps of at most this time.
DESCRIBE_S = 20.0
# The pace may have returned within a block that loses less than this part of what its neighbours do.
EASING = 0.95
SOURCE = "step marks"
LEARNING = CannotTell("the job's baseline is not learnt yet", "watch it train for 15 s, and 25 steps", idle=True)
SHARED_CORES = CannotTell(
    "the steps are slower in all their computing alike, as on cores that others share", "look on cores of its own"
)
SHARED_GPU = "Jobs on one GPU take turns: `nvidia-smi pmon` shows how much each takes."
NO_CAUSE = "No cause on the host explains it."
LOOK_FOR_CHANGES = (
    "Look at what changed in the job or its data at that time: `stallwatch diff` compares it with a good time, and"
    " `stallwatch flame` shows where the time goes."
)


class SlowdownLimits(Limits, frozen=True):
    """Sets how much slower the steps must be, and for how long."""

    # How much longer than at the baseline a step takes.
    min_slowdown: Share = 0.1
    # For a job whose pace varies anyway, the slowdown must also be so many times that variation.
    min_spreads: Positive = 3.0
    lasts_s: Positive = 18.0


def judge(window: Window, limits: SlowdownLimits) -> Outcome:
    jobs = [one for one in stepping_jobs(window) if isinstance(one, CannotTell) or not _has_stopped(one[1])]
    results = [one if isinstance(one, CannotTell) else _judge_job(window, *one, limits) for one in jobs]
    return combine(results) if results else PAUSED


def _has_stopped(steps: JobSteps) -> bool:
    step_s = max((rank.last.span_s / rank.last.count for rank in steps.ranks if rank.last), default=0.0)
    return all(rank.idle_s > max(STOPPED_S, PAUSED_STEPS * step_s) for rank in steps.ranks)


def _judge_job(window: Window, job: Job, steps: JobSteps, limits: SlowdownLimits) -> Finding | CannotTell | None:
    ranks = [(rank, rank.baseline) for rank in steps.ranks if rank.baseline and rank.blocks]
    if not ranks:
        return LEARNING
    if all(rank.idle_s > max(PAUSED_S, PAUSED_STEPS * rank.blocks[-1].mean_s) for rank, _ in ranks):
        return PAUSED
    first, its_baseline = ranks[0]
    usual_s = its_baseline.pace.mean_s
    usual = [one for one in first.blocks if one.mean_s < (1 + limits.min_slowdown / 2) * usual_s]
    learn_usual_lines(window, job, usual_s, usual)
    is_open = window.is_open(CASE.id, job.id)
    slow = [(baseline, _slow_blocks(rank, baseline, limits, is_open)) for rank, baseline in ranks]
    shares = [_lost_share(blocks, baseline) if blocks else 0.0 for baseline, blocks in slow]
    if fmean(shares) < window.min_loss_share:
        return None
    if not is_open and core_speed.may_explain(job, steps, limits.min_slowdown):
        return SHARED_CORES
    start = min(blocks[0].end - blocks[0].training_s for _, blocks in slow if blocks)
    now = window.require_latest(Steps).clock
    until = max(_slow_until(blocks, baseline) for baseline, blocks in slow if blocks)
    stretches = stretches_of(window, job, max(start, until - DESCRIBE_S), start, until)
    loss = steady_loss(window, job, fmean(shares), now if is_open else start)
    if not (stretches and loss):
        return PAUSED
    change, shared = change_of(window, job, stretches), some_of(map(title, shared_gpus(window, job)))
    return Finding(
        subject="steps",
        owner="job",
        job=job,
        loss=loss,
        rest_of="steps",
        steps=change,
        ranks=change.ranks,
        culprit=change.functions[0] if change.functions else None,
        what=_what(change) + (f", while another job also uses {shared}" if shared else ""),
        evidence=(fact("slower for at least", now - start, "s", SOURCE),),
        remedy=f"{SHARED_GPU if shared else NO_CAUSE} {LOOK_FOR_CHANGES}",
        verify="The step time in `stallwatch top` is back at its baseline.",
    )


def _slow_blocks(rank: RankSteps, baseline: Baseline, limits: SlowdownLimits, is_open: bool) -> list[Block]:
    """Returns the latest blocks of steps, oldest first, if they show a lasting slowdown."""
    usual_s = baseline.pace.mean_s
    least = max(limits.min_slowdown, limits.min_spreads * baseline.block_spread) * (STAYS_OPEN if is_open else 1.0)
    slow = list(takewhile(lambda block: block.mean_s >= usual_s * (1 + least / 2), reversed(rank.blocks)))[::-1]
    has_lasted = sum(block.training_s for block in slow) >= limits.lasts_s or len(slow) == len(rank.blocks) > 10
    if not (slow and (is_open or (has_lasted and len(slow) >= MIN_BLOCKS))):
        return []
    return slow if median(block.mean_s for block in slow) >= usual_s * (1 + least) else []


def _lost_share(blocks: list[Block], baseline: Baseline) -> float:
    """Returns the share that the latest blocks lose. A median leaves out the block in which the pace returns."""
    return 1 - baseline.pace.mean_s / median(block.mean_s for block in blocks[-RECENT_BLOCKS:])


def _slow_until(blocks: list[Block], baseline: Baseline) -> float:
    """Returns up to when the steps are known to be slow. Later ones may be at the baseline pace again."""
    is_easing = _lost_share(blocks[-1:], baseline) < EASING * _lost_share(blocks, baseline)
    return blocks[-2 if is_easing else -1].end


def _what(change: StepChange) -> str:
    who = f" on rank{'s' if len(change.ranks) > 1 else ''} {some_of(map(str, change.ranks))}" if change.ranks else ""
    where = f", in {change.functions[0]}" if change.functions else ""
    if change.phase and change.grown_s:
        return f"to slower steps: their {change.phase} phase takes {step_time(change.grown_s)} more{who}{where}"
    return f"to slower steps{who}{where}"


CASE = Case(
    "step-slowdown",
    SlowdownLimits,
    judge,
    Page(
        title="The job's steps have become slower",
        raised="A job's steps take at least 10% longer than its own baseline, and other verdicts explain less than"
        " half of that. This must last for 18 s, and for four of the blocks in which steps are averaged. A baseline"
        " never becomes slower, so a gradual decline is found too."
        "\nThe verdict names the phase of the step that grew, the ranks whose own work grew, and the lines of the"
        " job's code. It says so if another job uses the same GPU.",
        quiet="Only a few steps are slow, or the job is warming up, compiling, evaluating or saving a checkpoint. If"
        " its step time always varies, the slowdown must be three times that variation. If another verdict names the"
        " cause, that verdict shows the step times instead."
        "\nThe speed of virtual CPUs varies. So the case is unchecked for a job that computes on CPUs at a varying"
        " pace, if its forward and backward passes have both grown by less than 80%."
        "\nA PyTorch job whose pace changes with a new optimizer, as in a sweep, gets a new baseline. Other steps that"
        " do more work on purpose, as with a larger batch, cannot be told from a slowdown. Silence the verdict then.",
        cost="The time that the steps take beyond the baseline, minus what other verdicts explain.",
        fix="Undo what changed in the job or its data.",
        proof="lab",
        proof_detail="PyTorch jobs whose forward pass or logging becomes slower, on all ranks or on one. Jobs that"
        " warm up, evaluate, save checkpoints, vary their batches or go on to a larger model raise nothing.",
    ),
    tenant_safe=True,
    lowers=(),
    cause=lambda one: f"slower steps in {one.culprit}" if one.culprit else "slower steps, with no cause on the host",
)
