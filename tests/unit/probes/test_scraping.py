"""The `scrape` probe, against pages that the test serves on loopback."""

import itertools
import os
import socket
import threading
import time

import pytest
from click.testing import CliRunner

from stallwatch.cli.commands.service import install
from stallwatch.config import Config, ConfigError, read_config
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Absent, Context
from stallwatch.probes.servers import download, scraper
from stallwatch.probes.servers.metrics import ServerMetricsProbe
from stallwatch.samples import Job, Jobs
from stallwatch.samples.requests import JobRequests, Requests
from stallwatch.util.urls import parse_url
from support.command import STALLWATCH, wait_for
from support.marks import needs
from support.server_pages import page_server, reply, vllm

HEAD = b"HTTP/1.1 200 OK\r\n\r\n"


@pytest.fixture(autouse=True)
def no_rest(monkeypatch):
    monkeypatch.setattr(scraper, "MAX_CPU_SHARE", 1000.0)


def probe_of(*urls, samples=()):
    context = Context(Host(), Config(server_metrics=urls))
    for sample in samples:
        context.publish(sample)
    return ServerMetricsProbe(context)


def next_readings(probe):
    return wait_for(lambda: probe.read(1.0).servers, lambda: probe.limit, pause_s=0.002)


def problem(probe):
    return wait_for(lambda: probe.read(1.0) and probe.limit, pause_s=0.002)


def growing(number):
    return [reply(vllm(10 * number))]


def test_with_no_url_it_is_absent():
    with pytest.raises(Absent):
        probe_of()


def test_it_reads_rises_past_any_proxy_and_keeps_credentials_to_the_server(monkeypatch):
    with page_server(growing) as (port, requests), page_server(growing) as (proxy, proxied):
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy}")
        probe = probe_of(f"http://me:s%2Fcret@127.0.0.1:{port}/metrics?token=abc")
        (first,), (second,) = next_readings(probe), next_readings(probe)
    assert (first.waiting, first.finished, first.span_s) == (3, None, None)
    assert (second.finished, second.source) == (10, f"http://127.0.0.1:{port}/metrics")
    assert requests[0].startswith("GET /metrics?token=abc ") and "Authorization: Basic bWU6cy9jcmV0\r\n" in requests[0]
    assert not proxied


