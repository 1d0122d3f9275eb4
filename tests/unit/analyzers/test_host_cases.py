"""Parts of the host cases that no lab machine can stage, on simulated samples."""

import pytest
from msgspec.structs import replace

from stallwatch.probes.storage.smart import parse_log
from stallwatch.samples import (
    Burst,
    CpuLoad,
    Disk,
    Disks,
    Drive,
    Drives,
    Holder,
    Invalidations,
    Iommu,
    Issuer,
    Memory,
    Missing,
    Numa,
    NumaNode,
    Rdma,
    RdmaPort,
    Smart,
    Transfers,
    Writer,
)
from support.samples import Player, job, outcome, profile, rank

STRICT = Iommu(groups={"DMA": 4})


def test_compaction_is_memory_pressure_and_no_hotspot():
    stacks = profile((60, "asm_exc_page_fault;handle_mm_fault;__alloc_pages_direct_compact;compact_zone"), (40, ""))
    memory = Memory(events={"compact_stall": 90}, available_bytes=1 << 36, huge_page_defrag="always")
    player = Player().play(5, job(rank()), stacks, memory)
    verdict = player.outcome("memory-pressure")
    assert (verdict.subject, verdict.lost.share) == ("compaction", 0.6) and "echo defer" in verdict.remedy
    assert player.outcome("kernel-hotspot") == "ruled out"


@pytest.mark.parametrize(
    ("smart", "kind", "phrase"),
    [
        (Smart(warnings=0, used_pct=104, media_errors=0), "risk", "104% of its rated endurance"),
        (Smart(warnings=0, used_pct=3, media_errors=9, new_media_errors=2), "risk", "2 media errors in the last hour"),
        (Smart(warnings=0, used_pct=3, media_errors=9), "note", "9 media errors in its life"),
        (Smart(warnings=0, used_pct=93, media_errors=0), "note", "93%"),
    ],
)
def test_wear_and_media_errors(smart, kind, phrase):
    verdict = outcome("storage-health", Drives(drives=(Drive(name="nvme2", source="", smart=smart),)))
    assert verdict.kind == kind and phrase in verdict.summary


def test_the_fields_of_a_smart_log():
    log = bytearray(512)
    log[0], log[5], log[160], log[161] = 4, 37, 1, 1
    assert parse_log(bytes(log)) == Smart(warnings=4, used_pct=37, media_errors=257)
    assert parse_log(bytes(log[:100])) is None


def timed(*shares, caller="iommu_dma_unmap_page"):
    burst = Burst(function="qi_submit_sync", span_s=1, busy_s=2, calls=9, spent_s=0, frames=(caller, "qi_submit_sync"))
    bursts = (replace(burst, spent_s=2 * one, by_thread_s={70: one}) for one in shares)
    return Invalidations(bursts=tuple(bursts), loaded=True)


def test_timing_decides_where_samples_are_blind():
    def with_timing(sample):
        return outcome("iommu-contention", job(rank()), profile((99, "")), STRICT, sample)

    verdict = with_timing(timed(0.2, 0.2, 0.2))
    assert (verdict.culprit, verdict.lost.share) == ("qi_submit_sync", 0.2)
    assert with_timing(timed(0.01, 0.3, 0.01)) == "ruled out"
    assert "still being timed" in with_timing(timed(0.2))
    assert "no kprobes" in with_timing(Missing(kind="Invalidations", reason="no kprobes"))


def slow_reads(iops):
    reads = Transfers(requests=iops, size_bytes=iops << 12, latency_s=iops * 0.02)
    issuer = Issuer(pid=70, name="python", requests=iops, size_bytes=reads.size_bytes, latency_s=reads.latency_s)
    return Disks(disks=(Disk(name="nvme0n1", kind="nvme", reads=reads, busy_s=1.0, issuers=(issuer,)),), traced=True)


