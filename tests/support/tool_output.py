"""Simulated output of diagnostic tools, in their old and new layouts."""

import json
import textwrap

RULE = "+-------------------------------+----------------------+----------------------+\n"
BUSY = {"util": "100%", "watts": "650W", "limit": "700W", "mib": 70000, "temp": "62C", "fan": "N/A", "ecc": "0"}
SPINS, IDLE = {"watts": "120W", "temp": "36C"}, {"util": "0%", "watts": "110W", "temp": "34C"}
EMPTY = IDLE | {"mib": 1, "pid": None}
DEAD = dict.fromkeys(("util", "watts", "limit", "temp", "fan", "ecc"), "ERR!")


def eight(usual=None, **changed):
    """Eight GPUs' values. `g5={...}` changes those of GPU 5."""
    return [(usual or {}) | changed.get(f"g{index}", {}) for index in range(8)]


def smi_table(gpus, *, old=False):
    text = f"Tue Mar  4 07:52:19 2025\n{RULE}| NVIDIA-SMI {'352.39' if old else '550.90.07'}{' ' * 56}|\n{RULE}"
    processes = ""
    for index, own in enumerate(gpus):
        gpu = BUSY | {"pid": 7000 + index, "mig": "Disabled", "name": "Acme 100"} | own
        bus = f"0000:{16 + index:02X}:00.0     Off" if old else f"00000000:{16 + index:02X}:00.0 Off"
        text += f"| {index:3}  {gpu['name']:<19} On  | {bus} | {gpu['ecc']:>20} |\n"
        text += f"|{gpu['fan']:>4} {gpu['temp']:>5}    P0 {gpu['watts']:>6} / {gpu['limit']:>4} |"
        text += f" {gpu['mib']:6}MiB / 81559MiB | {gpu['util']:>7}      Default |\n"
        text += RULE if old else f"|{' ' * 31}|{' ' * 22}| {gpu['mig']:>20} |\n{RULE}"
        if gpu["pid"]:
            processes += f"| {index:4} {'' if old else '  N/A  N/A'} {gpu['pid']:9}  C   python {gpu['mib']:30}MiB |\n"
    return f"{text}\n| Processes:{' ' * 66}|\n{processes}{RULE}"


def _row(label, value, width=46):
    return f"| {label:<25} | {value:<{width}} |\n"


def diag(*rows):
    """Each row is a label and a value, which is cut as dcgmi cuts it."""
    rule = "+---------------------------+------------------------------------------------+\n"
    text = f"Successfully ran diagnostic for group.\n{rule}{_row('Diagnostic', 'Result')}{rule.replace('-', '=')}"
    text += "|-----  Deployment  --------+------------------------------------------------|\n"
    for label, value in rows:
        text += "".join(_row("" if at else label, value[at : at + 45]) for at in range(0, len(value), 45))
    return text + rule


def diag_3(message, test="Diagnostic"):
    return diag(("Denylist", "Pass"), (test, "Pass - GPUs: 0, 1, 3"), ("", "Fail - GPU: 2"), ("Warning", message))


def diag_4(message, test="memory", status="Fail"):
    devices = (("", "GPU0: Pass"), ("", f"GPU2: {status}"), ("Warning: GPU2", message), ("", "GPU3: Pass"))
    return diag(("DCGM Version", "4.2.3"), (test, status), *devices, ("pcie", "Skip"), ("", "GPU0: Skip"))


def diag_json(message, version, indent="\t"):
    failed = {
        2: {"gpu_ids": "2", "status": "Fail", "warnings": message},
        3: {
            "gpu_id": "2",
            "info": "GPU 2 had 0 faulty memory elements",
            "status": "Fail",
            "warnings": [{"warning": message}],
        },
        4: {"entity_group": "GPU", "entity_id": 2, "status": "Fail", "warnings": [{"error_id": 1, "warning": message}]},
    }[version]
    test = {"name": "Diagnostic", "results": [{"gpu_id": "0", "status": "Pass"}, failed]}
    test |= {"test_summary": {"status": "Fail"}} if version == 4 else {}
    name = "DCGM Diagnostic" if version == 4 else "DCGM GPU Diagnostic"
    body = {name: {"test_categories": [{"category": "Hardware", "tests": [test]}]}}
    return json.dumps(body, indent=indent, separators=(",", " : ")) + "\n"


