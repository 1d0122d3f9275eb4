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
        raised="In a profiler trace, the host waits for the GPU, as in `.item()` or a blocking copy. It then has no"
        " kernels queued when the GPU finishes, so the GPU goes idle. These gaps must take at least 15% of the step"
        " time. The verdict names the operator, and the Python function if the trace has stacks.",
        quiet="The next kernel starts right after the wait, or the GPU was already idle. Idle time in a DataLoader, a"
        " checkpoint or a compilation does not count."
        "\nA cost that shows in only one step is a note. The case needs a trace, so it is unchecked on a live node"
        " with a GPU.",
        cost="The GPU's idle time after each wait. It counts only up to the length of that wait, because the host"
        " could have got no further ahead than that. Copies to pageable memory with no compute beside them are added.",
        fix="Keep values on the GPU, and read them seldom.",
        proof="simulated",
        proof_detail="Simulated traces. Real traces in which the host makes one long wait in each step raise nothing.",
    ),
    needs_load=False,
    tenant_safe=True,
    lowers=("sm",),
    cause=lambda _: "synchronisation between the host and the GPU",
)
