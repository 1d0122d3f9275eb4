"""Two snapshots of `/proc` and `/sys` as one string of bytes, so that names and contents alike can be damaged."""

import re

from fuzz.texts import LLITE, MOUNTSTATS
from stallwatch.probes.files.intake.memory_tree import MemoryTree
from support.files import FAULTS, MDSTAT
from support.trees import CPU, NODE, config_space, load, pci_function, process, resources

GPU = "0000:11:00.0"


def packed(*parts):
    """Each part gives the files of a snapshot, as for `support.trees.check`. The second has only those that differ."""
    first, second = (
        {"proc/uptime": f"{5000 + 10 * step}.00 1.00"} | {k: v for part in parts for k, v in part(step).items()}
        for step in (0, 1)
    )
    files = [*first.items(), *((f"+{name}", value) for name, value in second.items() if value != first.get(name))]
    return b"".join(
        f"\n@@{name}\n".encode() + (value if isinstance(value, bytes) else str(value).encode()) for name, value in files
    )


def unpacked(data):
    trees = MemoryTree("sooner"), MemoryTree("later")
    for name, _, content in (part.partition(b"\n") for part in re.split(rb"\n@@", data)):
        parts = [part for part in name.lstrip(b"+").decode(errors="replace").split("/") if part not in ("", ".", "..")]
        for tree in trees[name.startswith(b"+") :] if parts else ():
            tree.add(parts, content[3:].decode(errors="replace") if content.startswith(b"-> ") else content)
    return trees


def _under(folder, **files):
    return {f"{folder}/{name.replace('__', '.')}": value for name, value in files.items()}


def _cpus(step):
    files = {"proc/cpuinfo": "model name : Acme @ 2.00GHz", "proc/cmdline": "intel_idle.max_cstate=1 iommu=pt"}
    for cpu in (f"{CPU}/cpu0", f"{CPU}/cpu1"):
        files |= _under(f"{cpu}/cpufreq", cpuinfo_max_freq=3800000, scaling_max_freq=2000000, scaling_cur_freq=1200000)
        files |= _under(f"{cpu}/cpuidle/state1", name="C6", latency=290, disable=0, time=500000 * step)
        files |= _under(f"{cpu}/thermal_throttle", core_throttle_count=900 + 50 * step)
    files |= _under(f"{CPU}/cpu0/acpi_cppc", nominal_freq=2000, nominal_perf=20, reference_perf=10)
    return files | {
        f"{CPU}/cpu0/acpi_cppc/feedback_ctrs": f"ref:{1000 * step} del:{900 * step}",
        f"{CPU}/intel_pstate/max_perf_pct": 50,
        "proc/interrupts": f" CPU0 CPU1\n141: {900000 * step} 0 IR-PCI-MSI 3-edge mlx5_comp2@pci:0000:3b:00.0",
        "proc/softirqs": f" CPU0 CPU1\nNET_RX: {900000 * step} 0",
        "proc/stat": f"cpu0 {600 * step} 0 0 0 0 {100 * step} {300 * step} 0\n"
        f"cpu1 {1000 * step} 0 0 0 0 0 0 0\nbtime 17",
    }


def _cgroup(step):
    return {"sys/fs/cgroup/cgroup.controllers": "cpu io memory", "sys/dev/block/259:0": "-> ../../block/nvme0n1"} | {
        "proc/vmstat": f"pgfault {step}\npgscan_file {10**6 * step}\nworkingset_refault_file {10**6 * step}",
        "proc/meminfo": "MemTotal: 900000000 kB\nMemAvailable: 9000 kB",
        "proc/pressure/memory": f"some avg10=0.00 total={4000000 * step}",
        **_under(
            "sys/fs/cgroup/train",
            cgroup__procs=70,
            cpu__max="50000 100000",
            cpu__stat=f"nr_periods {100 * step}\nnr_throttled {90 * step}\nthrottled_usec {4000000 * step}",
            io__max="259:0 rbps=max wbps=max riops=500 wiops=max",
            io__stat=f"259:0 rbytes=1 wbytes=0 rios={4990 * step} wios=0",
            memory__max=8 << 30,
            memory__current=(8 << 30) - 4096,
            memory__stat=f"workingset_refault_file {10**6 * step}",
            memory__pressure=f"some avg10=0.00 total={4000000 * step}",
        ),
    }


