"""The `gpu` probe, through the real pynvml on a stand-in library. Every GPU here is simulated."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from stallwatch import Client
from support import nvml
from support.command import answer, assert_one_line, evidence, only, stallwatch, unchecked, wait_for
from support.marks import needs_root
from support.nvml import ADDRESSES, GIB
from support.stage import NOBODY, as_nobody
from support.trees import check, write

GPU_CASES = ("gpu-fault", "gpu-throttle", "gpu-starved", "hbm-pressure", "pcie-link", "small-bar")
# Other tests run beside these, and this machine's own log is none of their business.
CONFIG = """
interval_s = 0.2
loader = "procfs"
tracker.close_after_s = 1
probes.kernel-log.enabled = false
cases.cpu-contention.enabled = false
cases.gpu-fault = { hung_s = 1.5, drain_hung_s = 3 }
cases.gpu-starved.lasts_s = 1
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return nvml.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def driver(library, stage):
    return nvml.Driver(library, stage.public / "nvml-state")


class Node:
    def __init__(self, stage, driver):
        self.stage, self.daemon = stage, stage.daemon("--config", stage.config(CONFIG), env=driver.env)
        self._answers = stage.enter_context(Client(stage.socket)).follow()

    def until(self, holds):
        seen = []
        return wait_for(lambda: seen.append(next(self._answers)) or (holds(seen[-1]) and seen[-1]), lambda: seen[-1], 0)

    def verdict(self, case, holds=lambda _: True):
        def matching(one):
            return [v for v in one.verdicts if v.case == case and holds(v)]

        return matching(self.until(matching))[0]

    def calm(self, case):
        return self.until(lambda one: case in one.ruled_out)

    def holders(self):
        """The daemon's processes that have the library mapped."""
        family = psutil.Process(self.daemon.pid)
        return [
            one for one in (family, *family.children()) if nvml.LIBRARY in Path(f"/proc/{one.pid}/maps").read_text()
        ]


def gpu_verdicts(result):
    return sorted((v["case"], v["subject"], v["drain"]) for v in result["verdicts"] if v["case"] in GPU_CASES)


def look(stage, driver):
    def settled():
        result = answer("check", "--duration", 1.5, "--config", stage.config(CONFIG), env=driver.env)
        reasons = " ".join(entry["reason"] for entry in result["unchecked"] if entry["case"] in GPU_CASES)
        return "long enough" not in reasons and "answer" not in reasons and result

    return wait_for(settled)


def test_healthy_gpus_give_their_figures_and_no_verdict(stage, driver):
    driver.set(1, nvlinks=10, field165=2)  # the other links sleep
    result = look(stage, driver)
    first = result["signals"]["gpus"][0]
    assert (first["address"], first["utilisation"], first["sm_active"], first["tensor_active"]) == (
        ADDRESSES[0],
        0.98,
        0.85,
        0.55,
    )
    assert (first["power_w"], first["speed_gts"], first["nvlinks"], first["bar1_bytes"]) == (640, 32, 18, 128 * GIB)
    assert first["reasons"] == ["power cap"] and gpu_verdicts(result) == []
    assert set(GPU_CASES) - set(result["ruled_out"]) == {"gpu-starved"}


def test_each_gpu_gets_the_verdict_of_its_own_fault(stage, driver):
    driver.set(count=9)
    faults = (
        *({"reasons": 0x88, "mhz": 90}, {"generation": 2}, {"uncorrected": 2}, {"nvlinks": 16}, {"error": 15}),
        *({"limit": 300_000}, {"field230": 2}, {"generation": 1, "busy": 0, "sm": 0, "reasons": 1}),
    )
    for index, fault in enumerate(faults):
        driver.set(index, **fault)
    result = look(stage, driver)
    assert gpu_verdicts(result) == [
        *(("gpu-fault", subject, True) for subject in (ADDRESSES[2], ADDRESSES[3], ADDRESSES[6], "GPU 4")),
        ("gpu-throttle", ADDRESSES[0], True),
        ("gpu-throttle", ADDRESSES[5], False),
        ("pcie-link", ADDRESSES[1], True),
    ]
    assert result["status"] == 4


