"""Servers in `diff` and `fleet`, on simulated requests."""

import random
from collections import Counter
from functools import cache

import pytest
from msgspec.structs import replace

from stallwatch.analyzers.answer.requests import RequestSum
from stallwatch.analyzers.cluster.fleet import survey
from stallwatch.analyzers.cluster.node_answers import NodeAnswers
from stallwatch.analyzers.history.comparison import ComparedSide, compare
from stallwatch.cli.reports import html, markdown
from stallwatch.cli.reports.changes import sections
from stallwatch.cli.reports.fleet import fleet_text
from stallwatch.samples.requests import JobRequests
from stallwatch.util.step_times import bucket_of
from support.request_signals import BY_THE_HOST, serving, slowed
from support.step_signals import with_jobs

healthy = cache(serving)
OVERLOADED = slowed(replace(BY_THE_HOST, cause="load"), case="request-latency")


def replica(count=400, seconds=0.1, reply_bytes=500, seed=0, spread=0.3, verdicts=(), arrived=None, **fields):
    """An answer on ten seconds of a server whose requests' times scatter."""
    chance, total = random.Random(seed), RequestSum()
    times = Counter(bucket_of(seconds * chance.lognormvariate(0, spread)) for _ in range(count))
    sums = {"started": arrived or count, "total_s": count * seconds, "reply_bytes": count * reply_bytes}
    total.add(JobRequests(id="", count=count, times=dict(times), **sums), 10.0)
    (job,) = healthy().signals.jobs
    return replace(with_jobs(healthy(), replace(job, requests=total.signal(), **fields)), verdicts=verdicts)


def difference(a, b):
    return compare(ComparedSide("a", a), ComparedSide("b", b))


@pytest.mark.parametrize(
    ("other", "load"),
    [
        ({}, "at the same load"),
        ({"count": 800}, "at 80 requests a second against 40 a second"),
        ({"arrived": 800}, "at 80 requests a second against 40 a second"),
        ({"reply_bytes": 1500}, "at the same load, with longer replies"),
    ],
)
def test_a_diff_opens_with_the_latency_and_the_load(other, load):
    summary = difference(replica(spread=0), replica(seconds=0.3, spread=0, **other)).summary
    assert summary.startswith(f"The p99 latency is 300 ms in B, up from 100 ms in A, {load}. ")


def test_a_diff_shows_what_differs_by_chance_and_calls_it_no_change():
    for seed in range(1, 20):
        found = difference(replica(30, spread=1), replica(36, spread=1, seed=seed))
        assert found.changes == () and sections(found)["Requests"][0].startswith("median latency: ")
    assert "requests" in difference(replica(), replica(0)).not_compared


def test_a_diff_of_several_servers_is_of_the_one_that_changed():
    (busy,), (before,), (after,) = (one.signals.jobs for one in (replica(900), replica(), replica(seconds=0.3)))
    a, b = (with_jobs(healthy(), busy, replace(one, id="pid:2")) for one in (before, after))
    found = difference(a, replace(b, verdicts=(OVERLOADED,)))
    assert (found.a.job, found.b.job, found.host_changed) == ("pid:2", "pid:2", False)


def fleet(*others, wanted=None):
    answers = (*(replica(seed=seed) for seed in range(1, 4)), *others)
    return survey(NodeAnswers({f"gpu{number}": answer for number, answer in enumerate(answers)}), wanted)


def slow_nodes(found):
    return [one.node for service in found.services for one in service.replicas if one.slow]


def test_the_slow_replica_is_named_with_its_cause():
    found = fleet(replica(300, 0.25, spread=0, verdicts=(slowed(),)))
    line = r"gpu3, slurm:8812: p50 251 ms, against"
    assert slow_nodes(found) == ["gpu3"] and "The cause is cpu-quota." in " ".join(fleet_text(found).split())
    assert all(line in page for page in (fleet_text(found), markdown.fleet_page(found), html.fleet_page(found, [])))
    assert fleet(replica(seconds=0.25)).summary == "4 nodes: 3 healthy, 1 standing out"


@pytest.mark.parametrize(
    "other",
    [
        {"count": 600},
        {"arrived": 600},
        {"reply_bytes": 1200},
        {"count": 10},
        {"name": "tritonserver"},
        {"pod": "big-model-0"},
        {"verdicts": (OVERLOADED,)},
    ],
)
def test_a_replica_with_more_work_too_few_requests_or_another_program_is_not_slow(other):
    assert slow_nodes(fleet(replica(seconds=0.25, **other))) == []


def test_replicas_that_differ_by_chance_are_not_slow():
    for first in range(0, 120, 4):
        answers = {f"gpu{seed}": replica(25, spread=1, seed=seed) for seed in range(first, first + 4)}
        assert slow_nodes(survey(NodeAnswers(answers))) == []


def test_the_nodes_of_a_server_have_a_table_and_no_straggler():
    found = fleet(wanted="vllm")
    assert (found.job.straggler, found.exit_status()) == (None, 0)
    text = " ".join(fleet_text(found).split())
    assert "none is slow for its load" in text and "requests/s" in text
