"""A real daemon's metrics, read by a real Prometheus, with every query of the dashboard."""

import json
import re
import socket
import subprocess
import threading
from contextlib import ExitStack

import yaml

from stallwatch.daemon.metrics.endpoint import Endpoint
from support.cluster import ranks, samples, with_others
from support.command import answer, assert_one_line, stallwatch, wait_for
from support.marks import needs, needs_ebpf
from support.metrics import Metered
from support.request_signals import requests
from support.services import DEPLOY, Prometheus, fetch, scrape
from support.stepping_node import SteppingJob

pytestmark = [needs_ebpf, needs("prometheus")]


def simulated_node(stage):
    """For the GPUs, ports and servers that this machine lacks. It takes a tick for each scrape."""
    endpoint, node, lock = Endpoint("127.0.0.1", 0), Metered(), threading.Lock()
    jobs, *others = with_others(samples(), ranks(waits=0.1, quota=0.4))
    others.append(requests(id="pid:999"))
    training = SteppingJob(jobs).play(node, 20, *others)

    def page():
        training.play(node, 1, *others)
        return node.page().encode()

    def tick():
        with lock:
            endpoint.answer(page)

    endpoint.start(tick)
    stage.callback(endpoint.stop)
    return f"127.0.0.1:{endpoint.server_address[1]}"


def test_a_staged_fault_reaches_prometheus_and_every_query_of_the_dashboard_answers(stage):
    cgroup = stage.cgroup()
    job = stage.workload("busy", cgroup=cgroup)
    config = stage.config("interval_s = 0.25\n[probes.profile]\nenabled = false")
    daemon = stage.daemon("--pid", job.pid, "--metrics", "127.0.0.1:0", "--config", config)
    address = re.search(r"http://(\S+)/metrics", daemon.log.read_text())[1]
    prometheus = Prometheus(stage, address, simulated_node(stage))
    lost = 'stallwatch_lost_seconds_total{case="cpu-quota",silenced="%s"}'
    wait_for(lambda: scrape(address).get(lost % "false") == 0)
    cgroup.limit_cpu(0.4)

    here = f'instance="{address}"'
    wait_for(
        lambda: prometheus.query(f'stallwatch_verdicts_open{{{here},case="cpu-quota",kind="stall",silenced="false"}}')
    )
    (verdict,) = [one for one in answer("check", "--socket", stage.socket)["verdicts"] if one["case"] == "cpu-quota"]
    assert scrape(address)[lost % "false"] >= verdict["lost"]["seconds"] - 0.05 > 0
    rule = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"][0]["expr"]

    def alerts():
        return [one for one in prometheus.query(rule.replace("[5m]", "[10s]")) if one["metric"]["instance"] == address]

    wait_for(alerts)
    assert (
        stallwatch("silence", "cpu-quota", "--reason", "known", "--for", "1h", "--socket", stage.socket).returncode == 0
    )
    wait_for(lambda: not alerts() and scrape(address).get(lost % "true"))

    panels = json.loads((DEPLOY / "grafana/stallwatch.json").read_text())["panels"]
    for query in (target["expr"] for panel in panels for target in panel["targets"]):
        query = query.replace("$node", ".*").replace("$__rate_interval", "1m").replace("$__range", "1h")
        wait_for(
            lambda query=query: [one for one in prometheus.query(query) if one["value"][1] != "NaN"],
            lambda query=query: query,
        )

    page = fetch(f"http://{address}/metrics")
    assert subprocess.run(["promtool", "check", "metrics"], input=page, text=True).returncode == 0
    with ExitStack() as silent:
        for _ in range(40):
            silent.enter_context(socket.create_connection(("127.0.0.1", address.partition(":")[2])))
        assert scrape(address)['stallwatch_probe_state{probe="profile",state="off"}'] == 1
    second = stallwatch(
        "daemon", "--socket", f"{stage.socket}2", "--state-dir", stage.folder / "2", "--metrics", address
    )
    assert_one_line(second, 1, "cannot serve metrics", "in use")
