"""Detects checkpoints that keep holding up a job's steps."""

from statistics import fmean, median

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, combine, fact
from stallwatch.analyzers.loss import steady_loss
from stallwatch.analyzers.queries.steps import stepping_jobs
from stallwatch.analyzers.window import Window
from stallwatch.config import Count, Share
from stallwatch.samples import Job, JobSteps, Steps
from stallwatch.text import size, step_time

# The checkpoints have stopped, or become rarer, once the next one is so many of their intervals overdue.
OVERDUE_INTERVALS = 1.5
SOURCE = "step marks, and the rank's writes"


class CheckpointLimits(Limits, frozen=True):
    """Sets how much time checkpoints may take."""

    # Of the job's wall time.
    min_share: Share = 0.05
    # Many jobs save twice in a row, as the best and the latest model, or at the start and after a first epoch.
    min_checkpoints: Count = 3


def judge(window: Window, limits: CheckpointLimits) -> Outcome:
    jobs = stepping_jobs(window)
    return combine([one if isinstance(one, CannotTell) else _judge_job(window, *one, limits) for one in jobs])


def _judge_job(window: Window, job: Job, steps: JobSteps, limits: CheckpointLimits) -> Finding | CannotTell | None:
    if any(rank.counted_by == "output" for rank in steps.ranks):
        return CannotTell("a job's output does not show its checkpoints", "watch a PyTorch or JAX job as root")
    if len(steps.checkpoints) < max(2, limits.min_checkpoints):
        return None
    now, (first, *later) = window.require_latest(Steps).clock, steps.checkpoints
    gaps_s = [one.end - before.end for before, one in zip(steps.checkpoints, later, strict=False)]
    # The median counts too, so that one slow checkpoint among quick ones is no stall.
    every_s, takes_s = fmean(gaps_s), fmean(one.span_s for one in later)
    typical_s = min(takes_s, median(one.span_s for one in steps.checkpoints))
    is_open = window.is_open(CASE.id, job.id)
    if every_s <= 0 or typical_s / every_s < limits.min_share * (0.8 if is_open else 1.0):
        return None
    if now - later[-1].end > OVERDUE_INTERVALS * max(gaps_s) + window.ticks_s(1):
        return None
    if not (loss := steady_loss(window, job, min(1.0, takes_s / every_s), now if is_open else first.end)):
        return None
    written_bytes, savers = round(fmean(one.written_bytes for one in later)), {one.rank for one in later}
    rate = f"{size(round(written_bytes / takes_s))}/s"
    where = f" to {steps.checkpoint_folder}" if steps.checkpoint_folder else ""
    is_one_rank = len(job.ranks) > 1 and len(savers) == 1 and None not in savers
    return Finding(
        subject="checkpoints",
        owner="job",
        job=job,
        loss=loss,
        in_pauses=True,
        ranks=tuple(rank for rank in savers if rank is not None) if is_one_rank else (),
        what=f"to checkpoints: one every {step_time(every_s)} holds it up for {step_time(takes_s)},"
        f" to write {size(written_bytes)}{where} at {rate}",
        evidence=(
            fact("a checkpoint holds up the steps for", takes_s, "s", SOURCE),
            fact("one comes every", every_s, "s", SOURCE),
            fact("each writes", written_bytes / 1e6, "MB", SOURCE),
            fact("written at", written_bytes / takes_s / 1e6, "MB/s", SOURCE),
        ),
        remedy=f"Save less often: once in {step_time(100 * takes_s)} would cost 1%. Or save in the background, with"
        " `torch.distributed.checkpoint.async_save`"
        + (", and let each rank write its own shard." if is_one_rank else ", or to a faster disk."),
        verify="The checkpoint phase in `stallwatch check` is under 5%.",
    )


CASE = Case(
    "checkpoint-stall",
    CheckpointLimits,
    judge,
    Page(
        title="Checkpoints hold up the steps",
        raised="A job has written at least three checkpoints, and they hold up its steps for at least 5% of the wall"
        " time. The verdict says how long each takes, how often they come, and where and how fast they are written."
        "\nA pause between steps counts as a checkpoint if the training loop calls torch.save in it, or writes at"
        " least 256 KiB to files. A step counts as one if it takes 50% longer than usual while the rank's other"
        " threads or helper processes write at least 1 MiB. Without torch.save, at least 2 MiB must be written for"
        " each second of the pause.",
        quiet="The job has saved only once or twice, or its checkpoints are rare, quick or written in the background"
        " without slowing the steps. A steady stream of log output is not a checkpoint, and nor is the cache that"
        " a compiler fills."
        "\nIf only a rank on another node writes the checkpoint, it is reported on that node. If the steps are timed"
        " only from the job's output, the case is unchecked.",
        cost="The time that a checkpoint takes, divided by the time from one checkpoint to the next.",
        fix="Save less often, use sharded or asynchronous checkpoints, or write them to a faster disk.",
        proof="lab",
        proof_detail="PyTorch jobs that save often, with one rank and on rank 0 of two. A job that saves once, and one"
        " that saves in the background, raise nothing.",
    ),
    tenant_safe=True,
    lowers=(),
    cause=lambda _: "pauses to save checkpoints",
)
