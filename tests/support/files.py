"""Simulated output of the tools that `analyze` reads, and a way to have it judged with no process of its own."""

from stallwatch.cli.offline.analysis import AnalyzeOptions, analyze_paths
from stallwatch.config import Config


def analyzed(*paths):
    result = analyze_paths(list(map(str, paths)), AnalyzeOptions(Config()))
    assert not [entry for entry in result.unchecked if "failed" in entry.reason]
    return result


def of_texts(folder, *texts):
    paths = [folder / f"file{number}" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text.encode() if isinstance(text, str) else text)
    return analyzed(*paths)


def ends(result):
    """By case: `drain`, the kind of its worst verdict, or how else it ended."""
    found = {entry.case: "unchecked" for entry in result.unchecked}
    found |= dict.fromkeys(result.ruled_out, "ruled out") | dict.fromkeys(result.not_applicable, "not applicable")
    return found | {v.case: "drain" if v.drain else v.kind for v in reversed(result.verdicts)}


def raised(result):
    return {verdict.case for verdict in result.verdicts if verdict.alarming}


def dmesg(*lines):
    return "".join(f"[{10 + number:5}.000001] {line}\n" for number, line in enumerate(lines))


def xid(code, text="Ch 00000008", bus="3b"):
    return f"NVRM: Xid (PCI:0000:{bus}:00): {code}, pid=4242, name=secret-project, {text}"


def nccl(*messages, nodes=2, host="node-a"):
    head = [f"comm 0x5500 rank 0 nRanks {8 * nodes} nNodes {nodes} localRanks 8 localRank 0 MNNVL 0"] if nodes else []
    return "".join(f"{host}:300:310 [0] NCCL INFO {message}\n" for message in (*head, *messages))


def channels(route, count=4, side="receive"):
    return [f"Channel {number:02}/0 : 8[0] -> 0[0] [{side}] via NET/{route}" for number in range(count)]


def lspci_bridge(address, bus, port, *, speed=16, width=16, acs="-"):
    return f"""{address} PCI bridge: Acme Switch (rev 01)
\tBus: primary={address[:2]}, secondary={bus}, subordinate=ff, sec-latency=0
\tCapabilities: [40] Express (v2) {port} Port (Slot+), MSI 00
\t\tLnkCap:\tPort #0, Speed 16GT/s, Width x16, ASPM not supported
\t\tLnkSta:\tSpeed {speed}GT/s, Width x{width}
\tCapabilities: [f24 v1] Access Control Services
\t\tACSCap:\tSrcValid+ TransBlk+ ReqRedir+ CmpltRedir+ UpstreamFwd+ EgressCtrl+ DirectTrans+
\t\tACSCtl:\tSrcValid+ TransBlk- ReqRedir{acs} CmpltRedir{acs} UpstreamFwd+ EgressCtrl- DirectTrans-

"""


def lspci_card(address, kind="3D controller: NVIDIA Corporation Device 2330", *, speed=16, width=16, bar="32G"):
    return f"""{address} {kind} (rev a1)
\tRegion 0: Memory at b7000000 (32-bit, non-prefetchable) [size=16M]
\tRegion 1: Memory at {"2000000000" if bar else "<unassigned>"} (64-bit, prefetchable) [size={bar or "32G"}]
\tCapabilities: [60] Express (v2) Endpoint, MSI 00
\t\tLnkCap:\tPort #0, Speed 32GT/s, Width x16, ASPM L1
\t\tLnkSta:\tSpeed {speed}GT/s (downgraded), Width x{width}
\tCapabilities: [134 v1] Physical Resizable BAR
\t\tBAR 1: current size: {bar or "32G"}B, supported: 256MB 512MB 1GB 16GB 32GB

"""


def lspci(*, gpu=None, nic=None, uplink=None, acs="-", root_acs="-", gpus=1):
    """A switch with GPUs and a NIC. The dicts are for those devices' own arguments."""
    parts = [
        lspci_bridge("00:01.0", "01", "Root", acs=root_acs),
        lspci_bridge("01:00.0", "02", "Upstream", **uplink or {}),
    ]
    for slot in range(gpus + 1):
        parts.append(lspci_bridge(f"02:0{slot}.0", f"1{slot}", "Downstream", acs=acs))
    parts += [lspci_card(f"1{slot}:00.0", **gpu or {}) for slot in range(gpus)]
    return "".join([*parts, lspci_card(f"1{gpus}:00.0", "Ethernet controller: Mellanox Technologies X", **nic or {})])


def smi(bus="10", *, busy=99, dram=40, watts=400, generation=4, width=16, brake="Not Active", mib=24000, more=""):
    return f"""GPU 00000000:{bus}:00.0
    Product Name                          : Acme 100
    PCI
        GPU Link Info
            PCIe Generation
                Max                       : 4
                Current                   : {generation}
            Link Width
                Max                       : 16x
                Current                   : {width}x
    Clocks Event Reasons
        Idle                              : Not Active
        HW Slowdown                       : {brake}
            HW Power Brake Slowdown       : {brake}
    FB Memory Usage
        Total                             : {mib} MiB
        Used                              : 1000 MiB
    Utilization
        Gpu                               : {busy} %
        Memory                            : {dram} %
    GPU Power Readings
        Power Draw                        : {watts}.00 W
        Current Power Limit               : 450.00 W
        Default Power Limit               : 450.00 W
{more}
"""


