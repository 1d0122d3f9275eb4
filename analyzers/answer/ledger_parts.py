"""Splits a rank's time in one tick into the parts that the public signals show.

It owns the wording of a `LedgerDetail`'s name. The JSON has no other field for what a thread waited for, so code
that needs to know asks the two functions here that read a name back.
"""

from collections import defaultdict
from functools import lru_cache, partial

from stallwatch.analyzers.queries.spinning import spun_samples, utilisation_of
from stallwatch.analyzers.window import Window
from stallwatch.samples import OWN_THREADS, Disks, Jobs, Ledger, Profile, Rank
from stallwatch.schema.signals import LedgerDetail, rank_label

Part = tuple[str, str, bool]
"""A field of `LedgerShares`; a detail's name, which may be empty; and whether that names no process outside the job."""

_OWN_THREADS: Part = ("thread", OWN_THREADS, True)

MAX_NAMES = 256
_STATE_OF_WAIT = {"accelerator": "accelerator", "disk": "disk", "file system": "network", "network": "network"}
_STATE_OF_WAIT |= {"rank": "thread", "thread": "thread", "sleep": "asleep"}
_SPINNING, _AWAITED_THREAD = "spinning", "one that is"
_FILE_SYSTEMS = ("NFS", "Lustre", "FUSE")
# What an awaited thread is said to do in each state. In the other states it waits for a target, which is named.
_ACTIVITIES = {
    "running": "running",
    "cpu_wait": "waiting for a CPU",
    "quota": "under a quota",
    "memory": "waiting for memory",
    "asleep": "asleep",
}


def names_a_file_system(detail: LedgerDetail) -> bool:
    """Tells whether a detail is a wait for NFS, Lustre or FUSE."""
    return detail.name.startswith(_FILE_SYSTEMS)


def is_wait_for_peers(detail: LedgerDetail) -> bool:
    """Tells whether a detail is a wait for other ranks: by spinning, by sleeping, or through a thread.

    gloo and MPI leave the exchange to a thread of their own, which waits for an address and port.
    """
    through_a_thread = detail.name.startswith(f"{_AWAITED_THREAD} waiting for") and ":" in detail.name
    return detail.part == "thread" and (through_a_thread or detail.name.startswith((_SPINNING, rank_label(None, ""))))


def _split(
    window: Window, clock: float, rank: Rank, ledger: Ledger, utilisation: float | None, *, has_accelerator: bool
) -> defaultdict[Part, float]:
    """Splits one thread's time in one tick by state and by what it waited for. Spinning counts as waiting."""
    parts: defaultdict[Part, float] = defaultdict(float)
    running_s, kernel_s = ledger.running_s, ledger.kernel_s
    profile = window.at(Profile, clock)
    if profile and (spins := list(spun_samples(window, profile, rank.tid, utilisation))):
        each_s = running_s / max(1, sum(stack.count for stack in window.stacks_of(profile, rank.tid)))
        for stack, samples in spins:
            spun_for = "thread" if stack.frames and not has_accelerator else "accelerator"
            parts[spun_for, _SPINNING, True] += each_s * samples
        running_s = max(0.0, running_s - sum(parts.values()))
        if kernel_s:
            kernel_s = max(0.0, kernel_s - each_s * sum(samples for stack, samples in spins if stack.frames))
    if kernel_s is None:
        parts["running", "", True] = running_s
    else:
        parts["running", "kernel", True] = kernel_s = min(running_s, kernel_s)
        parts["running", "own code", True] = running_s - kernel_s
    parts["cpu_wait", "", True] = ledger.cpu_wait_s
    if ledger.quota_s:
        parts["quota", "", True] = ledger.quota_s
    if ledger.memory_s:
        parts["memory", "", True] = ledger.memory_s
    if ledger.disk_s:
        latencies = _disk_latencies(window, clock).get(rank.pid) or {"": 1.0}
        for name, latency_s in latencies.items():
            parts["disk", name, True] = ledger.disk_s * latency_s / sum(latencies.values())
    for wait in rank.waits:
        parts[_part_of_wait(wait.kind, wait.system, wait.whom)] += wait.wait_s
    return parts


def _disk_latencies(window: Window, clock: float) -> dict[int, dict[str, float]]:
    """Returns, by PID and disk, the total latency of the requests in one tick."""

    def by_issuer(sample: Disks) -> dict[int, dict[str, float]]:
        latencies: dict[int, dict[str, float]] = {}
        for disk in sample.disks:
            for issuer in disk.issuers:
                if issuer.latency_s:
                    latencies.setdefault(issuer.pid, {})[disk.name] = issuer.latency_s
        return latencies

    sample = window.at(Disks, clock)
    return window.per_tick(("latencies", clock), lambda: by_issuer(sample)) if sample else {}


@lru_cache(maxsize=MAX_NAMES)
def _part_of_wait(kind: str, system: str, whom: str) -> Part:
    name = rank_label(None, whom) if kind == "rank" else f"{system} {whom}".strip()
    return _STATE_OF_WAIT[kind], name, kind != "thread" or whom == OWN_THREADS


@lru_cache(maxsize=MAX_NAMES)
def _as_awaited(part: Part) -> Part:
    """Returns the part of a rank's time in which it waits for a thread that does `part`."""
    state, name, own = part
    activity = _ACTIVITIES.get(state) or f"waiting for {name or 'a ' + state}"
    return part if state == "accelerator" else ("thread", f"{_AWAITED_THREAD} {activity}", own)


def split_with_loaders(window: Window, clock: float, rank: Rank, ledger: Ledger) -> defaultdict[Part, float]:
    """Splits a rank's time as `_split` does, and its wait for data loaders by what those were doing."""
    utilisation = utilisation_of(window, rank, clock)
    split = partial(_split, window, clock, utilisation=utilisation, has_accelerator=bool(rank.accelerators))
    parts = split(rank, ledger)
    for loader in rank.loaders:
        thread = loader.thread
        busy = split(thread, thread.ledger) if thread.ledger else {}
        busy.pop(_OWN_THREADS, None)
        if (busy_s := sum(busy.values())) > 0:
            moved_s = min(loader.waited_s, parts[_OWN_THREADS])
            parts[_OWN_THREADS] -= moved_s
            for part, seconds in busy.items():
                if seconds > 0:
                    parts[_as_awaited(part)] += moved_s * seconds / busy_s
    return parts


def measured_states(sample: Jobs, ledger: Ledger) -> list[str]:
    """Returns the states that could be measured in this sample, beside those that always can."""
    known = [state for state, seconds in (("disk", ledger.disk_s), ("memory", ledger.memory_s)) if seconds is not None]
    return known if sample.waiting is None else [*known, "accelerator", "network", "thread", "asleep"]


def rank_seconds(window: Window, sample: Jobs, rank: Rank) -> dict[str, float]:
    """Returns the seconds that a rank spent in each state during one tick."""
    if not (ledger := rank.ledger):
        return {}
    parts = dict.fromkeys(("running", "cpu_wait", "quota", *measured_states(sample, ledger)), 0.0)
    for (part, _, _), seconds in split_with_loaders(window, sample.clock, rank, ledger).items():
        if seconds > 0:
            parts[part] = parts.get(part, 0.0) + seconds
    return parts | {"other": max(0.0, ledger.wall_s - sum(parts.values()))}
