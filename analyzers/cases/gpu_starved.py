"""Detects a job whose GPUs do next to nothing, where no other case says why."""

import re
from itertools import islice
from statistics import mean

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, combine, fact, lacks
from stallwatch.analyzers.findings.gpu_outliers import idle_among_busy, seems_to_spin
from stallwatch.analyzers.gpu_idle import awaits_burst, own_slice
from stallwatch.analyzers.gpu_waits import WAITING_MEMORY_SHARE, WAITING_POWER_SHARE, WAITING_SM_SHARE, only_waits
from stallwatch.analyzers.loss import Estimate, Interval, ThreadInterval, job_history, measure_job
from stallwatch.analyzers.pauses.hangs import since_hang_s
from stallwatch.analyzers.pauses.ranks import pause_signal
from stallwatch.analyzers.queries import phases, python
from stallwatch.analyzers.queries.gpus import gpu_at, is_loaded, past_readings, require_gpus, title
from stallwatch.analyzers.queries.jobs import NO_JOB, current_jobs, grown_bytes_per_s, label, without_servers
from stallwatch.analyzers.queries.spinning import why_spin_is_unknown, working_share
from stallwatch.analyzers.queries.steps import PAUSED, steps_of
from stallwatch.analyzers.window import Window
from stallwatch.config import Positive, Share
from stallwatch.samples import Job, Jobs
from stallwatch.samples.devices import Gpu, Gpus
from stallwatch.schema.verdicts import Evidence
from stallwatch.text import some_of

# Under this share of its memory, no model has been loaded.
LOADED_MEMORY_SHARE = 0.05
GROWTH_BYTES_PER_S = 10_000_000
AT_WORK_SHARE = 0.2
# A job of a framework may take this long to its first step: it prepares its data, and cuDNN tries out its kernels.
FIRST_STEP_WITHIN_S = 300.0
START_TICKS_PER_S = 100
# The functions in which an idle server polls for requests. Only whole words count: `observe` does not serve.
_SERVING = re.compile(
    r"(?:^|_)(?:event_loop|busy_loop|recv|poll|dequeue|acquire_read|idle|serve)(?:_|$)(?!forward|backward)",
    re.IGNORECASE,
)
_FIND_THE_LATE_RANK = "A kernel that only waits reads as busy, so look for the rank that has not arrived"


class StarvedLimits(Limits, frozen=True):
    """Sets the readings at which a GPU counts as idle or as only waiting."""

    idle_share: Share = 0.1
    # A collective that only waits shows at most these shares.
    waiting_sm_share: Share = WAITING_SM_SHARE
    waiting_memory_share: Share = WAITING_MEMORY_SHARE
    waiting_power_share: Share = WAITING_POWER_SHARE
    # The same in a table that shows no memory traffic, for several GPUs at 100%.
    spinning_power_share: Share = 0.3
    # GPUs that were seen at work must be starved for this long. The pause at an epoch's end is shorter.
    lasts_s: Positive = 10.0


def judge(window: Window, limits: StarvedLimits) -> Outcome:
    gpus = require_gpus(window)
    if window.snapshots:
        return _judge_snapshot(gpus, limits)

    def is_known(job: Job) -> bool:
        parts = (own_slice(gpu, job) for gpu in gpus)
        known = {gpu.address for gpu in parts if gpu.utilisation is not None or gpu.sm_active is not None}
        return all(known.issuperset(rank.accelerators) for rank in job.ranks)

    jobs = without_servers(window, [job for job in current_jobs(window) if job.gpus])
    if not jobs:
        return NO_JOB
    unknown = CannotTell("the activity of the job's GPUs is unknown")
    return combine([_judge_job(window, job, limits) if is_known(job) else unknown for job in jobs])


def _only_waits(gpu: Gpu, limits: StarvedLimits) -> bool:
    return only_waits(gpu, limits.waiting_sm_share, limits.waiting_memory_share, limits.waiting_power_share)


