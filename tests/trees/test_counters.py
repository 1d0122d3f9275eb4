"""Every probe that takes differences, on a simulated tree whose counters wrap or start again."""

import pytest
from msgspec import to_builtins

from stallwatch.config import Config
from stallwatch.daemon.sampling.probe_runner import ProbeRunner
from stallwatch.probes.host import Tree
from stallwatch.probes.probe import Context
from stallwatch.probes.processes.targets import resolve_targets
from stallwatch.probes.registry import PROBES
from support.trees import CPU, NODE, process, write

RISE = 400
CGROUP, PORT = "sys/fs/cgroup/job", "sys/class/infiniband/mlx5_0/ports/1"
COUNTING = (
    *("jobs", "cpu", "block", "mounts", "pressure", "interrupts", "memory", "io-limits"),
    *("clocks", "idle", "numa", "raid", "rdma", "nic"),
)


def node(n):
    """Each counter stands at `n`."""
    row = f" {n}" * 17
    return process(70, cpus="0", cgroup="0::/job")(0) | {
        "proc/70/task/70/schedstat": f"{n}000000 {n}000000 5",
        f"{CGROUP}/cpu.max": "50000 100000",
        f"{CGROUP}/cpu.stat": f"nr_periods {n}\nnr_throttled {n}\nthrottled_usec {n}",
        f"{CGROUP}/io.max": "8:0 riops=500",
        f"{CGROUP}/io.stat": f"8:0 rbytes={n} rios={n}",
        f"{CGROUP}/memory.max": 1000,
        f"{CGROUP}/memory.current": 999,
        f"{CGROUP}/memory.stat": f"workingset_refault_file {n}",
        "proc/stat": f"cpu0{f' {n}' * 10}",
        "proc/diskstats": f"8 0 sda{row}",
        "proc/self/mountstats": "device s:/x mounted on /data with fstype nfs4 statvers=1.1\n"
        f"\tbytes:\t{n}{f' {n}' * 7}\n\tper-op statistics\n\t        READ:{f' {n}' * 9}",
        "proc/pressure/cpu": f"some avg10=0.00 total={n}000",
        "proc/interrupts": f"     CPU0\n 30: {n} PCI-MSI 1-edge eth0",
        "proc/softirqs": f"     CPU0\nNET_RX: {n}",
        "proc/vmstat": f"pswpin {n}\npgmajfault {n}",
        "proc/net/dev": f"Inter-|\n face |\neth0:{f' {n}' * 16}",
        "sys/class/net/eth0/device/vendor": "0x15b3",
        f"{CPU}/cpu0/acpi_cppc/feedback_ctrs": f"ref:{n} del:{n}",
        f"{CPU}/cpu0/acpi_cppc/nominal_freq": 2,
        f"{CPU}/cpu0/acpi_cppc/nominal_perf": 1,
        f"{CPU}/cpu0/thermal_throttle/core_throttle_count": n,
        f"{CPU}/cpu0/cpuidle/state0/time": f"{n}000",
        f"{NODE}/node0/cpulist": 0,
        f"{NODE}/node0/numastat": f"numa_hit {n}\nnuma_miss {n}",
        "sys/block/md0/md/sync_action": "recover",
        "sys/block/md0/stat": row,
        f"{PORT}/state": "4: ACTIVE",
        f"{PORT}/counters/port_xmit_data": n,
        f"{PORT}/counters/port_xmit_wait": n,
        f"{PORT}/counters/port_rcv_errors": n,
    }


def numbers(value):
    if isinstance(value, dict | list | tuple):
        return [n for part in (value.values() if isinstance(value, dict) else value) for n in numbers(part)]
    return [value] if isinstance(value, int | float) else []


@pytest.mark.parametrize("before", [2**32 - 100, 2**64 - 100, 50_000], ids=["32 bits", "64 bits", "a reset"])
def test_the_interval_of_a_fall_is_left_out_and_the_next_is_right(tmp_path, before):
    host, seen = Tree(str(write(tmp_path, node(before - RISE)))), []
    context = Context(host, Config(), resolve_targets(host, [70], []))
    runners = [ProbeRunner(probe, context) for probe in PROBES if probe.name in COUNTING]
    for second, total in enumerate((before - RISE, before, 7, 7 + RISE)):
        write(tmp_path, node(total))
        samples = {runner.kind.name: to_builtins(runner.run(second)) for runner in runners}
        seen.append({name: sample and sample | {"clock": 0} for name, sample in samples.items()})
    _, rising, fallen, again = seen
    assert len(runners) == len(COUNTING) and {runner.status().state for runner in runners} <= {"ok", "limited"}
    for name in COUNTING:
        assert again[name] == rising[name] != fallen[name], name
        assert all(0 <= number <= max(numbers(rising[name])) for number in numbers(fallen[name])), name
