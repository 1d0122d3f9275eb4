"""Times a strict IOMMU's wait for invalidations with BPF, and gives `Invalidations` samples.

It attaches to one of `WAIT_FUNCTIONS`, and takes the load from `/proc/diskstats`, `/proc/net/dev` and `/proc/stat`.

The wait runs with interrupts off, most often inside an interrupt, so timer samples miss it. Timing adds overhead to
each call, so it runs in bursts of a fraction of a second: three when a load starts or doubles, and few after that.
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

# The kernel functions that wait, by the IOMMU's name in /sys/class/iommu. The first that is not inlined is timed.
WAIT_FUNCTIONS = {
    "smmu3": ("arm_smmu_cmdq_issue_cmdlist",),
    "dmar": ("qi_submit_sync",),
    "ivhd": ("iommu_completion_wait", "amd_iommu_domain_flush_pages"),
}
BURST_S = 0.25
BURSTS = 3
# The load is disk requests plus packets. At 30 microseconds each, fewer could not take 3% of one CPU.
MIN_LOAD_PER_S = 1000
LOAD_CHANGE = 2.0
# If the wait takes this share of busy CPU time, bursts come often enough to keep a verdict up to date.
SUSPECT_SHARE = 0.015
SUSPECT_PAUSE_S, HEALTHY_PAUSE_S = 5.0, 60.0


class InvalidationsProbe(Probe):
    """Reports how much CPU time went to the IOMMU's wait in the latest bursts, while devices are under load."""

    name = "iommu-wait"
    yields = Invalidations
    loader = "ebpf, libbpf"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        types = group_types(self.host)
        if not types:
            raise self.lacking("IOMMU", GROUPS)
        if not types["DMA"]:
            raise Absent("no IOMMU in strict mode", retry_s=HEALTHY_PAUSE_S)
        kind, self._overhead_s = calibrate(context)
        symbols, units = shared_symbols(self.host), self.host.names("/sys/class/iommu")
        present = [prefix for prefix in WAIT_FUNCTIONS if any(unit.startswith(prefix) for unit in units)]
        function = next((name for prefix in present for name in WAIT_FUNCTIONS[prefix] if name in symbols), None)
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
            self._bursts = self._bursts if time.monotonic() < self._timed_at + HEALTHY_PAUSE_S else []
            return Invalidations(source=self._timer.kind)
        if not self._running and self._is_due(load):
            self._timed_at, self._running = time.monotonic(), Future()
            Thread(target=self._run_burst, args=(self._running,), name="iommu-wait", daemon=True).start()
        return Invalidations(source=self._timer.kind, bursts=tuple(self._bursts), loaded=True)

    def close(self) -> None:
        if self._running:
            self._running.add_done_callback(lambda _: self._timer.close())
        else:
            self._timer.close()

    def _is_due(self, load: float) -> bool:
        """Returns whether to start a burst. If the load is the reason, it also notes the load for later comparison."""
        since_s = time.monotonic() - self._timed_at
        if len(self._bursts) < BURSTS or since_s >= HEALTHY_PAUSE_S or load >= LOAD_CHANGE * self._timed_load:
            self._timed_load = load if since_s >= HEALTHY_PAUSE_S else max(load, self._timed_load)
            return True
        suspect = [burst.spent_s >= SUSPECT_SHARE * burst.busy_s for burst in self._bursts]
        return any(suspect) and since_s >= (0 if suspect[-1] and not all(suspect) else SUSPECT_PAUSE_S)

    def _device_events(self) -> int:
        """Returns the number of disk requests and packets since the last call."""
        disks = parse_diskstats(self.host.text("/proc/diskstats", hot=True) or "")
        interfaces = parse_net_dev(self.host.text("/proc/net/dev", hot=True) or "")
        totals = {name: disk.reads + disk.writes for name, disk in disks.items()}
        totals |= {name: net.received_packets + net.sent_packets for name, net in interfaces.items() if name != "lo"}
        return sum(self._load.advance(totals).values())

    def _busy_s(self) -> float:
        cpus = parse_cpu_ticks(self.host.text("/proc/stat") or "").values()
        return sum(cpu.busy - cpu.steal for cpu in cpus) / TICKS_PER_S

    def _run_burst(self, result: "Future[Burst]") -> None:
        """Times one burst. It runs in its own thread, as detaching waits for every CPU and would delay the tick."""
        try:
            with self._timer.attached():
                busy_s, began = self._busy_s(), time.monotonic()
                self._timer.drain()
                time.sleep(BURST_S)
                calls, span_s = self._timer.drain(), time.monotonic() - began
                busy_s = self._busy_s() - busy_s
            spent_s = {tid: max(0.0, total_s - n * self._overhead_s) for tid, (n, total_s) in calls.items()}
            burst = Burst(
                function=self._timer.function,
                span_s=round(span_s, 6),
                # It counts as at least one busy CPU, since a large share of almost no work is no fault.
                busy_s=round(max(busy_s, sum(total_s for _, total_s in calls.values()), span_s), 6),
                calls=sum(n for n, _ in calls.values()),
                spent_s=round(sum(spent_s.values()), 6),
                by_thread_s={tid: round(part_s, 6) for tid, part_s in spent_s.items() if part_s >= 0.01 * span_s},
                frames=shared_symbols(self.host).frames(self._timer.caller()),
            )
            result.set_result(burst)
        except Exception as error:
            result.set_exception(error)
