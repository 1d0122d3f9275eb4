"""Detects a job that waits for CPUs which other processes, the hypervisor or its own thread pools hold."""

from collections import defaultdict

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact
from stallwatch.analyzers.findings import thread_pools
from stallwatch.analyzers.loss import Loss, ThreadInterval, measure
from stallwatch.analyzers.queries.disks import leads_the_io
from stallwatch.analyzers.queries.evidence import time_spent
from stallwatch.analyzers.queries.jobs import (
    held_recently,
    ledger_source,
    mostly_sleeps,
    require_jobs,
    span_of,
    steal_and_busy,
)
from stallwatch.analyzers.queries.kernel_threads import duty_of, holders_for
from stallwatch.analyzers.queries.spinning import measure_work
from stallwatch.analyzers.window import Window
from stallwatch.config import Share
from stallwatch.samples import CpuLoad, Holder, Job, Memory, Raid, Rdma
from stallwatch.util.cpulist import format_cpulist, name_cpus, parse_cpulist

NAMED_HOLDERS = 3
INIT_PID = 1
SOFTWARE_RDMA = ("rxe", "siw")
FULL_SHARE = 0.9
# A worker that is held up for this share of its time may be what its rank waits for.
LOADER_SHARE = 0.25
# A thread that reclaims at its memory limit keeps waking a kernel worker on its own CPU (`vmpressure`), for up to this
# share of its running time.
RECLAIM_WORKER_SHARE = 0.15


class ContentionLimits(Limits, frozen=True):
    """Sets the thresholds for steal time and for oversized thread pools."""

    # Every shared VM loses a few percent now and then, and nothing inside it can help that.
    min_steal_share: Share = 0.15
    # For ranks that start more threads than there are CPUs: how long a critical thread waits behind those threads.
    min_pool_wait_share: Share = 0.25


def judge(window: Window, limits: ContentionLimits) -> Outcome:
    jobs = require_jobs(window)

    def stolen_s(thread: ThreadInterval) -> float:
        share = _steal_share(window, thread)
        return share * thread.ledger.running_s if share >= limits.min_steal_share else 0

    findings, unsure = [], None
    for job in jobs:
        if isinstance(loss := measure_work(window, job, lambda thread: _held_s(window, thread)), CannotTell):
            unsure = loss
        elif loss:
            findings.append(_neighbour_finding(window, job, loss))
        elif measure(window, job, lambda thread: sum(one.wait_s for one in thread.rank.holders if one.guessed)):
            unsure = CannotTell("the job waits for a CPU, and nothing in sight explains it", "look with eBPF, as root")
        elif held_recently(window, job, _has_delayed_workers):
            reason = "a rank sleeps while others hold its workers' CPUs; whether it waits for them is unknown"
            unsure = CannotTell(reason)
        if isinstance(loss := measure_work(window, job, stolen_s), CannotTell):
            unsure = loss
        elif loss:
            findings.append(_steal_finding(window, job, loss))
        is_open = window.is_open(CASE.id, job.id, thread_pools.SUBJECT)
        if isinstance(pools := thread_pools.judge(window, job, limits.min_pool_wait_share, is_open), CannotTell):
            unsure = pools
        elif pools:
            findings.append(pools)
    return findings or unsure or []


def _has_delayed_workers(job: Job) -> bool:
    return mostly_sleeps(job) and job.worst_held_s >= LOADER_SHARE * span_of(job)


def _wakes_workers_by_reclaim(window: Window, thread: ThreadInterval) -> bool:
    """Tells whether the job's own reclaim can explain a thread's whole wait behind kernel workers."""
    memory = window.at(Memory, thread.clock)
    if not (memory and (memory.events or {}).get("pgscan") and any(one.job == thread.job.id for one in memory.limits)):
        return False
    waited_s = sum(holder.wait_s for holder in holders_for(thread, "deferred work"))
    return waited_s <= RECLAIM_WORKER_SHARE * thread.ledger.running_s


def _competitors(window: Window, thread: ThreadInterval) -> tuple[Holder, ...]:
    """Returns who held the thread's CPU, less kernel threads that belong to another case or do the job's own work."""
    if not any(holder.in_kernel for holder in thread.rank.holders):
        return thread.rank.holders
    raid, rdma = window.latest(Raid), window.at(Rdma, thread.clock)
    ignored_duties = {"interrupts", "memory"}
    if raid and any(array.action not in ("idle", "frozen") for array in raid.arrays):
        ignored_duties.add("raid")
    if leads_the_io(window, thread):
        ignored_duties |= {"raid", "deferred work"}
    if rdma and any(port.packets and port.name.startswith(SOFTWARE_RDMA) for port in rdma.ports):
        ignored_duties.add("deferred work")
    if _wakes_workers_by_reclaim(window, thread):
        ignored_duties.add("deferred work")
    return tuple(holder for holder in thread.rank.holders if duty_of(holder) not in ignored_duties)


def _held_s(window: Window, thread: ThreadInterval) -> float:
    """Returns a thread's wait for a CPU behind other processes.

    A guessed holder counts only if the rank's CPUs were full, since a quota that we cannot see leaves them idle.
    """
    holders = _competitors(window, thread)
    if any(holder.guessed for holder in holders):
        load, mask = window.at(CpuLoad, thread.clock), parse_cpulist(thread.rank.allowed_cpus)
        busy = [share for cpu, share in zip(load.cpus, load.busy, strict=True) if cpu in mask] if load else []
        if not busy or sum(busy) < FULL_SHARE * len(busy):
            holders = tuple(holder for holder in holders if not holder.guessed)
    return sum(holder.wait_s for holder in holders)


