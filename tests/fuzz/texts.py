"""Simulated files of every kind, as seeds. Which reader each is for, the readers say themselves."""

import json

from support import files, job_errors, kernel_lines, server_pages, tool_output, trace_files
from support import job_files as job
from support.trees import config_space

NCCL_TESTS = """# Collective test starting: all_reduce_perf
# nThread 1 nGpus 1 minBytes 1024 maxBytes 4096 step: 2(factor) warmup iters: 5 iters: 20 validation: 1
#  Rank  0 Group  0 Pid 300 on node-a device  0 [0x10] Acme 100
#  Rank  1 Group  0 Pid 301 on node-b device  0 [0x10] Acme 100
#    size   count   type  redop  root   time  algbw  busbw #wrong   time  algbw  busbw #wrong
     1024     256  float    sum    -1   20.0   0.05   0.05      0   20.0   0.05   0.05      0
     2048     512  float    sum    -1node-a:300:310 [0] NCCL INFO Launch mode Parallel
   20.0   0.10   0.10      0   20.0   0.10   0.10      0
     4096    1024  float    sum    -1   20.0   0.20   0.25      0   20.0   0.20   0.20      0
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 0.13
"""
TRAINING = "world_size = 8, global batch size: 16\n" + "".join(
    f"step {step} | step_time_ms: 25{step}.5 | 12,500 tokens/s | tps: 1.2e3 | {step}/100 [00:12<00:12, 4.00it/s]\n"
    for step in range(4)
)
_FIO_JOB = {"jobname": "seq", "error": 0, "elapsed": 11, "job options": {"rw": "read", "bs": "1M", "size": "4g"}}
_FIO_JOB |= {"read": {"bw_bytes": 3000000000, "bw": 2929687, "runtime": 10000}, "write": {"bw": 0, "runtime": 0}}
FIO = json.dumps({"fio version": "fio-3.33", "timestamp": 1790000000, "jobs": [_FIO_JOB] * 2}, indent=1) + "\n"
MOUNTSTATS = """device filer:/sets mounted on /my\\040data with fstype nfs statvers=1.1
\tbytes:\t1 2 3 4 5000 6 7 8
\t   READ: 900 901 0 0 0 0 8000 9000
\t  WRITE: 10 10 0 0 0 0 80 90
"""
LLITE = "snapshot_time 1.5 secs.nsecs\nread_bytes 9 samples [bytes] 1 9 4096\nread 9 samples [usecs] 1 9 7000 7\n"
_BOOT = files.dmesg(
    "Linux version 6.8.0 (gcc)",
    "pci_bus 0000:00: root bus resource [mem 0x80000000-0xdfffffff window]",
    "pci 0000:00:01.0: PCI bridge to [bus 3b]",
    "pci 0000:3b:00.0: [10de:2330] type 00 class 0x030200",
    "pci 0000:3b:00.0: reg 0x14: [mem 0x2000000000-0x200fffffff 64bit pref]",
    "pci 0000:3b:00.0: BAR 1 [mem size 0x800000000 64bit pref]: can't assign; no space",
    "NVRM: BAR1 is 0M @ 0x0 (PCI:0000:3b:00.0)",
    "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.54.15",
    "NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x24:0x72:1417)",
    "pcieport 0000:00:01.0: PCIe Bus Error: severity=Uncorrected (Fatal), type=Data Link Layer",
    *map(files.xid, (13, 48, 63, 94, 119, 154)),
)
_NCCL = files.nccl(
    "NCCL version 2.21.5+cuda12.4",
    "NCCL_IB_QPS_PER_CONNECTION set by environment to 1.",
    "NCCL_IB_DISABLE set by environment to 0.",
    "NET/IB : Using [0]mlx5_bond_0:1/RoCE [RO]; OOB eth0:10.0.0.1<0>",
    "Loading topology file /etc/topology.xml",
    "GPU Direct RDMA Disabled for GPU 3b000 / HCA 0 (distance 8 > 5)",
    "comm 0x5500 rank 0 nranks 16 cudaDev 0 busId 3b000 - Init COMPLETE",
    *files.channels("IB/0/GDRDMA", 1),
    *files.channels("Socket/0", 1, "send"),
)
_SMI = """    ECC Errors
        Volatile
            DRAM Uncorrectable            : 2
    BAR1 Memory Usage
        Total                             : 256 MiB
        Used                              : 250 MiB
    Clocks
        SM                                : 900 MHz
    Max Clocks
        SM                                : 1980 MHz
    Temperature
        GPU Current Temp                  : 88 C
    Processes
        Process ID                        : 70
"""
_CONFIG = b"\xde\x10\x30\x23" + bytes(6) + b"\x02\x03" + config_space(resizable=(8, 15))[12:0x110]
OTHERS = [
    *server_pages.SEEDS,
    _BOOT,
    "".join(f"Dec 25 01:47:03 node kernel: {line}\n" for line in _BOOT.splitlines()),
    f"4,900,5000000,-;{files.xid(79)}\n",
    _NCCL,
    _NCCL.partition("\n")[2],
    NCCL_TESTS,
    NCCL_TESTS.partition("\n")[2],
    TRAINING,
    FIO,
    "Start of NVIDIA bug report log file.\nuname: Linux gpu1 6.8.0\n" + _BOOT,
    MOUNTSTATS,
    LLITE,
    "Driver Version : 550.54.15\nAttached GPUs : 2\n" + files.smi(more=_SMI) + files.smi("11", dram=1, watts=90),
    "3b:00.0 3D controller: NVIDIA Corporation Device 2330\n"
    + "".join(f"{at:02x}: {_CONFIG[at : at + 16].hex(' ')}\n" for at in range(0, len(_CONFIG), 16)),
    '<system version="1">\n<!-- a -->\n<cpu numaid="0"><pci busid="0000:3b:00.0" class="0x030200"/></cpu>\n</system>\n',
    "GPU 0: Acme 100 (UUID: GPU-1)\n\t Link 0: 25 GB/s\n\t Link 1: <inactive>\n"
    "GPU 1: Acme 100 (UUID: GPU-2)\n\t Link 0: 25 GB/s\n\t Link 1: 25 GB/s\n",
    "".join(f"python;main;step{number};qi_submit_sync_[k] {100 + number}\n" for number in range(21)),
    files.perf_script((2, 7, "qi_submit_sync;iommu_unmap"), (1, 0, "intel_idle"), (1, 8, "at::sum<int>(float)")),
    '{\n// a comment\n"properties": {"allow_compat_mode": true, /* so */ "force_compat_mode": true}\n}\n',
    " GDS release version: 1.7.0\n DRIVER CONFIGURATION:\n NVMe : Unsupported\n NFS : nvfs\n CUFILE CONFIGURATION:\n",
    "CA 'mlx5_0'\n\tCA type: MT4129\n\tPort 1:\n\t\tState: Active\n\t\tRate: 400\n\t\tLink layer: InfiniBand\n",
    "Device r/s rkB/s rrqm/s %util\nnvme0n1 10.00 40.00 0.00 1.50\n",
    "\tGPU0\tGPU1\tCPU Affinity\nGPU0\t X \tNV18\t0-7\nGPU1\tNV18\t X \t0-7\n",
    "| NVIDIA-SMI 550.54.15 |\n|   0  Acme 100  On  |   00000000:3B:00.0 Off |  0 |\n"
    "| N/A 35C P0  114W / 700W |  61739MiB / 81559MiB |  100%  Default |\n",
    "".join(f"gpu{host}: {line}\n" for host in (1, 2) for line in files.MDSTAT.splitlines()),
    "".join(f"2026-12-25 01:47:03 [rank 3] {line}\n" for line in files.smi().splitlines()),
    job.traceback("KeyError: 'a'", 2) + job.timeouts(0, 1) + job.dump_signal(3, 70, 69) + job.torchrun({0: -6, 2: 1}),
    "world_size=4\n" + job.timeouts(0, 1) + job.timeout(2, 9, "BROADCAST", group="5(tp)", in_group=0),
    job.traceback(job.GLOO_TIMEOUT, None, "barrier") + "srun: error: gpu17: tasks 0-2,5: Out Of Memory\n",
    job.ras(job.behind(11)) * 2,
    job.ras_json({0: 9, 1: 8, 2: "unresponsive"}) + job.ras_json({0: 9, 1: 8, 2: "considered_dead"}, second=60),
    job.stack(job.IN_ALL_REDUCE, options="--local-rank=0") + job.stack(job.IN_LOADER, 701),
    job.stack_json(job.IN_LOADER) * 2,
]
_ENTRIES = [*job.waiting(9), job.call(3, "recv 0<-1", "scheduled", group="1")]
DUMPS = [job.dump(_ENTRIES, 2, [(0, 1)], as_json=as_json) for as_json in (False, True)]
OTHERS.append("2026-12-25T01:47:03.5Z stdout P " + DUMPS[1].decode())
# A few samples of a profile are as good as hundreds.
TEXTS = [text.encode()[:6000] for text in (*(text for _, text in files.FAULTS.values()), *OTHERS)] + DUMPS
TEXTS += [text.encode() for module in (job_errors, kernel_lines, tool_output, trace_files) for text in module.SEEDS]
