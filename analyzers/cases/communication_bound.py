"""Detects collectives that run with no compute beside them."""

from collections.abc import Sequence

from stallwatch.analyzers.case import CannotTell, Case, Finding, NotApplicable, Outcome, Page, combine
from stallwatch.analyzers.findings.traces import (
    VERIFY,
    TraceLimits,
    require_steps,
    require_traces,
    site_evidence,
    split_evidence,
    traced_finding,
    why_not_ruled_out,
    worst_site,
)
from stallwatch.analyzers.queries.traces import cost_of, lag_among, peer_groups, transfer_cost
from stallwatch.analyzers.window import Window
from stallwatch.config import Share
from stallwatch.samples.traces import RankTrace

_REMEDY = (
    "Overlap the collectives with compute (FSDP's prefetch, DDP's buckets), or make fewer: a larger batch, `no_sync()`"
    " while gradients accumulate, sharding within a node. To rule out a slow path, add a log with `NCCL_DEBUG=INFO`."
)
_ONE_RANK = (
    " A collective also lasts while it waits for a late rank: add the other ranks' traces to tell the two apart."
)


class CommunicationLimits(TraceLimits, frozen=True):
    """Sets how much communication may be exposed."""

    # Of the steps' time. The last bucket of a backward pass has nothing to hide behind, in any job.
    min_exposed_share: Share = 0.2


def judge(window: Window, limits: CommunicationLimits) -> Outcome:
    traces = require_traces(window)
    ranks = require_steps(traces)
    if not any(step.collectives or "communication" in step.seconds for rank in ranks for step in rank.steps):
        is_distributed = any((rank.world_size or 0) > 1 for rank in ranks)
        return why_not_ruled_out(traces) or ([] if is_distributed else NotApplicable())
    # The ranks that others wait for set the pace, and theirs is the least time in collectives.
    peers = min(peer_groups(traces), key=lambda group: transfer_cost(group).share)
    if finding := _finding(peers, len(ranks), limits):
        return [finding]
    if cost_of(ranks, ("communication",)).share >= limits.min_exposed_share and not lag_among(peers):
        return CannotTell(
            "the ranks wait for each other in collectives, but not for the same rank", "even out their work"
        )
    return combine([why_not_ruled_out(traces)])


def _finding(peers: Sequence[RankTrace], traced: int, limits: CommunicationLimits) -> Finding | None:
    rank = min(peers, key=lambda one: cost_of([one], ("communication",)).share)
    _, site = worst_site([rank], ("communication",))
    shown = Finding(
        subject="collectives",
        owner="job",
        culprit=site.name,
        what=f"to collectives that run with no compute beside them, most to {site.name}",
        evidence=(site_evidence(site), *split_evidence(rank)),
        remedy=_REMEDY + _ONE_RANK * (traced < max(2, rank.world_size or 0)),
        verify=VERIFY,
    )
    return traced_finding(peers, transfer_cost(peers), limits.min_exposed_share, shown)


CASE = Case(
    "communication-bound",
    CommunicationLimits,
    judge,
    Page(
        title="Collectives run with no compute beside them",
        raised="In a profiler trace, communication does not overlap with compute for at least 20% of the step time. In"
        " that time the GPU runs only kernels of NCCL, RCCL or a custom all-reduce, or is idle while gloo"
        " communicates. The verdict names the collective."
        "\nThe trace of a single rank cannot tell a slow transfer from a wait for a late rank. The verdict then says"
        " so.",
        quiet="Collectives overlap with compute, however long they take. If the ranks wait for a late rank whose trace"
        " is also given, that is reported as `straggler`."
        "\nA cost that shows in only one step is a note. The case needs a trace, so it is unchecked on a live node"
        " with a GPU.",
        cost="The time in collectives with no compute beside them. With several ranks, each step counts the rank that"
        " has the least of it.",
        fix="Overlap communication with compute, make fewer collectives, or use a faster network path.",
        proof="real file",
        proof_detail="Traces from MI300X, V100 and A100 GPUs. Jobs with a late rank are simulated.",
    ),
    needs_load=False,
    tenant_safe=True,
    lowers=("sm",),
    cause=lambda _: "communication with no compute beside it",
)
