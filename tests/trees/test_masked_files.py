"""What a container runtime masks is unseen, not calm, unless the host's copy is mounted. The trees are simulated."""

import pytest

from stallwatch.config import Config
from stallwatch.probes.host import Tree
from stallwatch.probes.pci.iommu import IommuProbe
from stallwatch.probes.probe import Context
from support.command import evidence, only, unchecked
from support.trees import CPU, check, load, process, write


def slow_cores(folder, mhz, *parts):
    """Checks two busy cores with a base clock of 2.0 GHz and a peak of 3.8, whose throttle counts are masked."""
    rates = {"cpuinfo_max_freq": 3800, "base_frequency": 2000, "scaling_cur_freq": mhz}
    clocks = {f"{CPU}/cpu{cpu}/cpufreq/{name}": 1000 * value for cpu in (0, 1) for name, value in rates.items()}
    for step in (0, 1):
        for cpu in (0, 1):
            (folder / f"snapshot{step}/{CPU}/cpu{cpu}/thermal_throttle").mkdir(parents=True)
    return check(folder, load([1, 1]), clocks, *parts)


def test_cores_that_may_be_hot_are_unchecked(tmp_path):
    entry = unchecked(slow_cores(tmp_path, 2100))["cpu-frequency"]
    assert "hides the throttle counts" in entry["reason"] and f"/host/{CPU}" in entry["enable"]


def test_fast_cores_are_ruled_out_all_the_same(tmp_path):
    assert "cpu-frequency" in slow_cores(tmp_path, 2900)["ruled_out"]


def test_very_slow_cores_are_not_blamed_on_the_power_supply_alone(tmp_path):
    verdict = only(slow_cores(tmp_path, 1000), "cpu-frequency")
    assert "hides whether heat does" in verdict["summary"] and "cooling" in verdict["remedy"]


@pytest.mark.parametrize("rise", [40, 0])
def test_the_hosts_throttle_counts_settle_it(tmp_path, rise):
    def counts(step):
        return {f"host/{CPU}/cpu{cpu}/thermal_throttle/core_throttle_count": 9 + rise * step for cpu in (0, 1)}

    result = slow_cores(tmp_path, 2100, counts)
    assert only(result, "cpu-frequency")["culprit"] == "heat" if rise else "cpu-frequency" in result["ruled_out"]


def interrupted(step):
    """CPU 0 spends half its time in interrupts, and `/proc/interrupts` is masked."""
    ticks = f"{9000 + 500 * step} 0 0 9000 0 {500 * step} 0 0 0 0"
    return {"proc/stat": f"cpu  {ticks}\ncpu0 {ticks}\nbtime 1790000000", "proc/interrupts": b""}


def test_the_line_of_an_interrupt_is_said_to_be_hidden(tmp_path):
    verdict = only(check(tmp_path, interrupted, process(70, cpus="0", gpus=[0])), "irq-saturation")
    assert evidence(verdict)["the devices' lines"] == "hidden from this container"
    assert "look on the host" in verdict["remedy"]


def test_the_hosts_interrupts_name_the_line(tmp_path):
    def lines(step):
        return {"host/proc/interrupts": f"     CPU0\n 30: {10**6 * step} PCI-MSI 1-edge eth0"}

    verdict = only(check(tmp_path, interrupted, lines, process(70, cpus="0", gpus=[0])), "irq-saturation")
    assert verdict["culprit"] == "eth0 (IRQ 30)"


@pytest.mark.parametrize(("of_host", "state"), [(None, "present, use unseen"), (" 20: 0 tegra241-cmdqv", "in use")])
def test_whether_cmdqv_is_in_use(tmp_path, of_host, state):
    files = {
        "sys/kernel/iommu_groups/0/type": "DMA",
        "sys/bus/acpi/devices/NVDA200C:00/hid": "NVDA200C",
        "sys/module/arm_smmu_v3/parameters/disable_cmdqv": "N",
        "proc/interrupts": b"",
        "host/proc/interrupts": of_host,
    }
    assert IommuProbe(Context(Tree(str(write(tmp_path, files))), Config())).read(None).cmdqv == state
