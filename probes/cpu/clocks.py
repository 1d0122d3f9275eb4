"""Reads the CPUs' clocks, their ratings and the settings that limit them, and gives `Clocks` samples.

The clocks come from `clock_meters.py`. The rest comes from `/proc/cpuinfo`, and from `cpufreq`, `acpi_cppc`,
`intel_pstate` and `thermal_throttle` under `/sys/devices/system/cpu`.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from stallwatch.probes import masked
from stallwatch.probes.counters import Counters
from stallwatch.probes.cpu.clock_meters import CPU, MAX_CPUS, best_meter
from stallwatch.probes.pacing import spread
from stallwatch.probes.probe import Context, Probe, Unavailable
from stallwatch.samples import ClockLimits, Clocks, CpuLoad, Jobs
from stallwatch.util.cpulist import format_cpulist, parse_cpulist

# Settings are read less often than clocks: there are several files for each CPU.
SETTINGS_EVERY_READS = 3
# Limits are changed for many CPUs at once. So only a few are checked, in rotation, and all are read after a change.
CPUS_PER_CHECK = 4
# The clock of a CPU that is less busy than this is not judged.
BUSY_SHARE = 0.4


class ClocksProbe(Probe):
    """Reports the clock of each CPU and what limits it. On a large node it reads only some of the busy CPUs."""

    name = "clocks"
    yields = Clocks
    needs = (Jobs, CpuLoad)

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
        self._throttle_root = self._find_throttle_counts()
        self._heat_hidden = self._throttle_root is None and any(
            self.host.exists(f"{CPU}/cpu{cpu}/thermal_throttle") for cpu in self._cpus
        )
        self.limit = masked.hidden("the thermal throttle counts", CPU) if self._heat_hidden else None
        self._limits: dict[int, ClockLimits] = {}
        self._groups: tuple[ClockLimits, ...] = ()
        self._watched: Sequence[int] = ()
        self._reads = 0

    def read(self, span_s: float | None) -> Clocks:
        self._watched = self._choose_cpus() if self.host.live and len(self._cpus) > MAX_CPUS else self._cpus
        if self._reads % SETTINGS_EVERY_READS == 0 or not self.host.live:
            self._settings = self._read_settings()
        self._reads += 1
        mhz = {cpu: round(value) for cpu, value in self._meter.read(self._watched, span_s).items()}
        return replace(self._settings, mhz=tuple(map(mhz.get, self._cpus)))

    def _find_throttle_counts(self) -> str | None:
        """Returns the folder of CPUs that shows their thermal throttle counts: our own, or the host's."""
        for root in (CPU, masked.HOST_MOUNTS + CPU):
            if any(self.host.names(f"{root}/cpu{cpu}/thermal_throttle") for cpu in self._cpus):
                return root
        return None

    def _choose_cpus(self) -> Sequence[int]:
        """Returns the busy CPUs to read: first those of ranks, then those read before, then a spread of the rest."""
        load, jobs = self.latest(CpuLoad), self.jobs
        if load is None:
            return spread(self._cpus, MAX_CPUS)
        busy = {cpu for cpu, share in zip(load.cpus, load.busy, strict=True) if share >= BUSY_SHARE}
        busy = busy & {cpu for job in jobs for cpu in parse_cpulist(job.busy_cpus)} or busy
        preferred = (*(rank.cpu for job in jobs for rank in job.ranks), *self._watched)
        chosen = [cpu for cpu in dict.fromkeys(preferred) if cpu is not None and cpu in busy][:MAX_CPUS]
        if remaining := MAX_CPUS - len(chosen):
            chosen += spread(sorted(busy.difference(chosen)), remaining)
        return chosen

    def close(self) -> None:
        self._meter.close()

    def _mhz(self, cpu: int, name: str) -> int | None:
        khz = self.host.number(f"{CPU}/cpu{cpu}/cpufreq/{name}")
        return round(khz / 1000) if khz else None

    def _read_base(self, cpu: int) -> int | None:
        return self._mhz(cpu, "base_frequency") or self.host.number(f"{CPU}/cpu{cpu}/acpi_cppc/nominal_freq")

    def _read_limits(self, cpu: int) -> ClockLimits:
        """Returns one CPU's limits. Its highest clock is read anew, since that falls when turbo is turned off."""
        return ClockLimits(
            cpus="",
            max_mhz=self._mhz(cpu, "cpuinfo_max_freq"),
            base_mhz=self._base_mhz[cpu],
            cap_mhz=self._mhz(cpu, "scaling_max_freq"),
            governor=self.host.text(f"{CPU}/cpu{cpu}/cpufreq/scaling_governor"),
            driver=self.host.text(f"{CPU}/cpu{cpu}/cpufreq/scaling_driver"),
        )

    def _refresh_limits(self) -> None:
        """Groups the CPUs by their limits, unless a check of a few shows no change."""
        offset = self._reads // SETTINGS_EVERY_READS
        rotation = {*spread(self._watched, CPUS_PER_CHECK, offset), *spread(self._cpus, CPUS_PER_CHECK, offset)}
        checked = rotation & self._limits.keys()
        if self.host.live and checked and all(self._read_limits(cpu) == self._limits[cpu] for cpu in checked):
            return
        self._limits = {cpu: self._read_limits(cpu) for cpu in self._cpus}
        cpus_by_limits: defaultdict[ClockLimits, list[int]] = defaultdict(list)
        for cpu, limits in self._limits.items():
            cpus_by_limits[limits].append(cpu)
        self._groups = tuple(replace(limits, cpus=format_cpulist(cpus)) for limits, cpus in cpus_by_limits.items())

    def _read_settings(self) -> Clocks:
        host, root = self.host, self._throttle_root
        self._refresh_limits()
        throttles = {
            (cpu, scope): host.number(f"{root}/cpu{cpu}/thermal_throttle/{scope}_throttle_count", hot=True)
            for cpu in (self._watched if root else ())
            for scope in ("core", "package")
        }
        turbo_off_values = {f"{CPU}/intel_pstate/no_turbo": 1, f"{CPU}/cpufreq/boost": 0}
        return Clocks(
            source=self._meter.source,
            cpus=tuple(self._cpus),
            mhz=(),
            limits=self._groups,
            turbo_off_by=next((path for path, off in turbo_off_values.items() if host.number(path) == off), None),
            max_perf_pct=host.number(f"{CPU}/intel_pstate/max_perf_pct"),
            hot_cpus=format_cpulist(cpu for (cpu, _), rise in self._throttles.advance(throttles).items() if rise),
            heat_hidden=self._heat_hidden,
        )
