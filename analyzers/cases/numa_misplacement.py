"""Detects a rank that runs or keeps its memory far from its accelerator, and a full NUMA node that spills."""

from collections.abc import Iterator, Mapping

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, NotApplicable, Outcome, Page, fact
from stallwatch.analyzers.queries.jobs import NO_JOB, current_jobs, label
from stallwatch.analyzers.window import Window
from stallwatch.config import Count, Share
from stallwatch.samples import FAR_DISTANCE, Job, Numa, NumaNode, Placement, Rank
from stallwatch.text import MIB, percent
from stallwatch.util.cpulist import format_cpulist, name_cpus, parse_cpulist


class NumaLimits(Limits, frozen=True):
    """Sets how much memory may lie on far nodes, and how many allocations may spill."""

    # Both are shares of a rank's private memory. An unpinned rank's pages are spread by chance, so it takes more.
    min_far_share: Share = 0.5
    min_far_share_unpinned: Share = 0.8
    min_memory_mib: Count = 64
    # The share of the allocations for a node that must spill, in every recent interval.
    min_miss_share: Share = 0.1
    # Counted in pages of 4 KiB, whatever the node's are.
    min_miss_pages: Count = 2560


def judge(window: Window, limits: NumaLimits) -> Outcome:
    numa = window.require_latest(Numa)
    nodes = {node.node: node for node in numa.nodes if node.cpus}  # the others are GPU or expansion memory
    if len(nodes) < 2:
        return NotApplicable()
    placement = window.latest(Placement)
    pages = {entry.pid: entry.bytes_by_node for entry in placement.ranks} if placement else {}
    findings, unknown = list(_overflows(window, nodes, limits)), None
    ranks = [(job, rank) for job in current_jobs(window) for rank in job.ranks]
    for job, rank in ranks:
        homes = {numa.accelerator_nodes.get(address) for address in rank.accelerators}
        home = next(iter(homes)) if len(homes) == 1 else None
        if rank.accelerators and home not in nodes:
            unknown = (
                CannotTell("a rank has accelerators on several nodes open", "give each rank one (CUDA_VISIBLE_DEVICES)")
                if None not in homes and len(homes) > 1
                else CannotTell("the accelerator's NUMA node is unknown", "in a VM, have the hypervisor tell it")
            )
        elif finding := _misplaced(job, rank, home, nodes, pages.get(rank.pid, {}), limits):
            findings.append(finding)
        elif window.snapshots and numa.accelerator_nodes and not rank.accelerators:
            unknown = CannotTell("the rank's accelerator is unknown", "copy the links in /proc/PID/fd")
        elif rank.pid not in pages:
            unknown = unknown or CannotTell("a rank's pages cannot be read", "run as root, or as the job's user")
    if findings or unknown or ranks:
        return findings or unknown or []
    allocating = any(node.hit_pages for sample in window.recent(Numa) for node in sample.nodes)
    return [] if allocating and window.snapshots else NO_JOB


def _misplaced(
    job: Job, rank: Rank, home: int | None, nodes: Mapping[int, NumaNode], pages: Mapping[int, int], limits: NumaLimits
) -> Finding | None:
    """Returns a finding if a rank's CPUs or pages are far from `home`, its accelerator's node or else its CPUs'."""
    allowed = parse_cpulist(rank.allowed_cpus)
    runs_on = {number for number, node in nodes.items() if allowed & parse_cpulist(node.cpus)}
    near_to = f"its accelerator {rank.accelerators[0]} is" if rank.accelerators else "its CPUs are"
    if home is None and len(runs_on) != 1:
        return None
    home = min(runs_on) if home is None else home
    far = {number for number in nodes if nodes[home].distances.get(number, FAR_DISTANCE) >= FAR_DISTANCE} - {home}
    total = sum(size for number, size in pages.items() if number in nodes)
    far_share = sum(pages.get(number, 0) for number in far) / total if total >= limits.min_memory_mib * MIB else None
    least = limits.min_far_share_unpinned if runs_on & far else limits.min_far_share
    if runs_on and runs_on <= far:
        state = f"is pinned to node {format_cpulist(runs_on)}"
    elif far_share is not None and far_share >= least and nodes[home].total_bytes != 0:
        state = f"has {percent(far_share)} of its memory on node {format_cpulist(far & pages.keys())}"
    else:
        return None
    evidence = [fact("allowed CPUs", name_cpus(rank.allowed_cpus), "", f"/proc/{rank.pid}/status")]
    if rank.accelerators:
        evidence.append(fact("accelerator's node", home, "", f"/sys/bus/pci/devices/{rank.accelerators[0]}/numa_node"))
    if far_share is not None:
        evidence.append(fact("memory on far nodes", 100 * far_share, "%", f"/proc/{rank.pid}/numa_maps"))
    return Finding(
        subject=f"PID {rank.pid}",
        owner="job",
        job=job,
        what=f"{label(job)}: PID {rank.pid} {state}, but {near_to} on node {home}",
        evidence=tuple(evidence),
        remedy=f"Start this rank under `numactl --cpunodebind={home} --membind={home}`. It can then use only that"
        f" node's memory; --preferred={home} in place of --membind lets it spill.",
        verify=f"`numastat -p PID` of the new rank shows its memory on node {home}.",
    )


