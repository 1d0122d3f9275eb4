"""Simulated requests, in samples, answers and recordings, for the commands that show them."""

from collections import Counter

from msgspec.structs import replace

from stallwatch.samples.requests import JobRequests, Requests, ServerMetrics, ServerReading
from stallwatch.schema.requests import LatencyChange
from stallwatch.util.step_times import bucket_of
from support.history import CALM, THROTTLED
from support.samples import Player
from support.step_signals import with_jobs

JOB = "slurm:8812"
BY_THE_HOST = LatencyChange(
    p50_s=1.1,
    p99_s=1.9,
    per_s=41.0,
    before_p50_s=0.45,
    before_p99_s=1.2,
    before_per_s=40.0,
    added_s=0.65,
    cause="host",
    replicas_help=False,
)
OWN_METRICS = ServerMetrics(
    servers=(
        ServerReading(
            server="vLLM",
            source="http://127.0.0.1:8000/metrics",
            job=JOB,
            running=6,
            waiting=2,
            kv_cache_share=0.4,
            preemptions=1,
            finished=40,
            queue_s=0.012,
            first_token_s=0.09,
            between_tokens_s=0.02,
        ),
    )
)


def requests(count=40, seconds=0.1, **fields):
    """One second of requests. One in twenty takes three times as long, and each reply begins after a fifth."""
    times = [3 * seconds if index % 20 == 19 else seconds for index in range(count)]
    made = JobRequests(
        id=JOB,
        ports=(8000,),
        started=count,
        count=count,
        times=dict(Counter(map(bucket_of, times))),
        total_s=sum(times),
        first_byte_times=dict(Counter(bucket_of(time / 5) for time in times)),
        reply_bytes=500 * count,
        in_flight=round(sum(times)),
        busy_s=min(1.0, sum(times)),
        flight_s=sum(times),
    )
    return Requests(jobs=(replace(made, **fields),))


def serving(*samples, seconds=5, **fields):
    """An answer on one healthy server."""
    answer = Player().play(seconds, CALM, *(samples or [requests()])).answer()
    (one,) = answer.signals.jobs
    return with_jobs(answer, replace(one, **{"name": "vllm"} | fields))


def slowed(change=BY_THE_HOST, **fields):
    """A verdict that has slowed a server's requests."""
    (verdict,) = Player().play(5, THROTTLED).answer().verdicts
    return replace(verdict, requests=change, **fields)
