"""Judges from the traces of several ranks whether some hold up the others."""

from typing import get_args

from stallwatch.analyzers.case import CannotTell, Finding, NotApplicable, Outcome, combine, fact
from stallwatch.analyzers.findings.rank_words import name_ranks
from stallwatch.analyzers.findings.traces import (
    VERIFY,
    hosts_of,
    numbers_of,
    place,
    require_steps,
    site_evidence,
    traced_finding,
    why_not_ruled_out,
    worst_site,
)
from stallwatch.analyzers.queries.traces import Lag, cost_of, lag_among, peer_groups
from stallwatch.samples.traces import Traces, Use
from stallwatch.text import percent

_SLOWER_GPU = (
    "Compare the ranks' batches, such as their sequence lengths. If they are alike, compare that GPU's clocks and"
    " throttling with the others' in `nvidia-smi -q`."
)
_BUSIER_HOST = "Look for work that only it does, such as logging, and run `stallwatch check` on its node."
_EXTRA_TIME: dict[Use, str] = {
    "compute": "its kernels, which take longer",
    "input": "its wait for input",
    "sync": "gaps after its host has waited for the GPU",
    "launch": "gaps between its launches",
    "host": "its host's own work",
    "pause": "pauses of its host",
    **dict.fromkeys(("upload", "download", "copy"), "its copies"),
}


def judge_traced_ranks(traces: Traces, least_share: float) -> Outcome:
    ranks, groups = require_steps(traces), peer_groups(traces)
    world_size = max(rank.world_size or 0 for rank in ranks)
    if world_size < 2 and not any(step.collectives for rank in ranks for step in rank.steps):
        return why_not_ruled_out(traces) or NotApplicable()
    results: list[Finding | CannotTell | None] = [_finding(lag, least_share) for lag in map(lag_among, groups) if lag]
    if len(ranks) < max(2, world_size):
        results.append(CannotTell("not every rank's trace is there", "give the traces of all ranks, of the same steps"))
    if any(len(group) == 1 for group in groups):
        results.append(CannotTell("the ranks' traces differ in their steps or collectives", "profile the same steps"))
    return combine([*results, why_not_ruled_out(traces)])


def _finding(lag: Lag, least_share: float) -> Finding | None:
    late = numbers_of(lag.late)
    who = name_ranks(late) if late else lag.late[0].source
    uses: list[Use] = [use for use in get_args(Use) if use != "communication"]
    extra = max(uses, key=lambda use: cost_of(lag.late, (use,)).share - cost_of(lag.waiting, (use,)).share)
    where = f"; the extra time is in {_EXTRA_TIME[extra]}" if extra in _EXTRA_TIME else ""
    if (site := lag.late[0].sites.get(extra)) and place(site):
        where += f", most at {place(site)}"
    waiter, collective = worst_site(lag.waiting, ("communication",))
    own, theirs = (cost_of(ranks, ("communication",)).share for ranks in (lag.late, lag.waiting))
    shown = Finding(
        subject=who,
        owner="job",
        ranks=late,
        hosts=hosts_of(lag.late),
        culprit=who,
        what=f"to {who}, which the others wait for in collectives{where}",
        evidence=(
            fact("exposed communication of the late ranks", percent(own), "", lag.late[0].source),
            fact("of the others", percent(theirs), "", waiter.source),
            site_evidence(site or collective),
        ),
        remedy=_SLOWER_GPU if extra == "compute" else _BUSIER_HOST,
        verify=VERIFY,
    )
    return traced_finding(lag.late, lag.cost, least_share, shown)