def _is_starved(gpu: Gpu | None, limits: StarvedLimits) -> bool:
    if gpu is None:
        return False
    activity = gpu.sm_active if gpu.utilisation is None else gpu.utilisation
    return (activity is not None and activity <= limits.idle_share) or _only_waits(gpu, limits)


def _cards(window: Window, thread: ThreadInterval) -> list[Gpu | None]:
    sample, addresses = window.at(Gpus, thread.clock), {one for rank in thread.job.ranks for one in rank.accelerators}
    return [(gpu := gpu_at(sample, address)) and own_slice(gpu, thread.job) for address in sorted(addresses)]


def _judge_job(window: Window, job: Job, limits: StarvedLimits) -> Finding | CannotTell | None:
    needed, starved, worked = max(window.confirm_intervals, len(window.last(Jobs, limits.lasts_s))), [], False
    for threads in islice(job_history(window, job), needed):
        cards = _cards(window, threads[0])
        if not (cards and all(cards)):
            break
        if worked := not all(_is_starved(gpu, limits) for gpu in cards):
            break
        starved.append(threads)
    if worked:
        return None
    if len(starved) < window.confirm_intervals:
        return outcome if isinstance(outcome := lacks(window, Gpus), CannotTell) else None
    if (pause := pause_signal(window, job)) and pause.may_hang and not window.is_open(CASE.id, job.id):
        return CannotTell("the job's GPUs wait, and it may be hanging", "watch for 30 s")
    if not pause and since_hang_s(window, job) <= limits.lasts_s:
        return PAUSED
    cards_now = [gpu for gpu in _cards(window, starved[0][0]) if gpu]
    waiting = [gpu for gpu in cards_now if _only_waits(gpu, limits)]
    recent = [thread for threads in starved[: window.confirm_intervals] for thread in threads]
    if phase := _phase(window, recent, cards_now, bool(waiting)):
        return CannotTell(f"the job's GPUs wait, but in {phase}", "look again while it works")
    if not waiting and not any(_is_at_work(window, thread) for thread in recent):
        running = (thread for thread in recent if thread.ledger.running_s >= AT_WORK_SHARE * thread.ledger.wall_s)
        unknown = next(filter(None, (why_spin_is_unknown(window, thread) for thread in running)), None)
        return unknown or CannotTell("the job and its GPUs rest", "look again under load", idle=True)
    if awaits_burst(window, job) and not window.is_open(CASE.id, job.id):
        return CannotTell("the job's GPUs wait, and its launches are being counted", "watch for a few seconds more")

    def estimate(threads: list[ThreadInterval]) -> Estimate:
        cards, wall_s = _cards(window, threads[0]), threads[0].ledger.wall_s
        # Utilisation is an upper bound for the SMs' activity.
        active = [(gpu.utilisation if gpu.sm_active is None else gpu.sm_active) or 0.0 for gpu in cards if gpu]
        return Interval(threads[0].clock, wall_s, wall_s * (1 - mean(active or [1.0]))), threads[0]

    unmeasured = any(gpu.sm_active is None for gpu in waiting)
    loss, names = None if unmeasured else measure_job(window, job, estimate), some_of(map(title, waiting or cards_now))
    state = f"{names} reading busy while only waiting" if waiting else f"{names} idle"
    pid = job.ranks[0].pid
    return Finding(
        key="",
        subject=(waiting or cards_now)[0].address,
        owner="job",
        job=job,
        loss=loss,
        last_resort=True,
        what=f"{'with' if loss else f'{label(job)} has'} {state}, for no cause on the host",
        evidence=_readings((waiting or cards_now)[0]),
        remedy=f"{_FIND_THE_LATE_RANK}, on every node: `stallwatch flame --pid {pid} --off-cpu -o waits.svg`."
        if waiting
        else f"See what the job does instead: `stallwatch flame --pid {pid} -o job.svg`, also with --off-cpu.",
        verify="SM activity and power rise in `stallwatch top`.",
    )


