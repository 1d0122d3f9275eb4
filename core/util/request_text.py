"""Puts a server's requests into words: their latency and load, its own figures, its start, and what a stall changed."""

import re
from collections.abc import Iterable, Iterator

from stallwatch.schema.requests import LatencyChange, RequestSignal, ServerSignal, StartSignal
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.verdicts import Verdict, unix_time
from stallwatch.text import count, duration, figure, percent, rate_text, size, step_time
from stallwatch.util.times import local_time

MAX_SERVERS = 8
# A shorter silence is that of any slow request.
LEAST_SILENCE_S = 5.0
# If a larger part of a start was not watched, the wait that was seen in the rest is only a lower bound.
MOST_UNWATCHED_SHARE = 0.1
# A server falls behind if so many times its replies, and so many more, have arrived.
BEHIND_RATIO, BEHIND_REQUESTS = 1.2, 10
LEAST_WAIT_SHARE = 0.05
_RISE = re.compile(r"latency is [\d.]+ m?s, up from [\d.]+ m?s(?! since)")
_REPLICAS = {True: "More replicas would help.", False: "More replicas on this node will not help."}


def is_silent(requests: RequestSignal) -> bool:
    """Tells whether requests have gone without a byte of reply for much longer than they usually do."""
    usual_s = requests.baseline_p99_s or requests.p99_s or 0.0
    return bool(requests.in_flight) and requests.silent_s >= max(LEAST_SILENCE_S, 2 * usual_s)


def percentiles_text(p50_s: float | None, p99_s: float | None) -> str:
    """Returns the known ones, as in `p50 110 ms, p99 340 ms`."""
    return ", ".join(f"{name} {step_time(seconds)}" for name, seconds in (("p50", p50_s), ("p99", p99_s)) if seconds)


def dated_summary(verdict: Verdict) -> str:
    """Returns a verdict's summary with the local time at which the latency rose, which the daemon cannot know."""
    if not verdict.requests:
        return verdict.summary
    since, until = (iso and local_time(unix_time(iso), "%H:%M") for iso in (verdict.since, verdict.until))
    if not until:
        return _RISE.sub(rf"\g<0> since {since}", verdict.summary, count=1)
    when = f" at {since}" if since == until else f" between {since} and {until}"
    return _RISE.sub(lambda found: found[0].replace(" is ", " was ") + when, verdict.summary, count=1)


def _change_figures(change: LatencyChange) -> Iterator[str]:
    for name, now_s, before_s in (
        ("p50", change.p50_s, change.before_p50_s),
        ("p99", change.p99_s, change.before_p99_s),
    ):
        if now_s:
            yield f"{name} {step_time(now_s)}" + (f" (before, {step_time(before_s)})" if before_s else "")
    load = rate_text(change.per_s, "request") if change.per_s else "no request ends"
    yield load + (f" (before, {rate_text(change.before_per_s)})" if change.before_per_s else "")


def replica_advice(verdict: Verdict) -> str:
    """Tells whether more replicas would help. It is empty if that is unknown, or the summary has said it."""
    helps = verdict.requests.replicas_help if verdict.requests else None
    return "" if helps is None or "replicas" in verdict.summary else _REPLICAS[helps]


def change_line(verdict: Verdict) -> str | None:
    """Gives a stalled server's id, and its latency and load now and before. None if its requests are unknown."""
    if not verdict.requests:
        return None
    return f"{verdict.job}: {', '.join(_change_figures(verdict.requests))}. {replica_advice(verdict)}".strip()


def load_line(requests: RequestSignal) -> str:
    """Gives the number of requests, their rate and those in flight."""
    period = f"in {duration(requests.span_s)}"
    if not (requests.count or requests.in_flight or requests.abandoned):
        return f"idle, with no request {period}"
    ended = f"{count(requests.count, 'request')} {period}, {rate_text(requests.per_s)}"
    parts = [ended if requests.count else f"no request ended {period}", f"{requests.in_flight} in flight"]
    if requests.arrived_per_s * requests.span_s >= BEHIND_RATIO * requests.count + BEHIND_REQUESTS:
        parts.insert(1, f"while {rate_text(requests.arrived_per_s)} arrived")
    if requests.abandoned:
        parts.append(f"{requests.abandoned} abandoned")
    if is_silent(requests):
        parts.append(f"no reply for {duration(requests.silent_s)}")
    return ", ".join(parts)