def test_a_driver_that_takes_longer_than_a_tick_is_still_judged_and_a_link_with_no_answer_is_not_down(stage, driver):
    driver.set(delay_us=10_000)
    driver.set(0, reasons=0x88, link_error=10)
    assert gpu_verdicts(look(stage, driver)) == [("gpu-throttle", ADDRESSES[0], True)]


def test_a_check_waits_for_a_driver_that_hangs_from_the_start(stage, driver):
    driver.set(hang=1)
    config = stage.config(CONFIG.replace("hung_s = 1.5", "hung_s = 0.5"))
    result = answer("check", "--duration", 0.5, "--config", config, env=driver.env)
    assert [verdict[:2] for verdict in gpu_verdicts(result)] == [("gpu-fault", "driver")]


@pytest.mark.parametrize(("gpu", "change"), [(1, {"error": 999}), (1, {"error": 16}), (None, {"count": 1})])
def test_a_gpu_that_fails_or_goes_while_it_is_watched(stage, driver, gpu, change):
    node = Node(stage, driver)
    node.calm("gpu-fault")
    driver.set(gpu, **change)
    assert node.verdict("gpu-fault", lambda verdict: verdict.drain).subject == ADDRESSES[1]


def test_what_is_not_supported_is_unknown_and_never_zero(stage, driver):
    driver.set(**dict.fromkeys(nvml.AT_WORK) | {"count": 1})
    result = look(stage, driver)
    (gpu,) = result["signals"]["gpus"]
    assert {name for name, value in gpu.items() if value is not None} == {"address", "index", "name", "pids"}
    assert gpu_verdicts(result) == [] and not set(GPU_CASES) & set(result["ruled_out"])


def test_under_mig_each_instance_has_its_activity(stage, driver):
    driver.set(0, instances=2, nvlinks=0, pid=os.getpid())
    result = look(stage, driver)
    gpu = result["signals"]["gpus"][0]
    assert gpu["utilisation"] is None and "gpu-fault" in result["ruled_out"]
    assert [(part["sm_active"], part["pids"]) for part in gpu["slices"]] == [(0.85, [os.getpid()]), (0.85, [])]


def test_a_library_that_differs_from_the_driver_is_no_fault(stage, driver):
    driver.set(error=18)
    result = look(stage, driver)
    assert gpu_verdicts(result) == [] and "upgrade" in unchecked(result)["gpu-fault"]["enable"]


def test_a_hung_driver_is_a_fault_while_all_else_goes_on_and_it_clears(stage, driver):
    node = Node(stage, driver)
    node.calm("gpu-fault")
    (child,) = node.holders()
    driver.set(1, hang=1)
    assert not node.verdict("gpu-fault").drain
    assert node.verdict("gpu-fault", lambda verdict: verdict.drain).culprit == ADDRESSES[1]
    meanwhile = node.until(lambda one: one.signals.cpu)
    assert "gpu-throttle" in {entry.case for entry in meanwhile.unchecked} and node.holders() == [child]
    driver.set(1, hang=0)
    node.calm("gpu-fault")

    driver.set(1, error=15)
    assert node.verdict("gpu-fault").subject == ADDRESSES[1]
    driver.set(1, error=0, hang=1)
    node.verdict("gpu-fault", lambda verdict: verdict.subject == "driver")
    node.daemon.send_signal(signal.SIGKILL)
    wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def test_a_crash_of_the_library_is_no_fault_of_the_node(stage, driver):
    node = Node(stage, driver)
    node.calm("gpu-fault")
    driver.set(0, crash=1)
    assert not [v for v in node.until(lambda one: "crashed" in one.signals.missing.get("gpus", "")).verdicts if v.drain]


def test_pause_lets_go_of_the_driver_and_a_reset_meanwhile_is_no_fault(stage, driver):
    node, socket = Node(stage, driver), ("--socket", stage.socket)
    node.calm("gpu-fault")
    assert_one_line(stallwatch("pause", "gpu", *socket), 2, "--for")
    assert stallwatch("pause", "gpu", "--for", "10m", *socket).returncode == 0 and node.holders() == []
    driver.set(0, error=15)
    assert "paused" in unchecked(answer("check", "--duration", 0.5, *socket))["gpu-fault"]["reason"]
    driver.set(0, error=0)
    assert answer("pause", "gpu", "--end", *socket)["until"] is None
    wait_for(lambda: "gpu-fault" in answer("check", *socket)["ruled_out"])
    assert len(node.holders()) == 1


