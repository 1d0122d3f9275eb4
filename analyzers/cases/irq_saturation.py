"""Detects interrupts and softirqs that take the job's CPUs."""

import re
from bisect import bisect_left
from typing import NamedTuple

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact, lacks
from stallwatch.analyzers.loss import Loss, ThreadInterval, measure, recent_intervals
from stallwatch.analyzers.queries.disks import leads_the_io
from stallwatch.analyzers.queries.jobs import current_jobs, label, ledger_source, measured_jobs
from stallwatch.analyzers.queries.kernel_threads import holders_for
from stallwatch.analyzers.queries.spinning import unless_spinning
from stallwatch.analyzers.queries.stacks import INTERRUPT, IOMMU_INVALIDATION, Frames, first_match, time_in
from stallwatch.analyzers.window import Window
from stallwatch.config import Share
from stallwatch.samples import CpuLoad, Holder, Interrupts, IrqCpu, Job, Profile, Rank
from stallwatch.util.caches import stack_cache
from stallwatch.util.cpulist import format_cpulist, name_cpus, parse_cpulist

# Events per second. A line or a softirq with fewer is not what fills a CPU.
MIN_RATE = 100
_DISK_FRAMES = ("blk_done_softirq", "blk_complete_reqs", "blk_mq_", "nvme_", "virtblk_", "scsi_")
_DISK_NAME = re.compile(r"nvme|req\.\d|request|ahci|mpt\d|megasas")


class IrqLimits(Limits, frozen=True):
    """Sets how much of a thread's time interrupts may take."""

    # The least share of the critical thread's wall time. A busy NIC takes a few percent of many CPUs on a healthy node.
    min_share: Share = 0.15


class Source(NamedTuple):
    """Names the device that interrupts come from, and how to move them."""

    device: str
    remedy: str


def judge(window: Window, limits: IrqLimits) -> Outcome:
    loads = window.recent(CpuLoad)
    if not loads or not loads[-1].irq:
        return lacks(window, CpuLoad)
    jobs = measured_jobs(window)
    if not isinstance(jobs, list):
        return (_by_counters(window, loads[-1], limits) if window.snapshots else None) or jobs
    findings, unsure, most_irq = [], None, max(loads[-1].irq)
    profile = window.latest(Profile)
    may_interrupt = most_irq >= limits.min_share / 2 or (profile and profile.sees_masked_code)
    for job in jobs:
        if not (may_interrupt or any(holder.in_kernel for one in job.threads for holder in one.holders)):
            continue
        loss = measure(window, job, lambda thread: _lost_s(window, thread, limits))
        if loss and (loss.share >= limits.min_share or _behind_share(window, loss) >= window.min_loss_share):
            findings.append(_finding(window, job, loss.threads[-1].rank, loss))
        elif (recent := recent_intervals(window, job)) and all(
            any(_is_unexplained(window, thread, limits) for thread in threads) for threads in recent
        ):
            reason = "interrupts take a job's CPU, and no sample shows whether they are its own work"
            unsure = CannotTell(reason, "sample the kernel, as root and with NMIs")
    return findings or unsure or []


def _by_counters(window: Window, load: CpuLoad, limits: IrqLimits) -> list[Finding]:
    jobs, least_share = (job for job in current_jobs(window) if job.ranks), 2 * limits.min_share
    worst = ((job, max(job.ranks, key=lambda rank: _cpu_shares(load, rank)[0])) for job in jobs)
    return [_finding(window, job, rank, None) for job, rank in worst if _cpu_shares(load, rank)[0] >= least_share]


def _lost_s(window: Window, thread: ThreadInterval, limits: IrqLimits) -> float:
    behind_s, wall_s = _behind_s(window, thread), thread.ledger.wall_s
    taken_s = _interrupted_s(window, thread, limits) + behind_s
    enough = taken_s >= limits.min_share * wall_s or behind_s >= window.min_loss_share * wall_s
    return unless_spinning(window, thread, taken_s) if enough else 0.0


def _is_unexplained(window: Window, thread: ThreadInterval, limits: IrqLimits) -> bool:
    """Tells whether /proc/stat shows much more interrupt time on the thread's CPU than its samples do."""
    irq_s = _cpu_shares(window.at(CpuLoad, thread.clock), thread.rank)[0] * thread.ledger.running_s
    least_s = limits.min_share * thread.ledger.wall_s
    return irq_s >= least_s and irq_s - time_in(window, thread, lambda f: first_match(f, INTERRUPT)) >= least_s


