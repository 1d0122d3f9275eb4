"""What the `gpu` probe makes of NVML's answers, read by read. Every GPU here is simulated, by the stand-in library."""

import os
import signal

import pytest
from msgspec.structs import replace

from stallwatch.config import Config
from stallwatch.probes.gpu.probe import GpuProbe
from stallwatch.probes.gpu.state import GpuState
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context, Unavailable
from stallwatch.samples import Missing
from support import nvml
from support.command import wait_for
from support.nvml import ADDRESSES
from support.samples import Player

NO_PERMISSION, TIMEOUT, BLOCKED = 4, 10, 17
HOT = 0x20
NO_LOG = Missing(kind="KernelLog", reason="cannot read /dev/kmsg")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return nvml.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def driver(library, tmp_path, monkeypatch):
    driver = nvml.Driver(library, tmp_path / "nvml-state")
    for name, value in driver.variables.items():
        monkeypatch.setenv(name, value)
    return driver


@pytest.fixture
def start(driver):
    """Starts the probe, once the test has set up the driver."""
    probes = []

    def start():
        probes.append(GpuProbe(Context(Host(), Config())))
        return probes[-1]

    yield start
    for probe in probes:
        probe.close()
        probe.context.close()


def reading(probe, span_s=1.0):
    """Returns the next whole reading, which the probe is told comes `span_s` after the one before."""
    spans = iter([span_s])
    return wait_for(lambda: (sample := probe.read(next(spans, 0.0))) and not sample.hang and sample)


def judged(probe, readings=4, *, span_s=1.0, player=None):
    player = player or Player()
    for _ in range(readings):
        player.play(1, reading(probe, span_s), NO_LOG)
    return player


def hang_of(probe):
    return wait_for(lambda: (sample := probe.read(1.0)) and sample.hang and sample)


@pytest.mark.parametrize(
    ("second_gpu", "users"),
    [
        ({}, {}),
        ({"pid": 77}, {77: (ADDRESSES[1],)}),
        ({"pid": 77, "instances": 2}, {77: (ADDRESSES[1],)}),
        ({"pids_error": NO_PERMISSION}, None),
        ({"pids_error": NO_PERMISSION, "instances": 2}, None),
        ({"error": NO_PERMISSION}, None),
    ],
)
def test_the_users_of_the_gpus_are_known_only_while_every_gpu_lists_its_processes(driver, start, second_gpu, users):
    driver.set(1, **second_gpu)
    probe = start()
    assert probe.context.shared(GpuState).users is None
    reading(probe)
    assert probe.context.shared(GpuState).users == users
    probe.close()
    assert probe.context.shared(GpuState).users is None


@pytest.mark.parametrize(("mhz", "drains"), [(1965, False), (900, True)])
def test_the_softwares_thermal_slowdown_drains_only_after_minutes_with_the_clock_well_down(driver, start, mhz, drains):
    driver.set(0, reasons=HOT, mhz=mhz)
    probe = start()
    early = judged(probe).outcome("gpu-throttle")
    assert (early.kind, early.drain) == ("risk", False)
    assert judged(probe, span_s=60).outcome("gpu-throttle").drain == drains


@pytest.mark.parametrize(("break_s", "held_s"), [(2, 201), (30, 0)])
def test_only_a_long_break_ends_a_thermal_slowdown(driver, start, break_s, held_s):
    driver.set(reasons=HOT)
    probe = start()
    reading(probe), reading(probe, 200)
    driver.set(reasons=0)
    assert reading(probe, break_s).gpus[0].thermal_slowdown_s is None
    driver.set(reasons=HOT)
    assert reading(probe).gpus[0].thermal_slowdown_s == held_s


@pytest.mark.parametrize(
    ("fabric", "at_first", "minutes_later"),
    [({"fabric": 2}, False, False), ({"fabric": 1}, False, True), ({"fabric_status": 10}, True, True)],
)
def test_when_a_fabric_that_is_not_ready_drains(driver, start, fabric, at_first, minutes_later):
    driver.set(1, **fabric)
    probe = start()
    assert judged(probe, 70).outcome("gpu-fault").drain == at_first
    verdict = judged(probe, span_s=100).outcome("gpu-fault")
    assert (verdict.kind, verdict.drain) == ("risk", minutes_later)


def test_a_gpu_outside_every_partition_has_no_links_and_does_not_drain(driver, start):
    driver.set(1, fabric=2, nvlinks=0)
    verdict = judged(start()).outcome("gpu-fault")
    assert not verdict.drain and "FABRIC_MODE=1" in verdict.remedy


ALL_WELL = 0b10_10_10_10 | 1 << 8


@pytest.mark.parametrize(
    ("health", "state"),
    [
        ({}, "ready"),
        ({"fabric_mask": ALL_WELL, "fabric_summary": 1}, "ready"),
        ({"fabric_mask": ALL_WELL ^ 0b11, "fabric_summary": 3}, "degraded: reduced bandwidth"),
        ({"fabric_mask": ALL_WELL ^ 0b11, "fabric_version": 2}, "degraded: reduced bandwidth"),
        ({"fabric_mask": ALL_WELL ^ 0b11_00_00, "fabric_summary": 2}, "unhealthy: an unhealthy route"),
        ({"fabric_mask": 5 << 8, "fabric_summary": 2}, "unhealthy: a wrong configuration"),
        ({"fabric_summary": 2}, "unhealthy"),
        ({"fabric_mask": 1, "fabric_version": 0}, "ready"),
    ],
)
def test_the_fabrics_health_is_a_risk_with_no_drain(driver, start, health, state):
    driver.set(0, **health)
    probe = start()
    assert reading(probe).gpus[0].fabric == state
    end = judged(probe).outcome("gpu-fault")
    assert end == "ruled out" if state == "ready" else (end.kind, end.drain) == ("risk", False) and state in end.summary