@pytest.mark.parametrize(
    ("iops", "timing", "cases"),
    [
        (2000, timed(0.2, 0.2, 0.2), {"iommu-contention"}),
        (2000, timed(0.01, 0.01, 0.01), {"storage-latency"}),
        (2000, timed(0.2, 0.2, 0.2, caller="arm_smmu_mm_invalidate_range"), {"iommu-contention", "storage-latency"}),
        (50, timed(0.2, 0.2, 0.2), {"iommu-contention", "storage-latency"}),
    ],
)
def test_a_drive_is_not_blamed_for_the_time_that_its_requests_wait_to_be_unmapped(iops, timing, cases):
    samples = job(rank(running=0.5, disk=0.5)), profile((99, "")), STRICT, slow_reads(iops)
    player = Player().play(4, *samples, replace(timing, bursts=timing.bursts[:2])).play(4, *samples, timing)
    assert {verdict.case for _, verdict in player.events} == cases


@pytest.mark.parametrize(
    "at_first", [(), (Invalidations(),), (Missing(kind="Invalidations", reason="", passing=True),)]
)
def test_a_drive_is_not_blamed_before_the_iommu_has_been_timed(at_first):
    samples = job(rank(running=0.5, disk=0.5)), profile((99, "")), STRICT, slow_reads(2000)
    player = Player().play(4, *samples, *at_first).play(4, *samples, timed(0.2, 0.2, 0.2))
    assert {verdict.case for _, verdict in player.events} == {"iommu-contention"}


@pytest.mark.parametrize(("requests", "cases"), [(2000, set()), (200, {"storage-latency"})])
def test_nor_is_a_busy_one_where_the_iommu_cannot_be_timed(requests, cases):
    samples = job(rank(running=0.5, disk=0.5)), profile((99, "")), STRICT, slow_reads(requests)
    player = Player().play(8, *samples, Missing(kind="Invalidations", reason="needs eBPF", enable="run as root"))
    assert {verdict.case for _, verdict in player.events} == cases
    assert cases or "perhaps from the IOMMU" in player.outcome("storage-latency")


def written_back(writer_pid):
    issuers = (
        Issuer(pid=70, name="python", requests=20, size_bytes=20 << 12, latency_s=0.8, alone_s=0.0001),
        Issuer(pid=9, name="kworker/u8:1", requests=900, size_bytes=900 << 20, latency_s=40, in_kernel=True),
    )
    reads, writes = (Transfers(requests=i.requests, size_bytes=i.size_bytes, latency_s=i.latency_s) for i in issuers)
    disk = Disk(name="nvme0n1", kind="nvme", reads=reads, writes=writes, busy_s=1.0, issuers=issuers)
    return Disks(disks=(disk,), traced=True, writers=(Writer(pid=writer_pid, name="rsync", size_bytes=900 << 20),))


def test_write_back_counts_for_whoever_dirtied_the_pages():
    waiting = job(rank(running=0.2, disk=0.8))
    assert outcome("storage-contention", waiting, written_back(555)).culprit == "rsync"
    assert outcome("storage-contention", waiting, written_back(70)) == "ruled out"


def test_a_user_process_named_like_a_kernel_thread_is_a_neighbour():
    def held(in_kernel):
        holder = Holder(pid=9, name="ksoftirqd/0", wait_s=0.5, in_kernel=in_kernel)
        return outcome("cpu-contention", job(rank(running=0.5, cpu_wait=0.5, holders=(holder,))))

    assert held(True) == "ruled out" and held(False).culprit == "ksoftirqd/0"


def test_a_port_warrants_a_drain_only_once_it_stays_down():
    def port(active):
        return Rdma(ports=(RdmaPort(name="mlx5_0:1", active=active, used=True, link_events={}),))

    player = Player().play(5, port(True)).play(3, port(False))
    assert not player.outcome("rdma-link").drain
    assert player.play(10, port(False)).outcome("rdma-link").drain
    assert [verdict.drain for _, verdict in player.events] == [False, True]


