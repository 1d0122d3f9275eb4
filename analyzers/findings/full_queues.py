"""Judges a server whose requests the kernel cannot time by its own metrics: live, or from two saved scrapes."""

from collections.abc import Sequence

from stallwatch.analyzers.case import CannotTell, Finding, fact
from stallwatch.analyzers.serving.own_metrics import FullCache, covering, full_cache
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job
from stallwatch.samples.requests import ServerReading
from stallwatch.schema.verdicts import Evidence
from stallwatch.text import figure, step_time

# Between two scrapes, the mean of so many requests has to be this multiple of the earlier one.
LEAST_REQUESTS, SLOWER = 30, 2.0
LONGER = 1.25
CACHE_REMEDY = (
    "Add replicas on free GPUs, or give the cache more room: more GPU memory, a quantized cache, a shorter context or"
    " fewer sequences at once."
)
CACHE_VERIFY = "The server's metrics show no new preemptions, and no waiting requests."


def cache_facts(cache: FullCache) -> tuple[Evidence, ...]:
    return (
        fact("KV cache in use", 100 * cache.share, "%", cache.source),
        fact("preemptions", cache.preemptions, "", cache.source),
        fact("waiting requests", cache.waiting, "", cache.source),
    )


def judge_readings(
    window: Window, readings: Sequence[ServerReading], lasts_s: float, job: Job | None = None
) -> Finding | CannotTell | None:
    """Returns a risk, since the time that is lost is unknown. Only saved scrapes can rule the case out."""
    latest = readings[-1]
    cache = full_cache(readings if window.snapshots else covering(readings, lasts_s))
    if cache and cache.preemptions and cache.waiting:
        return Finding(
            subject="KV cache",
            key=latest.source,
            owner="job",
            job=job,
            what=f"{latest.server}'s KV cache {cache.text}.{_latency_text(latest)} More replicas would help",
            evidence=cache_facts(cache),
            remedy=CACHE_REMEDY,
            verify=CACHE_VERIFY,
        )
    if not window.snapshots:
        return CannotTell(f"the requests of {latest.server} are not timed, and its metrics show no full KV cache")
    if not (earlier := latest.earlier):
        return CannotTell("one scrape shows no change", "add a second scrape, a minute later")
    if (
        not (latest.latency_s and earlier.latency_s)
        or min(latest.finished or 0, earlier.finished or 0) < LEAST_REQUESTS
    ):
        return CannotTell("the scrapes time too few requests", "take them further apart, under load")
    return _slower(latest, earlier) if latest.latency_s >= SLOWER * earlier.latency_s else None


def _latency_text(latest: ServerReading) -> str:
    before_s, now_s = latest.earlier.latency_s if latest.earlier else None, latest.latency_s
    is_up = before_s and now_s and now_s > LONGER * before_s
    return f" The mean request takes {step_time(now_s or 0)}, up from {step_time(before_s or 0)}." if is_up else ""


def _tokens(reading: ServerReading) -> float:
    return (reading.generated_tokens or 0.0) / (reading.finished or 1)


def _slower(latest: ServerReading, earlier: ServerReading) -> Finding:
    """Describes a mean latency that is far over that of the server's life up to the first scrape."""
    now_s, before_s = latest.latency_s or 0.0, earlier.latency_s or 0.0
    queued_s = (latest.queue_s or 0.0) - (earlier.queue_s or 0.0)
    if _tokens(latest) >= LONGER * _tokens(earlier) > 0:
        why = f"Its replies have grown from {figure(_tokens(earlier))} to {figure(_tokens(latest))} tokens"
    elif 2 * queued_s > now_s - before_s:
        why = f"Requests wait {step_time(latest.queue_s or 0.0)} in its queue, under more load or on a slower host"
    else:
        why = "Its metrics do not show why"
    return Finding(
        subject="requests",
        key=latest.source,
        owner="job",
        what=f"{latest.server}'s mean request takes {step_time(now_s)}, up from {step_time(before_s)}. {why}",
        evidence=(fact("requests between the scrapes", round(latest.finished or 0), "", latest.source),),
        remedy="Run `stallwatch check` on its node while it lasts, to see whether the host is the cause.",
        verify="The mean latency between two new scrapes is back at the earlier one.",
    )