@pytest.mark.parametrize(
    ("action", "drains", "remedy"),
    [(1, True, "--gpu-reset"), (2, True, "power-cycle"), (3, False, "peer-to-peer"), (4, True, "--gpu-reset")],
)
def test_the_drivers_recovery_actions(driver, start, action, drains, remedy):
    driver.set(0, field230=action)
    verdict = judged(start()).outcome("gpu-fault")
    assert (verdict.kind, verdict.drain) == ("risk", drains) and remedy in verdict.remedy


@pytest.mark.parametrize(
    ("more", "drains"), [({"field230": 0}, False), ({}, True), ({"field230": 0, "remap_failed": 1}, True)]
)
def test_a_memory_error_can_wait_only_where_the_driver_needs_no_recovery(driver, start, more, drains):
    driver.set(0, uncorrected=1, **more)
    verdict = judged(start()).outcome("gpu-fault")
    assert (verdict.kind, verdict.drain, "next free" in verdict.remedy) == ("risk", drains, not drains)


@pytest.mark.parametrize(
    ("links", "up"),
    [
        pytest.param({"nvlinks": 10, "field165": 1}, 18, id="woken between the calls"),
        pytest.param({"nvlinks": 10, "field165": 2}, 18, id="asleep"),
        pytest.param({"nvlinks": 10, "field165_error": TIMEOUT}, None, id="no second answer"),
        pytest.param({"blips": 1}, 18, id="down in one call"),
        pytest.param({"blips": 2}, 17, id="down in one reading"),
    ],
)
def test_nvlinks_that_only_seem_down_raise_nothing(driver, start, links, up):
    driver.set(1, **links)
    probe = start()
    first = reading(probe)
    assert first.gpus[1].nvlinks == up
    assert judged(probe, 20, player=Player().play(1, first)).events == []


@pytest.mark.parametrize("field", [0, None])
def test_nvlinks_that_stay_down_drain(driver, start, field):
    probe = start()
    player = judged(probe, 10)
    driver.set(1, nvlinks=10, field165=field)
    verdict = judged(probe, 10, player=player).outcome("gpu-fault")
    assert verdict.drain and "10 of 18 NVLinks" in verdict.summary


def test_a_gpu_that_is_being_initialised_gets_longer_than_a_call_that_hangs_later(driver, start):
    def after(seconds, sample):
        return Player().play(1, replace(sample, hang=replace(sample.hang, seconds=seconds))).outcome("gpu-fault")

    driver.set(1, starting=1)
    probe = start()
    starting = wait_for(lambda: (sample := hang_of(probe)).hang.address == "GPU 1" and sample)
    assert after(15.5, starting) == "the driver has not answered yet" and after(70, starting).drain
    driver.set(1, starting=0)
    reading(probe)
    driver.set(1, hang=1)
    assert after(15.5, wait_for(lambda: (sample := hang_of(probe)).hang.address == ADDRESSES[1] and sample)).drain


def test_our_own_stopped_child_is_no_hung_driver(start):
    probe = start()
    reading(probe)
    os.kill(probe.context.shared(GpuState).child.pid, signal.SIGSTOP)
    with pytest.raises(Unavailable, match="was stopped"):
        hang_of(probe)


def test_a_child_that_is_stuck_before_it_reaches_the_driver_is_no_hung_driver(start, tmp_path, monkeypatch):
    (tmp_path / "pynvml.py").write_text("import signal; signal.pause()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("stallwatch.probes.gpu.child_client.START_TIMEOUT_S", 2.0)
    with pytest.raises(Unavailable, match="does not start"):
        hang_of(start())


@pytest.mark.parametrize(
    ("error", "drains", "words"),
    [(8, True, "Insufficient External Power"), (11, True, "Interrupt Request Issue"), (TIMEOUT, False, "Timeout")],
)
def test_a_gpu_that_refuses_its_handle_is_a_fault_that_names_the_error(driver, start, error, drains, words):
    driver.set(1, handle_error=error)
    verdict = judged(start()).outcome("gpu-fault")
    assert (verdict.subject, verdict.kind, verdict.drain) == ("GPU 1", "risk", drains) and words in verdict.summary


@pytest.mark.parametrize("error", [NO_PERMISSION, BLOCKED])
def test_a_gpu_that_is_hidden_from_us_leaves_the_case_unchecked(driver, start, error):
    driver.set(1, handle_error=error)
    assert judged(start()).outcome("gpu-fault") == "1 GPU of the node cannot be seen"


def test_an_xid_arrives_as_an_event_where_the_kernels_log_cannot_be_read(driver, start):
    probe = start()
    player = judged(probe)
    assert player.outcome("gpu-fault") == "ruled out"
    driver.set(1, xid=119, xids=2)
    verdict = judged(probe, player=player).outcome("gpu-fault")
    assert (verdict.subject, verdict.drain) == (ADDRESSES[1], True)
    assert [(one.name, one.source) for one in verdict.evidence] == [("Xid 119, 2 times", "NVML")]


def test_with_neither_events_of_every_gpu_nor_the_log_the_case_is_unchecked(driver, start):
    driver.set(xids=None)
    driver.set(0, xids=0)
    assert "Xids cannot be seen" in judged(start()).outcome("gpu-fault")