def health(message="", system="Memory system", status="Failure"):
    rows = [("Overall Health", status if message else "Healthy")]
    if message:
        rows += [("GPU", ""), ("-> 2", status), ("   -> Errors", ""), (f"      -> {system}", status)]
        rows += [("", line) for line in textwrap.wrap(message, 50)]
    return f"| {'Health Monitor Report':<84} |\n" + "".join(_row(*row, width=56) for row in rows)


def health_json(message):
    errors = {"Errors": {"children": {"Memory system": {"overflow": textwrap.wrap(message, 50), "value": "Failure"}}}}
    body = {
        "GPU": {"children": {"2": {"children": errors, "value": "Failure"}}},
        "Overall Health": {"value": "Failure"},
    }
    return json.dumps({"body": body, "header": ["Health Monitor Report"]}, indent="\t") + "\n"


def amd_table(*gpus):
    """Each GPU is its uncorrectable errors, watts and utilisation."""
    return "| AMD-SMI 26.0.2      amdgpu version: 6.16.13  ROCm version: 7.0.2    |\n" + "".join(
        f"| 0000:{16 + index:02x}:00.0    AMD Instinct MI300X | 0 %      49 °C   {errors}          {watts}/750 W |\n"
        f"|   {index}       0       3        SPX/NPS1 | {util} %        N/A           150000/196288 MB |\n"
        for index, (errors, watts, util) in enumerate(gpus)
    )


def amd_values(*lines):
    return "GPU: 0\n    ECC:\n        TOTAL_UNCORRECTABLE_COUNT: 0\n\nGPU: 2\n" + "".join(
        f"    {one}\n" for one in lines
    )


def amd_monitor(errors=0, watts=700):
    return (
        "GPU  XCP  POWER  PWR_CAP   GPU_T   GFX_CLK   GFX%   ENC%  SINGLE_ECC  DOUBLE_ECC      VRAM_USAGE\n"
        + "".join(
            f"  {index}    0  {watts} W    750 W   75 °C  2100 MHz  100 %    N/A          12  {count:10}"
            "   90.3/ 192.0 GB\n"
            for index, count in enumerate((0, 0, errors))
        )
    )


def xgmi(*states):
    rows = (f"GPU{index}   0000:0{index}:00.0  {'  '.join(own)}\n" for index, own in enumerate(states))
    return f"XGMI LINK STATUS:\n       bdf           link_status\n{''.join(rows)}* U:Up D:Down X:Disabled\n"


ROCM_LAYOUTS = (
    "GPU  Temp   AvgPwr  SCLK    MCLK     Fan  Perf  PwrCap  VRAM%  GPU%\n"
    "{index}    47.0c  {watts}.0W   1700Mhz  1600Mhz  0%   auto  750.0W   {vram}%   {util}%",
    "Device  [Model : Revision]    Temp        Power     Partitions      SCLK   MCLK     Fan  Perf   "
    " PwrCap  VRAM%  GPU%\n"
    "{index}       [0x74a1 : 0x00]       40.0°C      {watts}.0W    NPS1, SPX  2100Mhz  1300Mhz  0%  auto"
    "  750.0W  {vram}%  {util}%",
    "Device  Node  IDs              Temp    Power  Partitions          SCLK  MCLK   Fan    Perf   "
    " PwrCap  VRAM%  GPU%\n"
    "{index}       2     0x74a1,   34495  43.0°C  {watts}.0W   NPS1, SPX, 0   2100Mhz  900Mhz  0%  auto "
    " 750.0W  {vram}%  {util}%",
)


def rocm(*lines):
    return "\n".join(
        ("========== ROCm System Management Interface ==========", *lines, "===== End of ROCm SMI Log =====\n")
    )


def rocm_table(watts, layout=ROCM_LAYOUTS[2], vram=80, util=100):
    header, row = layout.split("\n")
    return rocm(header, *(row.format(index=index, watts=watts, vram=vram, util=util) for index in range(4)))


def rocm_ras(correctable, uncorrectable):
    header = "         Block       Status    Correctable Error  Uncorrectable Error"
    return rocm("GPU[2]: \tRAS INFO", header, f"           UMC        ENABLED   {correctable:16} {uncorrectable:20}")


SMARTCTL = (
    "smartctl 7.2 2020-12-30 r5155 [x86_64-linux-5.15.0] (local build)\n\n=== START OF READ SMART DATA SECTION ===\n"
)


