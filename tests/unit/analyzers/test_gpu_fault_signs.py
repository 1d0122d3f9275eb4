"""How `gpu-fault` weighs a GPU's state against its Xids, on simulated samples."""

import pytest
from msgspec.structs import replace

from stallwatch.samples.devices import DeviceEvent, Gpu, Gpus, KernelLog
from support.samples import Player, outcome

ADDRESS = "0000:18:00.0"
WELL = Gpu(address=ADDRESS, reasons=())


def gpus(*xids, **fields):
    events = tuple(DeviceEvent(kind="xid", address=ADDRESS, source="NVML", code=code, age_s=5) for code in xids)
    return Gpus(gpus=(replace(WELL, **fields),), xids=events, sees_xids=True)


def log(code, age_s=5, **fields):
    return KernelLog(
        events=(DeviceEvent(kind="xid", address=ADDRESS, source="dmesg", code=code, age_s=age_s, **fields),)
    )


def node(*cards, **fields):
    made = (replace(WELL, address=f"0000:1{index}:00.0", **fields | card) for index, card in enumerate(cards))
    return Gpus(gpus=tuple(made), sees_xids=True)


def end(*samples):
    found = outcome("gpu-fault", *samples)
    return found if isinstance(found, str) else "drain" if found.drain else found.kind


@pytest.mark.parametrize("event", [48, 999])
def test_an_xid_that_both_nvml_and_the_log_show_counts_once(event):
    verdict = outcome("gpu-fault", gpus(event), log(48))
    assert [(one.name, one.source) for one in verdict.evidence] == [("Xid 48", "dmesg")]


def test_an_old_line_of_the_log_does_not_hide_a_new_event():
    assert end(gpus(48), log(48, age_s=9000)) == "drain"


@pytest.mark.parametrize(
    ("code", "recovery", "expected"),
    [
        (145, "", "note"),
        (145, None, "risk"),
        (145, "reset", "drain"),
        (154, "", "ruled out"),
        (154, None, "risk"),
        (154, "drain P2P", "risk"),
        (154, "reboot", "drain"),
    ],
)
def test_an_event_whose_text_would_decide_follows_the_recovery_action(code, recovery, expected):
    assert end(gpus(code, recovery=recovery)) == expected


def test_the_logs_word_that_an_xid_is_not_fatal_holds_for_its_event():
    assert end(gpus(145), log(145, nonfatal=True)) == "note"


def test_a_contained_memory_error_does_not_drain_once_its_count_is_read():
    assert end(gpus(uncorrected_errors=1, recovery=""), log(94)) == "risk"
    assert end(gpus(uncorrected_errors=1, recovery=""), log(95)) == "drain"


@pytest.mark.parametrize(
    "state", [{"fabric": "in progress"}, {"recovery": "drain P2P"}, {"uncorrected_errors": 1, "recovery": ""}]
)
def test_a_state_that_warrants_no_drain_does_not_revive_an_old_xid(state):
    assert end(gpus(**state), log(48, age_s=9000)) == "risk"


@pytest.mark.parametrize("action", ["0x3 (Drain P2P)", "0x5 (Recover IMEX Domain)"])
def test_a_recovery_that_the_driver_has_since_dropped_is_a_note(action):
    assert end(gpus(recovery=""), log(154, text=f"changed from 0x0 (None) to {action}")) == "note"


@pytest.mark.parametrize(
    ("name", "counts", "drains"),
    [("GB200", (16, 16), [False, False]), ("GB200", (16, 18), [True]), ("B200", (16, 16), [True, True])],
)
def test_links_that_a_whole_tray_of_a_rack_loses_point_to_its_switches(name, counts, drains):
    sample = node(*({"nvlinks": count} for count in counts), name=f"NVIDIA {name}", most_nvlinks=18)
    assert [verdict.drain for verdict in Player().play(5, sample).answer().verdicts] == drains


@pytest.mark.parametrize("fault", [{"lost": "Unknown Error"}, {"make": "gaudi", "status": "disabled"}])
def test_a_vague_fault_drains_only_if_it_lasts(fault):
    player = Player().play(5, node({}, {})).play(1, node({}, fault))
    assert not player.outcome("gpu-fault").drain
    assert player.play(3, node({}, fault)).outcome("gpu-fault").drain


def test_gaudis_that_all_leave_with_their_driver_do_not_drain():
    gone = {"lost": "it has left sysfs"}
    assert not any(one.drain for one in Player().play(5, node(gone, gone, make="gaudi")).answer().verdicts)
    assert end(node({}, gone, make="gaudi")) == "drain"
