"""Tells a thread's work from its spin-waits, by where its samples fall. To delay a spin costs nothing."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from stallwatch.analyzers.case import CannotTell, lacks
from stallwatch.analyzers.gpu_idle import queue_of
from stallwatch.analyzers.loss import Loss, ThreadInterval, may_lose_now, measure
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job, Profile, Rank, Stack
from stallwatch.samples.devices import Gpus
from stallwatch.util.caches import stack_cache

# These also launch the accelerator's work. The libraries of collectives do little else than wait.
DRIVER_LIBRARIES = ("libcuda.so", "libSynapse.so", "libhsa-runtime64.so")
COLLECTIVE_LIBRARIES = ("libnccl.so", "libhcl.so", "librccl.so")
_SPIN_LIBRARIES = DRIVER_LIBRARIES + COLLECTIVE_LIBRARIES
SPIN_WINDOW_S = 10.0
# A thread that should have had this many samples, and has none, runs on CPUs that are not sampled.
EXPECTED_SAMPLES = 20
# A GPU that is busier than this has work, so its rank is no idle server.
RESTING_UTILISATION = 0.1
UNSAMPLED = CannotTell("a rank runs, but on CPUs that are not sampled", "set profile.nohz_full = true")

_SpinKind = Literal["wait", "driver", "clock"]


class Spin(NamedTuple):
    """Tells how much of a thread's CPU time is busy-waiting, and on how many samples that rests."""

    share: float
    samples: int


@stack_cache
def _spin_kind(library: str | None, symbol: str | None, frames: tuple[str, ...]) -> _SpinKind | None:
    """Tells how code may be part of a spin, or returns None if it is work."""
    if any("sched_yield" in frame for frame in frames) if frames else symbol in ("sched_yield", "__sched_yield"):
        return "wait"
    if library == "vdso" or "clock_gettime" in (symbol or ""):
        return "clock"
    return None if frames else _kind_of_library(library or "")


def _kind_of_library(library: str) -> _SpinKind | None:
    if library.startswith(COLLECTIVE_LIBRARIES):
        return "wait"
    return "driver" if library.startswith(DRIVER_LIBRARIES) else None


def _spin_library(window: Window, tid: int) -> str:
    """Returns the spin library that has most of a thread's samples lately, or nothing."""

    def in_spin_libraries(profile: Profile) -> list[tuple[str, int]]:
        stacks = window.stacks_of(profile, tid)
        return [(one.library, one.count) for one in stacks if one.library and one.library.startswith(_SPIN_LIBRARIES)]

    def find() -> str:
        counts: dict[str, int] = {}
        for profile in window.last(Profile, SPIN_WINDOW_S):
            for library, count in window.per_sample(
                profile, ("spin libraries", tid), partial(in_spin_libraries, profile)
            ):
                counts[library] = counts.get(library, 0) + count
        return max(counts, key=lambda library: counts[library], default="")

    return window.per_tick(("spin library", tid), find)


def utilisation_of(window: Window, rank: Rank, clock: float) -> float | None:
    """Returns how busy the busiest of a rank's accelerators was, if that is known of all, or else by its last burst."""
    if rank.accelerators and (sample := window.at(Gpus, clock)):
        by_address = window.per_sample(
            sample, "utilisation", lambda: {one.address: one.utilisation for one in sample.gpus}
        )
        known = [share for address in rank.accelerators if (share := by_address.get(address)) is not None]
        if len(known) == len(rank.accelerators):
            return max(known)
    feeding = queue.feeding if (queue := queue_of(window, rank)) else None
    # A rank that has never had slack spends its time in the driver on launches.
    return None if feeding is None else 0.0 if feeding.idle is None else 1 - feeding.idle


def spun_samples(
    window: Window, profile: Profile, tid: int, utilisation: float | None = None
) -> Iterator[tuple[Stack, float]]:
    """Yields a thread's stacks that spin, each with how many of its samples do.

    Time in the driver is a wait only as far as the accelerator was busy; the rest launches kernels. A spin polls the
    clock, and callers are not sampled, so reading the clock counts as the spin library that the thread uses.
    """
    for stack in window.stacks_of(profile, tid):
        if (kind := _spin_kind(stack.library, stack.symbol, stack.frames)) == "clock":
            kind = _kind_of_library(_spin_library(window, tid))
        if kind == "wait":
            yield stack, stack.count
        elif kind == "driver":
            yield stack, stack.count * (1.0 if utilisation is None else utilisation)