def _polls(frame: str) -> bool:
    return bool(_SERVING.search(python.name_of(frame).rpartition(".")[2]))


def _is_at_work(window: Window, thread: ThreadInterval) -> bool:
    """Tells whether a rank computes or fetches data, as opposed to resting or polling for requests."""
    ledger, stacks = thread.ledger, list(python.running(window, thread.rank.tid, window.ticks_s(3)))
    serving_s = sum(seconds for stack, seconds in stacks if any(map(_polls, stack.python)))
    steps = any(one.handovers for one in thread.rank.loaders) or phases.runs_backward(window, thread)
    if serving_s > sum(seconds for _, seconds in stacks) / 2 and not steps:
        return False
    working_s = 0.0 if why_spin_is_unknown(window, thread) else ledger.running_s * working_share(window, thread)
    fetching_s = sum(wait.wait_s for wait in thread.rank.waits if wait.kind == "file system") + (ledger.disk_s or 0.0)
    via_loaders_s = sum(one.waited_s for one in thread.rank.loaders if one.handovers)
    return working_s + fetching_s + via_loaders_s >= AT_WORK_SHARE * ledger.wall_s


def _awaits_first_step(window: Window, thread: ThreadInterval) -> bool:
    """Tells whether a job whose steps would be seen is young, and has made none."""
    ranks = steps.ranks if (steps := steps_of(window, thread.job)) else ()
    ages_s = [thread.clock - rank.started / START_TICKS_PER_S for rank in ranks if rank.started]
    return any(0 <= age_s < FIRST_STEP_WITHIN_S for age_s in ages_s) and not any(rank.counted_by for rank in ranks)


def _phase(window: Window, threads: list[ThreadInterval], cards: list[Gpu], waiting: bool) -> str | None:
    """Returns the phase, such as start-up or a checkpoint, that explains why the GPUs wait, if there is one."""
    if named := next(filter(None, (phases.named_phase(window, thread) for thread in threads)), None):
        return named
    if any(phases.compiles(window, thread) for thread in threads):
        return phases.COMPILATION
    if _awaits_first_step(window, threads[0]):
        return phases.START_UP
    if any(map(phases.writes_a_checkpoint, threads)) and not any(phases.runs_backward(window, one) for one in threads):
        return phases.CHECKPOINT
    past = [past_readings(window, gpu.address) for gpu in cards]
    recent = [series[-window.confirm_intervals - 1 :] for series in past]
    filling = any((series[-1].used_bytes or 0) > (series[0].used_bytes or 0) for series in recent if series)
    growing = mean(abs(grown_bytes_per_s(window, thread)) for thread in threads) >= GROWTH_BYTES_PER_S
    empty = all(gpu.memory_bytes and (gpu.used_bytes or 0) < LOADED_MEMORY_SHARE * gpu.memory_bytes for gpu in cards)
    untouched = empty and not waiting and not any(is_loaded(reading) for series in past for reading in series)
    return "start-up, or a checkpoint" if filling or growing or untouched else None


def _readings(gpu: Gpu) -> tuple[Evidence, ...]:
    shares = {"utilisation": "utilisation", "SM activity": "sm_active", "memory activity": "memory_active"}
    return (
        *(
            fact(name, 100 * share, "%", gpu.cite(field))
            for name, field in shares.items()
            if (share := getattr(gpu, field)) is not None
        ),
        *([fact("power", gpu.power_w, "W", gpu.cite("power_w"))] if gpu.power_w else []),
        *([fact("its limit", gpu.limit_w, "W", gpu.cite("limit_w"))] if gpu.limit_w else []),
    )