def test_a_page_may_come_in_chunks():
    page = vllm(10).encode()
    pieces = [b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", b"%x\r\n%s\r\n0\r\n\r\n" % (len(page), page)]
    with page_server(lambda _: pieces) as (port, requests):
        assert next_readings(probe_of(f"http://:key@127.0.0.1:{port}"))[0].running == 4
    assert requests[0].startswith("GET /metrics ") and "Authorization: Bearer key\r\n" in requests[0]


@pytest.mark.parametrize(
    ("pieces", "why"),
    [
        (lambda: itertools.chain([HEAD], itertools.repeat(b"x" * 65536)), "its page is over 4 MiB"),
        (lambda: [reply(vllm(10))[:-9]], "its page is cut short"),
        (lambda: [b"\x00\x00\x12\x04 me:secret\r\n"], "its reply is not HTTP/1"),
        (lambda: [reply("tgi_queue_size{\n")], "it is not in Prometheus's text format"),
        (lambda: [reply("", "501 Not Implemented")], "it answers with status 501"),
    ],
)
def test_a_bad_reply_costs_only_its_own_reading(pieces, why):
    with page_server(lambda _: pieces()) as (bad, _), page_server(growing) as (good, _):
        probe = probe_of(f"me:secret@127.0.0.1:{bad}", f"127.0.0.1:{good}")
        assert problem(probe).reason == f"http://127.0.0.1:{bad}/metrics: {why}"
        assert [one.source for one in next_readings(probe)] == [f"http://127.0.0.1:{good}/metrics"]


def test_a_redirect_is_not_followed():
    with page_server(growing) as (other, requests):
        moved = reply("", "302 Found", f"Location: http://127.0.0.1:{other}/metrics\r\n")
        with page_server(lambda _: [moved]) as (port, _):
            assert "redirects are not followed" in problem(probe_of(f"127.0.0.1:{port}")).enable
    assert not requests


def test_a_tick_does_not_wait_for_a_page_and_asks_for_no_second():
    released = threading.Event()
    with page_server(lambda number: released.wait() and growing(number)) as (port, requests):
        probe = probe_of(f"127.0.0.1:{port}")
        wait_for(lambda: requests, pause_s=0.002)
        assert [probe.read(1.0).servers for _ in range(3)] == [()] * 3 and len(requests) == 1
        released.set()
        assert next_readings(probe)


def test_a_reply_that_drips_for_ever_is_given_up(monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_S", 0.1)
    with page_server(lambda _: (time.sleep(0.01) or b"H" for _ in itertools.count())) as (port, _):
        assert "it has sent no whole page in 0.1 s" in problem(probe_of(f"127.0.0.1:{port}")).reason


def test_a_page_that_is_costly_to_search_is_given_up(monkeypatch):
    monkeypatch.setattr(scraper, "MAX_CPU_S", 0.01)
    with page_server(lambda _: [reply("\n" * (3 << 20))]) as (port, _):
        assert "takes over 0.01 s of CPU" in problem(probe_of(f"127.0.0.1:{port}")).reason


def test_a_refused_connection_is_tried_again():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        probe = probe_of(f"127.0.0.1:{closed.getsockname()[1]}")
        assert problem(probe).reason.endswith(": connection refused")
        closed.listen()
        threading.Thread(target=lambda: (one := closed.accept()[0]).recv(999) and one.sendall(*growing(1))).start()
        assert next_readings(probe)


@pytest.mark.parametrize(
    ("pids", "servers", "owner"),
    [((os.getpid(),), ("b", "c"), "a"), ((), ("b",), "b"), ((), ("b", "c"), None)],
    ids=["listens", "is the only server", "unknown"],
)
def test_a_reading_is_of_the_job_that(pids, servers, owner):
    jobs = Jobs(jobs=(Job(id="a", name="a", origin="named", pids=pids), Job(id="b", name="b", origin="named")))
    requests = Requests(jobs=tuple(JobRequests(id=name) for name in servers))
    with page_server(growing) as (port, _):
        assert [one.job for one in next_readings(probe_of(f"127.0.0.1:{port}", samples=(jobs, requests)))] == [owner]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("localhost:8000", "http://localhost:8000/metrics"),
        ("https://me:p@ss@[::1]/v1/metrics;id=1?key=2", "https://[::1]:443/v1/metrics"),
    ],
)
def test_the_shown_form_of_a_url(text, shown):
    assert parse_url(text).shown == shown


@pytest.mark.parametrize(
    "line",
    [
        "server_metrics = http://me:secret@host/metrics",
        'server_metrics = ["http://me:secret@host:port/"]',
        'server_metrics = ["http://me:12/secret@host/"]',
        'server_metrics = ["http://me:secret@host", 5]',
        'server_metrics = "file://me:secret@host"',
        'server_metrics = ["8000"]',
    ],
)
def test_a_wrong_url_is_not_quoted(tmp_path, line):
    (path := tmp_path / "config.toml").write_text(line)
    with pytest.raises(ConfigError) as error:
        read_config(path)
    assert "secret" not in str(error.value) and "server_metrics" in str(error.value)


@pytest.mark.parametrize(
    ("urls", "allowed"),
    [('"me:secret@10.0.0.7:8000", "[::1]:80", "localhost:1"', "10.0.0.7 ::1 localhost"), ('"vllm.lan:8000"', "any")],
)
@needs("systemd-sysusers")
def test_the_service_may_reach_only_the_servers_in_its_config(tmp_path, monkeypatch, urls, allowed):
    monkeypatch.setattr("sys.argv", [STALLWATCH])
    (config := tmp_path / "etc/stallwatch/config.toml").parent.mkdir(parents=True)
    config.write_text(f"server_metrics = [{urls}]")
    assert CliRunner().invoke(install, ["--root", str(tmp_path)]).exit_code == 0
    drop_in = (tmp_path / "etc/systemd/system/stallwatch.service.d/server-metrics.conf").read_text()
    assert drop_in.endswith(f"IPAddressAllow={allowed}\n") and "secret" not in drop_in