def idle_text(job: JobSignal) -> str:
    """Returns the words that tell how much of a server's ledger is only a wait for requests. Empty for other jobs."""
    if not (job.requests and job.requests.span_s and job.requests.busy_share < 0.995):
        return ""
    return f", idle for {percent(1 - job.requests.busy_share)} of it"


def _latency_lines(requests: RequestSignal) -> Iterator[str]:
    if whole := percentiles_text(requests.p50_s, requests.p99_s):
        yield f"latency: {whole}"
    if first := percentiles_text(requests.first_byte_p50_s, requests.first_byte_p99_s):
        yield f"first byte: {first}"
    if usual := percentiles_text(requests.baseline_p50_s, requests.baseline_p99_s):
        yield f"baseline: {usual}" + (f", at {rate_text(requests.baseline_per_s)}" if requests.baseline_per_s else "")


def own_line(server: ServerSignal) -> str:
    """Gives what a server's own metrics show."""
    figures = (
        (server.running, "{} running", figure),
        (server.waiting, "{} waiting", figure),
        (server.kv_cache_share, "KV cache {} full", percent),
        (server.preemptions, "{} preempted", figure),
        (server.queue_s, "{} in the queue", step_time),
        (server.first_token_s, "{} to the first token", step_time),
        (server.between_tokens_s, "{} between tokens", step_time),
    )
    known = ", ".join(words.format(text(value)) for value, words, text in figures if value is not None)
    return f"{server.server}'s own metrics: {known or 'no figure yet'}"


def start_line(start: StartSignal) -> str:
    """Tells how long a server took to start, and how it read its model."""
    text = f"started in {duration(start.seconds)}"
    if not start.read_bytes:
        return text
    text += f"; read {size(start.read_bytes)}" + (f" from {start.read_from}" if start.read_from else "")
    text += f" in {duration(start.read_s)}" if start.read_s else ""
    text += f", at {size(round(start.bytes_per_s))}/s" if start.bytes_per_s else ""
    text += ", under an I/O limit" if start.throttled else ""
    if start.waited_s and start.waited_s >= LEAST_WAIT_SHARE * start.seconds:
        bound = "at least " if start.unwatched_s > MOST_UNWATCHED_SHARE * start.seconds else ""
        text += f"; waited {bound}{duration(start.waited_s)} for storage"
    return text


def head_line(job: JobSignal) -> str:
    """Gives a server's load, or why its requests are unknown."""
    return load_line(job.requests) if job.requests else f"requests unknown: {job.requests_unknown}"


def detail_lines(job: JobSignal) -> Iterator[str]:
    """Yields a server's latency and baseline, its own figures and its start."""
    if job.requests:
        yield from _latency_lines(job.requests)
    if job.server:
        yield own_line(job.server)
    if job.start:
        yield start_line(job.start)


def request_lines(jobs: Iterable[JobSignal], others: Iterable[ServerSignal] = ()) -> Iterator[str]:
    """Yields the lines on each server, those that lose most first. `others` are servers whose job is not known."""
    jobs = sorted(jobs, key=lambda job: (-job.lost_s, -job.requests.per_s if job.requests else 0.0))
    servers = [job for job in jobs if job.is_server]
    for job in servers[:MAX_SERVERS]:
        yield f"{job.id} ({job.name}): {head_line(job)}" if len(jobs) > 1 else head_line(job)
        yield from (f"- {line}" for line in detail_lines(job))
    if rest := servers[MAX_SERVERS:]:
        yield f"and {count(len(rest), 'more server')}, which --json lists"
    yield from (f"{own_line(server)} ({server.source})" for server in others)
