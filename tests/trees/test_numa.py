"""`numa-misplacement` on simulated trees: node 0 has CPUs 0-3, node 1 has 4-7 and GPU 0."""

import pytest

from stallwatch.probes.memory.numa_locality import is_suspect
from stallwatch.samples import Numa, NumaNode, Rank
from support.command import alarms, only, unchecked
from support.trees import NODE, check, process

GPU = "0000:9b:00.0"


def machine(gpu_node=1, far=21):
    return {
        f"{NODE}/node0/cpulist": "0-3",
        f"{NODE}/node1/cpulist": "4-7",
        f"{NODE}/node2/cpulist": "",  # the GPU's own memory
        f"{NODE}/node0/distance": f"10 {far} 80",
        f"{NODE}/node1/distance": f"{far} 10 80",
        f"proc/driver/nvidia/gpus/{GPU}/information": "Model: \t NVIDIA H100\nDevice Minor: \t 0",
        f"sys/bus/pci/devices/{GPU}/numa_node": gpu_node,
    }


def pages(policy="default", **mib):
    counts = " ".join(f"{node}={size * 256}" for node, size in mib.items())
    library = "7f10 default file=/usr/lib/libtorch.so mapped=900000 N0=900000 kernelpagesize_kB=4"
    return {"proc/70/numa_maps": f"7f00 {policy} anon=1 dirty=1 {counts} kernelpagesize_kB=4\n{library}"}


def rank(cpus, gpus=(0,), **options):
    return process(70, cpus=cpus, gpus=gpus, **options)


@pytest.mark.parametrize(
    ("parts", "phrase"),
    [
        ([rank("0-3"), pages(N0=4000)], "is pinned to node 0"),
        ([rank("0-3")], "is pinned to node 0"),
        ([rank("4-7"), pages("bind:0", N0=3000, N1=1000)], "75% of its memory on node 0"),
        ([rank("0-7"), pages(N0=3900, N1=100)], "98% of its memory on node 0"),
        ([rank("4-7"), {"proc/70/numa_maps": "7f00 default anon=9 huge N0=900 kernelpagesize_kB=2048"}], "100%"),
    ],
)
def test_a_rank_far_from_its_gpu_is_found_unasked_in_one_snapshot(tmp_path, parts, phrase):
    verdict = only(check(tmp_path, machine(), *parts, snapshots=1), "numa-misplacement")
    assert (verdict["kind"], verdict["job"], verdict["lost"]) == ("risk", "pid:70", None)
    assert phrase in verdict["summary"] and GPU in verdict["summary"]
    assert "numactl --cpunodebind=1 --membind=1" in verdict["remedy"]


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param([machine(), rank("4-7"), pages(N1=4000, N0=100)], id="well placed"),
        pytest.param([machine(), rank("0-7"), pages(N0=2400, N1=1600)], id="merely unpinned"),
        pytest.param([machine(), rank("4-7"), pages("interleave:0-1", N0=2000, N1=2000)], id="interleaved"),
        pytest.param([machine(), rank("4-7"), pages("weighted interleave:0-1", N0=3000, N1=10)], id="weighted"),
        pytest.param([machine(), rank("4-7"), pages(N1=100, N2=60000)], id="GPU memory"),
        pytest.param([machine(far=12), rank("0-3"), pages(N0=4000)], id="same socket"),
        pytest.param([machine(), rank("4-7"), pages(N0=20)], id="hardly any memory"),
    ],
)
def test_look_alikes_are_ruled_out(tmp_path, parts):
    assert "numa-misplacement" in check(tmp_path, *parts, snapshots=1)["ruled_out"]


def test_node_minus_one_is_unchecked(tmp_path):
    result = check(tmp_path, machine(gpu_node=-1), rank("0-3"), pages(N1=4000))
    assert "node is unknown" in unchecked(result)["numa-misplacement"]["reason"]


