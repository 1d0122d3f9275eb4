"""Judges from a profiler's traces whether the GPU waits for its input."""

from stallwatch.analyzers.case import CannotTell, Finding, Outcome, combine, fact
from stallwatch.analyzers.findings.traces import (
    TRACE,
    VERIFY,
    judge_idle,
    place,
    site_evidence,
    split_evidence,
    worst_site,
)
from stallwatch.analyzers.queries.traces import cost_of, judged_ranks
from stallwatch.samples.traces import Traces, TraceSite
from stallwatch.text import percent

_LOADERS = (
    "Give the DataLoader workers, or more of them, with `persistent_workers=True`, and make its transform cheaper."
    " `stallwatch check` beside the job tells whether the workers compute or wait for storage."
)
_COPIES = "Copy from pinned memory: `pin_memory=True` in the DataLoader, and `.to(device, non_blocking=True)`."


def judge_traced_input(traces: Traces, least_share: float) -> Outcome:
    if not judged_ranks(traces) and (note := _loading_note(traces, 2 * least_share)):
        return [note]
    results = [
        judge_idle(traces, ("input",), least_share, "data loader", _in_loader, _LOADERS),
        judge_idle(traces, ("upload",), least_share, "pageable copies", _in_copy, _COPIES),
    ]
    if not any(isinstance(one, Finding) for one in results):
        results.append(_host_work_note(traces, 2 * least_share))
    if not all(rank.has_operators for rank in judged_ranks(traces)):
        results.append(CannotTell("the trace has no operators of the CPU", f"give {TRACE}"))
    return combine(results)


def _in_loader(site: TraceSite) -> str:
    no_workers = ", which has no workers" if "_SingleProcess" in site.name else ""
    return f"to its input: the GPU idles while the host is in {place(site)}{no_workers}"


def _in_copy(site: TraceSite) -> str:
    return f"to copies from pageable memory, with no compute beside them: {site.name}"


def _loading_note(traces: Traces, least_share: float) -> Finding | None:
    """Returns a note on a loader's share of the host's time. A GPU's queue may hide all of that."""
    rank = max(traces.ranks, key=lambda one: one.loading_share or 0.0)
    if (share := rank.loading_share or 0.0) < least_share:
        return None
    return Finding(
        subject="data loader",
        owner="job",
        advice=True,
        what=f"The traced steps spend {percent(share)} of their time in a DataLoader; whether a GPU waits for it is"
        f" unknown, since {rank.unjudged}",
        evidence=(fact("in the DataLoader", round(100 * share, 1), "%", rank.source),),
        remedy=f"If the job uses a GPU, give {TRACE}. {_LOADERS}",
        verify=VERIFY,
    )


def _host_work_note(traces: Traces, least_share: float) -> Finding | None:
    """Returns a note on long gaps that nothing marks. A loader other than PyTorch's looks like any other work."""
    ranks = judged_ranks(traces)
    if (share := cost_of(ranks, ("host",)).share) < least_share:
        return None
    rank, site = worst_site(ranks, ("host",))
    work = f"is busy, most in {place(site)}" if place(site) else "does something that the trace does not name"
    return Finding(
        subject="the host's work",
        owner="job",
        advice=True,
        what=f"The GPU idles {percent(share)} of the time in long gaps while the host {work}; that may be the loading"
        " of data, or other work",
        evidence=(site_evidence(site), *split_evidence(rank)),
        remedy='Profile with `with_stack=True`, or put `record_function("data_loading")` around a loader of your own.',
        verify=VERIFY,
    )
