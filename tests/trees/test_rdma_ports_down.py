"""`rdma-link` on ports that go down for other reasons than a cable. The trees and samples are simulated."""

import pytest

from stallwatch.samples import Rdma, RdmaPort
from support.command import only, unchecked
from support.samples import Player
from support.trees import check

ACTIVE, DOWN = "4: ACTIVE", "1: DOWN"


def function(number, *, then=ACTIVE, parent=None, used=True, **files):
    """A PCI function with an RDMA port, which is active in the first snapshot and `then` in the second."""
    folder, name = f"devices/pci0000:00/0000:18:00.{number}", f"mlx5_{number}"

    def snapshot(step):
        state = then if step else ACTIVE
        port = {
            "state": state,
            "rate": "400 Gb/sec (4X NDR)" if state == ACTIVE else "40 Gb/sec (4X QDR)",
            "link_layer": "Ethernet",
            "counters/port_xmit_data": used * 10**10,
            "counters/link_downed": 0,
        }
        return {
            f"sys/class/infiniband/{name}": f"-> ../../{folder}/infiniband/{name}",
            f"sys/{folder}/infiniband/{name}/device": f"-> ../../../0000:18:00.{number}",
            f"sys/{folder}/physfn": None if parent is None else f"-> ../0000:18:00.{parent}",
            **{f"sys/{folder}/infiniband/{name}/ports/1/{file}": value for file, value in port.items()},
            **{f"sys/{folder}/{file}": value for file, value in files.items()},
        }

    return snapshot


@pytest.mark.parametrize("released", [1, 3])
def test_virtual_functions_that_go_down_with_their_pods_are_quiet(tmp_path, released):
    virtual = [function(1 + number, then=DOWN, parent=0) for number in range(released)]
    result = check(tmp_path, function(0, used=False), *virtual)
    assert result["status"] == 0 and "rdma-link" in result["ruled_out"]


@pytest.mark.parametrize("count", [1, 3])
def test_a_parent_that_is_down_drains_however_many_functions_share_its_cable(tmp_path, count):
    virtual = [function(1 + number, then=DOWN, parent=0) for number in range(count)]
    result = check(tmp_path, function(0, then=DOWN, used=False), *virtual)
    assert result["status"] == 4
    assert [(one["owner"], one["drain"]) for one in result["verdicts"]] == [("node", True)] * count


def test_three_parents_that_go_down_together_point_to_the_switch(tmp_path):
    parents = [function(number, then=DOWN, used=False) for number in range(3)]
    result = check(tmp_path, *parents, *(function(3 + number, then=DOWN, parent=number) for number in range(3)))
    assert result["status"] == 3 and {one["owner"] for one in result["verdicts"]} == {"shared"}


def test_a_guests_port_has_no_parent_and_drains(tmp_path):
    assert only(check(tmp_path, function(1, then=DOWN)), "rdma-link")["drain"]


@pytest.mark.parametrize(("operstate", "status"), [("up", 0), ("down", 4)])
def test_a_parent_in_a_bond_is_judged_by_its_interface(tmp_path, operstate, status):
    member = {"sys/devices/pci0000:00/0000:18:00.0/net/eth0/operstate": operstate}
    assert check(tmp_path, member, function(1, then=DOWN, parent=0))["status"] == status


def test_a_parent_that_cannot_be_seen_leaves_the_case_unchecked(tmp_path):
    result = check(tmp_path, function(1, then=DOWN, parent=0))
    assert result["status"] == 0 and "cannot be seen" in unchecked(result)["rdma-link"]["reason"]


@pytest.mark.parametrize(("flags", "drain", "remedy"), [("0x1002", False, "set eth0 up"), ("0x1003", True, "cable")])
def test_an_interface_that_was_set_down_is_no_bad_cable(tmp_path, flags, drain, remedy):
    port = function(0, then=DOWN, **{"net/eth0/mtu": 9000})
    verdict = only(check(tmp_path, port, {"sys/class/net/eth0/flags": flags}), "rdma-link")
    assert (verdict["kind"], verdict["drain"]) == ("risk", drain) and remedy in verdict["remedy"]


def test_a_port_that_waits_for_the_subnet_manager_is_the_fabrics_fault(tmp_path):
    verdict = only(check(tmp_path, function(0, then="2: INIT")), "rdma-link")
    assert (verdict["owner"], verdict["drain"]) == ("shared", False) and "sminfo" in verdict["remedy"]


def test_pods_that_come_and_go_are_no_flapping_link():
    def virtual(**state):
        return Rdma(ports=(RdmaPort(name="mlx5_1:1", used=True, link_events={}, parent="0000:18:00.0", **state),))

    player = Player()
    for _ in range(3):
        player.play(5, virtual(active=True)).play(15, virtual(active=False, down_because="released"))
    assert player.events == []
    assert player.play(12, virtual(active=False)).outcome("rdma-link").drain
