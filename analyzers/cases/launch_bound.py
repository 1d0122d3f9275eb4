"""Detects a rank that cannot launch its small kernels as fast as its GPU runs them."""

from stallwatch.analyzers.case import (
    CannotTell,
    Case,
    Finding,
    NotApplicable,
    Outcome,
    Page,
    combine,
    fact,
    lacks,
)
from stallwatch.analyzers.findings.traces import TraceLimits, judge_idle, place
from stallwatch.analyzers.gpu_idle import busy_share, queue_of
from stallwatch.analyzers.loss import Loss, ThreadInterval, measure, recent_intervals
from stallwatch.analyzers.queries import phases
from stallwatch.analyzers.queries.gpus import gpu_at
from stallwatch.analyzers.queries.jobs import current_jobs, label, require_jobs, without_servers
from stallwatch.analyzers.window import Window
from stallwatch.config import Positive, Share
from stallwatch.samples import Feeding, Job, Queues, Rank
from stallwatch.samples.devices import Gpus
from stallwatch.samples.traces import Traces, TraceSite
from stallwatch.schema.verdicts import Evidence
from stallwatch.text import percent

KEEP_OPEN_FACTOR = 2 / 3
# In a trace, fewer launches show no pace.
MIN_TRACED_LAUNCHES = 10
_REMEDY = (
    'Launch fewer and larger kernels: a larger batch, `torch.compile(model, mode="reduce-overhead")` or CUDA graphs,'
    " and an optimizer with `fused=True`."
)


class LaunchLimits(TraceLimits, frozen=True):
    """Sets when the host's launches count as setting the pace."""

    # Of the time, in the short gaps between launches.
    min_idle_share: Share = 0.2
    min_launches_per_s: Positive = 1000.0
    # A rank that blocks in CUDA's calls for longer is ahead of its GPU.
    max_slack_share: Share = 0.1


def judge(window: Window, limits: LaunchLimits) -> Outcome:
    if traces := window.latest(Traces):
        return _judge_traces(traces, limits)
    if not any(job.gpus for job in current_jobs(window)):
        window.require_latest(Gpus)
    if window.snapshots:
        return CannotTell("a copy does not show a job's launches", "run stallwatch on the node itself")
    jobs = without_servers(window, [job for job in require_jobs(window) if job.gpus])
    if not jobs:
        return CannotTell("no job uses a GPU", "look again under load", idle=True)
    return combine([_judge_job(window, job, limits) for job in jobs])


def _judge_traces(traces: Traces, limits: LaunchLimits) -> Outcome:
    def what(site: TraceSite) -> str:
        return f"to the host's pace: the GPU idles in short gaps between small kernels, most before {place(site)}"

    remedy = f"{_REMEDY} The profiler slows the host, most with `with_stack=True`, so the share is lower without it."
    found = judge_idle(traces, ("launch",), limits.min_idle_share, "launches", what, remedy)
    if isinstance(found, Finding) and all(rank.launches < MIN_TRACED_LAUNCHES for rank in traces.ranks):
        return CannotTell("the trace has too few kernels", "profile a few whole steps")
    return combine([found])


def _idle_share(window: Window, thread: ThreadInterval) -> float | None:
    """Returns the idle share of the rank's busiest GPU, if the readings of all tell."""
    sample = window.at(Gpus, thread.clock)
    shares = [busy_share(gpu_at(sample, address), thread.job) for address in thread.rank.accelerators]
    known = [share for share in shares if share is not None]
    return 1 - max(known) if known and len(known) == len(shares) else None


def _feeding(window: Window, rank: Rank) -> Feeding | None:
    queue = queue_of(window, rank)
    return queue.feeding if queue and not queue.pending else None


def _sets_the_pace(feeding: Feeding, limits: LaunchLimits) -> bool:
    return feeding.slack <= limits.max_slack_share and feeding.launches >= limits.min_launches_per_s * feeding.span_s


def _judge_job(window: Window, job: Job, limits: LaunchLimits) -> Finding | CannotTell | None:
    is_open = window.is_open(CASE.id, job.id)
    least_share = limits.min_idle_share * (KEEP_OPEN_FACTOR if is_open else 1)

    def lost_s(thread: ThreadInterval) -> float:
        feeding = None if thread.loader_of else _feeding(window, thread.rank)
        if not (feeding and _sets_the_pace(feeding, limits)):
            return 0.0
        share = (_idle_share(window, thread) or 0.0) - max(feeding.paused, thread.rank.stopped_share)
        return share * thread.ledger.wall_s if share >= least_share else 0.0

    if loss := measure(window, job, lost_s):
        if phase := phases.phase_during(window, loss, lambda thread: lost_s(thread) > 0, is_open=is_open):
            return phases.in_phase("the host's launches set the pace", phase)
        return _stall(window, job, loss)
    latest = next(iter(recent_intervals(window, job)), [])
    results = [_judge_unpriced(window, thread, limits) for thread in latest if thread.rank.accelerators]
    return next((one for one in results if isinstance(one, Finding)), next(filter(None, results), None))


