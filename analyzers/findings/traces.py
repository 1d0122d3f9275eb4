"""Makes the findings that a profiler's traces show, for the cases that judge them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from stallwatch.analyzers.case import CannotTell, Finding, Limits, NotApplicable, Unjudgeable, fact
from stallwatch.analyzers.findings.rank_words import name_ranks
from stallwatch.analyzers.queries.traces import Cost, cost_of, judged_ranks, lag_among, peer_groups
from stallwatch.analyzers.window import Window
from stallwatch.samples.devices import Gpus
from stallwatch.samples.traces import RankTrace, Traces, TraceSite, Use
from stallwatch.schema.verdicts import NO_FILE, Evidence, Kind
from stallwatch.text import count, percent, step_time

TRACE = "a trace of `torch.profiler`, with CPU and CUDA activities"
VERIFY = "A new trace has shorter steps in `stallwatch analyze`."
# With more idle time while work is queued, the GPU most likely ran kernels that the trace lacks.
MAX_UNEXPLAINED_SHARE = 0.2


class TraceLimits(Limits, frozen=True):
    """Marks the thresholds of a case that judges traces."""


@dataclass(frozen=True, kw_only=True)
class TracedStall(Finding):
    """Describes a stall whose cost a trace has measured. `what` is its whole summary."""

    cost: Cost

    @property
    def kind(self) -> Kind:
        return "stall"


def require_traces(window: Window) -> Traces:
    """Returns the traces, or ends a case that nothing else can show."""
    if traces := window.latest(Traces):
        return traces
    if (no_gpus := window.missing(Gpus)) and no_gpus.absent:
        raise Unjudgeable(NotApplicable())
    raise Unjudgeable(CannotTell(NO_FILE if window.snapshots else "only a trace shows it", f"analyze {TRACE}"))


def require_steps(traces: Traces) -> list[RankTrace]:
    """Returns the ranks whose traces show their GPU's time, or ends the case."""
    if ranks := judged_ranks(traces):
        return ranks
    raise Unjudgeable(CannotTell(traces.ranks[0].unjudged or "the trace shows no GPU", f"give {TRACE}"))


def why_not_ruled_out(traces: Traces) -> CannotTell | None:
    """Returns why these traces cannot rule a case out, if they cannot."""
    if why := next(filter(None, (rank.partial or rank.unjudged for rank in traces.ranks)), None):
        return CannotTell(why, "give the whole trace of each rank")
    if (share := cost_of(traces.ranks, ("other",)).share) > MAX_UNEXPLAINED_SHARE:
        why = f"the trace shows no reason why the GPU idles {percent(share)} of the time, and may lack kernels"
        return CannotTell(why, "profile more steps, and without CUDA graphs")
    return None


def place(site: TraceSite) -> str:
    """Names a site, as in `aten::item in train.py(31): step`."""
    return " in ".join(filter(None, (site.name, site.code)))


def numbers_of(ranks: Sequence[RankTrace]) -> tuple[int, ...]:
    return tuple(sorted(rank.rank for rank in ranks if rank.rank is not None))


def hosts_of(ranks: Sequence[RankTrace]) -> tuple[str, ...]:
    return tuple(sorted({rank.host for rank in ranks if rank.host}))


def worst_site(ranks: Sequence[RankTrace], uses: tuple[Use, ...]) -> tuple[RankTrace, TraceSite]:
    """Returns the rank that loses most to one of these uses, and its site."""
    rank, use = max(((rank, use) for rank in ranks for use in uses), key=lambda one: cost_of(one[:1], one[1:]).share)
    return rank, rank.sites.get(use) or TraceSite("many short events", rank.source, 0.0, 0.0)


def site_evidence(site: TraceSite) -> Evidence:
    event = " > ".join(dict.fromkeys(filter(None, (site.name, site.call)))) or "a gap"
    return fact("costliest event", f"{event}, at ts {site.timestamp_us:.3f}", "", site.source)


def split_evidence(rank: RankTrace) -> tuple[Evidence, ...]:
    """Returns the step time of a rank, and the split of its GPU's time in the steps that were judged."""
    parts: dict[str, tuple[Use, ...]] = {
        "compute": ("compute",),
        "exposed communication": ("communication",),
        "copies": ("upload", "download", "copy"),
        "idle": ("input", "sync", "launch", "host", "pause", "other"),
    }
    shares = {name: cost_of([rank], uses).share for name, uses in parts.items()}
    return (
        *([fact("step time", step_time(rank.step_s), "", rank.source)] if rank.step_s else []),
        *(fact(name, round(100 * share, 1), "%", rank.source) for name, share in shares.items() if share >= 0.005),
    )


def traced_finding(
    ranks: Sequence[RankTrace], cost: Cost, least_share: float, shown: Finding, who: str = "The traced job"
) -> Finding | None:
    """Returns a stall if a cost recurs, and a note if it came once. `shown.what` ends `... loses 31% of its time`."""
    if cost.share < least_share:
        return None
    what = f"{who} loses {percent(cost.share)} of its time {shown.what}"
    shown = replace(shown, what=what, hosts=shown.hosts or hosts_of(ranks))
    if cost.recurs(least_share):
        return TracedStall(**vars(shown), cost=cost)
    once = f"in one of {count(len(ranks[0].steps), 'step')}" if ranks[0].step_s else "at once"
    remedy = f"Profile more steps, to see whether it recurs. If so: {shown.remedy}"
    return replace(shown, advice=True, what=f"{what}; nearly all of that comes {once}", remedy=remedy)


def judge_idle(
    traces: Traces,
    uses: tuple[Use, ...],
    least_share: float,
    subject: str,
    what: Callable[[TraceSite], str],
    remedy: str,
) -> Finding | CannotTell | None:
    """Judges one reason for which the host keeps the GPU from computing.

    Where only the late ranks of a job have it, the others' wait is its cost. It is then a risk, and counts only once.
    It is a note unless it is about input: the others wait and launch alike at no cost, so that host is simply slower.
    """
    ranks = require_steps(traces)
    if why := next(filter(None, (rank.host_unseen for rank in ranks)), None):
        return CannotTell(why, f"give {TRACE}, for each process")

    def shown(some: Sequence[RankTrace]) -> Finding:
        rank, site = worst_site(some, uses)
        evidence = (site_evidence(site), *split_evidence(rank))
        culprit = site.code or site.name or None
        return Finding(
            subject=subject,
            owner="job",
            culprit=culprit,
            what=what(site),
            evidence=evidence,
            remedy=remedy,
            verify=VERIFY,
        )

    is_input = uses[0] in ("input", "upload")
    for lag in filter(None, map(lag_among, peer_groups(traces))):
        cost = cost_of(lag.late, uses)
        if (
            cost.recurs(least_share)
            and cost_of(lag.waiting, uses).share < least_share
            and lag.cost.share >= least_share
        ):
            finding, late = shown(lag.late), numbers_of(lag.late)
            summary = (
                f"On {name_ranks(late) if late else 'a rank'}, {percent(cost.share)} of the time is lost {finding.what}"
            )
            return replace(finding, what=summary, ranks=late, hosts=hosts_of(lag.late), advice=not is_input)
    cost = cost_of(ranks, uses)
    return traced_finding(ranks, cost, least_share, shown(ranks)) or why_not_ruled_out(traces)