def spin_of(window: Window, profiles: Iterable[Profile], tid: int, rank: Rank | None = None) -> Spin:
    """Returns how much a thread spins. With its `rank`, launches are told from waits by that rank's accelerators."""

    def count(profile: Profile) -> tuple[int, float]:
        taken, may_spin = 0, False
        for stack in window.stacks_of(profile, tid):
            taken += stack.count
            may_spin = may_spin or bool(_spin_kind(stack.library, stack.symbol, stack.frames))
        if not may_spin:
            return taken, 0.0
        utilisation = utilisation_of(window, rank, profile.clock) if rank else None
        return taken, sum(samples for _, samples in spun_samples(window, profile, tid, utilisation))

    total_s, spun_s, samples, key = 0.0, 0.0, 0, ("spin", tid, rank is None)
    for profile in profiles:
        taken, spun = window.per_sample(profile, key, partial(count, profile))
        samples, total_s, spun_s = samples + taken, total_s + taken / profile.hz, spun_s + spun / profile.hz
    return Spin(spun_s / total_s if total_s else 0.0, samples)


def _recent_spin(window: Window, interval: ThreadInterval) -> Spin:
    tid = interval.rank.tid
    return window.per_tick(
        ("spin", tid), lambda: spin_of(window, window.last(Profile, SPIN_WINDOW_S), tid, interval.owning_rank)
    )


def working_share(window: Window, interval: ThreadInterval) -> float:
    """Returns the part of a thread's CPU time that is not a spin-wait, as far as samples show one."""
    # A server's ledger has already lost its idle polling, which is among the samples.
    return min(1.0, (1 - _recent_spin(window, interval).share) / (interval.kept_share or 1.0))


def why_spin_is_unknown(window: Window, interval: ThreadInterval) -> CannotTell | None:
    """Returns why work cannot be told from spinning, for a thread that drives an accelerator and has no samples."""
    if not interval.rank.accelerators or window.snapshots:
        return None
    if window.missing(Profile):
        why = lacks(window, Profile)
        return why if isinstance(why, CannotTell) else None
    profiles = window.last(Profile, SPIN_WINDOW_S)
    expected = (
        interval.ledger.running_s / interval.ledger.wall_s * sum(one.hz * (one.span_s or 0.0) for one in profiles)
    )
    if expected >= EXPECTED_SAMPLES and not _recent_spin(window, interval).samples:
        return UNSAMPLED
    return None


def unless_spinning(window: Window, interval: ThreadInterval, lost_s: float) -> float:
    """Returns a loss of CPU time, less the part that would only have been spun away; 0 if that may be all of it."""
    if lost_s < 0.01 * interval.ledger.wall_s:
        return lost_s
    if why_spin_is_unknown(window, interval) is None:
        return lost_s * working_share(window, interval)
    # A rank spins only while its GPU is busy, so a GPU that works and also waits shows that the rank does not.
    utilisation = utilisation_of(window, interval.rank, interval.clock)
    if utilisation is None or utilisation <= RESTING_UTILISATION:
        return 0.0
    return lost_s if lost_s * (1 - utilisation) >= window.min_loss_share * interval.ledger.wall_s else 0.0


def measure_work(window: Window, job: Job, lost_s: Callable[[ThreadInterval], float]) -> Loss | CannotTell | None:
    """Measures a loss of CPU time that would have gone to work, or returns why that cannot be told from spinning."""
    if not may_lose_now(window, job, lost_s):
        return None
    if loss := measure(window, job, lambda interval: unless_spinning(window, interval, lost_s(interval))):
        return loss
    if not job.gpus:
        return None
    doubtful = measure(window, job, lambda interval: lost_s(interval) if why_spin_is_unknown(window, interval) else 0.0)
    return why_spin_is_unknown(window, doubtful.threads[-1]) if doubtful else None
