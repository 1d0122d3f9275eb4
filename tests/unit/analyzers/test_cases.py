"""The cases, on simulated samples of what this machine cannot stage."""

from collections import Counter

import pytest

from stallwatch.analyzers.answer.builder import AnswerBuilder
from stallwatch.samples import (
    Crowd,
    Disk,
    Disks,
    Holder,
    Iommu,
    Issuer,
    Memory,
    MemoryLimit,
    Missing,
    Nic,
    Nics,
    Quota,
    Raid,
    RaidArray,
    Rdma,
    RdmaPort,
    Transfers,
)
from support.command import shared
from support.samples import Player, cpu_load, job, outcome, profile, rank

STRICT, LAZY = Iommu(groups={"DMA": 4}), Iommu(groups={"DMA-FQ": 4})
INTERRUPT = {"pid": 0, "tid": 0}


def perf_script(name):
    stacks = Counter()
    for block in shared(f"corpus/perf-script/{name}").read_text().strip().split("\n\n"):
        head, *lines = block.splitlines()
        frames = [line.split()[1].partition("+")[0] for line in lines if "kernel.kallsyms" in line]
        stacks[";".join(reversed(frames))] += not head.startswith("swapper")
    return profile(*((count, frames, INTERRUPT) for frames, count in stacks.items()))


def test_iommu_on_stacks_from_an_arm_guest():
    verdict = outcome("iommu-contention", perf_script("arm64-smmu-strict.perf.txt"), STRICT)
    assert (verdict.kind, verdict.culprit) == ("risk", "arm_smmu_cmdq_issue_cmdlist")
    assert "DMA unmap" in verdict.summary and 15 < verdict.evidence[0].value < 22
    passthrough = perf_script("arm64-smmu-passthrough.perf.txt"), Iommu(groups={"identity": 2})
    assert outcome("iommu-contention", *passthrough) == "ruled out"


@pytest.mark.parametrize(
    ("stack", "driver", "fix"),
    [
        ("iommu_dma_unmap_page;qi_submit_sync;_raw_spin_unlock_irqrestore", "DMA unmap", "iommu.strict=0"),
        ("dma_unmap_page_attrs;iommu_completion_wait.part.0;delay_halt", "DMA unmap", "DMA protection"),
        (
            "__mmu_notifier_invalidate_range;arm_smmu_mm_invalidate_range;arm_smmu_cmdq_issue_cmdlist",
            "address space",
            "does not help",
        ),
        (
            "iommufd_hwpt_invalidate [iommufd];arm_vsmmu_cache_invalidate;arm_smmu_cmdq_issue_cmdlist",
            "a guest",
            "VCMDQ",
        ),
    ],
)
def test_iommu_names_what_drives_it_and_is_no_hotspot_too(stack, driver, fix):
    (verdict,) = Player().play(5, job(rank()), profile((30, stack), (70, "")), STRICT).answer().verdicts
    assert (verdict.case, verdict.lost.share) == ("iommu-contention", 0.3)
    assert driver in verdict.summary and fix in verdict.remedy


def test_iommu_names_the_function_that_waits():
    stacks = profile((30, "qi_flush_iotlb;qi_submit_sync;_raw_spin_unlock_irqrestore"), (70, ""))
    assert outcome("iommu-contention", stacks).culprit == "qi_submit_sync"


def test_iommu_holds_over_long_ticks():
    player = Player().play(5, profile((90, "qi_submit_sync"), (210, "")), STRICT, tick_s=3)
    assert player.outcome("iommu-contention").state == "open" and not player.engine.needs_more_samples()


def test_iommu_look_alikes():
    present = ((1, "arm_smmu_cmdq_issue_cmdlist"), (99, ""))
    assert outcome("iommu-contention", profile(*present), LAZY) == "ruled out"
    assert outcome("iommu-contention", profile(*present, sees_masked_code=True), STRICT) == "ruled out"
    assert "strict mode" in outcome("iommu-contention", profile(*present), STRICT)
    assert (
        outcome("iommu-contention", profile(*present), Missing(kind="Iommu", reason="", absent=True))
        == "not applicable"
    )
    few = Player().play(5, profile((1, "qi_submit_sync"), (9, "")), LAZY)
    assert "too few samples" in few.outcome("iommu-contention") and few.engine.needs_more_samples()


@pytest.mark.parametrize(
    ("stack", "subject"),
    [
        ("__x64_sys_read;_raw_spin_lock;native_queued_spin_lock_slowpath", "a contended kernel lock"),
        ("__x64_sys_munmap;flush_tlb_mm_range;native_flush_tlb_multi;smp_call_function_many_cond", "TLB flushes"),
        ("el0_da;do_mem_abort;do_page_fault;handle_mm_fault", "page faults"),
        ("__arm64_sys_getrandom;chacha_permute", "the system call getrandom"),
        ("__x64_sys_pread64;vfs_read;asm_exc_page_fault;handle_mm_fault", None),
        ("__x64_sys_sched_yield;schedule;native_queued_spin_lock_slowpath", None),
        ("__x64_sys_sendto;tcp_sendmsg", None),
        ("handle_mm_fault;filemap_fault", None),
        ("do_syscall_64;ksys_read;vfs_read;asm_exc_page_fault;handle_mm_fault", None),
        ("__x64_sys_exit_group;exit_mmap", None),
    ],
)
def test_hotspots_and_ordinary_work(stack, subject):
    found = outcome("kernel-hotspot", job(rank(running=0.8)), profile((50, stack), (50, "")))
    assert found == "ruled out" if subject is None else (found.subject, found.lost.share) == (subject, 0.4)