def test_a_light_writer_is_not_blamed_for_the_jobs_checkpoint():
    disks = replace(written_back(555), writers=(Writer(pid=555, name="journald", size_bytes=4096),))
    assert outcome("storage-contention", job(rank(running=0.2, disk=0.8)), disks) == "ruled out"


def test_direct_reclaim_costs_even_with_no_refaults_but_reclaim_at_a_limit_does_not():
    stacks = profile((60, "ksys_read;try_to_free_pages;shrink_node"), (40, ""))

    def with_events(**events):
        return outcome("memory-pressure", job(rank()), stacks, Memory(events=events, available_bytes=1 << 36))

    assert with_events(pgscan=10**5, allocstall=5000).lost.share == 0.6
    assert with_events(pgscan=10**5) == "ruled out"


@pytest.mark.parametrize(("name", "case"), [("kcompactd0", "memory-pressure"), ("ksoftirqd/0", "irq-saturation")])
def test_a_kernel_thread_that_holds_the_cpu_goes_to_its_case(name, case):
    held = rank(running=0.9, cpu_wait=0.1, holders=(Holder(pid=9, name=name, wait_s=0.1, in_kernel=True),))
    (verdict,) = Player().play(5, job(held), irq_load(0.0), Memory(events={})).answer().verdicts
    assert (verdict.case, verdict.lost.share) == (case, 0.1)


@pytest.mark.parametrize(("stalls", "words"), [(0, "kswapd, which takes its CPU"), (50, "short of memory")])
def test_kswapd_on_the_jobs_cpu_is_no_proof_of_a_shortage(stalls, words):
    held = rank(running=0.9, cpu_wait=0.1, holders=(Holder(pid=9, name="kswapd0", wait_s=0.1, in_kernel=True),))
    memory = Memory(events={"pgscan": 10**5, "allocstall": stalls}, available_bytes=1 << 30)
    assert words in outcome("memory-pressure", job(held), memory).summary


def irq_load(share):
    return CpuLoad(cpus=(0,), busy=(1.0,), steal=(0.0,), irq=(share,), system=(0.0,))


def test_interrupt_time_that_no_sample_shows_is_unchecked():
    assert "no sample shows" in outcome("irq-saturation", job(rank()), irq_load(0.5), profile((99, "")))


def test_a_neighbours_hinting_faults_are_not_the_jobs():
    stacks = profile((40, "asm_exc_page_fault;handle_mm_fault;do_anonymous_page"), (60, ""))
    memory = Memory(events={"pgfault": 10**5, "numa_hint_faults": 8 * 10**4}, numa_balancing=1)
    nodes = Numa(nodes=(NumaNode(node=0), NumaNode(node=1)))
    player = Player().play(5, job(rank()), stacks, memory, nodes)
    assert player.outcome("numa-balancing") == "ruled out" and player.outcome("kernel-hotspot").lost.share == 0.4


def test_one_pass_of_numa_balancing_is_no_stall_but_passes_that_go_on_are():
    stacks = profile((50, "asm_exc_page_fault;handle_mm_fault;do_numa_page"), (49, ""))
    memory = Memory(events={"pgfault": 10**4, "numa_hint_faults": 10**4}, numa_balancing=1)
    samples = job(rank()), stacks, memory, Numa(nodes=(NumaNode(node=0), NumaNode(node=1)))
    player = Player().play(4, *samples)
    assert "perhaps only once" in player.outcome("numa-balancing") and not player.events
    assert player.play(2, *samples).outcome("numa-balancing").lost.share == pytest.approx(0.5, abs=0.01)


def test_hinting_faults_that_are_sampled_at_their_entry_are_no_hotspot():
    stacks = profile((50, "asm_exc_page_fault;exc_page_fault;do_user_addr_fault"), (49, ""))
    memory = Memory(events={"pgfault": 10**4, "numa_hint_faults": 10**4}, numa_balancing=1)
    assert outcome("kernel-hotspot", job(rank()), stacks, memory) == "ruled out"
