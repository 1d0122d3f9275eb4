"""Detects a host that waits for its GPU, which then idles until the host has launched more."""

from stallwatch.analyzers.case import Case, Outcome, Page, combine
from stallwatch.analyzers.findings.traces import TraceLimits, judge_idle, place, require_traces
from stallwatch.analyzers.window import Window
from stallwatch.config import Share
from stallwatch.samples.traces import TraceSite

_REMEDY = (
    "Keep values on the GPU, and read them every few hundred steps. `.item()`, `.cpu()`, `nonzero`, a boolean mask, an"
    " `if` on a tensor and a copy without `non_blocking=True` all wait."
    ' `torch.cuda.set_sync_debug_mode("warn")` prints the line of each.'
)


class SyncLimits(TraceLimits, frozen=True):
    """Sets how much idle time the waits may cause."""

    # Of the steps' time. Real jobs that read their loss once a step lose up to about a tenth.
    min_idle_share: Share = 0.15


def judge(window: Window, limits: SyncLimits) -> Outcome:
    traces = require_traces(window)
    return combine([judge_idle(traces, ("sync", "download"), limits.min_idle_share, "synchronisation", _what, _REMEDY)])


def _what(site: TraceSite) -> str:
    if site.call:
        return f"to synchronisation: the GPU runs dry after the host has waited for it, most in {place(site)}"
    return f"to synchronisation: the host waits for {site.name}, with no compute beside it"


CASE = Case(
    "sync-bound",
    SyncLimits,
    judge,
    Page(
        title="The GPU idles after the host has waited for it",
        raised="In a profiler's trace: the host waits for the GPU, as in `.item()` or a blocking copy, and so has"
        " nothing queued when the GPU is done. The gaps that follow take 15% of the steps' time. The verdict names the"
        " operator, and in a trace with stacks the Python function.",
        quiet="A long wait after which the next kernel comes at once; a wait for a GPU that is idle already; idle time"
        " in a DataLoader, a checkpoint or a compilation. A cost in one step alone is a note. On a live node with a"
        " GPU it is unchecked.",
        cost="The gaps after each wait, up to the length of that wait, which is the lead that the host would have had;"
        " copies to pageable memory with no compute beside them.",
        fix="Keep values on the GPU, and read them seldom.",
        proof="simulated",
        proof_detail="Simulated traces. Real traces in which the host waits once a step, for long, stay quiet.",
    ),
    needs_load=False,
    tenant_safe=True,
    lowers=("sm",),
    cause=lambda _: "synchronisation between the host and the GPU",
)
