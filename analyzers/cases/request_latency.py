"""Detects a server whose latency has risen over its own baseline, for a reason that no other case names."""

from typing import NamedTuple

from msgspec.structs import replace

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, NotApplicable, Outcome, Page, combine, fact
from stallwatch.analyzers.findings.full_queues import CACHE_REMEDY, cache_facts, judge_readings
from stallwatch.analyzers.loss import steady_loss
from stallwatch.analyzers.queries import core_speed
from stallwatch.analyzers.queries.jobs import current_jobs, label
from stallwatch.analyzers.serving.baseline import Baseline
from stallwatch.analyzers.serving.course import Course
from stallwatch.analyzers.serving.own_metrics import FullCache, full_cache, unmatched_readings
from stallwatch.analyzers.serving.rise import Rise, Thresholds, is_overloaded, lasting_rise, new_rise
from stallwatch.analyzers.serving.servers import comparison_of, course_of, readings_of, servers_of
from stallwatch.analyzers.serving.totals import Totals
from stallwatch.analyzers.serving.workload import Growth
from stallwatch.analyzers.window import KEEP_S, Window
from stallwatch.config import Positive
from stallwatch.samples import Job, Jobs
from stallwatch.samples.requests import JobRequests, Requests
from stallwatch.schema.requests import LatencyCause
from stallwatch.schema.verdicts import Verdict
from stallwatch.text import figure

SOURCE = "the server's sockets"
# A rise with no known cause takes so many times as long to become the baseline.
UNEXPLAINED_SETTLING = 16
# A backlog takes up to so many times its latency to clear.
BACKLOG_LATENCIES = 10
IDLE = CannotTell("the server has no requests", "look again under load", idle=True)
LEARNING = CannotTell("the server's baseline is not learnt yet", "watch it serve for 15 s, and 25 requests", idle=True)
REMEDIES: dict[LatencyCause, str] = {
    "load": "Add replicas where there is a free GPU, or limit the load.",
    "kv cache": CACHE_REMEDY,
    "longer replies": "Find the client or the setting that changed, and limit the tokens of a prompt or a reply.",
    "unknown": "Look at what changed in the server or its requests at that time: `stallwatch diff` compares it with a"
    " good time, and `stallwatch flame` shows where the time goes. `--server-metrics` shows a full KV cache.",
}
_GROWN = {
    "arrivals": "load has risen from {} to {} requests a second",
    "clients": "load has risen from {} to {} requests at once",
    "reply tokens": "replies have grown from {} to {} tokens",
    "reply bytes": "replies have grown from {} to {} bytes",
    "request bytes": "prompts have grown from {} to {} bytes",
}


class LatencyLimits(Limits, frozen=True):
    """Sets how much slower the requests must be, and for how long."""

    # How much longer than at the baseline the median request takes, or the p99.
    min_p50_rise: Positive = 0.3
    min_p99_rise: Positive = 0.5
    lasts_s: Positive = 15.0
    # More load or longer replies that the server keeps up with become its baseline after this time.
    settles_after_s: Positive = 900.0


class _Why(NamedTuple):
    """Holds the cause of a rise, its sentence, and whether more replicas would undo it."""

    cause: LatencyCause
    text: str
    replicas_help: bool | None


def judge(window: Window, limits: LatencyLimits) -> Outcome:
    servers = servers_of(window)
    jobs = [job for job in current_jobs(window) if job.id in servers]
    results = [_judge_server(window, job, servers[job.id], limits) for job in jobs]
    others = unmatched_readings(window, [job.id for job in jobs])
    results += [judge_readings(window, readings, limits.lasts_s) for readings in others]
    if results:
        return combine(results)
    if current_jobs(window) or window.snapshots or not window.latest(Jobs):
        window.require_latest(Requests)
    return NotApplicable()


def _judge_server(
    window: Window, job: Job, requests: JobRequests, limits: LatencyLimits
) -> Finding | CannotTell | None:
    course = course_of(window, job.id)
    if requests.reason or not course:
        readings = readings_of(window, job.id, KEEP_S)
        found = judge_readings(window, readings, limits.lasts_s, job) if readings else None
        return found if isinstance(found, Finding) else CannotTell(f"{label(job)}: {requests.reason}", requests.enable)
    if not (baseline := course.baseline):
        return LEARNING
    if course.is_idle:
        return IDLE
    cache = full_cache(readings_of(window, job.id, limits.lasts_s))
    is_open = window.is_open(CASE.id, job.id)
    ruled_out, news = window.learnt(job.id, "no rise", list[object]), [course.blocks, bool(cache), is_open]
    if ruled_out == news:
        return None
    # On cores that others share, the same computing takes longer at times, and nothing on the host shows why.
    unexplained = core_speed.MOST_FACTOR if _computes_on_cpus(window, job, limits.lasts_s) else 1.0
    least = Thresholds(1 + limits.min_p50_rise, 1 + limits.min_p99_rise, limits.lasts_s, unexplained)
    if not (rise := lasting_rise(course, least) if is_open else new_rise(course, least, has_cause=bool(cache))):
        ruled_out[:] = news
        return None
    why = _lasting_why(window, job, rise, _why(rise.growths, cache), is_open=is_open)
    if is_open and _has_settled(course, rise, why, limits):
        course.settle()
    return _finding(window, job, baseline, rise, why, cache, course.stalled_at)


