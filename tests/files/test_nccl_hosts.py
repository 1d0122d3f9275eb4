"""NCCL logs of many hosts, of which one is at fault, and the distance from GPU to NIC. All are simulated."""

import pytest

from support.files import analyzed, channels, ends, nccl, of_texts, raised
from support.trees import write

IB = "NET/IB : Using [0]mlx5_0:1/IB [RO]; OOB eth0:10.0.0.1<0>"
CAPABLE = "NET/IB : GPU Direct RDMA Enabled for HCA 0 'mlx5_0'"
INCAPABLE = CAPABLE.replace("Enabled", "Disabled")
TOO_FAR = "GPU Direct RDMA Disabled for GPU 0 / HCA 1 (distance 7 > 4)"
HEALTHY = (IB, "Using network IB", CAPABLE, TOO_FAR, *channels("IB/0/GDRDMA", 8))


def job(nodes, odd, usual=HEALTHY):
    """Returns each host's log. The odd one is in the middle."""
    names = [f"gpu{number:03}" for number in range(nodes)]
    return {name: nccl(*(odd if name == "gpu001" else usual), nodes=nodes, host=name) for name in names}


@pytest.mark.parametrize("nodes", [3, 26, 1000])
@pytest.mark.parametrize(
    ("case", "kind", "odd"),
    [
        ("host-memory-bounce", "risk", channels("IB/0", 8)),
        ("host-memory-bounce", "risk", [*channels("IB/0/GDRDMA", 14), *channels("IB/1", 2)]),
        ("host-memory-bounce", "risk", [INCAPABLE]),
        ("host-memory-bounce", "risk", ["NCCL_NET_GDR_LEVEL set by environment to LOC", *channels("IB/0")]),
        ("nccl-socket-fallback", "risk", ["NET/IB : No device found.", "Using network Socket"]),
        ("nccl-topology-missing", "risk", ["Could not open XML topology file /opt/topo.xml : No such file"]),
        ("nccl-queue-pairs", "note", [IB.replace("mlx5_0", "mlx5_bond_0")]),
    ],
)
def test_one_odd_host_is_named_at_any_size_of_job(tmp_path, nodes, case, kind, odd):
    (verdict,) = of_texts(tmp_path, "".join(job(nodes, odd).values())).verdicts
    assert (verdict.case, verdict.kind, verdict.hosts) == (case, kind, ("gpu001",))
    assert f"on gpu001, of {nodes} hosts" in verdict.summary


def test_a_folder_with_a_log_for_each_host(tmp_path):
    (verdict,) = analyzed(write(tmp_path, job(30, HEALTHY, usual=channels("IB/0")))).verdicts
    assert len(verdict.hosts) == 29 and "gpu001" not in verdict.hosts


def test_hosts_with_different_causes_get_a_verdict_each(tmp_path):
    log = nccl(INCAPABLE, *channels("IB/0"), host="gpu1") + nccl(TOO_FAR, *channels("IB/0"), host="gpu2")
    assert [(v.kind, v.hosts) for v in of_texts(tmp_path, log).verdicts] == [("risk", ("gpu1",)), ("note", ("gpu2",))]


def test_torn_lines_invent_neither_a_host_nor_a_fault(tmp_path):
    torn = nccl(INCAPABLE, nodes=0, host="loss-2.5gpu002") + nccl(*channels("IB/0", 1), nodes=0, host="gpu003")
    result = of_texts(tmp_path, "".join(job(30, HEALTHY).values()) + torn)
    assert not result.verdicts and ends(result)["host-memory-bounce"] == "ruled out"


def test_one_bounced_channel_on_every_host_adds_up(tmp_path):
    lines = [*channels("IB/0/GDRDMA", 7), *channels("IB/1", 1)]
    assert raised(of_texts(tmp_path, "".join(job(4, lines, usual=lines).values()))) == {"host-memory-bounce"}


@pytest.mark.parametrize(
    "line",
    [
        TOO_FAR,
        "GPU Direct RDMA Disabled for GPU/0-100000 (rank 0) - NET/0-1 (distance 8 > 5)",
        "GPU Direct RDMA Disabled for GPU/0-100000 (rank 0) - NET/0-1 ( using PXN via GPU/0-9b000, distance 8 > 5)",
    ],
    ids=["2.28", "2.29", "2.29 with PXN"],
)
def test_a_logged_distance_is_a_note(tmp_path, line):
    (verdict,) = of_texts(tmp_path, nccl(CAPABLE, line, *channels("IB/0"))).verdicts
    assert (verdict.kind, verdict.culprit) == ("note", "GPU and NIC are too far apart")
    assert line in [evidence.value for evidence in verdict.evidence]


def test_with_capable_nics_and_no_logged_distance_that_is_the_likely_cause(tmp_path):
    (verdict,) = of_texts(tmp_path, nccl("NCCL version 2.30.3+cuda13.0", CAPABLE, *channels("IB/0"))).verdicts
    assert verdict.kind == "note" and "likely too far apart" in verdict.summary
    assert "topo -m" in verdict.remedy and "peermem" not in verdict.remedy


def test_a_host_with_some_direct_channels_is_not_told_to_load_peermem(tmp_path):
    (verdict,) = of_texts(tmp_path, nccl(*channels("IB/0/GDRDMA"), *channels("IB/1"))).verdicts
    assert verdict.kind == "risk" and "peermem" not in verdict.remedy


@pytest.mark.parametrize("usual", [["Using network IB"], channels("IB/0/GDRDMA")], ids=["network", "channels"])
def test_a_host_on_tcp_among_hosts_that_use_rdma_and_list_no_ports(tmp_path, usual):
    odd = ["Using network Socket", *channels("Socket/0")]
    result = of_texts(tmp_path, "".join(job(64, odd, usual).values()))
    assert [(v.case, v.kind, v.hosts) for v in result.verdicts] == [("nccl-socket-fallback", "risk", ("gpu001",))]
    assert ends(result)["host-memory-bounce"] == "unchecked"


def test_a_host_whose_lines_are_missing_leaves_the_cases_to_the_others(tmp_path):
    found = ends(of_texts(tmp_path, "".join(job(4, ["NCCL version 2.27.3"]).values())))
    assert (found["nccl-socket-fallback"], found["host-memory-bounce"]) == ("ruled out", "ruled out")


def of_one_name(nodes, routes_of_rank):
    lines = (
        f"Channel 00/0 : {rank + 8}[0] -> {rank}[0] [receive] via NET/{route}"
        for rank in range(8 * nodes)
        for route in routes_of_rank(rank)
    )
    return nccl(*lines, nodes=nodes, host="trainer")


@pytest.mark.parametrize("nodes", [26, 500])
@pytest.mark.parametrize("odd", [["IB/0"], ["IB/0/GDRDMA"] * 4 + ["IB/1"] * 4], ids=["no module", "one NIC"])
def test_containers_with_one_host_name_do_not_hide_a_machine(tmp_path, nodes, odd):
    log = of_one_name(nodes, lambda rank: odd if rank < 8 else ["IB/0/GDRDMA"] * len(odd))
    (verdict,) = of_texts(tmp_path, log).verdicts
    assert (verdict.case, verdict.kind, "peermem" in verdict.remedy) == ("host-memory-bounce", "risk", len(odd) == 1)


def test_a_few_torn_lines_under_one_host_name_raise_nothing(tmp_path):
    log = of_one_name(26, lambda rank: ["IB/0/GDRDMA"] * 4 + ["IB/0"] * (rank < 3))
    assert ends(of_texts(tmp_path, log))["host-memory-bounce"] == "ruled out"
