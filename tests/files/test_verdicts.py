"""Each case on simulated files, beside its look-alikes."""

import re

import pytest

from support import files
from support.files import channels, dmesg, ends, lspci, lspci_bridge, lspci_card, nccl, of_texts, smi, xid
from support.trees import write

BOOT = "Linux version 6.8.0 (builder)"
DRIVER = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  580.95.05"
NIC = "Ethernet controller: Intel Corporation I350"
IB = "NET/IB : Using [0]mlx5_0:1/IB [RO]; OOB eth0:10.0.0.1<0>"
NO_DIRECT = "NET/IB : GPU Direct RDMA Disabled for HCA 0 'mlx5_0'"
TOO_FAR = "GPU Direct RDMA Disabled for GPU 0 / HCA 1 (distance 7 > 4)"
BONDED = IB.replace("mlx5_0", "mlx5_bond_0")
BAR = "pci 0000:03:00.0: BAR 1 [mem size 0x800000000 64bit pref]: "
GPU = "pci 0000:03:00.0: [10de:2330] type 00 class 0x030200"
BUS_ERROR = "nvidia 0000:3b:00.0: PCIe Bus Error: severity=Corrected, type=Physical Layer, (Receiver ID)"
RECOVERIES = ("Reset", "Drain and Reset", "Bus Reset", "System Reboot", "Recover IMEX Domain")
TOPOLOGY = '<system version="1"><cpu><pci busid="0000:10:00.0" class="0x030200"/></cpu></system>\n'
GDSCHECK = "GDS release version: 1.9\nDRIVER CONFIGURATION:\nNVMe : Unsupported\nLustre : {}\nCUFILE CONFIGURATION:\n"


def syslog(day, line):
    return f"{day} 10:00:00 node kernel: {line}\n"


def from_hosts(**texts):
    """As pdsh prints them, with their lines mixed."""
    rows = zip(*([f"{host}: {line}\n" for line in text.splitlines()] for host, text in texts.items()), strict=True)
    return "".join(line for row in rows for line in row)


def hcl(*messages):
    return "".join(f"[12:00:00.1][HCL       ][info ][tid:1] {message}\n" for message in messages)


def nvlinks(name, *counts):
    return "".join(
        f"GPU {index}: {name} (UUID: GPU-{index})\n"
        + "".join(f"\t Link {link}: {'25 GB/s' if link < up else '<inactive>'}\n" for link in range(12))
        for index, up in enumerate(counts)
    )


def errors(section, *lines):
    return "    ECC Errors\n" + "".join(f"        {line}\n" for line in (section, *lines))


