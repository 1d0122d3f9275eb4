"""Measures how fast each CPU runs while it is busy: by APERF/MPERF, or else ACPI CPPC, or else cpufreq."""

import os
import re
from collections.abc import Sequence

from stallwatch.probes.bpf import perf
from stallwatch.probes.counters import Counters
from stallwatch.probes.pacing import spread
from stallwatch.probes.probe import Context

CPU = "/sys/devices/system/cpu"
MSR = "/sys/bus/event_source/devices/msr"
# Few CPUs are read, as a reading interrupts its CPU or asks the firmware. Before Linux 5.19, cpufreq may sleep 10 ms.
MAX_CPUS = 24
_TSC, _APERF, _MPERF = range(3)


class Meter:
    """Reads the clock that cpufreq reports. On x86 that is measured; elsewhere it may be only the requested one."""

    source = "cpufreq"

    def __init__(self, context: Context) -> None:
        self.context = context

    def read(self, cpus: Sequence[int], span_s: float | None) -> dict[int, float]:
        """Returns the MHz of each CPU that gave a reading."""
        number = self.context.host.number
        khz = {cpu: number(f"{CPU}/cpu{cpu}/cpufreq/scaling_cur_freq", hot=True) for cpu in cpus}
        return {cpu: value / 1000 for cpu, value in khz.items() if value}

    def close(self) -> None:
        pass


class CppcMeter(Meter):
    """Computes the clock from the rise of ACPI's feedback counters. The driver's own figure spans only 2 us."""

    source = "acpi_cppc/feedback_ctrs"

    def __init__(self, context: Context, reference_mhz: dict[int, float]) -> None:
        super().__init__(context)
        self._reference_mhz = reference_mhz
        self._counters: Counters[tuple[int, str]] = Counters()

    def read(self, cpus: Sequence[int], span_s: float | None) -> dict[int, float]:
        totals = {}
        for cpu in cpus:
            text = self.context.host.text(f"{CPU}/cpu{cpu}/acpi_cppc/feedback_ctrs", hot=True) or ""
            totals.update({(cpu, name): int(value) for name, value in re.findall(r"(ref|del):\s*(\d{1,20})", text)})
        rises = self._counters.advance(totals)
        return {
            cpu: self._reference_mhz[cpu] * rises[cpu, "del"] / rises[cpu, "ref"]
            for cpu in cpus
            if cpu in self._reference_mhz and rises.get((cpu, "ref")) and rises.get((cpu, "del"))
        }


class MsrMeter(Meter):
    """Computes the clock as APERF over MPERF times the rate of the TSC, from perf events of the `msr` PMU."""

    source = "APERF/MPERF"

    def __init__(self, context: Context, pmu: int) -> None:
        super().__init__(context)
        self._counters: Counters[tuple[int, int]] = Counters()
        self._leaders: dict[int, int] = {}
        self._fds: list[int] = []
        try:
            for cpu in perf.interruptible_cpus(context):
                for event in (_TSC, _APERF, _MPERF):
                    self._fds.append(perf.open_event((pmu, event), cpu, leader=self._leaders.get(cpu, -1)))
                    self._leaders.setdefault(cpu, self._fds[-1])
        except OSError:
            self.close()
            raise

    def read(self, cpus: Sequence[int], span_s: float | None) -> dict[int, float]:
        groups = {cpu: perf.read_group(self._leaders[cpu]) for cpu in cpus if cpu in self._leaders}
        rises = self._counters.advance({(cpu, i): n for cpu, group in groups.items() for i, n in enumerate(group)})
        return {
            cpu: rises[cpu, _TSC] / span_s / 1e6 * rises[cpu, _APERF] / rises[cpu, _MPERF]
            for cpu in groups
            if span_s and all(rises.get((cpu, event)) for event in (_TSC, _APERF, _MPERF))
        }

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())


def best_meter(context: Context, cpus: list[int]) -> Meter | None:
    """Returns the most exact meter that works on this node, or None if none does."""
    host = context.host
    if host.live and host.exists(f"{MSR}/events/aperf") and (pmu := host.number(f"{MSR}/type")) is not None:
        try:
            return MsrMeter(context, pmu)
        except OSError:
            pass  # it takes privileges, which the other meters do not
    reference_mhz = {}
    for cpu in cpus:
        folder = f"{CPU}/cpu{cpu}/acpi_cppc"
        mhz, nominal = host.number(f"{folder}/nominal_freq"), host.number(f"{folder}/nominal_perf")
        if mhz and nominal and host.text(f"{folder}/feedback_ctrs"):
            reference_mhz[cpu] = mhz * (host.number(f"{folder}/reference_perf") or nominal) / nominal
    if reference_mhz:
        return CppcMeter(context, reference_mhz)
    meter = Meter(context)
    return meter if meter.read(spread(cpus, MAX_CPUS) if host.live else cpus, None) else None