def _steal_share(window: Window, thread: ThreadInterval) -> float:
    """Returns the steal time of the rank's CPU, as a share of the time in which that CPU had work."""
    steal, busy = steal_and_busy(window, thread)
    return steal / busy if busy else 0.0


def _neighbour_finding(window: Window, job: Job, loss: Loss) -> Finding:
    source, wall_s = ledger_source(window), sum(thread.ledger.wall_s for thread in loss.threads)
    by_name: defaultdict[str, defaultdict[int | None, float]] = defaultdict(lambda: defaultdict(float))
    for thread in loss.threads:
        for holder in _competitors(window, thread):
            by_name[holder.name][holder.pid] += holder.wait_s
    names = sorted(by_name, key=lambda name: -sum(by_name[name].values()))
    pids = {name: sorted(filter(None, waits), key=lambda pid: -waits[pid]) for name, waits in by_name.items()}

    def who(name: str) -> str:
        shown = ", ".join(map(str, pids[name][:3])) + (", ..." if len(pids[name]) > 3 else "")
        return f"{name} (PID {shown})" if shown else name

    cpus, worst = loss.threads[-1].rank.allowed_cpus, names[0]
    where = name_cpus(cpus) if cpus else "a CPU"
    load = window.latest(CpuLoad)
    elsewhere = format_cpulist(set(load.cpus) - parse_cpulist(cpus)) if load and cpus else ""
    if not pids[worst]:
        fix = "Ask the operator what else runs on these CPUs."
    elif any(holder.in_kernel and holder.name == worst for thread in loss.threads for holder in thread.rank.holders):
        fix = (
            f"{worst} is a kernel thread, so leave its priority alone. `stallwatch flame -o kernel.svg` shows its work;"
            " /sys/devices/virtual/workqueue/cpumask keeps unbound workers (kworker/u*) off the job's CPUs."
        )
    elif pids[worst][0] == INIT_PID:
        fix = f"{worst} is init, and new services inherit its priority and CPUs, so leave those. Find why it is busy."
    elif elsewhere:
        fix = f"Move {worst} off the job's CPUs: `taskset -a -pc {elsewhere} {pids[worst][0]}`. It then competes there."
    else:
        fix = f"Let {worst} run only when a CPU is free: `chrt -a --idle -p 0 {pids[worst][0]}`. It may then starve."
    return Finding(
        key="neighbours",
        subject=where,
        owner="node",
        job=job,
        loss=loss,
        culprit=worst if pids[worst] else None,
        what=f"waiting for {where}, held by {who(worst)}",
        evidence=(
            time_spent(window, loss, "waiting for a CPU", lambda thread: thread.ledger.cpu_wait_s),
            *(
                fact(f"behind {who(name)}", 100 * sum(by_name[name].values()) / wall_s, "%", source)
                for name in names[:NAMED_HOLDERS]
                if name == worst or sum(by_name[name].values()) >= 0.01 * wall_s
            ),
        ),
        remedy=f"{fix} For good, give the job and its neighbours separate cpusets (AllowedCPUs=, ConstrainCores=yes).",
        verify="The job's wait for a CPU falls to near 0% in `stallwatch top`.",
    )


def _steal_finding(window: Window, job: Job, loss: Loss) -> Finding:
    where = name_cpus(format_cpulist(thread.rank.cpu for thread in loss.threads if thread.rank.cpu is not None))
    steal = sum(_steal_share(window, thread) for thread in loss.threads) / len(loss.threads)
    return Finding(
        key="hypervisor",
        subject=where,
        owner="node",
        job=job,
        loss=loss,
        culprit="hypervisor",
        what=f"to the hypervisor, which steals {where}",
        evidence=(fact("steal time", 100 * steal, "%", "/proc/stat"),),
        remedy="Send this to whoever runs the host: pin the guest's vCPUs to cores of their own, and keep the"
        " emulator's threads and other guests off them. The host then fits fewer guests.",
        verify="The st column of `vmstat 1` stays near 0.",
    )


CASE = Case(
    "cpu-contention",
    ContentionLimits,
    judge,
    Page(
        title="Others hold the job's CPUs",
        raised="A rank's training thread is ready to run, but another process has its CPU. The verdict names that"
        " process. In a virtual machine, it is also raised when the hypervisor steals at least 15% of the CPU's busy"
        " time."
        "\nIt is also raised when the job's ranks start more threads than they have CPUs, and those threads spin while"
        " they wait for each other. That happens when every rank starts one thread for each core of the machine.",
        quiet="The job fills its own cores with useful work, or the other processes run on other cores. A delay costs"
        " nothing if the thread only spins or yields. Kernel threads that do the job's own work are not blamed."
        "\nKernel threads for interrupts, memory reclaim and RAID rebuilds are reported as `irq-saturation`,"
        " `memory-pressure` and `raid-rebuild`.",
        cost="The time that the thread waits for a CPU behind other processes. For steal, it is the stolen share of"
        " the thread's running time. For too many threads, it is the share of the ranks' CPU time that goes to"
        " spinning."
        "\nIf a rank uses a GPU, its work must be told from spinning. That needs the profiler, or GPU readings that"
        " show both work and idle time.",
        fix="Give the job and its neighbours separate cpusets, or run fewer threads. In a VM, use dedicated cores.",
        proof="lab",
        proof_detail="A busy process on the job's core. On another core it raises nothing. PyTorch ranks that each"
        " start a thread for every core. Steal time is simulated.",
        incidents=(
            "Hypervisor threads ran on the data loaders' cores. It was one of three causes that made Llama 3 70B train"
            " 12% slower on H100 (NVIDIA Technical Blog, Exemplar Cloud, 2026).",
        ),
    ),
    explains_wait="cpu_wait",
    culprit_kind="process",
    replicas_help=False,
    cause=lambda one: f"competition for the CPUs from {one.culprit or 'other processes'}",
)
