"""Words the summary of a stall on a server."""

from stallwatch.analyzers.case import Finding
from stallwatch.analyzers.queries.jobs import label
from stallwatch.schema.requests import LatencyChange
from stallwatch.text import step_time

LOADS = {"more": ", at a higher load", "same": ", at the same load", "less": ", at a lower load", None: ""}
REPLICAS = {
    True: " More replicas would help.",
    False: " More replicas on this node will not help.",
    None: "",
}
# The p50 is told instead of the p99 if that has grown by less than this factor, and the p50 by more.
CLEAR_RISE = 1.15


def summary_of(finding: Finding, change: LatencyChange) -> str | None:
    """Returns the latency, the cause and whether replicas help, or None if no request has ended to tell by."""
    if not (finding.job and change.p50_s and change.p99_s):
        return None
    name, now_s, before_s = "p99", change.p99_s, change.before_p99_s
    if before_s and change.before_p50_s and now_s / before_s < min(CLEAR_RISE, change.p50_s / change.before_p50_s):
        name, now_s, before_s = "p50", change.p50_s, change.before_p50_s
    latency = f"{finding.job.name or label(finding.job)}'s {name} latency is {step_time(now_s)}"
    if before_s:
        latency += f", {'up from' if now_s > before_s else 'against'} {step_time(before_s)}{LOADS[finding.load]}"
    if change.cause != "host":
        return f"{latency}. {finding.what}.{REPLICAS[change.replicas_help]}"
    added, cause = step_time(change.added_s or 0.0), finding.what.removeprefix("waiting ")
    effect = f"lose {added} {cause}" if cause == finding.what else f"wait {added} {cause}"
    return f"{latency}. Requests {effect}.{REPLICAS[change.replicas_help]}"
