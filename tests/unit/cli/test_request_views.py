"""How `check`, `report` and a job's owner see a server, on simulated requests."""

import re
import sqlite3

import pytest
from msgspec.structs import replace

from stallwatch.analyzers.answer.tenant_view import for_owner
from stallwatch.cli.commands.slurm import summary_text
from stallwatch.cli.render import answer_text
from stallwatch.cli.reports import html, markdown
from stallwatch.cli.reports.incident import Incident
from stallwatch.cli.step_text import what_rows
from stallwatch.daemon.history.excerpt import read_excerpt
from stallwatch.schema.requests import StartSignal
from stallwatch.util.times import Range
from support.history import CALM, Recorder
from support.request_signals import JOB, OWN_METRICS, requests, serving, slowed

SAID = "vllm's p99 latency is 1.9 s, up from 1.2 s, at the same load. More replicas on this node will not help"
FIGURES = f"{JOB}: p50 1.1 s (before, 450 ms), p99 1.9 s (before, 1.2 s), 41 requests a second (before, 40 a second)."


def flat(text):
    return " ".join(text.split())


def test_check_gives_the_load_the_latency_the_own_figures_and_the_start():
    start = StartSignal(seconds=42, read_bytes=2 << 30, read_from="md0", read_s=40, bytes_per_s=51 << 20, waited_s=31)
    text = flat(answer_text(serving(requests(), OWN_METRICS, seconds=20, start=replace(start, unwatched_s=5))))
    assert "Requests 200 requests in 5.0 s, 40 a second, 4 in flight - latency: p50 100 ms, p99 300 ms" in text
    assert "- baseline: p50 100 ms, p99 300 ms, at 40 a second" in text and "Steps" not in text
    assert "vLLM's own metrics: 6 running, 2 waiting, KV cache 40% full, 10 preempted, 12 ms in the queue" in text
    assert "started in 42 s; read 2 GiB from md0 in 40 s, at 51 MiB/s; waited at least 31 s for storage" in text


@pytest.mark.parametrize(
    ("sample", "line"),
    [
        (requests(0), "idle, with no request in 5.0 s"),
        (requests(0, in_flight=3, silent_s=12), "no request ended in 5.0 s, 3 in flight, no reply for 12 s"),
        (requests(0, started=8, in_flight=40), "no request ended in 5.0 s, while 8 a second arrived, 40 in flight"),
        (requests(0, reason="it speaks HTTP/2"), "requests unknown: it speaks HTTP/2"),
    ],
)
def test_idle_silent_and_unknown_are_told_apart(sample, line):
    assert f"Requests {line} Jobs" in flat(answer_text(serving(sample)))


def test_an_idle_servers_waits_are_said_to_be_idle_time():
    assert "over 5.0 s, idle for 90% of it:" in answer_text(serving(requests(1)))


def test_a_verdict_says_since_when_and_speaks_of_replicas_once():
    rows = dict(what_rows(slowed(summary=SAID)))
    assert (
        re.search(r"is 1.9 s, up from 1.2 s since \d\d:\d\d, at the same", rows["what"]) and rows["server"] == FIGURES
    )
    closed = slowed(summary=SAID, until=slowed().since)
    assert re.search(r"was 1.9 s, up from 1.2 s at \d\d:\d\d,", dict(what_rows(closed))["what"])


def test_the_owner_sees_the_latency_of_a_stall_whose_sentences_are_withheld():
    answer = replace(serving(), verdicts=(slowed(case="cpu-contention", summary=f"{SAID}, as backup runs"),))
    text = flat(summary_text(for_owner(answer, JOB), "8812"))
    assert f"{FIGURES} More replicas on this node will not help." in text and "backup" not in text
    assert "Requests 200 requests in 5.0 s" in text


def test_a_report_draws_the_latency_from_digests_alone(tmp_path):
    with Recorder(path := tmp_path / "a.rec") as recorder:
        recorder.play(60, CALM, requests()).play(30, CALM, requests(seconds=0.2))
    sqlite3.connect(path).executescript("DELETE FROM details; UPDATE segments SET detail_bytes = 0").close()
    incident = Incident(read_excerpt(path, Range(), ()))
    text = markdown.incident_page(incident)
    assert re.search(r"\| p99 latency \| `·*([▃▄▅])\1{15,}([▇█])\2{7,}` \| 300 ms to 60\d ms \|", text), text
    assert re.search(r"\| baseline of the p99 \| \S+ \| 300 ms to", text) and "3600 requests in 90 s" in text
    assert 'class="line median" d="M' in html.incident_page(incident)
