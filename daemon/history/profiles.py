"""Reads the stacks of a range of a history, for a flame graph."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import cast

from stallwatch.analyzers.history.summary import matching_jobs, pids_wanted
from stallwatch.daemon.history.packed import PackedDigest, PackedStack, packed_tick
from stallwatch.daemon.history.reader import ALL, History, OnProgress, Part, not_watched, open_history
from stallwatch.daemon.history.stack_sums import StackSums
from stallwatch.errors import StallwatchError
from stallwatch.samples import Jobs, Profile, Spied
from stallwatch.util.profiles import NO_WAITS, Folded, weighted_stacks
from stallwatch.util.times import Range

# Of folded lines. That is about 50,000 distinct stacks of a PyTorch job.
MAX_PROFILE_BYTES = 80 << 20


def _add_part(
    sums: StackSums, history: History, part: Part, digest: PackedDigest, wanted: Collection[str], off_cpu: bool
) -> None:
    """Adds every stack of a part if its samples are kept, and otherwise those of its digest."""
    pids = pids_wanted(digest.members, wanted)
    ticks = history.ticks_of(part, packed_tick(Jobs) if off_cpu else packed_tick(Profile, Spied))
    if not ticks:
        sums.add((digest.off_cpu or ()) if off_cpu else digest.on_cpu, pids)
    for stacks, each_us in weighted_stacks((one for tick in ticks for one in tick.frame.samples), off_cpu):
        sums.add(cast(Sequence[PackedStack], stacks), pids, each_us)


def read_profile(
    path: Path,
    within: Range = ALL,
    wanted: Collection[str] = (),
    *,
    off_cpu: bool = False,
    on_progress: OnProgress | None = None,
) -> tuple[Folded, tuple[float, float]]:
    """Returns the profile of a range, and its first and last time."""
    sums, times = StackSums(MAX_PROFILE_BYTES), list[float]()
    watched, known = set[str](), set[str]()
    why_none: str | None = ""
    """Why there is no profile, until a digest has one."""
    with open_history(path, on_progress) as history:
        for part in history.parts(within):
            if not (digest := part.digest):
                continue
            _add_part(sums, history, part, digest, wanted, off_cpu)
            times = [times[0] if times else digest.first_time, digest.last_time]
            watched.update(digest.members)
            known.update(one for one in wanted if matching_jobs(digest.members, one))
            if why_none is not None:
                untraced = NO_WAITS if digest.off_cpu is None else None
                why_none = untraced if off_cpu else digest.answer.signals.missing.get("kernel")
        folded = sums.folded()
    if not folded and why_none:
        raise StallwatchError(f"{path}: holds no {'off-CPU' if off_cpu else 'kernel'} profile: {why_none}")
    if not folded and (unknown := set(wanted) - known):
        raise not_watched(min(unknown), watched)
    return folded, (times[0], times[-1])