def smartctl_nvme(warning=0, celsius=41, used=2, errors="0", device="nvme1"):
    return f"""$ sudo smartctl -a /dev/{device}
{SMARTCTL}Warning  Comp. Temp. Threshold:     80 Celsius
SMART overall-health self-assessment test result: {"FAILED!" if warning else "PASSED"}

SMART/Health Information (NVMe Log 0x02)
Critical Warning:                   {warning:#04x}
Temperature:                        {celsius} Celsius
Percentage Used:                    {used}%
Unsafe Shutdowns:                   44
Media and Data Integrity Errors:    {errors}
Error Information Log Entries:      5,122
Temperature Sensor 1:               85 Celsius
"""


def smart_log(warning="0", temperature="38 C", errors="0"):
    return f"""Smart Log for NVME device:nvme3 namespace-id:ffffffff
critical_warning\t\t\t: {warning}
temperature\t\t\t\t: {temperature}
available_spare\t\t\t\t: 100%
percentage_used\t\t\t\t: 3%
endurance group critical warning summary: 0
media_errors\t\t\t\t: {errors}
num_err_log_entries\t\t\t: 2,110
"""


def smartctl_ata(result="PASSED", reallocated=0, pending=0, failed="-"):
    return f"""# smartctl -a /dev/sda
{SMARTCTL}SMART overall-health self-assessment test result: {result}
ID# ATTRIBUTE_NAME          FLAG     VALUE WORST THRESH TYPE      UPDATED  WHEN_FAILED RAW_VALUE
  1 Raw_Read_Error_Rate     0x000f   083   064   044    Pre-fail  Always       -       203948211
  5 Reallocated_Sector_Ct   0x0033   100   100   010    Pre-fail  Always   {failed:^11} {reallocated}
190 Airflow_Temperature_Cel 0x0022   066   038   040    Old_age   Always   In_the_past 34 (Min/Max 30/62)
197 Current_Pending_Sector  0x0012   100   100   000    Old_age   Always       -       {pending}
199 UDMA_CRC_Error_Count    0x003e   200   200   000    Old_age   Always       -       17
"""


def smartctl_scsi(status="OK", uncorrected=0):
    return f"""{SMARTCTL}SMART Health Status: {status}
Current Drive Temperature:     33 C
Drive Trip Temperature:        60 C
Elements in grown defect list: 0
read:   3051877123      12         0  3051877135         12     91544.120           {uncorrected}
write:         0        0         0         0          0      20412.771           0
Non-medium error count:       31
"""


DOWN = {"state": "Down", "physical": "Polling", "rate": 10}
NEVER_CABLED = DOWN | {"lid": 65535, "sm": 0}
ETHERNET = {"layer": "Ethernet", "lid": 0, "sm": 0}
PORT_LAYOUTS = {
    "ibstat": "CA 'mlx5_{index}'\n\tCA type: MT4129\n\tNumber of ports: 1\n\tPort 1:\n\t\tState: {state}\n"
    "\t\tPhysical state: {physical}\n\t\tRate: {rate}\n\t\tBase lid: {lid}\n\t\tSM lid: {sm}\n\t\tLink"
    " layer: {layer}\n",
    "ibstatus": "Infiniband device 'mlx5_{index}' port 1 status:\n\tbase lid:\t {lid:#x}\n\tsm lid:\t\t {sm:#x}\n"
    "\tstate:\t\t 4: {upper}\n\tphys state:\t 5: {physical}\n\trate:\t\t {rate} Gb/sec (4X NDR)\n"
    "\tlink_layer:\t {layer}\n\n",
    "ibv_devinfo": "hca_id:\tmlx5_{index}\n\tvendor_part_id:\t\t\t4129\n\t\tport:\t1\n"
    "\t\t\tstate:\t\t\tPORT_{upper} (4)\n"
    "\t\t\tsm_lid:\t\t\t{sm}\n\t\t\tport_lid:\t\t{lid}\n\t\t\tlink_layer:\t\t{layer}\n\t\t\tactive_width:\t\t4X (2)\n"
    "\t\t\tactive_speed:\t\t{lane} Gbps (128)\n\t\t\tphys_state:\t\t{physical} (5)\n\n",
}


def ports(changes, tool="ibstat"):
    usual = {"state": "Active", "physical": "LinkUp", "rate": 400, "sm": 3, "layer": "InfiniBand"}
    every = (usual | {"index": index, "lid": 20 + index} | own for index, own in enumerate(changes))
    return "".join(PORT_LAYOUTS[tool].format(**one, upper=one["state"].upper(), lane=one["rate"] / 4) for one in every)


