"""The PCI tree and CMDQV, on simulated sysfs trees."""

import pytest

from stallwatch.cli.offline.snapshots import check_trees
from stallwatch.config import Config
from stallwatch.probes.host import Tree
from stallwatch.probes.pci.iommu import IommuProbe, group_types
from stallwatch.probes.probe import Context
from support.files import ends
from support.trees import config_space, pci_switch, resources, write

GPU, NIC = "0000:13:00.0", "0000:15:00.0"
SLOW = {"current_link_speed": "8.0 GT/s PCIe"}


def judged(folder, *snapshots):
    return check_trees([str(write(folder / str(n), files)) for n, files in enumerate(snapshots)], Config(), apart_s=10)


def alarms(result):
    return [(verdict.case, verdict.subject) for verdict in result.verdicts if verdict.alarming]


def test_a_healthy_tree_is_ruled_out_and_each_gpu_has_its_nearest_devices(tmp_path):
    result = judged(tmp_path, pci_switch(0) | pci_switch(1))
    assert {"pcie-link", "pcie-acs", "small-bar"} <= set(result.ruled_out)
    gpus = [device for device in result.signals.pci if device.role == "gpu"]
    nearest = [(gpu.nearest_nic.name, gpu.nearest_nic.path, gpu.nearest_nvme.name) for gpu in gpus]
    assert nearest == [("mlx5_0", "PIX", "nvme0")] * 2 + [("mlx5_1", "PIX", "nvme1")] * 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"nic": SLOW}, [("pcie-link", NIC)]),
        ({"nic": SLOW | {"max_link_speed": "8.0 GT/s PCIe"}}, []),
        ({"nic": SLOW | {"power/runtime_status": "suspended"}}, []),
        ({"nic": {"current_link_speed": "Unknown", "current_link_width": 0}}, []),
        ({"gpu": SLOW}, []),
        ({"gpu": {"current_link_width": 8}}, [("pcie-link", GPU)]),
        ({"gpu": {"config": b"\xff" * 64, "current_link_width": 63}}, [("gpu-fault", GPU)]),
        (
            {"gpu": {"resource": resources(1 << 40, 256 << 20), "config": config_space(resizable=(8, 15))}},
            [("small-bar", GPU)],
        ),
        (
            {"gpu": {"resource": resources(1 << 40, 256 << 20), "config": bytes(64), "resource1_resize": "ffc0"}},
            [("small-bar", GPU)],
        ),
        ({"gpu": {"resource": resources(1 << 40, 256 << 20), "config": config_space(resizable=(8, 8))}}, []),
        ({"gpu": {"resource": resources(0, 0)}}, [("small-bar", GPU)]),
        ({"acs": 0x1D}, [("pcie-acs", "0000:12:00.0")]),
        ({"acs": 0x11}, []),
    ],
)
def test_faults_and_look_alikes(tmp_path, options, expected):
    assert alarms(judged(tmp_path, pci_switch(**options))) == expected


def test_acs_is_unchecked_with_64_bytes_and_does_not_apply_in_a_guest(tmp_path):
    files = pci_switch(acs=0x1D, nic=SLOW)
    short = {name: value[:64] if isinstance(value, bytes) else value for name, value in files.items()}
    found = ends(judged(tmp_path / "a", short))
    assert (found["pcie-acs"], found["pcie-link"]) == ("unchecked", "drain")
    assert (
        ends(judged(tmp_path / "b", files | {"proc/cpuinfo": "flags : fpu hypervisor"}))["pcie-acs"] == "not applicable"
    )


@pytest.mark.parametrize(("totals", "expected"), [((9000, 9000), []), ((0, 3), []), ((0, 500), [("pcie-link", NIC)])])
def test_errors_count_only_when_they_rise(tmp_path, totals, expected):
    snapshots = (pci_switch(nic={"aer_dev_correctable": f"RxErr {n}\nTOTAL_ERR_COR {n}"}) for n in totals)
    assert alarms(judged(tmp_path, *snapshots)) == expected


ACPI, MODULE = {"sys/bus/acpi/devices/NVDA200C:00/hid": "NVDA200C"}, "sys/module/arm_smmu_v3/parameters/disable_cmdqv"


@pytest.mark.parametrize(
    ("files", "state"),
    [
        ({}, None),
        (ACPI, "off"),
        (ACPI | {MODULE: "Y"}, "off"),
        (ACPI | {MODULE: "N"}, "present"),
        (ACPI | {MODULE: "N", "proc/interrupts": " 20: 0 GICv3 170 Level tegra241-cmdqv"}, "in use"),
    ],
)
def test_cmdqv(tmp_path, files, state):
    tree = Tree(str(write(tmp_path, files | {"sys/kernel/iommu_groups/0/type": "DMA"})))
    assert IommuProbe(Context(tree, Config())).read(None).cmdqv == state


@pytest.mark.parametrize(
    ("release", "unit", "arguments", "kind"),
    [
        ("5.10.0-32-amd64", "dmar0", "intel_iommu=on iommu.strict=1", "DMA-FQ"),
        ("5.10.0-32-amd64", "dmar0", "intel_iommu=on,strict", "DMA"),
        ("5.10.0-32-amd64", "ivhd0", "quiet", "DMA-FQ"),
        ("5.10.0-32-amd64", "ivhd0", "amd_iommu=fullflush", "DMA"),
        ("5.10.0-32-arm64", "smmu3.0", "quiet", "DMA"),
        ("5.10.0-32-arm64", "smmu3.0", "iommu.strict=0", "DMA-FQ"),
        ("6.1.0-30-amd64", "dmar0", "intel_iommu=on", "DMA"),
    ],
)
def test_an_old_kernel_gives_a_lazy_iommu_the_type_of_a_strict_one(tmp_path, release, unit, arguments, kind):
    files = {"proc/sys/kernel/osrelease": release, "proc/cmdline": arguments, f"sys/class/iommu/{unit}/uevent": ""}
    assert group_types(Tree(str(write(tmp_path, files | {"sys/kernel/iommu_groups/0/type": "DMA"})))) == {kind: 1}