def _cpu_shares(load: CpuLoad | None, rank: Rank) -> tuple[float, float]:
    """Returns the shares of the rank's CPU that went to interrupts and to the rest of the kernel."""
    if load is None or not load.irq or rank.cpu is None:
        return 0.0, 0.0
    index = bisect_left(load.cpus, rank.cpu)
    if load.cpus[index : index + 1] != (rank.cpu,):
        return 0.0, 0.0
    return load.irq[index], load.system[index]


@stack_cache
def _is_foreign_interrupt(frames: Frames, own_disk_io: bool) -> bool:
    """Tells whether a stack is interrupt work that the job did not cause itself.

    A thread that sends a packet runs the softirq itself, and a disk completes a request where it was issued.
    """
    entry = first_match(frames, INTERRUPT)
    if entry is None or first_match(frames, (*IOMMU_INVALIDATION, "flush_tlb_func")):
        return False
    outer, inner = frames[: frames.index(entry)], frames[frames.index(entry) :]
    if first_match(outer, ("__local_bh_enable", "do_softirq")) and not any("irq_exit" in frame for frame in outer):
        return False
    # A tick that was held up by an interrupt lands at the start of the softirqs that follow it.
    return not own_disk_io or (len(inner) > 1 and not first_match(inner, _DISK_FRAMES))


def _interrupted_s(window: Window, thread: ThreadInterval, limits: IrqLimits) -> float:
    """Returns the part of a thread's running time that went to the interrupts of others."""
    irq, system = _cpu_shares(window.at(CpuLoad, thread.clock), thread.rank)
    profile = window.at(Profile, thread.clock)
    # Where the kernel counts by the tick, only NMIs see into a hard interrupt. Else the count bounds the noise.
    most_s = thread.ledger.wall_s * (1 if profile and profile.sees_masked_code else irq)
    if most_s < limits.min_share / 2 * thread.ledger.wall_s:
        return 0.0
    own_disk_io = leads_the_io(window, thread)
    if profile:
        return min(time_in(window, thread, lambda frames: _is_foreign_interrupt(frames, own_disk_io)), most_s)
    # Softirqs that a job brings on itself come with system calls.
    return irq * thread.ledger.running_s if system < irq / 4 and not own_disk_io else 0.0


def _irqs_of(window: Window, clock: float, rank: Rank) -> tuple[IrqCpu, float]:
    """Returns the interrupts that came to the rank's CPU, and the least count that matters."""
    sample = window.at(Interrupts, clock)
    found = next((one for one in sample.cpus if one.cpu == rank.cpu), None) if sample else None
    return found or IrqCpu(cpu=rank.cpu or 0), MIN_RATE * ((sample and sample.span_s) or 1)


def _irq_threads(window: Window, thread: ThreadInterval) -> list[Holder]:
    """Returns the interrupt threads that held the thread's CPU, less those that complete its own disk I/O."""
    holders = holders_for(thread, "interrupts")
    if not holders or not leads_the_io(window, thread):
        return holders
    irqs, least = _irqs_of(window, thread.clock, thread.rank)
    receives = irqs.softirqs.get("NET_RX", 0) >= least
    return [one for one in holders if (receives if "softirq" in one.name else not _DISK_NAME.search(one.name))]


def _behind_s(window: Window, thread: ThreadInterval) -> float:
    return sum(one.wait_s for one in _irq_threads(window, thread))


def _behind_share(window: Window, loss: Loss) -> float:
    return sum(_behind_s(window, thread) for thread in loss.threads) / sum(part.span_s for part in loss.intervals)