CASES = {
    "gpu-fault": [
        ("drain", dmesg(xid(95))),
        ("drain", dmesg(xid(149, "NETIR_LINK_EVT Fatal XC0 i0 Link 02"))),
        ("note", dmesg(xid(145, "RLW_SRC_TRACK Nonfatal XC0 i0 Link 02"))),
        ("note", dmesg(*[xid(45)] * 50, xid(31))),
        ("note", dmesg(xid(154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"))),
        ("risk", dmesg(xid(94))),
        ("risk", dmesg(xid(79), BOOT)),
        ("drain", dmesg(xid(79), BOOT, xid(79))),
        ("risk", f"{xid(79)}\n{BOOT}\n"),
        ("drain", syslog("Mar  3", xid(79)) + syslog("Mar  2", BOOT)),
        ("risk", syslog("Dec 30", xid(48)), syslog("Jan  2", BOOT)),
        ("drain", syslog("Mar  3", xid(48)), syslog("Mar  2", BOOT)),
        ("risk", syslog("Mar  3", xid(48)), dmesg(BOOT)),
        ("risk", dmesg(xid(79)), smi("3B")),
        ("risk", f"journalctl -b -0:\n{DRIVER}\njournalctl -b -1:\n{DRIVER}\n{xid(79)}\n"),
        ("drain", f"journalctl -b -0:\n{DRIVER}\n{xid(79)}\njournalctl -b -1:\n{DRIVER}\n"),
        ("drain", dmesg("NVRM: The NVIDIA GPU 0000:3b:00.0 has fallen off the bus", DRIVER)),
        ("note", dmesg(xid(154, "from 0x0 (None) to 0x1 (GPU Reset Required)"), xid(154, "to 0x0 (None) "))),
        ("note", dmesg(xid(145, "RLW_SRC_TRACK Nonf"))),
        ("unchecked", "Unable to determine the device handle for GPU0000:3B:00.0: Insufficient Permissions\n"),
        *(("drain", smi(more=f"    GPU Recovery Action : {action}")) for action in RECOVERIES),
        ("drain", smi(more="    SRAM Threshold Exceeded : Yes")),
        ("drain", smi(more="    Fan Speed : Unknown Error\n" * 6)),
        ("unchecked", "Driver Version : 580.1\nAttached GPUs : 8\n" + smi()),
        ("unchecked", nvlinks("A100-SXM4", 12, 12, 12).replace("Link 4: 25 G", "Link 4: 25 G[rank0] hello\n", 1)),
        ("drain", dmesg(xid(79)) + "*** /proc/version\n" + BOOT),
        ("drain", dmesg("NVRM: Xid (PCI:0000:3b:00 GPU-I:03): 48, a double bit error")),
        (
            "drain",
            dmesg("NVRM: The NVIDIA GPU 0000:3b:00.0\nNVRM: installed in this system has\nNVRM: fallen off the bus"),
        ),
        ("drain", dmesg("nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 30 LTSSM Fault Up")),
        ("note", dmesg("nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 32 egress non-posted")),
        ("unchecked", dmesg("NVRM: API mismatch: the client has the version 580.1")),
        ("unchecked", dmesg("eth0: up") + "[   12.000001] NVRM: Xid (PCI:0000:3b:00): 14"),
        ("drain", "Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error\n"),
        ("drain", "3b:00.0 3D controller: NVIDIA Corporation Device 2330 (rev ff) (prog-if ff)\n"),
        ("drain", smi(more=errors("Volatile", "DRAM Uncorrectable : 2"))),
        ("ruled out", smi(more=errors("Aggregate", "DRAM Uncorrectable : 2")), dmesg(DRIVER)),
        ("drain", smi(more="    Remapped Rows\n        Remapping Failure Occurred : Yes")),
        ("note", smi(more="    Remapped Rows\n        Pending : Yes")),
        ("risk", smi(more="    Fabric\n        State : In Progress\n        Status : N/A")),
        ("drain", nvlinks("A100-SXM4", 12, 10, 12)),
        ("drain", nvlinks("A100-SXM4", 12, 0, 12)),
        ("unchecked", nvlinks("A100 PCIe", 12, 12, 0)),
        ("unchecked", nvlinks("A100-SXM4", 12, 12)[:-90]),
    ],
    "gpu-throttle": [
        ("drain", smi(brake="Active") + smi()),
        ("drain", from_hosts(a=smi(), b=smi(brake="Active"), c=smi())),
        ("drain", re.sub(r" +: ", ": ", smi(brake="Active"))),
    ],
    "gpu-starved": [
        ("risk", smi(busy=100, dram=0, watts=110)),
        ("ruled out", smi(busy=100, dram=70, watts=150)),
        ("unchecked", smi(busy=0, dram=0, watts=60)),
        ("ruled out", smi(busy=100, dram=0, watts=110, brake="Active")),
    ],
    "pcie-link": [
        ("ruled out", lspci()),
        ("drain", lspci(nic={"speed": 8})),
        ("drain", lspci(uplink={"width": 8})),
        ("drain", from_hosts(n1=lspci(nic={"width": 8}), n2=lspci())),
        (
            "note",
            lspci_bridge("00:01.0", "10", "Root")
            + lspci_card("10:00.0", NIC, speed=5, width=2).replace("32GT/s, Width x16", "5GT/s, Width x4"),
        ),
        (
            "risk",
            lspci_bridge("00:01.0", "10", "Root")
            + lspci_card("10:00.0", "Non-Volatile memory controller: Acme", width=2),
        ),
        ("unchecked", lspci(uplink={"speed": 2.5}, gpus=2).rpartition("12:00.0")[0]),
        ("drain", lspci(gpu={"width": 4})),
        ("risk", lspci(gpu={"width": 8}, gpus=2)),
        ("unchecked", lspci(gpu={"speed": 2.5})),
        ("drain", lspci(gpu={"speed": 2.5}), smi(generation=1)),
        ("ruled out", lspci(gpu={"speed": 2.5}), smi()),
        ("unchecked", smi(width=8)),
        ("risk", smi(width=8) + smi("11") + smi("12")),
        ("unchecked", smi(generation=1, busy=0)),
        ("risk", dmesg(*[BUS_ERROR] * 30)),
        ("unchecked", dmesg(BUS_ERROR)),
        ("unchecked", dmesg(*[BUS_ERROR.replace("nvidia", "iwlwifi")] * 30)),
    ],
    "pcie-acs": [
        ("risk", lspci(acs="+")),
        ("ruled out", lspci(root_acs="+")),
        ("not applicable", "00:00.0 Host bridge: Red Hat, Inc. QEMU PCIe Host bridge\n" + lspci(acs="+")),
    ],
    "small-bar": [
        ("risk", lspci(gpu={"bar": "256M"})),
        ("risk", lspci(gpu={"bar": None})),
        ("ruled out", lspci(nic={"bar": "256M"})),
        ("risk", lspci(gpu={"bar": "16G"}), smi(mib=24000)),
        ("ruled out", lspci(gpu={"bar": "16G"}), smi(mib=15000)),
        ("risk", dmesg(GPU, BAR + "failed to assign")),
        ("unchecked", dmesg(GPU, BAR + "failed to assign", BAR + "assigned")),
        ("unchecked", dmesg(GPU, BAR.replace("BAR", "VF BAR") + "failed to assign")),
        ("not applicable", dmesg(GPU, BAR + "failed to assign", BOOT)),
    ],
    "nccl-socket-fallback": [
        (
            "risk",
            nccl(
                "NCCL_IB_DISABLE set by environment to 1.",
                "NET/Socket : Using [0]ib0:10.0.0.1<0>",
                *channels("Socket/0"),
            ),
        ),
        ("risk", nccl("NET/IB : No device found.", "Using network Socket"), nccl(IB, host="node-b")),
        ("unchecked", nccl("NET/IB : No device found.", "Using network Socket")),
        ("risk", nccl(IB, "Using network IB") + nccl("Using network Socket", host="node-b")),
        ("ruled out", nccl(IB, "Using network Socket").replace("MNNVL 0", "MNNVL 1")),
        ("ruled out", nccl(IB, "Using network Socket", nodes=1)),
        ("ruled out", nccl("Failed to open libibverbs.so[.1]", "Using network Libfabric")),
    ],
    "host-memory-bounce": [
        ("risk", nccl(*channels("IB/0"), nodes=0)),
        ("risk", nccl(*channels("IB/0 [repeated 7x across cluster]"))),
        ("unchecked", nccl(*channels("IB/0", side="send"))),
        ("unchecked", nccl(*channels("FastSocket/0"))),
        ("risk", nccl(NO_DIRECT, TOO_FAR, *channels("IB/0"))),
        ("note", nccl(TOO_FAR, *channels("IB/0"))),
        ("risk", nccl("NCCL_NET_GDR_LEVEL set by environment to LOC", TOO_FAR, *channels("IB/0"))),
        ("risk", nccl(*channels("IB/0/GDRDMA", 24), *channels("IB/1", 8))),
        ("risk", nccl("Using network IB", "Connected all rings, use ring PXN 0 GDR 0")),
        ("ruled out", nccl(*channels("IB/0/GDRDMA"), *channels("IB/0", side="send"))),
        ("ruled out", nccl(*channels("IB/0/GDRDMA"), *channels("IB/0", 1), *channels("IB/0step 5 loss 2.1"))),
        ("ruled out", nccl(NO_DIRECT, *channels("IB/0"), nodes=1)),
        ("risk", hcl("ofi selected by user", "Scale-Out provider - libfabric")),
        (
            "ruled out",
            hcl("ofi selected", "Gaudi-direct is enabled, provider verbs.", "Scale-Out provider - libfabric"),
        ),
        ("ruled out", hcl("gaudi nics selected", "Scale-Out provider - gaudi")),
        ("unchecked", hcl("ofi selected", "Attempting to use gaudi direct")),
    ],
    "nccl-topology-missing": [
        ("risk", nccl("Could not open XML topology file /opt/topo.xml : No such file or directory")),
        ("unchecked", nccl("NCCL_TOPO_FILE set by environment to /opt/topo.xml")),
        ("ruled out", TOPOLOGY, lspci()),
        ("risk", TOPOLOGY, lspci(gpus=2)),
        ("unchecked", TOPOLOGY[:-20], lspci(gpus=2)),
    ],
    "nccl-queue-pairs": [
        ("note", nccl(BONDED)),
        ("ruled out", nccl(BONDED, "NCCL_IB_QPS_PER_CONNECTION set by environment to 4.")),
        ("ruled out", nccl(BONDED, nodes=1)),
    ],
    "gds-fallback": [
        (
            "unchecked",
            files.CUFILE_LOG.replace("running in", "nvidia_fs not loaded, operating on").replace(
                " mode", " and P2P mode."
            ),
        ),
        ("risk", '{\n"properties": {"force_compat_mode": true}}'),
        ("unchecked", '{\n// "force_compat_mode": true,\n"allow_compat_mode": true}'),
        ("risk", GDSCHECK.format("Unsupported")),
        ("unchecked", GDSCHECK.format("Supported")),
    ],
    "storage-health": [
        ("risk", '{"media_errors": 3, "percent_used": 1, "critical_warning": 0}'),
        ("risk", '{"critical_warning": {"value": 4, "ro": 0}, "media_errors": "0"}'),
        ("ruled out", '{"critical_warning": {"value": 0, "ro": 0}, "media_errors": "0"}'),
        ("unchecked", '{"critical_warning": 0, "media_errors": 1'),
    ],
    "cpu-frequency": [
        ("risk", files.turbostat(3000)),
        ("ruled out", files.turbostat(3000, deep="99.00")),
        ("unchecked", files.turbostat(1200, busy="2.00")),
    ],
    "rdma-congestion": [
        ("risk", files.ethtool(10**9 + 10**6, 2 * 10**6), files.ethtool(10**9, 10**6)),
        ("ruled out", files.ethtool(10**9, 10**6), files.ethtool(2 * 10**9, 10**6 + 20)),
        ("unchecked", files.ethtool(10**9, 10**6), files.ethtool(2 * 10**9, 10**9, "eth3")),
    ],
    "iommu-contention": [
        ("unchecked", files.perf_script((300, 7, "[unknown]"))),
        ("unchecked", "# Samples: 9K of event 'cycles:u'\n    99.00%  python  python  [.] main\n"),
        ("risk", files.PERF_REPORT.replace("qi_submit", "other") + files.PERF_REPORT),
    ],
    "kernel-hotspot": [
        ("risk", files.perf_script((100, 7, "native_queued_spin_lock_slowpath;vfs_read"), (150, 7, "copy"))),
        ("ruled out", files.perf_script((900, 0, "native_queued_spin_lock_slowpath;do_idle"), (250, 7, "copy"))),
    ],
}


@pytest.mark.parametrize(
    ("case", "end", "texts"),
    [pytest.param(case, end, texts, id=f"{case} {n}") for case in CASES for n, (end, *texts) in enumerate(CASES[case])],
)
def test_a_case_on_files(tmp_path, case, end, texts):
    assert ends(of_texts(tmp_path, *texts))[case] == end


def test_two_files_with_faults_at_one_address_lose_neither(tmp_path):
    logs = {"dmesg": dmesg(xid(79)), "dmesg.0": dmesg(xid(48)), "dmesg.1": dmesg(xid(48))}
    verdicts = files.analyzed(write(tmp_path, logs)).verdicts
    assert sorted(len(verdict.evidence) for verdict in verdicts) == [1, 2] and verdicts[0].id != verdicts[1].id


def test_an_xid_cites_its_line_and_keeps_no_name_of_a_program(tmp_path):
    (verdict,) = of_texts(tmp_path, dmesg("one", "two", xid(48), xid(48))).verdicts
    assert [(e.name, e.value, e.source) for e in verdict.evidence] == [
        ("Xid 48, 2 times", "Ch 00000008", f"{tmp_path}/file0:3")
    ]


@pytest.mark.parametrize("order", [1, -1], ids=["oldest first", "newest first"])
def test_the_latest_xid_154_tells_the_recovery(tmp_path, order):
    lines = [
        syslog("Mar  2", xid(154, "changed from 0x0 (None) to 0x1 (GPU Reset Required)")),
        syslog("Mar  3", xid(154, "changed from 0x1 (GPU Reset Required) to 0x2 (Node Reboot Required)")),
    ]
    (verdict,) = of_texts(tmp_path, "".join(lines[::order])).verdicts
    assert "power-cycle" in verdict.remedy and "to 0x2" in verdict.evidence[0].value


@pytest.mark.parametrize(("top", "advice"), [("3fffffffff", "has room"), ("37ffffffff", "do not let")])
def test_small_bar_gives_the_window_of_all_cards_and_realloc_only_with_room(tmp_path, top, advice):
    log = dmesg(f"pci_bus 0000:00: root bus resource [mem 0x2000000000-0x{top} window]")
    (verdict,) = of_texts(tmp_path, lspci(gpu={"bar": "256M"}, gpus=4), log).verdicts
    assert "0000:00:01.0 needs a window of 128 GiB for the 4 cards" in verdict.remedy and "echo 15 >" in verdict.remedy
    assert advice in verdict.remedy and ("pci=realloc" in verdict.remedy) == (advice == "has room")


@pytest.mark.parametrize(
    ("lines", "state"),
    [
        ((), "unknown"),
        (("found companion CMDQV device: NVDA200C:00",), "present"),
        (("found companion CMDQV device: NVDA200C:00", "allocated 524288 entries for vcmdq0"), "in use"),
        (("found companion CMDQV device: NVDA200C:00", "Detected disable_cmdqv=true"), "off"),
    ],
)
def test_iommu_contention_says_what_became_of_cmdqv(tmp_path, lines, state):
    profile = files.perf_script((50, 7, "arm_smmu_cmdq_issue_cmdlist;iommu_unmap"), (200, 7, "vfs_read"))
    (verdict,) = of_texts(tmp_path, profile, dmesg(BOOT, *lines)).verdicts
    assert {evidence.name: evidence.value for evidence in verdict.evidence}["CMDQV"] == state


def test_a_report_with_children_counts_own_time_against_busy_time(tmp_path):
    (verdict,) = of_texts(tmp_path, files.PERF_REPORT).verdicts
    assert verdict.summary == "80% of busy CPU time goes to IOMMU invalidations, driven by DMA unmap"