def _overflows(window: Window, nodes: Mapping[int, NumaNode], limits: NumaLimits) -> Iterator[Finding]:
    """Yields a finding for each full node whose allocations spill.

    The kernel counts a spilled page as `numa_foreign` on the full node, and as `numa_miss` where it landed.
    """
    samples = window.recent(Numa)
    for number, node in nodes.items():
        shares = [_spilled_share(sample, number, limits) for sample in samples]
        has_room = node.total_bytes is not None and (node.free_bytes or 0) >= 0.15 * node.total_bytes
        if not shares or min(shares) < limits.min_miss_share or has_room:  # a memoryless node counts as having room
            continue
        landed = format_cpulist(other.node for other in nodes.values() if other.miss_pages and other is not node)
        if not landed:
            continue
        folder = f"/sys/devices/system/node/node{number}"
        evidence = [fact("allocations that spilled", 100 * shares[-1], "%", f"{folder}/numastat")]
        if node.free_bytes is not None:
            evidence.append(fact("free on the node", node.free_bytes // MIB, "MiB", f"{folder}/meminfo"))
        yield Finding(
            subject=f"node {number}",
            owner="node",
            what=f"NUMA node {number} is full: {percent(shares[-1])} of its allocations spill to node {landed}",
            evidence=tuple(evidence),
            remedy="See what fills it with `numastat -m`. Spread the ranks over the nodes with `numactl"
            " --cpunodebind=N --preferred=N`. If it is page cache, `sysctl vm.zone_reclaim_mode=1` frees that first,"
            " at the cost of reading those files again.",
            verify="numa_miss stops rising in `numastat`.",
        )


def _spilled_share(sample: Numa, number: int, limits: NumaLimits) -> float:
    own = [node for node in sample.nodes if node.node == number]
    others = [node for node in sample.nodes if node.node != number and node.cpus]
    spilled = sum(node.foreign_pages or 0 for node in own)
    if len(others) == 1 and not any(node.foreign_pages for node in sample.nodes):
        spilled = others[0].miss_pages or 0  # with two nodes, one's misses are the other's spill
    enough = spilled * sample.page_bytes >= limits.min_miss_pages * 4096
    return spilled / (spilled + sum(node.hit_pages or 0 for node in own)) if enough else 0.0


CASE = Case(
    "numa-misplacement",
    NumaLimits,
    judge,
    Page(
        title="A rank is on the wrong NUMA node",
        raised="A rank is pinned to a different CPU socket from its GPU's, or at least half of its memory is on a"
        " different socket. For a rank that is not pinned, 80% of its memory must be there. A rank without a GPU is"
        " compared with the CPUs that it is pinned to."
        "\nIt is also raised when a NUMA node is full, and at least 10% of its allocations spill to other nodes.",
        quiet="A rank is not pinned, interleaves its memory, or uses another NUMA node of the same socket. NUMA nodes"
        " that hold only GPU memory are ignored, and so are numa_miss counts that no longer rise."
        "\nThe case is unchecked if the GPU's NUMA node is unknown (-1), or if a rank has GPUs of several NUMA nodes"
        " open.",
        cost="It is a risk. Remote memory slows a thread while it runs, and that cannot be told from useful work.",
        fix="Bind the rank with the numactl command in the verdict.",
        proof="lab",
        proof_detail="A virtual machine with two NUMA nodes, in which a rank is pinned to the far node, its memory is"
        " moved there, or a node overflows. The GPU is an emulated PCI device with a stand-in for the driver's device"
        " file. The sysfs trees of a real Xeon, and of a host with GPU-memory nodes, raise nothing.",
        incidents=(
            "About 18% of the memory was remote. It was one of three causes that made Llama 3 70B train 12% slower on"
            " H100 (NVIDIA Technical Blog, Exemplar Cloud, 2026).",
        ),
    ),
    lowers=("ram",),
    cause=lambda _: "memory or CPUs on the wrong NUMA node",
)