def _source(window: Window, rank: Rank, loss: Loss | None, elsewhere: str) -> Source:
    def of_line(irq: object, name: str) -> Source:
        remedy = (
            f"Move the interrupt: `echo {elsewhere} > /proc/irq/{irq}/smp_affinity_list`, and keep irqbalance off the"
            " job's CPUs (IRQBALANCE_BANNED_CPULIST). The kernel refuses that for a queue that it manages, such as"
            " NVMe's: then move the job, or whoever uses the device."
        )
        return Source(f"{name} (IRQ {irq})", remedy)

    for holder in _irq_threads(window, loss.threads[-1]) if loss else ():
        named = re.match(r"irq/(\d+)-(.*)", holder.name)
        if loss and named and holder.wait_s >= loss.intervals[-1].lost_s / 2:
            return of_line(named[1], named[2])
    sample = window.latest(Interrupts)
    irqs, least = _irqs_of(window, sample.clock if sample else 0, rank)
    # The timer's softirqs come with every tick, whatever the load.
    kinds = {kind: n for kind, n in irqs.softirqs.items() if kind not in ("TIMER", "SCHED", "RCU")} or irqs.softirqs
    kind = max(kinds, key=kinds.__getitem__, default=None)
    if irqs.lines and irqs.lines[0].count >= max(least, kinds.get(kind or "", 0) / 10):
        return of_line(irqs.lines[0].irq, irqs.lines[0].name)
    if kind == "NET_RX" and sample and sample.received_packets:
        nic = max(sample.received_packets, key=sample.received_packets.__getitem__)
        remedy = (
            f"Steer {nic}'s packets to CPUs {elsewhere}: by the hexadecimal mask in"
            f" /sys/class/net/{nic}/queues/rx-*/rps_cpus, and by the smp_affinity_list of its lines in"
            " /proc/interrupts."
        )
        return Source(f"packets received on {nic}", remedy)
    remedy = "See the work in `stallwatch flame -o kernel.svg`, and its source in `watch -d cat /proc/interrupts`."
    device = f"{kind} softirqs" if kind else "an unknown device"
    if sample and sample.lines_hidden:
        return Source(device, f"This container hides /proc/interrupts, so look on the host. {remedy}")
    return Source(device, remedy)


def _finding(window: Window, job: Job, rank: Rank, loss: Loss | None) -> Finding:
    load = window.last(CpuLoad, 0)[0]
    used = {cpu for one in job.ranks for cpu in parse_cpulist(one.allowed_cpus)}
    free = set(load.cpus) - used or set(load.cpus) - {rank.cpu}
    where, source = name_cpus(str(rank.cpu)), _source(window, rank, loss, format_cpulist(free) or "OTHERS")
    evidence = [fact(f"interrupt and softirq time on {where}", 100 * _cpu_shares(load, rank)[0], "%", load.source)]
    if loss and (behind := _behind_share(window, loss)):
        evidence.append(fact("waiting behind interrupt threads", 100 * behind, "%", ledger_source(window)))
    irqs, span_s = _irqs_of(window, load.clock, rank)[0], load.span_s or 1
    for line in irqs.lines:
        evidence.append(fact(f"{line.name} (IRQ {line.irq})", line.count / span_s, "/s", "/proc/interrupts"))
    if (sample := window.latest(Interrupts)) and sample.lines_hidden:
        evidence.append(fact("the devices' lines", "hidden from this container", "", sample.source))
    cause = f"interrupts on {where}, from {source.device}"
    return Finding(
        key="",
        subject=where,
        owner="node",
        job=job,
        loss=loss,
        culprit=source.device,
        what=f"to {cause}" if loss else f"{label(job)} shares its CPU with {cause}",
        evidence=tuple(evidence),
        remedy=source.remedy,
        verify=f"%irq and %soft fall in `mpstat -P {rank.cpu} 1`.",
    )


CASE = Case(
    "irq-saturation",
    IrqLimits,
    judge,
    Page(
        title="Interrupts take the job's CPUs",
        raised="Interrupts and softirqs take at least 15% of the time of a rank's training thread. Or the kernel's"
        " interrupt threads keep it off its CPU for at least 5% of its time. The verdict names the device that sends"
        " the interrupts.",
        quiet="The interrupts go to other CPUs, or the job causes them itself by sending packets or by its own disk"
        " I/O."
        "\nOnly samples taken by NMIs can see inside a hard interrupt, as on x86-64 with a PMU. If /proc/stat shows"
        " interrupt time that no sample explains, the case is unchecked.",
        cost="The part of the thread's running time that samples show in interrupts, plus its wait for a CPU behind"
        " interrupt threads.",
        fix="Move the interrupts to other CPUs, with IRQ affinity or packet steering.",
        proof="lab",
        proof_detail="A flood of packets that is steered to the job's CPU, and the interrupt thread of another"
        " process's NVMe I/O on that CPU.",
    ),
    lowers=("io_cpu",),
    on_cpu_frames=INTERRUPT,
    replicas_help=False,
    cause=lambda one: f"interrupts from {one.culprit or 'a device'}",
)