def perf_script(*stacks):
    """Each is (samples, PID, "innermost;outermost")."""
    return "".join(
        f"work {pid} [001] 12.000001:   1000 cycles:P: \n"
        + "".join(f"\tffffffff81000010 {name}+0x10 ([kernel.kallsyms])\n" for name in frames.split(";"))
        + "\n"
        for samples, pid, frames in stacks
        for _ in range(samples)
    )


def turbostat(mhz, busy="99.50", deep="0.00"):
    rows = [("-", "50.00", mhz, "0.00"), ("0", busy, mhz, "0.00"), *((cpu, "0.10", 1200, deep) for cpu in "123")]
    table = "".join(
        f"{cpu}\t{share}\t{clock}\t2000\t{100 - float(share) - float(c6):.2f}\t{c6}\n" for cpu, share, clock, c6 in rows
    )
    return f"38 * 100.0 = 3800.0 MHz max turbo 1 active cores\nCPU\tBusy%\tBzy_MHz\tTSC_MHz\tC1%\tC6%\n{table}"


def ethtool(packets, pauses, name="eth2"):
    counters = {f"{side}_vport_rdma_unicast_packets": packets for side in ("rx", "tx")}
    counters |= {"rx_pause_ctrl_phy": pauses, "tx_pause_ctrl_phy": 5, "rx_crc_errors_phy": 0}
    return f"$ ethtool -S {name}\nNIC statistics:\n" + "".join(f"     {key}: {n}\n" for key, n in counters.items())


MDSTAT = """Personalities : [raid1]
md0 : active raid1 sdb1[2] sda1[0]
      1000 blocks [2/1] [U_]
      [==>.....]  recovery = 12.5% (125/1000) finish=3.0min speed=20000K/sec

unused devices: <none>
"""
SMART = '{\n"critical_warning": 0,\n"temperature": 310,\n"percent_used": 2,\n"media_errors": 12\n}\n'
CUFILE_LOG = " 01-02-2026 10:00:00:100 [pid=77 tid=77] NOTICE  cufio-drv:830 running in compatible mode\n"
SMI_XML = """<?xml version="1.0" ?>
<nvidia_smi_log>
\t<gpu id="00000000:10:00.0">
\t\t<clocks_event_reasons>
\t\t\t<clocks_event_reason_hw_thermal_slowdown>Active</clocks_event_reason_hw_thermal_slowdown>
\t\t</clocks_event_reasons>
\t</gpu>
</nvidia_smi_log>
"""
PERF_REPORT = """# Samples: 5K of event 'cycles'
# Children      Self  Command  Shared Object      Symbol
    90.00%     1.00%  fio      [kernel.kallsyms]  [k] do_syscall_64
            |
            ---do_syscall_64
               |
               |--40.00%--iommu_dma_unmap_page
               |          qi_submit_sync
               |
                --49.00%--nvme_queue_rq

    40.00%    40.00%  fio      [kernel.kallsyms]  [k] qi_submit_sync
            |
            ---do_syscall_64
               iommu_dma_unmap_page
               qi_submit_sync

    50.00%    50.00%  swapper  [kernel.kallsyms]  [k] intel_idle
"""
# A faulty file of each kind, with its case.
FAULTS = {
    "dmesg": ("gpu-fault", dmesg("eth0: link up", xid(79, "GPU has fallen off the bus."))),
    "nccl": ("host-memory-bounce", nccl("Using network IB", *channels("IB/0"))),
    "hcl": ("host-memory-bounce", "[12:00:00.1][HCL       ][info ][tid:1] Scale-Out provider - libfabric\n"),
    "lspci": ("pcie-acs", lspci(acs="+")),
    "smi": ("gpu-throttle", "==============NVSMI LOG==============\n\n" + smi(brake="Active")),
    "smi xml": ("gpu-throttle", SMI_XML),
    "mdstat": ("raid-rebuild", MDSTAT),
    "smart": ("storage-health", SMART),
    "cufile": ("gds-fallback", CUFILE_LOG),
    "turbostat": ("cpu-frequency", turbostat(1200, deep="99.00")),
    "ethtool": ("rdma-congestion", ethtool(10**9, 10**6) + ethtool(10**9 + 10**6, 2 * 10**6)),
    "perf report": ("iommu-contention", PERF_REPORT),
    "perf script": ("iommu-contention", perf_script((50, 7, "qi_submit_sync;iommu_unmap"), (200, 7, "vfs_read"))),
}


def node_folders(folder, count, *, named=True):
    """Writes a kernel log and lspci's output for each node. Most have the same fault, and a few have their own.

    Returns the node that has lost a GPU, the one with a narrow link, and the one with an older kernel.
    """
    names = [f"gpu{number:04}" for number in range(1, count + 1)]
    lost, narrow, older = (names[count * share // 7] for share in (2, 3, 5))
    for name in names:
        log = dmesg(f"Linux version {'5.15.0' if name == older else '6.8.0'} (gcc)", *[xid(79)] * (name == lost))
        header = f"Dec 25 01:47:03 {name} kernel: " * named
        (folder / name).mkdir(parents=True)
        (folder / name / "dmesg.txt").write_text("".join(header + line for line in log.splitlines(keepends=True)))
        acs = "-" if name.endswith("0") else "+"
        (folder / name / "lspci.txt").write_text(lspci(acs=acs, gpu={"width": 4} if name == narrow else None))
    return lost, narrow, older