def _numa(step):
    files = {f"proc/driver/nvidia/gpus/{GPU}/information": "Device Minor: 0", f"sys/bus/pci/devices/{GPU}/numa_node": 1}
    for node in (0, 1):
        files |= _under(
            f"{NODE}/node{node}",
            cpulist=node,
            distance=("10 21", "21 10")[node],
            numastat=f"numa_hit {5000 * step}\nnuma_miss {90000 * step * node}\n"
            f"numa_foreign {90000 * step * (1 - node)}",
            meminfo=f"Node {node} MemTotal: 67108864 kB\nNode {node} MemFree: 90000 kB",
        )
    return files | {
        "proc/70/numa_maps": "7f00 default anon=1 N0=900000 N1=10 kernelpagesize_kB=4",
        "proc/70/environ": b"WORLD_SIZE=16\0LOCAL_WORLD_SIZE=8\0RANK=0\0SLURM_JOB_ID=8812\0NCCL_IB_DISABLE=1\0",
        "proc/70/root/etc/nccl.conf": "NCCL_IB_QPS_PER_CONNECTION=1\nNCCL_TOPO_FILE=/gone.xml",
        "proc/70/maps": "7f00-7f10 r-xp 00000000 08:01 99 /usr/lib/libnccl.so.2",
        "proc/70/io": f"rchar: {step}\nsyscw: {step}\nread_bytes: {step}\nwrite_bytes: {step}",
    }


def _container(step):
    variables = "WORLD_SIZE=16 LOCAL_WORLD_SIZE=8 HCCL_OVER_OFI=1 CUFILE_LOGFILE_PATH=/cufile.log"
    return {
        "proc/70/environ": variables.replace(" ", "\0").encode(),
        "proc/70/maps": "7f00-7f10 r-xp 00000000 08:01 99 /usr/lib/libcufile.so.0",
        "proc/70/fd/20": "-> /logs/hcl.log",
        "proc/70/root/logs/hcl.log": FAULTS["hcl"][1],
        "proc/70/root/cufile.log": FAULTS["cufile"][1].replace("77", "70"),
        "proc/70/root/etc/cufile.json": '{"properties": {"use_pci_p2pdma": true}} // so',
        "sys/module/nvidia/version": "550.54.15",
    }


def _storage(step):
    return {
        "proc/mdstat": MDSTAT,
        "proc/diskstats": f"259 0 nvme0n1 {9000 * step} 0 {72000 * step} {180000 * step} 9 0 9 9 0 {9000 * step} 0",
        "proc/self/mountstats": MOUNTSTATS.replace("90", f"9{step}"),
        "proc/self/mountinfo": "30 1 0:40 / /my\\040data rw - nfs4 filer:/sets rw",
        "sys/kernel/debug/lustre/llite/scratch-ffff8801/stats": LLITE.replace("9", f"9{step}"),
        **_under("sys/block/md1/md", level="raid1", sync_action="recover", degraded=1, sync_completed="600 / 1800"),
        **_under("sys/block/md1/md", sync_speed=1000, array_state="clean"),
        **_under("sys/block/nvme0n1/queue", scheduler="none [bfq]", nr_requests=64),
        **_under("sys/class/nvme/nvme0/hwmon3", temp1_input=74000, temp1_max=69850, temp1_alarm=0),
    }


def _fabric(step):
    port = "sys/class/infiniband/mlx5_0/ports/1"
    return {
        **_under(port, state="4: ACTIVE", rate="400 Gb/sec (4X NDR)", link_layer="InfiniBand"),
        **_under(f"{port}/counters", port_xmit_data=10**10 * step, port_xmit_packets=10**7 * step),
        **_under(f"{port}/counters", port_xmit_wait=10**9 * step, link_downed=step, symbol_error=500 * step),
        **_under(f"{port}/hw_counters", packet_seq_err=9000 * step, rp_cnp_handled=10**6 * step),
        **_under("sys/class/net/eth0", speed=100000, mtu=1500, operstate="up", **{"device/vendor": "0x15b3"}),
        "proc/net/dev": f"eth0: {10**9 * step} {10**6 * step} 0 {step} 0 0 0 0 {10**9 * step} 9 0 0 0 0 0 0",
        "proc/sys/net/core/rmem_max": 212992,
    }


def _pci(step):
    root = "0000:10:01.0"
    card = {"resource": resources(1 << 40, 256 << 20)[:114], "config": config_space(resizable=(8, 15))[:0x110]}
    card |= {"current_link_width": 8, "aer_dev_correctable": f"TOTAL_ERR_COR {900 * step}", "resource1_resize": "ff00"}
    return {
        **pci_function([root], 0x060400, config=config_space(4, acs=0x1D)[:0x110]),
        **pci_function([root, GPU], 0x030200, 0x10DE, **card),
        **_under("sys/class/accel/accel0/device", vendor="0x1da3", status="Needs reset", pci_addr="0000:1a:00.0"),
        "sys/kernel/iommu_groups/0/type": "DMA",
    }


def seeds():
    job = process(70, cpus="0", gpus=(0,), running=0.5, waiting=0.4, cgroup="0::/train")
    busy = load([1.0, 1.0])
    return {
        "CPUs": packed(job, _cpus),
        "cgroups": packed(job, busy, _cgroup),
        "NUMA": packed(job, busy, _numa),
        "container": packed(job, _container),
        "storage": packed(_storage),
        "fabric": packed(_fabric),
        "PCI": packed(_pci),
    }
