"""The requests of an answer, on simulated samples."""

import pytest

from stallwatch.analyzers.answer.builder import AnswerBuilder
from stallwatch.analyzers.answer.requests import RequestSum, with_coarse_times
from stallwatch.daemon.history.excerpt import read_excerpt
from stallwatch.samples import JobSteps, Missing, Steps
from stallwatch.samples.requests import ServerMetrics, ServerReading
from stallwatch.util.times import Range
from support.history import CALM, Recorder
from support.request_signals import JOB, OWN_METRICS, requests, serving
from support.samples import Player


def only_job(answer):
    (job,) = answer.signals.jobs
    return job


def test_an_answer_sums_the_requests_of_its_period():
    seen = only_job(serving(seconds=8)).requests
    assert (seen.count, seen.per_s, seen.span_s, seen.in_flight, seen.ports) == (200, 40, 5, 4, (8000,))
    times = seen.p50_s, seen.p99_s, seen.mean_s, seen.first_byte_p50_s, seen.first_byte_p99_s
    assert times == pytest.approx((0.1, 0.3, 0.11, 0.02, 0.06), rel=0.01)


def test_an_answer_on_the_latest_tick_has_enough_requests_for_a_percentile():
    engine = Player().play(15, CALM, requests()).engine
    assert only_job(AnswerBuilder().add(engine).answer(engine, {}, 0)).requests.count == 400


def test_an_idle_server_has_no_latency_and_no_word_on_steps():
    no_steps = Steps(jobs=(JobSteps(JOB, reason="it has made no training step"),))
    job = only_job(serving(requests(0), no_steps))
    assert (job.requests.count, job.requests.p50_s, job.steps_unknown, job.pause, job.lost_s) == (0, *[None] * 3, 0)


def test_requests_that_cannot_be_told_apart_are_unknown_and_not_zero():
    job = only_job(serving(requests(0, reason="it speaks HTTP/2")))
    assert (job.requests, job.requests_unknown) == (None, "it speaks HTTP/2")


def test_a_servers_own_metrics_show_without_the_probe():
    job = only_job(serving(OWN_METRICS, Missing(kind="Requests", reason="no BPF")))
    assert (job.requests_unknown, job.server.waiting, job.server.preemptions) == ("no BPF", 2, 5)


def test_metrics_of_an_unknown_job_stand_by_themselves():
    answer = serving(ServerMetrics(servers=(ServerReading(server="TGI", source="a.txt", waiting=3),)))
    assert [(one.source, one.waiting) for one in answer.signals.servers] == [("a.txt", 3)]
    assert not only_job(answer).is_server


def test_a_history_merges_the_requests_of_its_digests(tmp_path):
    with Recorder(tmp_path / "db") as recorder:
        recorder.play(70, CALM, requests(), OWN_METRICS).play(60, CALM, requests(10, 1.0), OWN_METRICS)
    job = only_job(read_excerpt(tmp_path / "db", Range(), ()).answer)
    assert (job.requests.count, job.requests.span_s, job.server.preemptions) == (3400, 130, 130)
    assert (job.requests.p50_s, job.requests.p99_s) == pytest.approx((0.1, 1.0), rel=0.01)
    assert job.requests.mean_s == pytest.approx((2800 * 0.11 + 600) / 3400, rel=0.01)


def test_a_digests_histogram_is_small_and_keeps_the_percentiles():
    job = only_job(serving(requests(875, times=dict.fromkeys(range(-533, 342), 1))))  # 5 ms to 30 s
    (total := RequestSum()).add_signal(with_coarse_times(job).requests)
    kept = total.signal()
    assert len(kept.times) < 130 and sum(kept.times.values()) == job.requests.count
    assert (kept.p50_s, kept.p99_s) == pytest.approx((job.requests.p50_s, job.requests.p99_s), rel=0.04)