def _judge_snapshot(gpus: list[Gpu], limits: StarvedLimits) -> Outcome:
    """Judges a single reading. It shows a waiting collective, but tells an idle GPU from a pause only by the others."""
    used = [gpu for gpu in gpus if gpu.pids or is_loaded(gpu)]
    spinning = [gpu for gpu in used if seems_to_spin(gpu, limits.spinning_power_share)]
    waiting = [gpu for gpu in used if _only_waits(gpu, limits)] or (spinning if len(spinning) > 1 else [])
    if idle := idle_among_busy(gpus):
        others = [gpu for gpu in gpus if is_loaded(gpu)]
        state = "read busy and only wait" if waiting else "are busy"
        what = (
            f"{some_of(map(title, idle))}: idle while it holds the job's memory, and {len(others)} of its GPUs {state}"
        )
        remedy = "If it stays so, its rank holds up the others. See where that is: `py-spy dump --pid {}`."
        pid = idle[0].pids[0] if len(idle[0].pids or ()) == 1 and idle[0].pids else "PID"
        return [_snapshot_finding(idle[0], what, remedy.format(pid), (*_readings(idle[0]), *_readings(others[0])))]
    if waiting:
        signs = {"moving no data": waiting[0].memory_active is not None, "drawing little power": waiting[0].limit_w}
        what = f"{some_of(map(title, waiting))}: busy by utilisation, but {' and '.join(filter(signs.get, signs))}"
        unused = [gpu for gpu in gpus if gpu.utilisation == 0]
        what += f"; {title(unused[0])} is idle" if len(unused) == 1 else ""
        remedy = f"If it stays so, a collective hangs. {_FIND_THE_LATE_RANK}: `py-spy dump --pid PID` on each."
        return [_snapshot_finding(waiting[0], what, remedy, _readings(waiting[0]))]
    if used and not spinning and all(is_loaded(gpu) and gpu.power_w and gpu.limit_w for gpu in used):
        return []
    return CannotTell("one moment does not show why a GPU is idle", "run `stallwatch check` beside the job")


def _snapshot_finding(gpu: Gpu, what: str, remedy: str, evidence: tuple[Evidence, ...]) -> Finding:
    return Finding(
        subject=gpu.address,
        owner="job",
        last_resort=True,
        what=what,
        evidence=evidence,
        remedy=remedy,
        verify="The power of all the job's GPUs rises.",
    )


CASE = Case(
    "gpu-starved",
    StarvedLimits,
    judge,
    Page(
        title="The job's GPUs wait, and the host does not explain it",
        raised="All of a job's GPUs are at most 10% busy while the job works on the host. Or they read as busy, but"
        " with few active SMs, no memory traffic and little power, as in a collective that hangs. This must last for"
        " 10 s, or for as long as the job has been watched. It is raised only if no other case has a stall for the"
        " job, and no GPU is faulty or throttled."
        "\nIn the table of nvidia-smi, amd-smi or rocm-smi, it is raised if several GPUs read 100% busy at under 30%"
        " of their power limit. It is also raised if a few GPUs are idle while the rest are busy, and they hold about"
        " as much memory as the busy ones.",
        quiet="There is no job, the job is a server, or it is idle or polling for its first request. Inference that is"
        " limited by memory bandwidth raises nothing."
        "\nStart-up, compilation, evaluation and checkpoints are left out. They are recognised by Python function"
        " names, large writes, growing memory use, or GPUs that hold no model yet. A first step may take five minutes."
        " A job that may hang is left to the hang cases. Without the profiler, a running rank may only be polling, so"
        " the case is unchecked."
        "\nIn a table, nothing is raised for an empty GPU that the job does not use, for another job's GPU, or for"
        " GPUs that take turns at being idle.",
        cost="The time for which the GPU's SMs were idle. If a GPU reads as busy but does not report SM activity, as"
        " before Hopper, it is a risk.",
        fix="Use a flame graph to see what each rank does instead of feeding its GPU.",
        proof="simulated",
        proof_detail="A stand-in for NVML, with a real process as the job. On an H100, a waiting all-reduce was well"
        " under the thresholds.",
    ),
    lowers=("sm",),
    cause=lambda _: "waiting GPUs, with no cause on the host",
)