def test_a_rank_that_is_never_sampled_is_unchecked():
    assert "not sampled" in outcome("kernel-hotspot", job(rank()), profile())


def test_a_hotspot_in_another_thread_costs_nothing():
    other = profile((99, "native_queued_spin_lock_slowpath", {"tid": 71}), (99, ""))
    assert outcome("kernel-hotspot", job(rank()), other) == "ruled out"


@pytest.mark.parametrize(
    ("library", "expected"), [("libcuda.so.580.65", 0), ("libnccl.so.2", 0), ("libtorch_cpu.so", 2)]
)
def test_spinning_raises_no_cpu_case(library, expected):
    held = rank(running=0.4, cpu_wait=0.3, quota=0.3, holders=(Holder(pid=9, name="hog", wait_s=0.3),))
    assert len(Player().play(5, job(held), profile((40, "", {"library": library}))).answer().verdicts) == expected


@pytest.mark.parametrize(
    ("reclaimer", "wait_s", "is_blamed"),
    [("slurm:8812", 0.06, False), ("other", 0.06, True), ("slurm:8812", 0.3, True)],
)
def test_a_kernel_worker_is_not_blamed_for_what_the_jobs_own_reclaim_gives_it(reclaimer, wait_s, is_blamed):
    holder = Holder(pid=15, name="kworker/1:0-events", wait_s=wait_s, in_kernel=True)
    limit = MemoryLimit(job=reclaimer, cgroup="/job", limit_file="memory.max", limit_bytes=1 << 27, used_bytes=1 << 27)
    held = job(rank(running=1 - wait_s, cpu_wait=wait_s, holders=(holder,)))
    found = outcome("cpu-contention", held, Memory(events={"pgscan": 10**6}, limits=(limit,)))
    assert (found != "ruled out") == is_blamed


def test_nobody_is_told_to_starve_a_kernel_thread():
    holder = Holder(pid=15, name="kworker/0:1", wait_s=0.3, in_kernel=True)
    remedy = outcome("cpu-contention", job(rank(running=0.7, cpu_wait=0.3, holders=(holder,)))).remedy
    assert "workqueue" in remedy and "chrt" not in remedy


@pytest.mark.parametrize("load", [cpu_load(1.0), cpu_load(1.0, 0.0)])
def test_nobody_is_told_to_starve_or_move_init(load):
    held = rank(running=0.7, cpu_wait=0.3, holders=(Holder(pid=1, name="systemd", wait_s=0.3),))
    remedy = outcome("cpu-contention", job(held), load).remedy
    assert "systemd is init" in remedy and "chrt" not in remedy and "taskset" not in remedy


def crowded(critical, threads=8, cpus="0"):
    return job(
        critical,
        crowds=(Crowd(cpus=cpus, threads=threads, pids=(71,), running_s=1.0, wait_s=threads - 1.0, mask_source="job"),),
    )


def test_affinity_costs_no_more_than_the_idle_cpus_could_give():
    queued = rank(running=0.125, cpu_wait=0.875, own_wait_s=0.875)
    assert outcome("cpu-affinity", crowded(queued), cpu_load(1, 0)).lost.share == 0.5
    assert outcome("cpu-affinity", crowded(queued), cpu_load(1, *[0] * 15)).lost.share == 0.875
    assert outcome("cpu-affinity", crowded(queued), cpu_load(1, 1)) == "ruled out"


def test_loaders_on_one_core_are_a_risk_only_while_their_rank_sleeps():
    idle = cpu_load(1, 0, 0, 0)
    verdict = outcome("cpu-affinity", crowded(rank(running=0.2, allowed_cpus="0-3")), idle)
    assert (verdict.kind, verdict.lost) == ("risk", None) and "OMP_PROC_BIND" in verdict.remedy
    assert outcome("cpu-affinity", crowded(rank(running=0.95, allowed_cpus="0-3")), idle) == "ruled out"


def disk(ms, requests, *, side="reads", pid=70, other_mib=0, **fields):
    own = Issuer(pid=pid, name="python", requests=requests, size_bytes=4096 * requests, latency_s=ms * requests / 1000)
    moved = Transfers(
        requests=requests + other_mib,
        size_bytes=own.size_bytes + (other_mib << 20),
        latency_s=ms * (requests + other_mib) / 1000,
    )
    return Disks(
        disks=(
            Disk(
                name="nvme0n1", kind="nvme", busy_s=min(1, moved.latency_s), issuers=(own,), **{side: moved}, **fields
            ),
        )
    )


WAITING = job(rank(running=0.2, disk=0.8))


