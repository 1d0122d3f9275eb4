"""Kernel profiles as folded stacks."""

from collections import Counter
from collections.abc import Collection, Container, Iterable

from stallwatch.samples import Jobs, Profile

Folded = dict[str, int]
"""`process;[library];outer;inner` to microseconds of CPU time, so that samples taken at different rates add up."""


def fold(profiles: Iterable[Profile], pids: Container[int] | None = None) -> Folded:
    folded: Counter[str] = Counter()
    for profile in profiles:
        weight_us = round(1e6 / profile.hz)
        for stack in profile.stacks:
            if pids is None or stack.pid in pids:
                user = [f"[{stack.library or 'user'}]"] if stack.library or not stack.frames else []
                frames = (stack.name, *user, *stack.frames)
                folded[";".join(frame.replace(";", ":") for frame in frames)] += stack.count * weight_us
    return dict(folded)


def fold_jobs(profiles: Iterable[Profile], seen: Iterable[Jobs], wanted: Collection[str]) -> Folded:
    """Of the processes that were `seen` in the `wanted` jobs; of all, if none is wanted."""
    pids = {pid for sample in seen for job in sample.jobs if job.id in wanted for pid in job.pids}
    return fold(profiles, pids if wanted else None)
