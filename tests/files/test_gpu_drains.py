"""Which of a GPU's faults warrant a drain, on simulated output of `dmesg` and `nvidia-smi -q`."""

import pytest

from support.command import shared
from support.files import analyzed, dmesg, ends, of_texts, smi, xid

HOT = "    Clocks Event Reasons\n        SW Thermal Slowdown : Active\n"


def only(result, case="gpu-fault"):
    (verdict,) = [verdict for verdict in result.verdicts if verdict.case == case]
    return verdict


def changed_to(action):
    return dmesg(xid(154, f"GPU recovery action changed from 0x0 (None) to {action}"))


@pytest.mark.parametrize("text", [changed_to("0x3 (Drain P2P)"), smi(more="    GPU Recovery Action : Drain P2P")])
def test_drain_p2p_asks_for_an_end_to_peer_traffic_and_no_reset(tmp_path, text):
    verdict = only(of_texts(tmp_path, text))
    assert (verdict.kind, verdict.drain) == ("risk", False)
    assert "peer-to-peer" in verdict.remedy and "--gpu-reset" not in verdict.remedy


@pytest.mark.parametrize("action", ["0x1 (GPU Reset Required)", "0x2 (Node Reboot Required)", "0x4 (Drain and Reset)"])
def test_the_other_recovery_actions_drain(tmp_path, action):
    assert only(of_texts(tmp_path, changed_to(action))).drain


@pytest.mark.parametrize(("more", "end"), [("", "risk"), ("        HW Slowdown : Active\n", "drain")])
def test_one_reading_of_the_softwares_thermal_slowdown_does_not_drain(tmp_path, more, end):
    assert ends(of_texts(tmp_path, smi(more=HOT + more)))["gpu-throttle"] == end


@pytest.mark.parametrize(
    ("state", "status", "end"),
    [("In Progress", "N/A", "risk"), ("Not Started", "N/A", "risk"), ("Completed", "Timeout", "drain")],
)
def test_one_reading_of_the_fabric_drains_only_for_an_error(tmp_path, state, status, end):
    text = smi(more=f"    Fabric\n        State : {state}\n        Status : {status}")
    assert ends(of_texts(tmp_path, text))["gpu-fault"] == end


@pytest.mark.parametrize(
    ("code", "kind", "remedy"),
    [
        (78, "risk", "Update the driver"),
        (142, "risk", "vendor's support"),
        (159, "risk", "nvidia-uvm"),
        *((code, "note", "NVIDIA's Xid catalogue") for code in (3, 168, 170, 176)),
        *((code, "note", "If it keeps coming") for code in (39, 92, 161)),
    ],
)
def test_an_xid_that_is_not_a_jobs_own_is_never_called_harmless(tmp_path, code, kind, remedy):
    verdict = only(of_texts(tmp_path, dmesg(xid(13), xid(code))))
    assert (verdict.kind, verdict.owner, verdict.drain) == (kind, "node", False)
    assert remedy in verdict.remedy and "Nothing is wrong" not in verdict.remedy


def test_nvidia_smi_alone_shows_no_xids(tmp_path):
    (entry,) = [entry for entry in of_texts(tmp_path, smi()).unchecked if entry.case == "gpu-fault"]
    assert "Xids cannot be seen" in entry.reason and "dmesg" in entry.enable
    assert ends(of_texts(tmp_path, smi(), dmesg("NVRM: GPU at PCI:0000:10:00: GPU-1")))["gpu-fault"] == "ruled out"


def test_the_remedy_for_a_bug_report_does_not_ask_for_one():
    verdict = only(analyzed(shared("field/support-b.txt")))
    assert verdict.drain and "power-cycle" in verdict.remedy and "nvidia-bug-report" not in verdict.remedy


@pytest.mark.parametrize(("action", "drains"), [("None", False), ("N/A", True), ("Reset", True)])
def test_a_memory_error_can_wait_only_where_the_driver_needs_no_recovery(tmp_path, action, drains):
    more = f"    GPU Recovery Action : {action}\n    ECC Errors\n        Volatile\n            DRAM Uncorrectable : 1"
    assert only(of_texts(tmp_path, smi("3B", more=more), dmesg(xid(94)))).drain == drains


@pytest.mark.parametrize("error", ["Insufficient External Power", "Interrupt Request Issue"])
def test_a_refused_handle_names_its_error(tmp_path, error):
    verdict = only(of_texts(tmp_path, f"Unable to determine the device handle for GPU0000:3B:00.0: {error}\n"))
    assert verdict.drain and error in verdict.summary


@pytest.mark.parametrize(
    ("status", "health", "end"),
    [
        ("Success", "Summary : Limited Capacity", "risk"),
        ("Success", "Route Unhealthy : True", "risk"),
        ("Success", "Summary : N/A", "unchecked"),
        ("Timeout", "Summary : Unhealthy", "drain"),
    ],
)
def test_the_fabrics_health_is_a_risk_and_hides_no_error(tmp_path, status, health, end):
    more = f"    Fabric\n        State : Completed\n        Status : {status}\n        Health\n            {health}"
    assert ends(of_texts(tmp_path, smi(more=more)))["gpu-fault"] == end
