"""`request-latency` and a server's baseline, on simulated queues."""

import pytest
from msgspec.structs import replace

from stallwatch.analyzers.engine.engine import Engine
from stallwatch.analyzers.serving.course import Course
from stallwatch.analyzers.serving.rise import Thresholds, new_rise
from stallwatch.analyzers.serving.totals import totals_of
from stallwatch.config import Config
from stallwatch.samples import Frame, Missing
from stallwatch.samples.requests import JobRequests, Requests, ServerMetrics, ServerReading
from support.samples import Player, frame, job, rank
from support.simulated_servers import JOB, Queue

CASE = "request-latency"
SERVER = job(rank(running=0.0), serves=True)
FULL = ServerReading(server="vLLM", source="url", span_s=3.0, kv_cache_share=0.99, preemptions=2, waiting=30, running=8)


def serve(player, queue, seconds, *beside):
    for _ in range(seconds // 3):
        player.second += 3
        tick = frame(player.second, SERVER, Requests(jobs=(queue.tick(3.0),)), *beside, tick_s=3)
        player.events += [(player.second, verdict) for verdict in player.engine.step(tick)]
    return player


def changed(queue, *beside, player=None, **changes):
    player = serve(player or Player(), queue, 30)
    assert player.outcome(CASE) == "ruled out"
    vars(queue).update(changes)
    return serve(player, queue, 21, *beside)


@pytest.mark.parametrize(
    ("load", "changes", "cause", "words"),
    [
        ({"rate": 22}, {"rate": 44}, "load", "requests a second. More replicas would help."),
        ({"clients": 2}, {"clients": 4}, "load", "Its load has risen from 2 to 4 requests at once."),
        ({"rate": 10}, {"length": 2}, "longer replies", "bytes. More replicas on this node will not help."),
        ({"clients": 2}, {"service_s": 0.032}, "unknown", "at the same load. Neither its load"),
        ({"rate": 22}, {"service_s": 0.032}, "unknown", "at the same load. Neither its load"),
    ],
)
def test_it_says_why(load, changes, cause, words):
    verdict = changed(Queue(0.02, **load), **changes).outcome(CASE)
    assert (verdict.kind, verdict.requests.cause) == ("stall", cause)
    assert words in verdict.summary


def test_a_verdict_keeps_its_cause_while_the_backlog_clears():
    queue = Queue(0.05, rate=10, paced=True)
    player = changed(queue, length=3)
    queue.length = 1
    closed = serve(player, queue, 51).events[-1][1]
    assert (closed.state, closed.requests.cause) == ("closed", "longer replies")


def test_a_full_cache_comes_before_the_load_and_the_verdict_closes_after():
    queue = Queue(0.02, clients=2)
    player = changed(queue, ServerMetrics(servers=(replace(FULL, job=JOB),)), clients=4)
    verdict = player.outcome(CASE)
    assert (verdict.requests.cause, verdict.requests.replicas_help) == ("kv cache", True)
    assert verdict.requests.added_s == pytest.approx(0.04, rel=0.05)
    assert "Its KV cache is 99% full: 10 requests were preempted, and 30 wait" in verdict.summary
    queue.clients = 2
    assert serve(player, queue, 18).events[-1][1].state == "closed"


def test_a_load_that_lasts_becomes_a_baseline_and_both_are_remembered():
    queue, config = Queue(0.1, clients=2), Config(cases={CASE: {"settles_after_s": 30}})
    player = serve(changed(queue, player=Player(config), clients=4), queue, 27)
    assert [verdict.state for _, verdict in player.events] == ["open", "closed"]
    for clients in (2, 4):
        queue.clients = clients
        assert serve(player, queue, 27).engine.baselines()[JOB].p50_s == pytest.approx(0.1 * clients, rel=0.05)
    assert len(player.events) == 2


def test_an_overload_does_not():
    queue, config = Queue(0.05, rate=10, paced=True), Config(cases={CASE: {"settles_after_s": 30}})
    player = serve(changed(queue, player=Player(config), rate=22), queue, 45)
    assert {verdict.state for _, verdict in player.events} == {"open"}


def follow(course, queue, seconds, span_s=1.0, is_stalled=False):
    """Returns the first rise, if there is one."""
    rise = None
    for _ in range(round(seconds / span_s)):
        requests = queue.tick(span_s)
        course.add(totals_of(queue.clock, span_s, requests), is_stalled=is_stalled)
        rise = rise or new_rise(course, Thresholds(1.3, 1.5, 15.0))
    return rise


@pytest.mark.parametrize(("service_s", "rate", "seconds"), [(0.005, 1000, 18), (0.5, 0.1, 600), (30, 0.1, 600)])
def test_the_baseline_is_learnt_at_any_pace_and_outlasts_idle_time(service_s, rate, seconds):
    course, queue = Course(), Queue(service_s, rate, slots=32, paced=True)
    follow(course, queue, seconds, span_s=3.0)
    queue.rate = 0
    follow(course, queue, 600, span_s=3.0)
    assert course.is_idle
    assert (course.baseline.p50_s, course.baseline.per_s.mean) == pytest.approx((service_s, rate), rel=0.06)


def test_neither_warm_up_nor_a_stall_is_learnt():
    course, queue = Course(), Queue(0.5, clients=1)
    follow(course, queue, 20)
    queue.service_s = 0.1
    assert not follow(course, queue, 30)
    queue.service_s = 0.4
    follow(course, queue, 3)
    follow(course, queue, 30, is_stalled=True)
    queue.service_s = 0.1
    follow(course, queue, 20)
    assert course.baseline.p99_s == pytest.approx(0.105, rel=0.03)


@pytest.mark.parametrize("sizes", [(40,) * 8, (1500, 0, 0, 0, 0, 0, 0, 0)])
def test_bursts_and_their_backlog_are_no_rise(sizes):
    course, queue = Course(), Queue(0.02, rate=10)
    follow(course, queue, 30)
    for size in sizes:
        queue.burst(size)
        assert not follow(course, queue, 5)


@pytest.mark.parametrize("sizes", ["exponential", "lognormal", "two kinds", "rare giants"])
def test_an_unchanged_mix_is_no_rise(sizes):
    assert not follow(Course(), Queue(0.3, rate=8, slots=4, sizes=sizes), 450, span_s=3.0)


def test_giants_that_a_young_baseline_has_not_met_are_no_rise():
    course, queue = Course(), Queue(0.0161, rate=25)
    follow(course, queue, 18)
    queue.sizes, queue.service_s = "rare giants", 0.02
    assert not follow(course, queue, 120)


@pytest.mark.parametrize(
    ("service_s", "slots", "sizes"), [(0.2, 1, "lognormal"), (3, 1, "exponential"), (2, 16, "two kinds")]
)
def test_a_slowdown_shows_through_requests_of_very_different_sizes(service_s, slots, sizes):
    course, queue = Course(), Queue(service_s, 0.45 * slots / service_s, slots, sizes)
    assert not follow(course, queue, 300 / queue.rate, span_s=3.0)
    queue.service_s *= 1.6
    rise = follow(course, queue, 300 / queue.rate, span_s=3.0)
    assert rise and not any(one.is_sure for one in rise.growths)


@pytest.mark.parametrize("load", [{"clients": 2}, {"rate": 20}])
@pytest.mark.parametrize("factor", [5, 40])
def test_a_severe_slowdown_is_found_from_the_few_requests_that_still_end(factor, load):
    course, queue = Course(), Queue(0.02, **load)
    follow(course, queue, 30)
    queue.service_s *= factor
    assert follow(course, queue, 25)


@pytest.mark.parametrize(("client_share", "is_rise"), [(0.0, True), (0.6, False)])
def test_slow_clients_are_no_rise(client_share, is_rise):
    course, queue = Course(), Queue(0.1, rate=10, slots=16, paced=True)
    follow(course, queue, 30)
    queue.service_s, queue.client_share = 0.25, client_share
    assert bool(follow(course, queue, 30)) == is_rise


def test_event_streams_that_stay_open_are_no_load():
    course, queue = Course(), Queue(0.002, rate=10)
    queue.streams = 3
    follow(course, queue, 30)
    queue.streams, queue.service_s = 5, 0.004
    assert not follow(course, queue, 30).growths


def test_a_tail_that_grows_alone_is_a_rise():
    course, queue = Course(), Queue(0.02, rate=200, slots=64)
    follow(course, queue, 24, span_s=3.0)
    queue.sizes = "two kinds"
    assert follow(course, queue, 24, span_s=3.0)


def test_what_cannot_be_judged_says_why():
    grpc = Requests(jobs=(JobRequests(id=JOB, reason="it speaks HTTP/2"),))
    assert Player().play(3, SERVER, grpc).outcome(CASE) == "Job 8812: it speaks HTTP/2"
    assert Player().play(3, job(rank()), Requests()).outcome(CASE) == "not applicable"
    assert serve(Player(), Queue(0.02, rate=0.5), 30).outcome(CASE) == "the server's baseline is not learnt yet"
    metrics = ServerMetrics(servers=(replace(FULL, job=JOB),))
    assert Player().play(6, SERVER, grpc, metrics).outcome(CASE).kind == "risk"


EARLIER = ServerReading(server="vLLM", source="a:1", running=8, finished=900, generated_tokens=9e4, latency_s=1.0)
LATER = replace(EARLIER, source="b:1", progress=500, earlier=EARLIER)


@pytest.mark.parametrize(
    ("reading", "said"),
    [
        (LATER, []),
        (replace(LATER, kv_cache_share=0.99, preemptions=0, waiting=0), []),
        (replace(LATER, running=0, progress=0, finished=0), []),
        (
            replace(LATER, kv_cache_share=0.99, preemptions=40, waiting=12),
            ["vLLM's KV cache is 99% full: 40 requests were preempted, and 12 wait. More replicas would help"],
        ),
        (
            replace(LATER, latency_s=3.0, generated_tokens=27e4),
            ["vLLM's mean request takes 3 s, up from 1 s. Its replies have grown from 100 to 300 tokens"],
        ),
        (
            replace(LATER, progress=0, finished=0, latency_s=None),
            ["vLLM has made no progress between two scrapes, with 8 requests running"],
        ),
    ],
)
def test_two_saved_scrapes(reading, said):
    samples = ServerMetrics(servers=(reading,)), Missing(kind="RankStates", reason="no file")
    verdicts = Engine(Config(), "gpu-17", snapshots=True).step(Frame(time=0.0, clock=0.0, samples=samples))
    assert [verdict.summary for verdict in verdicts] == said
