"""What is made of each server's metrics, on simulated pages."""

import pytest
from msgspec import to_builtins

from stallwatch.probes.files.servers.pages import parse_page, reading_between
from support.server_pages import llama, sglang, tgi, triton, vllm

GAUGES = {"running": 4, "waiting": 3}
TIMES = {"latency_s": 2.0, "queue_s": 0.25, "first_token_s": 0.5, "between_tokens_s": 0.02}
VLLM = GAUGES | TIMES | {"server": "vLLM", "kv_cache_share": 0.5, "finished": 10, "generated_tokens": 1000}


def figures(before, after):
    found = to_builtins(reading_between("", before and parse_page(before), parse_page(after), 1.0))
    return {name: value for name, value in found.items() if name not in ("source", "span_s")}


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        (vllm, VLLM | {"preemptions": 0, "progress": 250}),
        (lambda count: vllm(count, old=True), VLLM | {"preemptions": 0, "progress": 1000}),
        (sglang, VLLM | {"server": "SGLang", "preemptions": 2, "progress": 1000}),
        (
            lambda count: sglang(count).replace("sglang:", "sglang_"),
            VLLM | {"server": "SGLang", "preemptions": 2, "progress": 1000},
        ),
        (
            triton,
            {"server": "Triton", "waiting": 6, "finished": 20, "progress": 10}
            | {"latency_s": 2.0, "queue_s": 0.25, "first_token_s": 0.5},
        ),
        (
            tgi,
            {"server": "TGI", **GAUGES, "finished": 10, "generated_tokens": 1000, "progress": 200}
            | {"latency_s": 2.0, "queue_s": 0.25, "between_tokens_s": 0.02},
        ),
        (llama, {"server": "llama.cpp", **GAUGES, "generated_tokens": 1000, "progress": 250, "between_tokens_s": 0.02}),
    ],
)
def test_each_server(page, expected):
    assert figures(page(10), page(20)) == expected


def test_a_mean_is_of_the_interval_and_not_of_the_servers_life():
    assert figures(vllm(10, latency=1.0), vllm(20, latency=2.0))["latency_s"] == 3.0
    assert "latency_s" not in figures(vllm(10), vllm(10))


def test_engines_are_summed_but_the_fullest_cache_counts():
    after = vllm(20, engines=2).replace('chat {v2}"} 0.5', 'chat {v2}"} 0.98', 1)
    found = figures(vllm(10, engines=2), after)
    assert (found["running"], found["finished"], found["latency_s"], found["kv_cache_share"]) == (8, 20, 2.0, 0.98)


@pytest.mark.parametrize("before", [None, vllm(30), vllm(10, started=1.6e9), tgi(10)])
def test_a_first_page_or_a_restart_gives_only_gauges(before):
    assert figures(before, vllm(20)) == {"server": "vLLM", **GAUGES, "kv_cache_share": 0.5}


def test_totals_that_are_printed_too_coarsely_give_no_mean():
    assert "between_tokens_s" not in figures(llama(400_000), llama(400_001))


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-1", "1e300"])
def test_a_value_that_cannot_be_is_unknown(value):
    assert "waiting" not in figures(None, vllm(10, waiting=value))


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("<html>hello</html>", "no metric of vLLM"),
        ('vllm:num_requests_running{model="secret 1\n', "not in Prometheus's text format$"),
        ("tgi_queue_size many\n", "not in Prometheus's text format$"),
        ('tgi_queue_size{a="' + "x" * 2000 + '"} 1\n', "a line of over"),
        ("tgi_queue_size 1\n" * 5000, "too many series"),
    ],
    ids=range(5),
)
def test_a_page_of_no_use(text, why):
    with pytest.raises(ValueError, match=why):
        parse_page(text)
