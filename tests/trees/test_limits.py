"""`irq-saturation`, `io-throttle` and `memory-pressure` on simulated trees, where there is no eBPF."""

import pytest

from support.command import only, unchecked
from support.trees import APART_S, check, process

GROUP = "sys/fs/cgroup/train"
V2 = {"sys/fs/cgroup/cgroup.controllers": "cpu io memory", f"{GROUP}/cgroup.procs": 70}
NAMED = ("--pid", 70)


def interrupts(cpu, system=0):
    def files(step):
        ticks = 100 * APART_S * step
        busy = f"{ticks * (60 - system) // 100} 0 {ticks * system // 100} 0 0 {ticks // 10} {3 * ticks // 10} 0 0 0"
        rows = [f"cpu{n} {busy if n == cpu else f'{ticks} 0 0 0 0 0 0 0 0 0'}" for n in range(3)]
        counts = " ".join(str(900_000 * step * (n == cpu)) for n in range(3))
        lines = "  CPU0 CPU1 CPU2\n 24: 1 1 1 IO-APIC 4-edge ttyS0\n"
        lines += f"141: {counts} IR-PCI-MSI 3-edge mlx5_comp2@pci:0000:3b:00.0"
        return {"proc/stat": "\n".join(rows), "proc/interrupts": f"{lines}\nERR: 0"}

    return files


def test_interrupts_on_the_jobs_cpu_are_named(tmp_path):
    verdict = only(check(tmp_path, process(70, cpu=1, cpus="1"), interrupts(1), arguments=NAMED), "irq-saturation")
    assert verdict["culprit"] == "mlx5_comp2@pci:0000:3b:00.0 (IRQ 141)"
    assert verdict["lost"]["share"] == pytest.approx(0.4)
    assert "echo 0,2 > /proc/irq/141/smp_affinity_list" in verdict["remedy"]


def test_interrupts_elsewhere_or_of_unknown_origin(tmp_path):
    job = process(70, cpu=1, cpus="1")
    assert "irq-saturation" in check(tmp_path / "a", job, interrupts(2), arguments=NAMED)["ruled_out"]
    result = check(tmp_path / "b", job, interrupts(1, system=40), arguments=NAMED)
    assert "its own work" in unchecked(result)["irq-saturation"]["reason"]


def io_limit(reads_per_s):
    return lambda step: {
        f"{GROUP}/io.max": "259:0 rbps=max wbps=max riops=500 wiops=max",
        f"{GROUP}/io.stat": f"259:0 rbytes=1 wbytes=0 rios={77 + reads_per_s * APART_S * step} wios=0 dbytes=0 dios=0",
        "sys/dev/block/259:0": "-> ../../block/nvme0n1",
    }


def test_an_io_limit_that_is_used_up_or_not(tmp_path):
    parts = V2, process(70, running=0.1, cgroup="0::/train")
    verdict = only(check(tmp_path / "a", *parts, io_limit(499), arguments=NAMED), "io-throttle")
    assert (verdict["kind"], verdict["subject"], verdict["culprit"]) == ("risk", "nvme0n1", "/train")
    assert "echo 259:0 riops=max > /sys/fs/cgroup/train/io.max" in verdict["remedy"]
    assert "io-throttle" in check(tmp_path / "b", *parts, io_limit(10), arguments=NAMED)["ruled_out"]
    assert (
        "for what is unknown"
        in unchecked(check(tmp_path / "d", *parts, io_limit(200), arguments=NAMED))["io-throttle"]["reason"]
    )
    assert "io-throttle" in unchecked(check(tmp_path / "c", *parts, io_limit(499), arguments=NAMED, snapshots=1))


@pytest.mark.parametrize(
    ("files", "is_on"),
    [
        ({"sys/fs/cgroup/io.cost.qos": "259:0 enable=1 ctrl=auto"}, True),
        ({f"{GROUP}/io.latency": "", "sys/fs/cgroup/database/io.latency": "259:0 target=100"}, True),
        ({"sys/fs/cgroup/io.cost.qos": "259:0 enable=0 ctrl=auto", f"{GROUP}/io.latency": ""}, False),
    ],
)
def test_a_controller_with_no_fixed_limit_is_never_ruled_out(tmp_path, files, is_on):
    job = process(70, running=0.1, cgroup="0::/train"), lambda step: {"proc/70/io": f"read_bytes: {step << 30}"}
    result = check(tmp_path, V2, *job, files, arguments=NAMED)
    assert ("io-throttle" in unchecked(result), "io-throttle" in result["ruled_out"]) == (is_on, not is_on)


@pytest.mark.parametrize(("cgroup", "raised"), [("/train", True), ("/train/step", False)])
def test_under_version_1_an_io_limit_does_not_reach_the_cgroups_below(tmp_path, cgroup, raised):
    def files(step):
        return {
            "sys/fs/cgroup/blkio/train/blkio.throttle.read_iops_device": "259:0 500",
            "sys/fs/cgroup/blkio/train/blkio.throttle.io_serviced": f"259:0 Read {499 * APART_S * step}",
            "sys/fs/cgroup/blkio/train/step/cgroup.procs": "",
        }

    result = check(tmp_path, files, process(70, running=0.1, cgroup=f"3:blkio:{cgroup}"), arguments=NAMED)
    assert ("io-throttle" not in result["ruled_out"]) == raised


def full_cgroup(refaults, stalled_s):
    return lambda step: {
        "proc/vmstat": f"pgfault {step}\npgscan_file {10**6 * step}\nworkingset_refault_file {refaults * step}",
        "proc/meminfo": "MemAvailable: 900000000 kB",
        f"{GROUP}/memory.max": 8 << 30,
        f"{GROUP}/memory.high": "max",
        f"{GROUP}/memory.current": (8 << 30) - 4096,
        f"{GROUP}/memory.stat": f"workingset_refault_anon 0\nworkingset_refault_file {refaults * step}",
        f"{GROUP}/memory.pressure": f"some avg10=0.00 avg60=0.00 avg300=0.00 total={round(stalled_s * 1e6) * step}",
    }


def test_a_full_cgroup_that_thrashes_or_is_calm(tmp_path):
    parts = V2, process(70, running=0.5, cgroup="0::/train")
    verdict = only(check(tmp_path / "a", *parts, full_cgroup(10**6, 4), arguments=NAMED), "memory-pressure")
    assert "limit of 8 GiB on /train" in verdict["summary"] and "echo 16384M" in verdict["remedy"]
    assert "memory-pressure" in check(tmp_path / "b", *parts, full_cgroup(3, 0.01), arguments=NAMED)["ruled_out"]