@needs_root
def test_only_root_may_pause(stage, driver):
    node = Node(stage, driver)
    os.chown(stage.socket, 0, NOBODY)
    assert_one_line(
        stallwatch("pause", "gpu", "--for", "1m", "--socket", stage.socket, prefix=as_nobody()), 1, "only root"
    )
    assert node.calm("gpu-fault")


def test_the_driver_names_a_job_whose_gpu_then_only_waits(stage, driver):
    job = stage.workload("half_busy")
    driver.set(1, pid=job.pid)
    node = Node(stage, driver)
    (rank,) = [rank for one in node.calm("gpu-starved").signals.jobs for rank in one.ranks if rank.pid == job.pid]
    assert rank.accelerators == (ADDRESSES[1],)
    driver.set(1, busy=100, sm=12, tensor=0, dram=0, milliwatts=130_000, reasons=0)
    verdict = node.verdict("gpu-starved", lambda verdict: verdict.lost and verdict.lost.recent_share == 0.88)
    assert "reading busy" in verdict.summary and "Ruled out: " in verdict.remedy and not verdict.drain


def gaudi(index, status):
    files = {"vendor": "0x1da3", "status": status, "pci_addr": ADDRESSES[index], "device_type": "GAUDI2"}
    return {f"sys/class/accel/accel{index}/device/{name}": value for name, value in files.items()}


def test_a_gaudi_out_of_order_but_not_one_that_resets_after_a_job(tmp_path):
    other_maker = {"sys/class/accel/accel3/device/status": "idle", "sys/class/accel/accel3/device/vendor": "0x8086"}
    cards = gaudi(0, "Operational"), gaudi(1, "In reset after device release"), gaudi(2, "Needs reset"), other_maker
    result = check(tmp_path, *cards, snapshots=1)
    assert gpu_verdicts(result) == [("gpu-fault", ADDRESSES[2], True)] and len(result["signals"]["gpus"]) == 3
    assert evidence(only(result, "gpu-fault")) == {"status": "Needs reset"}


PYHLML = """
from types import SimpleNamespace as Struct
def hlmlInit(): pass
def hlmlDeviceGetCount(): return 1
def hlmlDeviceGetHandleByIndex(index): return 7
def hlmlDeviceGetPCIInfo(card): return Struct(bus_id=b"0000:1a:00.0")
def hlmlDeviceGetUtilizationRates(card): return Struct(aip=91, memory=3)
def hlmlDeviceGetPowerUsage(card): return 450_000
def hlmlDeviceGetMemoryInfo(card): raise RuntimeError("not supported")
"""


@needs_root
def test_pyhlml_adds_to_what_sysfs_tells_of_a_gaudi(stage):
    root = write(stage.folder, gaudi(0, "Operational") | {"modules/pyhlml.py": PYHLML})
    inside = ["unshare", "--mount", "sh", "-c", f'mount --bind {root}/sys/class /sys/class && exec "$@"', "sh"]
    python_path = os.pathsep.join(filter(None, [f"{root}/modules", os.environ.get("PYTHONPATH")]))
    options = {"prefix": inside, "env": os.environ | {"PYTHONPATH": python_path}}
    (gpu,) = wait_for(lambda: answer("check", "--duration", 1, **options)["signals"]["gpus"])
    assert (gpu["name"], gpu["utilisation"], gpu["power_w"], gpu["memory_bytes"]) == ("GAUDI2", 0.91, 450, None)


def test_utilisation_covers_the_whole_interval_and_not_its_last_moment(stage, driver):
    driver.set(busy=0, busy_before=80)
    node = Node(stage, driver)
    node.until(lambda one: one.signals.gpus and one.signals.gpus[0].utilisation == 0.4)
    driver.set(busy=10, busy_before=None)
    node.until(lambda one: one.signals.gpus[0].utilisation == 0.1)
    driver.set(graphics=30)
    node.until(lambda one: one.signals.gpus[0].utilisation == 0.3)
    driver.set(graphics=101)
    node.until(lambda one: one.signals.gpus[0].utilisation == 1)
