"""`rdma-congestion` on simulated trees: a 400 Gb/s port, ten seconds apart."""

import pytest

from support.command import only, unchecked
from support.trees import check

PORT = "sys/class/infiniband/mlx5_0/ports/1"
QUIET = ("packet_seq_err", "rp_cnp_handled", "out_of_buffer")


def port(gbps, start=10**9, **rises):
    words = gbps * 10**9 * 10 // 32

    def files(step):
        counters = {"port_xmit_data": words, "port_xmit_packets": words // 1024, "port_xmit_wait": 0}
        return {
            f"{PORT}/state": "4: ACTIVE",
            f"{PORT}/rate": "400 Gb/sec (4X NDR)",
            **{f"{PORT}/counters/{name}": start + step * rises.get(name, rise) for name, rise in counters.items()},
            **{f"{PORT}/hw_counters/{name}": start + step * rises.get(name, 0) for name in QUIET},
        }

    return files


def hw_only(**rises):
    return lambda step: {f"{PORT}/hw_counters/{name}": 50 + step * rise for name, rise in rises.items()}


@pytest.mark.parametrize(
    ("part", "phrase", "owner"),
    [
        (port(100, packet_seq_err=50_000), "loses packets", "shared"),
        (port(390, packet_seq_err=50_000), "loses packets", "shared"),
        (port(100, rp_cnp_handled=2_000_000), "congestion notifications", "shared"),
        (port(100, port_xmit_wait=10**9), "waits for credits", "shared"),
        (port(0, port_xmit_wait=2 * 10**9), "waits for credits", "shared"),
        (port(100, out_of_buffer=10**6), "no receive buffers", "job"),
        (hw_only(sent_pkts=25_000, rcvd_pkts=900, rcvd_seq_err=457), "loses packets", "shared"),
        (hw_only(tx_bytes=10**10, retrans_pkts=90_000), "loses packets", "shared"),
    ],
)
def test_raised(tmp_path, part, phrase, owner):
    result = check(tmp_path, part)
    verdict = only(result, "rdma-congestion")
    assert (result["status"], verdict["subject"], verdict["owner"], verdict["lost"]) == (3, "mlx5_0:1", owner, None)
    assert phrase in verdict["summary"]


@pytest.mark.parametrize(
    "part",
    [
        pytest.param(port(100), id="old totals"),
        pytest.param(port(100, packet_seq_err=20, rp_cnp_handled=5000, port_xmit_wait=10**5), id="a few"),
        pytest.param(port(390, rp_cnp_handled=2_000_000, port_xmit_wait=10**9), id="line rate"),
        pytest.param(port(100, packet_seq_err=-(10**9) + 7), id="reset"),
        pytest.param(port(100, port_xmit_wait=2**32 - 1 - 10**9), id="saturated"),
        pytest.param(hw_only(sent_pkts=10**5, rcvd_seq_err=0, completer_retry_err=41, duplicate_request=318), id="rxe"),
    ],
)
def test_look_alikes_are_ruled_out(tmp_path, part):
    assert "rdma-congestion" in check(tmp_path, part)["ruled_out"]


def test_an_idle_port_or_one_snapshot_is_unchecked(tmp_path):
    assert unchecked(check(tmp_path / "a", port(0)))["rdma-congestion"]["reason"] == "no RDMA traffic"
    assert "one snapshot" in unchecked(check(tmp_path / "b", port(100), snapshots=1))["rdma-congestion"]["reason"]


def test_it_needs_no_clock_between_the_snapshots(tmp_path):
    assert check(tmp_path, port(100, packet_seq_err=50_000), {"proc/uptime": None})["status"] == 3


def test_a_shared_fault_never_drains_the_node(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text('[tracker]\ndrain_cases = ["rdma-congestion"]')
    assert check(tmp_path, port(100, packet_seq_err=50_000), arguments=["--config", config])["status"] == 3