def perfquery(*, extended=False, lid=88, words=2**32 - 1, **changed):
    counters = {"SymbolErrorCounter": 0, "LinkErrorRecoveryCounter": 0, "LinkDownedCounter": 1, "PortRcvErrors": 0}
    counters |= {"PortXmitData": words, "PortRcvData": words, "PortXmitWait": 9000}
    counters |= dict.fromkeys(("PortXmitPkts", "PortRcvPkts"), words // 1000 if extended else words)
    rows = (f"{name + ':':.<33}{total}\n" for name, total in (counters | changed).items())
    return f"# Port {'extended ' * extended}counters: Lid {lid} port 1 (CapMask: 0x5A00)\n{''.join(rows)}"


def nccl_tests(errors="0", verdict="0 OK", column="#wrong", start="# nThread 1 nGpus 1"):
    right = "N/A" if errors == "N/A" else "0" if column == "#wrong" else "2e-07"
    rows = (
        f"  {size:10} {size // 4:10}     float     sum      -1    20.0   50.00   90.00  {right:>6}   "
        f" 20.0   50.00   90.00 {own:>6}\n"
        for size, own in ((1 << 20, right), (1 << 21, errors), (1 << 22, errors))
    )
    ranks = (f"#  Rank  {rank} Group  0 Pid  300 on  gpu{rank} device  0 [0x10] Acme 100\n" for rank in range(2))
    text = f"{start} minBytes 1048576 maxBytes 4194304 step: 2(factor)\n{''.join(ranks)}"
    text += f"#       size    count   type  redop  root{f'   time  algbw  busbw {column}' * 2}\n{''.join(rows)}"
    return text + (f"# Out of bounds values : {verdict}\n# Avg bus bandwidth    : 90 \n" if verdict else "")


def smi_csv(*rows, header="index, utilization.gpu [%], power.draw [W], power.limit [W], memory.used [MiB]"):
    return "".join(f"{row}\n" for row in (header, *rows))


def dmon(sm, mem, runs=1):
    rows = "".join(f"    {index}    120     36     40    {sm:3}    {mem:3}   2619   1980\n" for index in range(4))
    return (
        "# gpu    pwr  gtemp  mtemp     sm    mem   mclk   pclk\n# Idx      W      C      C      %     "
        " %    MHz    MHz\n" + rows * runs
    )


REMAP_FAILED = "GPU 2 had uncorrectable memory errors and row remapping failed. Run a field diagnostic on the GPU."
GPU_BURN = (
    "100.0%  proc'd: 90 (51000 Gflop/s) - 90 (50000 Gflop/s)   errors: 0 - 7\nTested 2 GPUs:\n"
    "\tGPU 0: OK\n\tGPU 1: FAULTY\n"
)
# A faulty output of each kind, with its case.
FAULTS = {
    "dcgmi diag": ("gpu-fault", diag_4(REMAP_FAILED)),
    "dcgmi diag -j": ("gpu-fault", diag_json(REMAP_FAILED, 4)),
    "dcgmi health": ("gpu-fault", health(REMAP_FAILED)),
    "nvidia-smi": ("gpu-starved", smi_table([SPINS, IDLE, SPINS])),
    "nvidia-smi's error": ("gpu-fault", "$ nvidia-smi\nNo devices were found\n"),
    "nvidia-smi --query-gpu": (
        "gpu-starved",
        smi_csv(*(f"{index}, 100 %, 120.5 W, 700.00 W, 70000 MiB" for index in range(3))),
    ),
    "nvidia-smi dmon": ("gpu-starved", dmon(100, 0)),
    "amd-smi": ("gpu-fault", amd_table((0, 700, 100), (2, 140, 0))),
    "amd-smi metric": ("gpu-fault", amd_values("ECC:", "    TOTAL_UNCORRECTABLE_COUNT: 3")),
    "amd-smi monitor": ("gpu-fault", amd_monitor(errors=1)),
    "rocm-smi": ("gpu-starved", rocm_table(190)),
    "rocm-smi --showrasinfo": ("gpu-fault", rocm_ras(0, 4)),
    "smartctl": ("storage-health", smartctl_ata(pending=16)),
    "nvme smart-log": ("storage-health", smart_log(warning="0x4")),
    "ibstat": ("rdma-link", ports([{}, DOWN, {}])),
    "ibv_devinfo": ("rdma-link", ports([{}, DOWN, {}], "ibv_devinfo")),
    "perfquery": ("rdma-link", perfquery() + perfquery(SymbolErrorCounter=900)),
    "nccl-tests": ("data-corruption", nccl_tests("17", "2 FAILED")),
    "gpu-burn": ("data-corruption", GPU_BURN),
}
# By its name in `unjudged.OTHER_OUTPUTS`, a line of each.
OTHERS = {
    "sacct": "JobID           JobName  Partition      State ExitCode",
    "squeue": "JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)",
    "scontrol show job": "   JobState=RUNNING Reason=None Dependency=(null)",
    "seff": "CPU Efficiency: 12.50% of 08:00:00 core-walltime",
    "kubectl describe pod": "    Restart Count:  0",
    "kubectl get pods": "NAME        READY   STATUS    RESTARTS   AGE",
    "perftest, such as ib_write_bw": " #bytes     #iterations    BW peak[Gb/sec]    BW average[Gb/sec]",
    "ibdev2netdev": "mlx5_0 port 1 ==> ib0 (Down)",
    "iblinkinfo": '   12    1[  ] ==( 4X      106.25 Gbps Active/  LinkUp)==>   3    9[  ] "leaf" ( )',
    "ibqueryerrors": 'Errors for "gpu17 mlx5_0"',
    "mlxlink": "Loopback Mode                   : No Loopback",
    "rdma link": "link mlx5_0/1 state ACTIVE physical_state LINK_UP netdev eth2",
    "iperf": "[  5]   0.00-10.00  sec  27.4 GBytes  23.5 Gbits/sec    0   sender",
    "top": "%Cpu(s): 12.0 us,  1.0 sy,  0.0 ni, 87.0 id",
    "uptime": " 10:00:01 up 3 days,  2 users,  load average: 8.00, 8.01, 7.90",
    "ps": "USER   PID %CPU %MEM    VSZ   RSS TTY  STAT START   TIME COMMAND",
    "free": "               total        used        free      shared  buff/cache   available",
    "vmstat": " r  b   swpd   free   buff  cache   si   so",
    "mpstat or sar": "10:00:01  CPU    %usr   %nice    %sys %iowait",
    "df": "Filesystem      Size  Used Avail Use% Mounted on",
    "/proc/meminfo": "MemTotal:       2113488220 kB",
    "gpustat": "[0] Acme 100 | 36°C,   0 % |     1 / 81559 MB |",
    "fio": "  read: IOPS=2861, BW=2861MiB/s (3000MB/s)(27.9GiB/10001msec)",
    "collect_env": "Is debug build: False",
    "ds_report": "DeepSpeed general environment info:",
    "nvidia-smi -L": "GPU 0: Acme 100 (UUID: GPU-4e1b7c02)",
    "nvcc --version": "Cuda compilation tools, release 12.4, V12.4.131",
    "deviceQuery": "  CUDA Capability Major/Minor version number:    9.0",
    "p2pBandwidthLatencyTest": "P2P Connectivity Matrix",
    "nvbandwidth": "nvbandwidth Version: v0.7",
    "dcgmi discovery": "| GPU ID | Device Information        |",
    "dcgmi dmon": "#Entity   SMACT",
    "rocminfo": "HSA System Attributes",
    "lscpu": "Thread(s) per core:  2",
    "numactl --hardware": "node 0 cpus: 0 1 2 3",
    "lsblk": "NAME    MAJ:MIN RM  SIZE RO TYPE MOUNTPOINTS",
    "nvme list": "Node   SN   Model   Namespace Usage   Format   FW Rev",
    "sinfo": "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST",
    "scontrol show node": "   CPUAlloc=0 CPUEfctv=112 CPUTot=112 CPULoad=0.10",
    "kubectl describe node": "Allocatable:",
    "pip list": "Package    Version",
}
SEEDS = [
    "\n".join(text for _, text in FAULTS.values() if len(text) < 1500),
    *(text for _, text in FAULTS.values()),
    *(f"{OTHERS[name]}\n" for name in ("sacct", "iperf", "top", "lscpu")),
    smartctl_nvme() + smartctl_scsi(),
    xgmi("UUX", "UDX"),
    health_json(REMAP_FAILED),
]