def test_a_disk_is_held_against_its_own_past():
    assert outcome("storage-latency", WAITING, disk(1.6, 500)) == "ruled out"
    verdict = outcome("storage-latency", WAITING, disk(1.6, 500, usual_read_s=0.0002))
    assert verdict.lost.share == 0.7 and "its own past" in verdict.summary


def test_slow_writes_must_outlast_a_checkpoint():
    assert outcome("storage-latency", WAITING, disk(80, 10, side="writes"), seconds=10).endswith("as in a checkpoint")
    assert outcome("storage-latency", WAITING, disk(80, 10, side="writes"), seconds=16).kind == "stall"


def test_a_slow_disk_under_a_loader_is_a_risk_while_the_rank_sleeps():
    assert outcome("storage-latency", job(rank(running=0.1)), disk(100, 10)).kind == "risk"
    assert outcome("storage-latency", job(rank(running=0.9)), disk(100, 10)) == "ruled out"
    (verdict,) = Player().play(5, job(rank(running=0.1)), disk(100, 10), raid("check")).answer().verdicts
    assert (verdict.case, verdict.kind) == ("raid-rebuild", "risk")


def test_faults_that_hit_only_the_loaders_are_not_ruled_out_while_the_rank_sleeps():
    quota = Quota(cgroup="/job", limit_file="cpu.max", period_us=100_000, cpus=2, periods=10, throttled_periods=9)
    fields = {"quotas": (quota,), "busy_threads": 4, "worst_held_s": 0.5}
    assert outcome("cpu-quota", job(rank(running=0.1), **fields)).kind == "risk"
    assert "whether it waits" in outcome("cpu-contention", job(rank(running=0.1), **fields))
    assert outcome("cpu-contention", job(rank(running=0.9), **fields)) == "ruled out"


def test_a_wait_that_no_disk_explains_is_unchecked():
    assert "no disk completed" in outcome("storage-latency", WAITING, Disks())


def raid(action, missing=0):
    return Raid(arrays=(RaidArray(name="md0", source="", action=action, missing=missing, disks=("nvme0n1",)),))


@pytest.mark.parametrize("array", [raid("recover", 1), raid("check")])
def test_waiting_for_a_rebuild_or_a_scrub_is_one_stall(array):
    (verdict,) = Player().play(5, WAITING, disk(80, 10, other_mib=20), array).answer().verdicts
    assert (verdict.case, verdict.kind, verdict.culprit) == ("raid-rebuild", "stall", "md0_resync")
    assert verdict.lost.share == pytest.approx(0.8, abs=0.01)


def test_a_risk_becomes_a_stall_and_back_as_one_verdict():
    player, array = Player(), raid("recover", 1)
    player.play(5, job(rank()), Disks(), array).play(6, WAITING, disk(80, 10, other_mib=20), array)
    player.play(12, job(rank()), Disks(), array)
    assert [(verdict.kind, verdict.state) for _, verdict in player.events] == [
        ("risk", "open"),
        ("stall", "open"),
        ("risk", "open"),
    ]
    assert len({verdict.id for _, verdict in player.events}) == 1


def test_a_stall_that_ended_while_its_probe_hung_turns_back_into_a_risk():
    array = raid("recover", 1)
    player = Player().play(5, WAITING, disk(80, 10, other_mib=20), array)
    player.play(1, Missing(kind="Raid", reason="it hangs", passing=True)).play(12, job(rank()), Disks(), array)
    assert player.outcome("raid-rebuild").kind == "risk"


def test_a_rebuild_that_stalls_one_job_is_shown_to_another():
    engine = Player().play(5, WAITING, disk(80, 10, other_mib=20), raid("recover", 1)).engine
    assert [v.case for v in AnswerBuilder(["pid:5"]).add(engine).answer(engine, {}, 0).verdicts] == ["raid-rebuild"]


def test_a_scrub_that_hurts_nobody_is_ruled_out():
    assert outcome("raid-rebuild", WAITING, disk(0.2, 4000, other_mib=200), raid("check")) == "ruled out"
    assert outcome("raid-rebuild", job(rank()), disk(80, 10, pid=9, other_mib=20), raid("check")) == "ruled out"


@pytest.mark.parametrize(
    ("pauses", "gbps", "owner"),
    [
        ({"rx_prio3_pause_duration": 300_000}, 100, "shared"),
        ({"rx_prio3_pause_duration": 990_000}, 0, "shared"),
        ({"tx_global_pause_duration": 300_000}, 100, "node"),
        ({"rx_pause_ctrl_phy": 50_000}, 100, "shared"),
        ({"rx_prio3_pause_duration": 2000, "rx_pause_ctrl_phy": 50_000}, 100, None),
        ({"rx_prio3_pause_duration": 100_000}, 380, None),
    ],
)
def test_pause_frames_tell_which_side_pauses(pauses, gbps, owner):
    port = RdmaPort(
        name="mlx5_0:1", active=True, rate_gbps=400, netdevs=("eth2",), sent_bytes=gbps * 10**9 // 8, events={}
    )
    found = outcome("rdma-congestion", Rdma(ports=(port,)), Nics(nics=(Nic(name="eth2", pauses=pauses),)))
    assert found == "ruled out" if owner is None else found.owner == owner