def _judge_unpriced(window: Window, thread: ThreadInterval, limits: LaunchLimits) -> Finding | CannotTell | None:
    """Judges a rank with no measured loss: its GPU is fed, its launches are unseen, or its GPU's idle time is."""
    idle_share, feeding = _idle_share(window, thread), _feeding(window, thread.rank)
    if (1.0 if idle_share is None else idle_share) - thread.rank.stopped_share < limits.min_idle_share:
        return None
    if feeding is None:
        return _why_unseen(window, thread.rank)
    if idle_share is not None or not _sets_the_pace(feeding, limits) or feeding.paused >= limits.min_idle_share:
        return None
    if phase := phases.named_phase(window, thread):
        return phases.in_phase("the host's launches set the pace", phase)
    return Finding(
        key="",
        subject=thread.rank.accelerators[0],
        owner="job",
        job=thread.job,
        advice=True,
        last_resort=True,
        what=f"{label(thread.job)} never gets ahead of its GPU, with {_launches(feeding)}; how long the GPU idles is"
        " unknown",
        evidence=_evidence(feeding),
        remedy=_REMEDY,
        verify="Steps get shorter in `stallwatch top`.",
    )


def _why_unseen(window: Window, rank: Rank) -> CannotTell | None:
    if window.missing(Queues):
        why = lacks(window, Queues)
        return None if isinstance(why, NotApplicable) else why
    queue = queue_of(window, rank)
    if queue is None:
        return CannotTell("the job's GPU rests", "look again under load", idle=True)
    if queue.reason and not queue.pending:
        return CannotTell(f"a rank's launches are unknown: {queue.reason}", queue.enable)
    return CannotTell("a rank's launches are being counted", "watch for a few seconds more", idle=True)


def _launches(feeding: Feeding) -> str:
    return f"{round(feeding.launches / feeding.span_s, -2):,.0f} kernel launches a second"


def _evidence(feeding: Feeding) -> tuple[Evidence, ...]:
    source = f"uprobes on {feeding.library}"
    return (
        fact("launches", round(feeding.launches / feeding.span_s), "/s", source),
        fact("blocked in calls to the GPU", 100 * feeding.slack, "%", source),
        fact("pauses between launches", 100 * feeding.paused, "%", source),
    )


def _stall(window: Window, job: Job, loss: Loss) -> Finding | None:
    thread = loss.threads[-1]
    feeding, idle_share = _feeding(window, thread.rank), _idle_share(window, thread)
    gpu = gpu_at(window.at(Gpus, thread.clock), thread.rank.accelerators[0])
    if not (feeding and gpu and idle_share is not None):
        return None
    return Finding(
        key="",
        subject=gpu.address,
        owner="job",
        job=job,
        loss=loss,
        rest_of="gpu",
        what=f"to the host's pace of {_launches(feeding)}: the kernels are so short that the GPU idles"
        f" {percent(idle_share)} of the time",
        evidence=(fact("utilisation", 100 * (1 - idle_share), "%", gpu.cite("utilisation")), *_evidence(feeding)),
        remedy=_REMEDY,
        verify="The GPU's utilisation rises in `stallwatch top`.",
    )


CASE = Case(
    "launch-bound",
    LaunchLimits,
    judge,
    Page(
        title="The host cannot launch kernels as fast as the GPU runs them",
        raised="A rank launches at least 1,000 kernels a second and is blocked in CUDA calls for at most 10% of its"
        " time. Meanwhile its GPU is idle for at least 20% of the time, in short gaps between the kernels. If the"
        " GPU's utilisation is not the job's own, as under MIG, it is a note."
        "\nIn a profiler trace, the GPU is idle for at least 20% of the step time in gaps of under 1 ms. Each gap"
        " comes before a kernel that the host had not launched yet.",
        quiet="The launches are hidden behind long kernels, or another verdict explains the idle time. Pauses of 2 ms"
        " or more, such as waits for input, do not count. Servers, start-up, evaluation and checkpoints are left out."
        "\nIf a job has loaded neither libcudart nor libamdhip64, or no launch is seen, the case is unchecked.",
        cost="The GPU's idle time, minus the rank's longer pauses and what other verdicts explain.",
        fix="Launch fewer and larger kernels, with a larger batch, torch.compile, CUDA graphs or a fused optimizer.",
        proof="simulated",
        proof_detail="PyTorch's CUDA build, running on stand-ins for the CUDA runtime, the driver and NVML. It was"
        " also raised on an H100, by `make test-gpu`. The traces are real files from V100, A100, H100, B200 and"
        " MI300X GPUs.",
    ),
    tenant_safe=True,
    lowers=("sm",),
    cause=lambda _: "GPU kernels too small for the host to launch in time",
)
