"""Compares a job's steps between its nodes. In lockstep they take equally long, so only their parts can differ."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from msgspec.structs import replace

from stallwatch.analyzers.case import fact
from stallwatch.schema.fleets import JobNode
from stallwatch.schema.signals import JobSignal, RankSignal
from stallwatch.schema.steps import StepSignal
from stallwatch.schema.verdicts import Evidence
from stallwatch.text import some_of, step_time
from stallwatch.util.step_figures import has_paused, phase_times, wall_s

# Nodes whose step times differ by more are not in lockstep, or were not seen at the same time.
LOCKSTEP_SHARE = 0.1
# Of a step: a phase that differs by less is not named.
LEAST_PHASE_GAP = 0.05
SOURCE = "the nodes' steps"


@dataclass(frozen=True)
class Lag:
    """Tells where in a step a late node spends more time than the others, as far as the steps show it."""

    evidence: tuple[Evidence, ...] = ()
    phase: str | None = None
    ranks: tuple[int, ...] = ()
    text: str = ""


def in_brief(steps: StepSignal | None) -> StepSignal | None:
    """Returns the steps without their lines of code and their histogram."""
    return steps and replace(steps, lines=(), times={})


def of_latest_rank(job: JobSignal, peer_share: Callable[[RankSignal], float | None]) -> StepSignal | None:
    """Returns the steps of the rank that waits most for input and least for its peers. A mean would hide it."""

    def lateness(rank: RankSignal) -> float:
        return (rank.steps.phases.input if rank.steps and rank.steps.phases else 0.0) - (peer_share(rank) or 0.0)

    latest = max((rank for rank in job.ranks if rank.steps), key=lateness, default=job)
    return in_brief(latest.steps)


def step_times(rows: Sequence[JobNode]) -> dict[str, float]:
    """Returns the median step of each node that is making steps."""
    return {
        row.node: row.steps.median_s for row in rows if row.steps and row.steps.median_s and not has_paused(row.steps)
    }


def input_shares(rows: Sequence[JobNode]) -> dict[str, float]:
    """Returns the share of a step that each node waits for input. It is empty unless their steps show lockstep."""
    times = step_times(rows)
    if not times or max(times.values()) > (1 + LOCKSTEP_SHARE) * min(times.values()):
        return {}
    return {row.node: row.steps.phases.input for row in rows if row.node in times and row.steps and row.steps.phases}


def _facts(name: str, there_s: float, elsewhere_s: float) -> tuple[Evidence, ...]:
    sides = {"there": there_s, "elsewhere": elsewhere_s}
    return tuple(fact(f"{name} in a step, {side}", 1000 * seconds, "ms", SOURCE) for side, seconds in sides.items())


def lag_of(late: Sequence[str], rows: Sequence[JobNode], jobs: Mapping[str, JobSignal]) -> Lag:
    """Compares the first of the `late` nodes with those that are on time: its own work, its longer phase, its ranks."""
    row, others = next(row for row in rows if row.node == late[0]), [row for row in rows if row.node not in late]
    work = [other.own_s for other in others if other.own_s is not None]
    # Where peers spin, all seem to work throughout, and that is no evidence.
    works_more = row.own_s and work and row.own_s > (1 + LEAST_PHASE_GAP) * median(work)
    evidence = _facts("own work", row.own_s or 0.0, median(work)) if works_more else ()
    peers = [times for other in others if other.steps and (times := phase_times(other.steps))]
    if not (row.steps and peers and (own := phase_times(row.steps))):
        return Lag(evidence)
    usual = {phase: median(times[phase] for times in peers) for phase in own}
    phase = max(own, key=lambda phase: own[phase] - usual[phase])
    if (gap_s := own[phase] - usual[phase]) < LEAST_PHASE_GAP * (wall_s(row.steps) or 0.0):
        return Lag(evidence)
    ranks = sorted(
        rank.rank
        for rank in jobs[row.node].ranks
        if rank.rank is not None and rank.steps and phase_times(rank.steps).get(phase, 0.0) > usual[phase] + gap_s / 2
    )
    whose = f" of rank{'s' * (len(ranks) > 1)} {some_of(map(str, ranks), 8)}" if ranks else ""
    text = f"the {phase} phase{whose} takes {step_time(gap_s)} a step longer than elsewhere"
    return Lag((*evidence, *_facts(phase, own[phase], usual[phase])), phase, tuple(ranks), text)
