"""The parts of the requests probe that need no kernel."""

import pytest

from stallwatch.probes.bpf.maps import Endpoint, PortSums
from stallwatch.probes.requests.listeners import Listener, is_bystander
from stallwatch.probes.requests.tally import JobTally
from stallwatch.probes.requests.tracer import PortReading

HTTP, GRPC = Endpoint(1, 0, 8000), Endpoint(1, 0, 8001)
SECOND_NS = 10**9


def play(*ticks, is_ray_worker=False, shared_ports=()):
    """Returns the job's requests after each tick, which gives the sums of its two endpoints."""
    tally, described = JobTally("job"), []
    tally.shared_ports = set(shared_ports)
    for second, (http, grpc) in enumerate([({}, {}), *ticks]):
        tally.update([Listener(HTTP, 7, False), Listener(GRPC, 8, is_ray_worker)], second)
        readings = {HTTP: PortReading(PortSums(**http)), GRPC: PortReading(PortSums(**grpc))}
        described.append(tally.describe(readings, second * SECOND_NS, 1.0))
    return described[1:]


def test_requests_in_flight_count_in_each_tick_that_they_last():
    began = {"started": 2, "in_flight": 2, "owed": 2, "changed_ns": SECOND_NS // 2, "silent_since_ns": SECOND_NS // 2}
    figures = [(one.started, one.busy_s, one.flight_s, one.silent_s) for one in play((began, {}), (began, {}))]
    assert figures == [(2, 0.5, 1.0, 0.5), (0, 1.0, 2.0, 1.5)]


def test_the_figures_are_unknown_only_while_much_of_the_traffic_cannot_be_timed():
    ticks = [({"started": 100}, {"http2": calls}) for calls in (1, 50, 50)] + [({"started": 900}, {"http2": 50})]
    assert [bool(one.reason) for one in play(*ticks)] == [False, True, True, False]


def test_rays_own_calls_neither_make_a_server_nor_spoil_one():
    first, second = play(({}, {"http2": 50}), ({"started": 1}, {"http2": 99}), is_ray_worker=True)
    assert first is None and (second.started, second.ports, second.reason) == (1, (8000,), None)


def test_a_port_that_two_jobs_share_gives_no_figure():
    (requests,) = play(({"started": 5}, {}), shared_ports=[8000])
    assert not requests.started and "same port" in requests.reason


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("/venv/bin/python3 /venv/bin/tensorboard", True),
        ("python tensorboard.main", True),
        ("/venv/lib/python3.11/site-packages/tensorboard_data_server/bin/server", True),
        ("python3 /usr/bin/jupyter-lab", True),
        ("python ipykernel_launcher", True),
        ("python /venv/lib/python3.11/site-packages/ray/dashboard/agent.py", True),
        ("/venv/lib/python3.11/site-packages/ray/core/src/ray/raylet/raylet", True),
        ("ray::ProxyActor", False),
        ("/home/jupyter/bin/python /home/jupyter/serve.py", False),
        ("python /venv/bin/vllm", False),
        ("llama-server notebook", False),
    ],
)
def test_dashboards_and_notebooks_are_told_from_servers(command, expected):
    assert is_bystander(command.split()) == expected
