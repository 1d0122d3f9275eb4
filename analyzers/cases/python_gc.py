"""Detects a rank that Python's garbage collector keeps pausing."""

from collections import Counter, defaultdict
from functools import partial

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact
from stallwatch.analyzers.loss import Loss, ThreadInterval, measure
from stallwatch.analyzers.queries import phases, python
from stallwatch.analyzers.queries.jobs import grown_bytes_per_s, require_jobs
from stallwatch.analyzers.queries.stacks import stacks_in
from stallwatch.analyzers.window import Window
from stallwatch.config import Count
from stallwatch.samples import Job, Profile
from stallwatch.text import MIB
from stallwatch.util.profiles import COLLECTING

# A heap that grows faster is being built, as at start-up, and its collections end with that.
GROWING_BYTES_PER_S = 10 * MIB


class GcLimits(Limits, frozen=True):
    """Sets how many samples must show the collector."""

    # The least number of samples in long passes. With fewer, a small share may be chance.
    min_samples: Count = 10


def judge(window: Window, limits: GcLimits) -> Outcome:
    profile = window.require_latest(Profile)
    if not profile.sees_python:
        return CannotTell("the collector's state is read only by eBPF with BTF", "look with the libbpf loader")
    findings, unsure = [], None
    for job in require_jobs(window):
        stacks = [stack for rank in job.ranks for stack in window.stacks_of(profile, rank.tid)]
        lone_frames = (stack.python[0] for stack in stacks if len(stack.python) == 1)
        if unread := next((frame for frame in lone_frames if "not read" in frame), None):
            unsure = CannotTell(unread.strip("[]"), "use CPython 3.10 to 3.14")
        if not (loss := _measure(window, job)):
            continue
        if sum(_long_passes(window, thread).total() for thread in loss.threads) >= limits.min_samples:
            findings.append(_finding(window, job, loss, profile.source))
        else:
            unsure = CannotTell("too few samples to judge the collector", "watch for longer", look_closer=True)
    return findings or unsure or []


def _measure(window: Window, job: Job) -> Loss | None:
    """Returns the loss to passes that keep coming. One that lies across two intervals has still come only once."""
    paused_s, needed = partial(_paused_s, window), window.confirm_intervals
    loss = measure(window, job, paused_s)
    if not loss or window.is_open(CASE.id, job.id):
        return loss
    passes = {(thread.rank.tid, one) for thread in loss.threads for one in _long_passes(window, thread)}
    return loss if len(passes) >= needed else measure(window, job, paused_s, intervals=2 * needed - 1)


def _long_passes(window: Window, thread: ThreadInterval) -> Counter[int]:
    """Counts the samples of each pass that took every generation, or lasted from one sample to the next."""
    passes: Counter[int] = Counter()
    for stack in stacks_in(window, thread):
        if stack.collection and stack.python:  # the passes of an interpreter that exits have no frames
            passes[stack.collection] += stack.count
    return Counter({one: samples for one, samples in passes.items() if one & 1 or samples > 1})


def _paused_s(window: Window, thread: ThreadInterval) -> float:
    paused = _long_passes(window, thread).total()
    growing = grown_bytes_per_s(window, thread) >= GROWING_BYTES_PER_S
    if not paused or growing or phases.named_phase(window, thread):
        return 0.0
    return thread.ledger.running_s * paused / sum(stack.count for stack in stacks_in(window, thread))


def _finding(window: Window, job: Job, loss: Loss, source: str) -> Finding:
    pauses_s: defaultdict[tuple[int, int], float] = defaultdict(float)
    for thread in loss.threads:
        for one, samples in _long_passes(window, thread).items():
            pauses_s[thread.rank.tid, one] += samples / python.sampling_hz(window, thread.clock)
    last, seconds = loss.threads[-1], loss.span_s
    hot = python.hottest(row for row in python.running(window, last.rank.tid, seconds) if row[0].collection)
    return Finding(
        key="",
        subject=f"PID {last.rank.pid}",
        owner="job",
        job=job,
        loss=loss,
        culprit="gc",
        what=f"to Python's garbage collector in PID {last.rank.pid}",
        evidence=(
            fact("long passes seen", len(pauses_s), "", source),
            fact("longest, about", round(1000 * max(pauses_s.values())), "ms", source),
            *(fact(f"of that time started by {one.frame}", 100 * one.share, "%", source) for one in hot[:1]),
        ),
        remedy="Call gc.freeze() once the model and the data are loaded, so that passes skip them, and drop any"
        " gc.collect() from the loop. Or call gc.disable(), and collect on all ranks at the same step; cycles then hold"
        " their memory until that step.",
        verify="`stallwatch check` rules out python-gc.",
    )


CASE = Case(
    "python-gc",
    GcLimits,
    judge,
    Page(
        title="Python's garbage collector pauses a rank",
        raised="A rank's training thread, or a thread that it waits for, keeps being paused by long garbage"
        " collections. A collection is long if it covers every generation, or lasts from one profiler sample to the"
        " next. stallwatch reads this from the interpreter's own state.",
        quiet="The collections are short and cover only young objects, however many there are. Collections do not"
        " count while the heap is still growing, or during imports, evaluation and checkpoints.",
        cost="The thread's running time, multiplied by the share of its samples in long collections.",
        fix="Call gc.freeze() after start-up, or collect at the same step on all ranks.",
        proof="lab",
        proof_detail="A loop with a large heap, alone and on one rank of two. A loop that makes only short-lived"
        " garbage raises nothing.",
        incidents=(
            "Pauses of 234 to 327 ms on one rank looked like slow collectives on the other ranks"
            " (deepspeedai/DeepSpeed#8451).",
        ),
    ),
    tenant_safe=True,
    on_cpu_frames=(COLLECTING,),
    cause=lambda _: "Python's garbage collector",
)
