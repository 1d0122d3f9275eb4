"""Scores nodes by residual-aware packing: where a job fits, it prefers the node whose leftovers future jobs can use.

The `anchor` is the dimension whose waste is counted: GPUs, SMs or CPUs.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from stallwatch.schema.resources import Amounts

SLACK = 1e-9
# From benchmarks/placement.py, on seeds 1 to 8: much more scatters the jobs, and large ones wait.
STRANDED_WEIGHT = 2.0


class Future(NamedTuple):
    """Describes a kind of job that is expected in the future."""

    need: Amounts
    weight: float


def shortfalls(free: Mapping[str, float], need: Mapping[str, float]) -> list[str]:
    """Returns the dimensions in which the need does not fit, worst first. One that `free` lacks is not judged."""
    short = (name for name, amount in need.items() if amount > free.get(name, amount) + SLACK)
    return sorted(short, key=lambda name: free[name] / need[name])


def leftovers(free: Mapping[str, float], need: Mapping[str, float]) -> Amounts:
    return {name: max(0.0, amount - need.get(name, 0.0)) for name, amount in free.items()}


def _limit(free: Mapping[str, float], need: Mapping[str, float]) -> tuple[float, str]:
    """Returns how many such jobs fit, and the dimension that runs out first."""
    return min((free[name] / amount, name) for name, amount in need.items() if amount and name in free)


def stranded(free: Mapping[str, float], futures: Sequence[Future], anchor: str) -> float:
    """Returns how much of `anchor` future jobs cannot use, as a weighted mean over their kinds.

    That is all of it where not one fits, and else what another dimension does not reach for. What whole jobs leave
    over is no loss, since smaller ones fill it.
    """
    if not free.get(anchor):
        return 0.0
    limits = ((one, _limit(free, one.need)[0]) for one in futures)
    usable = sum(one.weight * jobs * one.need[anchor] for one, jobs in limits if jobs + SLACK >= 1)
    return max(0.0, free[anchor] - usable / sum(one.weight for one in futures))


def scarcest(free: Mapping[str, float], futures: Iterable[Future]) -> str:
    """Returns the dimension that runs out first for most of the future jobs."""
    weights: dict[str, float] = {}
    for one in futures:
        name = _limit(free, one.need)[1]
        weights[name] = weights.get(name, 0.0) + one.weight
    return max(weights, key=weights.__getitem__)


def cost(free: Mapping[str, float], need: Mapping[str, float], futures: Sequence[Future], anchor: str) -> float:
    """Scores a node for a job; lower is better.

    What is left counts too, so that empty nodes stay whole for large jobs.
    """
    left = leftovers(free, need)
    added = stranded(left, futures, anchor) - stranded(free, futures, anchor)
    return round(STRANDED_WEIGHT * added + left.get(anchor, 0.0), 2)
