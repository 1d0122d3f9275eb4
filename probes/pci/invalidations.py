"""Times the IOMMU's wait in short bursts, while a strict IOMMU is under load.

The wait runs with interrupts off, most often inside one, so timer samples miss it. Timing costs each call a little, so
it runs for a fraction of a second: three times when a load comes or doubles, and rarely after that.
"""

import time
from concurrent.futures import Future
from threading import Thread

from stallwatch.probes.bpf.function_timer import FunctionTimer, calibrate
from stallwatch.probes.counters import Counters
from stallwatch.probes.files.procfs.diskstats import parse_diskstats
from stallwatch.probes.files.procfs.net_dev import parse_net_dev
from stallwatch.probes.files.procfs.procstat import parse_cpu_ticks
from stallwatch.probes.jobs.accounting.proc_threads import TICKS_PER_S
from stallwatch.probes.pci.iommu import GROUPS, group_types
from stallwatch.probes.probe import Absent, Context, Probe, Unavailable
from stallwatch.probes.symbols.kallsyms import shared_symbols
from stallwatch.samples import Burst, Invalidations

# By the name of the IOMMU in /sys/class/iommu; of each, the first function that the compiler has not inlined.
WAITERS = {
    "smmu3": ("arm_smmu_cmdq_issue_cmdlist",),
    "dmar": ("qi_submit_sync",),
    "ivhd": ("iommu_completion_wait", "amd_iommu_domain_flush_pages"),
}
BURST_S = 0.25
BURSTS = 3
# Requests and packets. At 30 microseconds each, fewer could not take 3% of one CPU.
MIN_LOAD_PER_S = 1000
LOAD_CHANGE = 2.0
# Of busy CPU time. Above it, bursts come often enough to follow a verdict.
WARM_SHARE = 0.015
WARM_PAUSE_S, COLD_PAUSE_S = 5.0, 60.0


class InvalidationsProbe(Probe):
    name = "iommu-wait"
    yields = Invalidations
    loader = "ebpf, libbpf"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        types = group_types(self.host)
        if not types:
            raise self.lacking("IOMMU", GROUPS)
        if not types["DMA"]:
            raise Absent("no IOMMU in strict mode", retry_s=COLD_PAUSE_S)
        kind, self._overhead_s = calibrate(context)
        symbols, units = shared_symbols(self.host), self.host.names("/sys/class/iommu")
        choices = (
            name for prefix, names in WAITERS.items() if any(u.startswith(prefix) for u in units) for name in names
        )
        function = next((name for name in choices if name in symbols), None)
        if function is None:
            raise Unavailable("this IOMMU's wait has no function that stallwatch knows")
        self._timer, self.loader = FunctionTimer(context, function, kind), f"{self.loader}, {kind}"
        self._load: Counters[str] = Counters()
        self._bursts: list[Burst] = []
        self._running: Future[Burst] | None = None
        self._timed_load = self._timed_at = 0.0

    def read(self, span_s: float | None) -> Invalidations:
        load = self._device_events() / (span_s or 1)
        if self._running and self._running.done():
            self._bursts = [*self._bursts[1 - BURSTS :], self._running.result()]
            self._running = None
        if load < MIN_LOAD_PER_S:
            # A load that comes in bouts is not timed anew for each.
            self._bursts = self._bursts if time.monotonic() < self._timed_at + COLD_PAUSE_S else []
            return Invalidations(source=self._timer.kind)
        if not self._running and self._is_due(load):
            self._timed_at, self._running = time.monotonic(), Future()
            Thread(target=self._burst, args=(self._running,), name="iommu-wait", daemon=True).start()
        return Invalidations(source=self._timer.kind, bursts=tuple(self._bursts), loaded=True)

    def close(self) -> None:
        if self._running:
            self._running.add_done_callback(lambda _: self._timer.close())
        else:
            self._timer.close()

    def _is_due(self, load: float) -> bool:
        since_s = time.monotonic() - self._timed_at
        if len(self._bursts) < BURSTS or since_s >= COLD_PAUSE_S or load >= LOAD_CHANGE * self._timed_load:
            self._timed_load = load if since_s >= COLD_PAUSE_S else max(load, self._timed_load)
            return True
        warm = [burst.spent_s >= WARM_SHARE * burst.busy_s for burst in self._bursts]
        return any(warm) and since_s >= (0 if warm[-1] and not all(warm) else WARM_PAUSE_S)

    def _device_events(self) -> int:
        disks = parse_diskstats(self.host.text("/proc/diskstats", hot=True) or "")
        interfaces = parse_net_dev(self.host.text("/proc/net/dev", hot=True) or "")
        totals = {name: disk.reads + disk.writes for name, disk in disks.items()}
        totals |= {name: net.received_packets + net.sent_packets for name, net in interfaces.items() if name != "lo"}
        return sum(self._load.advance(totals).values())

    def _busy_s(self) -> float:
        return (
            sum(cpu.busy - cpu.steal for cpu in parse_cpu_ticks(self.host.text("/proc/stat") or "").values())
            / TICKS_PER_S
        )

    def _burst(self, result: "Future[Burst]") -> None:
        """In a thread of its own: detaching a probe waits for every CPU, which would hold up the tick."""
        try:
            with self._timer.attached():
                busy_s, began = self._busy_s(), time.monotonic()
                self._timer.drain()
                time.sleep(BURST_S)
                calls, span_s = self._timer.drain(), time.monotonic() - began
                busy_s = self._busy_s() - busy_s
            spent_s = {tid: max(0.0, total_s - n * self._overhead_s) for tid, (n, total_s) in calls.items()}
            result.set_result(
                Burst(
                    function=self._timer.function,
                    span_s=round(span_s, 6),
                    # At least one CPU: a large share of next to nothing is no fault.
                    busy_s=round(max(busy_s, sum(total_s for _, total_s in calls.values()), span_s), 6),
                    calls=sum(n for n, _ in calls.values()),
                    spent_s=round(sum(spent_s.values()), 6),
                    by_thread_s={tid: round(part_s, 6) for tid, part_s in spent_s.items() if part_s >= 0.01 * span_s},
                    frames=shared_symbols(self.host).frames(self._timer.caller()),
                )
            )
        except Exception as error:
            result.set_exception(error)
