"""Reads C-state residency and what keeps idle CPUs out of the deep states, and gives `IdleStates` samples.

It reads `/sys/devices/system/cpu/cpu*/cpuidle`, `/dev/cpu_dma_latency` and `/proc/cmdline`.
"""

import re

from stallwatch.probes.counters import Counters
from stallwatch.probes.cpu.clock_meters import CPU
from stallwatch.probes.pacing import spread
from stallwatch.probes.probe import Context, Probe, Unavailable
from stallwatch.samples import IdleState, IdleStates

# On a larger node only this many CPUs are read, and the result is scaled to all.
MAX_CPUS = 16
NO_LATENCY_LIMIT_US = 2_000_000_000
# intel_idle.max_cstate=0 is no limit: it hands over to the ACPI driver.
_BOOT_LIMIT = re.compile(r"(?<!\S)(idle=(poll|halt)|processor\.max_cstate=[01]|intel_idle\.max_cstate=1)(?!\S)")


class IdleProbe(Probe):
    """Reports the time spent in each C-state, on how many CPUs it is disabled, and the limits on all states."""

    name = "idle"
    yields = IdleStates
    ticks = 4

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        host = self.host
        self._cpus = host.numbered(CPU, "cpu")
        self._folders: dict[tuple[str, int], list[str]] = {}
        watched = spread(self._cpus, MAX_CPUS) if host.live else self._cpus
        self._scale = len(self._cpus) / max(1, len(watched))
        for cpu in watched:
            for index in host.numbered(f"{CPU}/cpu{cpu}/cpuidle", "state"):
                folder = f"{CPU}/cpu{cpu}/cpuidle/state{index}"
                state = host.text(f"{folder}/name") or f"state{index}", host.number(f"{folder}/latency") or 0
                self._folders.setdefault(state, []).append(folder)
        match = _BOOT_LIMIT.search(host.text("/proc/cmdline") or "")
        self._boot_limit = match[0] if match else None
        if not self._folders and not self._boot_limit:
            raise Unavailable("no cpuidle states", "in a VM, check the C-states on its host")
        self._idle_us: Counters[str] = Counters()

    def read(self, span_s: float | None) -> IdleStates:
        number = self.host.number
        rises = self._idle_us.advance(
            {folder: number(f"{folder}/time", hot=True) for folders in self._folders.values() for folder in folders}
        )
        states = []
        for (name, latency_us), folders in self._folders.items():
            # A state that was entered cannot be disabled, which saves reading the file.
            disabled = sum(not rises.get(folder) and number(f"{folder}/disable", hot=True) == 1 for folder in folders)
            idle_s = self._scale * sum(rises.get(folder, 0) for folder in folders) / 1e6 if rises else None
            disabled_cpus = round(self._scale * disabled)
            states.append(IdleState(name=name, latency_us=latency_us, disabled_cpus=disabled_cpus, idle_s=idle_s))
        return IdleStates(
            source=f"{CPU}/cpu*/cpuidle",
            cpu_count=len(self._cpus),
            states=tuple(states),
            latency_limit_us=self._latency_limit_us(),
            boot_limit=self._boot_limit,
        )

    def _latency_limit_us(self) -> int | None:
        """Returns the PM QoS limit on wake-up latency, or None if none is set or it cannot be read."""
        data = self.host.data("/dev/cpu_dma_latency")
        limit = int.from_bytes(data, "little", signed=True) if data and len(data) == 4 else -1
        return limit if 0 <= limit < NO_LATENCY_LIMIT_US else None
