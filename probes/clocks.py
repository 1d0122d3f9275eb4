"""CPU clocks, beside their ratings and the settings that hold them down."""

import re
from collections import defaultdict

from msgspec.structs import replace

from stallwatch.cpulist import format_cpulist
from stallwatch.probes.clock_meters import CPU, best_meter
from stallwatch.probes.counters import Counters
from stallwatch.probes.probe import Context, Probe, Unavailable
from stallwatch.samples import ClockLimits, Clocks

# Settings are read less often than clocks: there are several files for each CPU.
SETTINGS_EVERY_READS = 3


class ClocksProbe(Probe):
    name = "clocks"
    yields = Clocks

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._cpus = self.host.numbered(CPU, "cpu")
        meter = best_meter(context, self._cpus)
        if meter is None:
            raise Unavailable("no APERF/MPERF, CPPC or cpufreq reading", "in a VM, check the clocks on its host")
        self._meter, self.loader = meter, meter.source
        rated = re.search(r"^model name.*@ *(\d+\.\d+) *GHz", self.host.text("/proc/cpuinfo") or "", re.MULTILINE)
        self._base_mhz = {cpu: self._read_base(cpu) or (rated and round(float(rated[1]) * 1000)) for cpu in self._cpus}
        self._throttles: Counters[tuple[int, str]] = Counters()
        self._reads = 0

    def read(self, span_s: float | None) -> Clocks:
        if self._reads % SETTINGS_EVERY_READS == 0 or not self.host.live:
            self._settings = self._read_settings()
        self._reads += 1
        mhz = self._meter.read(self._cpus, span_s)
        return replace(self._settings, mhz=tuple(round(mhz[cpu]) if cpu in mhz else None for cpu in self._cpus))

    def close(self) -> None:
        self._meter.close()

    def _mhz(self, cpu: int, name: str) -> int | None:
        khz = self.host.number(f"{CPU}/cpu{cpu}/cpufreq/{name}", hot=True)
        return round(khz / 1000) if khz else None

    def _read_base(self, cpu: int) -> int | None:
        return self._mhz(cpu, "base_frequency") or self.host.number(f"{CPU}/cpu{cpu}/acpi_cppc/nominal_freq")

    def _read_settings(self) -> Clocks:
        host = self.host
        alike: defaultdict[ClockLimits, list[int]] = defaultdict(list)
        for cpu in self._cpus:
            limits = ClockLimits(
                cpus="",
                max_mhz=self._mhz(cpu, "cpuinfo_max_freq"),
                base_mhz=self._base_mhz[cpu],
                cap_mhz=self._mhz(cpu, "scaling_max_freq"),
                governor=host.text(f"{CPU}/cpu{cpu}/cpufreq/scaling_governor", hot=True),
                driver=host.text(f"{CPU}/cpu{cpu}/cpufreq/scaling_driver", hot=True),
            )
            alike[limits].append(cpu)
        throttles = {
            (cpu, scope): host.number(f"{CPU}/cpu{cpu}/thermal_throttle/{scope}_throttle_count", hot=True)
            for cpu in self._cpus
            for scope in ("core", "package")
        }
        switches = {f"{CPU}/intel_pstate/no_turbo": 1, f"{CPU}/cpufreq/boost": 0}
        return Clocks(
            source=self._meter.source,
            cpus=tuple(self._cpus),
            mhz=(),
            limits=tuple(replace(limits, cpus=format_cpulist(cpus)) for limits, cpus in alike.items()),
            turbo_off_by=next((path for path, off in switches.items() if host.number(path) == off), None),
            max_perf_pct=host.number(f"{CPU}/intel_pstate/max_perf_pct"),
            hot_cpus=format_cpulist(cpu for (cpu, _), rise in self._throttles.advance(throttles).items() if rise),
        )