def _computes_on_cpus(window: Window, job: Job, seconds: float) -> bool:
    running_s = sum(
        one.running_s or 0.0 for jobs in window.last(Jobs, seconds) for one in jobs.jobs if one.id == job.id
    )
    busy_s = sum(one.busy_s for sample in window.last(Requests, seconds) for one in sample.jobs if one.id == job.id)
    return not job.gpus and running_s >= core_speed.COMPUTING_SHARE * busy_s


def _lasting_why(window: Window, job: Job, rise: Rise, why: _Why, *, is_open: bool) -> _Why:
    """Keeps a verdict's cause for a while after that has ended, since the queue that it built up outlasts it."""
    known = window.learnt(job.id, "cause of latency", list[tuple[float, _Why]])
    if not is_open or why.cause != "unknown":
        known[:] = [(rise.totals.end, why)]
    is_recent = known and rise.totals.end - known[0][0] < KEEP_S + BACKLOG_LATENCIES * rise.totals.mean_s
    return known[0][1] if is_recent else why


def _has_settled(course: Course, rise: Rise, why: _Why, limits: LatencyLimits) -> bool:
    after_s = limits.settles_after_s * (UNEXPLAINED_SETTLING if why.cause == "unknown" else 1)
    return rise.totals.end - rise.since >= after_s and why.cause != "kv cache" and not is_overloaded(course)


def _why(growths: list[Growth], cache: FullCache | None) -> _Why:
    grown = " and its ".join(_GROWN[one.kind].format(figure(one.before), figure(one.now)) for one in growths)
    if cache:
        return _Why("kv cache", f"Its KV cache {cache.text}" + (f". Its {grown}" if grown else ""), True)
    if not growths:
        return _Why("unknown", "Neither its load, the size of its requests nor a cause on the host explains it", None)
    if growths[0].is_load:
        return _Why("load", f"Its {grown}", True)
    return _Why("longer replies", f"Its {grown}", None if any(one.is_load for one in growths) else False)


def _lost_share(baseline: Baseline, now: Totals) -> float:
    """Returns the part of the mean latency that is over the baseline."""
    return max(0.0, 1 - baseline.mean_s / now.mean_s)


def _cause(verdict: Verdict) -> str:
    known = {"load": "more load", "kv cache": "a full KV cache", "longer replies": "longer requests or replies"}
    return known.get(verdict.requests.cause if verdict.requests else "", "an unknown cause")


def _finding(
    window: Window, job: Job, baseline: Baseline, rise: Rise, why: _Why, cache: FullCache | None, stalled_at: float
) -> Finding | CannotTell:
    """Returns the stall. The time up to `stalled_at` has been charged already, to this verdict or another."""
    now, compared = window.require_latest(Requests).clock, comparison_of(baseline, rise.totals)
    if not (loss := steady_loss(window, job, _lost_share(baseline, rise.totals), max(rise.since, stalled_at))):
        return CannotTell(f"{label(job)} is slower than its baseline, but its threads' times are unknown")
    added_s = float(f"{max(0.0, compared.rise_s or 0.0):.4g}")
    return Finding(
        subject="requests",
        owner="job",
        job=job,
        loss=loss,
        rest_of="requests",
        requests=replace(compared.change, added_s=added_s, cause=why.cause, replicas_help=why.replicas_help),
        what=why.text,
        evidence=(
            fact("slower for at least", round(now - rise.since), "s", SOURCE),
            fact("requests compared", rise.totals.count, "", SOURCE),
            fact("requests in the baseline", baseline.totals.count, "", SOURCE),
            *(cache_facts(cache) if cache else ()),
        ),
        remedy=REMEDIES[why.cause],
        verify="The latency in `stallwatch top` is back at its baseline.",
    )


CASE = Case(
    "request-latency",
    LatencyLimits,
    judge,
    Page(
        title="A server's requests have become slower",
        raised="A server's median latency is 30% above its own baseline, or its p99 is 50% above. This must last for"
        " 15 s and at least 12 requests, and be more than chance. It is raised only if no cause on the host explains"
        " most of the rise."
        "\nThe verdict gives the cause as more load, a full KV cache, longer replies or prompts, or unknown. It also"
        " says whether more replicas would help."
        "\nRequests cannot always be timed, as with gRPC or with two saved scrapes of the server's metrics. Then a"
        " full KV cache with preemptions and a queue is a risk. So is a mean latency that has doubled between scrapes.",
        quiet="The server is idle or warming up, or has too few requests. Short bursts, and the slow periods that any"
        " busy queue has by chance, do not count. Health checks and metric scrapes are ignored. A server that computes"
        " on CPUs must slow down by 80% if no cause is known."
        "\nIf the server keeps up with more load or longer replies, that becomes its baseline after 15 minutes, and is"
        " not raised when it returns. A rise with no known cause becomes the baseline after 4 hours.",
        cost="The time with requests in flight, multiplied by the share of the mean latency that is above the"
        " baseline.",
        fix="For load or a full cache, add replicas. Otherwise undo what changed.",
        proof="lab",
        proof_detail="Real servers with twice the load, more clients or longer replies. Idle time, bursts and warm-up"
        " raise nothing. The KV cache is simulated, and so are the queues on which false alarms are counted.",
    ),
    needs_load=False,
    tenant_safe=True,
    lowers=(),
    cause=_cause,
)