def test_a_rank_that_has_both_nodes_gpus_open_is_unchecked(tmp_path):
    second = {
        "proc/driver/nvidia/gpus/0000:1b:00.0/information": "Device Minor: 1",
        "sys/bus/pci/devices/0000:1b:00.0/numa_node": 0,
    }
    result = check(tmp_path, machine(), second, rank("0-3", gpus=(0, 1)), pages(N0=4000))
    assert "several nodes" in unchecked(result)["numa-misplacement"]["reason"]


def test_trees_with_fewer_files(tmp_path):
    by_class = {f"sys/bus/pci/devices/{GPU}/vendor": "0x10de", f"sys/bus/pci/devices/{GPU}/class": "0x030200"}
    no_driver = {f"proc/driver/nvidia/gpus/{GPU}/information": None}
    assert check(tmp_path / "a", machine(), by_class, no_driver, rank("0-3"))["status"] == 3
    no_links = check(tmp_path / "b", machine(), rank("0-3", gpus=()), pages(N0=900), arguments=["--pid", 70])
    assert "accelerator is unknown" in unchecked(no_links)["numa-misplacement"]["reason"]
    misses = check(tmp_path / "c", machine(), lambda step: {f"{NODE}/node1/numastat": f"numa_miss {900_000 * step}"})
    assert alarms(misses) == [("numa-misplacement", "node 0")]


def test_the_persistence_daemon_is_no_job(tmp_path):
    result = check(tmp_path, machine(), rank("0-3", name="nvidia-persiste"))
    assert (result["verdicts"], result["signals"]["jobs"]) == ([], [])


def test_with_no_accelerator_memory_is_held_against_the_cpus(tmp_path):
    result = check(tmp_path, machine(), rank("0-3", gpus=()), pages(N1=900), arguments=["--pid", 70])
    assert "its CPUs are on node 0" in only(result, "numa-misplacement")["summary"]


def spill(rise, total_kib=64 << 20, free_kib=90_000):
    return lambda step: {
        f"{NODE}/node0/numastat": f"numa_hit {10**9 + 50_000 * step}\nnuma_miss 0\nnuma_foreign {10**9 + rise * step}",
        f"{NODE}/node1/numastat": f"numa_hit {10**9}\nnuma_miss {10**9 + rise * step}\nnuma_foreign 0",
        f"{NODE}/node0/meminfo": f"Node 0 MemTotal: {total_kib} kB\nNode 0 MemFree: {free_kib} kB",
    }


def test_misses_are_blamed_on_the_node_that_is_full(tmp_path):
    result = check(tmp_path, machine(), spill(75_000))
    assert alarms(result) == [("numa-misplacement", "node 0")]
    assert "60% of its allocations spill to node 1" in result["verdicts"][0]["summary"]


@pytest.mark.parametrize("part", [spill(0), spill(100), spill(75_000, 0, 0), spill(75_000, free_kib=40 << 20)])
def test_old_totals_few_misses_and_nodes_that_are_not_full_are_quiet(tmp_path, part):
    assert "numa-misplacement" in check(tmp_path, machine(), part)["ruled_out"]


@pytest.mark.parametrize(
    ("cpus", "gpus", "far_mib", "suspect"),
    [
        ("4-7", (GPU,), 30, False),
        ("4-7", (GPU,), 40, True),
        ("0-7", (GPU,), 60, False),
        ("0-7", (GPU,), 70, True),
        ("4-7", (), 40, True),
        ("0-7", (), 100, False),
    ],
)
def test_all_pages_are_walked_only_when_a_poll_comes_near_a_verdict(cpus, gpus, far_mib, suspect):
    nodes = (
        NumaNode(node=0, cpus="0-3", distances={0: 10, 1: 21}),
        NumaNode(node=1, cpus="4-7", distances={0: 21, 1: 10}),
    )
    held = Rank(pid=70, tid=70, name="python", allowed_cpus=cpus, accelerators=gpus)
    assert is_suspect(Numa(nodes=nodes, accelerator_nodes={GPU: 1}), held, {0: far_mib, 1: 100 - far_mib}) == suspect
