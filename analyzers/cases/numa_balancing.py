"""Detects time lost to the kernel's NUMA balancing, which unmaps pages to see who touches them, and moves them."""

from functools import partial

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, NotApplicable, Outcome, Page, fact, lacks
from stallwatch.analyzers.cases.kernel_hotspot import SYMPTOMS_OF_MEMORY
from stallwatch.analyzers.loss import Loss, ThreadInterval, measure
from stallwatch.analyzers.queries.jobs import require_jobs
from stallwatch.analyzers.queries.stacks import BALANCING, first_match, hinting_s, time_in
from stallwatch.analyzers.window import Window
from stallwatch.config import Count
from stallwatch.samples import Job, Memory, Numa, Profile

# Both are per second. Even if each fault moved a huge page, fewer would take under 5% of a CPU.
CHEAP_FAULTS = 50
CHEAP_SCANNED_PAGES = 10_000
LOOK_BACK_S = 10.0


class BalancingLimits(Limits, frozen=True):
    """Sets how many samples and intervals must show the balancer."""

    # The least number of samples in the balancer. With fewer, a small share may be chance.
    min_samples: Count = 15
    # One pass over the memory of a job that has just started ends sooner.
    intervals: Count = 6


def judge(window: Window, limits: BalancingLimits) -> Outcome:
    numa, latest = window.latest(Numa), window.latest(Memory)
    if len(numa.nodes) < 2 if numa else isinstance(lacks(window, Numa), NotApplicable):
        return NotApplicable()
    if latest and latest.numa_balancing == 0:
        return []
    samples = window.recent(Memory)
    if not samples or samples[-1].events is None:
        return lacks(window, Memory)
    jobs = require_jobs(window)
    profile = window.latest(Profile)
    if profile is None:
        return [] if all(map(_is_cheap, samples)) else lacks(window, Profile)
    findings, unsure = [], None
    for job in jobs:
        if not measure(window, job, partial(_lost_s, window)):
            continue
        loss = measure(window, job, partial(_lost_s, window), intervals=limits.intervals)
        threads = loss.threads if loss else ()
        seen = sum(_lost_s(window, thread) * (window.at(Profile, thread.clock) or profile).hz for thread in threads)
        if loss and seen >= limits.min_samples:
            findings.append(_finding(job, loss, samples, profile))
        else:
            unsure = CannotTell("NUMA balancing is at work, perhaps only once", "watch for longer", look_closer=True)
    return findings or unsure or []


def _per_s(sample: Memory, event: str) -> float:
    return (sample.events or {}).get(event, 0) / (sample.span_s or 1)


def _is_cheap(sample: Memory) -> bool:
    faults, scanned = _per_s(sample, "numa_hint_faults"), _per_s(sample, "numa_pte_updates")
    return faults < CHEAP_FAULTS and scanned < CHEAP_SCANNED_PAGES


def _lost_s(window: Window, thread: ThreadInterval) -> float:
    """Returns a thread's time in the balancer. The node's fault counts apply only to a thread that was seen in it."""
    lost_s = time_in(window, thread, lambda frames: first_match(frames, BALANCING))
    entering_s = hinting_s(window, thread)
    stacks = (stack for one in window.last(Profile, LOOK_BACK_S) for stack in window.stacks_of(one, thread.rank.tid))
    return lost_s + entering_s if entering_s and any(first_match(one.frames, BALANCING) for one in stacks) else lost_s


def _finding(job: Job, loss: Loss, samples: list[Memory], profile: Profile) -> Finding:
    faults, moved = (
        sum(_per_s(sample, event) for sample in samples) / len(samples)
        for event in ("numa_hint_faults", "numa_pages_migrated")
    )
    return Finding(
        subject="kernel.numa_balancing",
        owner="node",
        job=job,
        loss=loss,
        what="to automatic NUMA balancing, which unmaps and moves its pages",
        evidence=(
            fact(f"{loss.thread} in hinting faults, scans and migration", 100 * loss.share, "%", profile.source),
            fact("hinting faults on the node", faults, "/s", "/proc/vmstat"),
            fact("pages migrated on the node", moved, "/s", "/proc/vmstat"),
        ),
        remedy="`sysctl kernel.numa_balancing=0`, and keep it in /etc/sysctl.d. Pages then stay where they were first"
        " touched, so bind each rank to its node. Without root, `numactl --membind=N` exempts one job.",
        verify="numa_hint_faults stops rising in /proc/vmstat.",
        symptoms=SYMPTOMS_OF_MEMORY,
    )


CASE = Case(
    "numa-balancing",
    BalancingLimits,
    judge,
    Page(
        title="NUMA balancing takes the job's time",
        raised="A rank's training thread keeps losing time to the kernel's automatic NUMA balancing. The balancer"
        " scans and unmaps the job's pages, takes a page fault when each is next used, and moves pages to other NUMA"
        " nodes.",
        quiet="Balancing is turned on but takes little time, or makes only one pass over the memory. Ordinary page"
        " faults do not count. The balancer leaves a job alone that has its own memory policy.",
        cost="The thread's running time, multiplied by the share of its samples in the balancer.",
        fix="Turn kernel.numa_balancing off, and bind the ranks.",
        proof="lab",
        proof_detail="A job in a virtual machine with two NUMA nodes, where the balancer was set to scan often.",
        incidents=("A job stalled for 16 ms and more at a time in task_numa_work (deepseek-ai/DeepEP#624).",),
    ),
    lowers=("ram",),
    on_cpu_frames=BALANCING,
    is_always_some=True,
    cause=lambda _: "automatic NUMA balancing",
)
