"""Defines the samples of CPU load, interrupts and clocks. Tuples run parallel to `cpus`."""

from stallwatch.samples.records import Record, Sample


class CpuLoad(Sample, frozen=True):
    """Holds the share of the interval that each CPU spent busy, stolen, in interrupts and in the kernel."""

    cpus: tuple[int, ...]
    busy: tuple[float, ...]
    steal: tuple[float, ...]
    irq: tuple[float, ...] = ()
    """Interrupts and softirqs. Most kernels count it by the tick, which cannot fall inside a hard interrupt."""
    system: tuple[float, ...] = ()


class IrqLine(Record, frozen=True):
    """Counts the interrupts of one IRQ line on one CPU."""

    irq: int
    name: str
    count: int


class IrqCpu(Record, frozen=True):
    """Lists the interrupts and softirqs that one CPU handled."""

    cpu: int
    lines: tuple[IrqLine, ...] = ()
    """The busiest first."""
    softirqs: dict[str, int] = {}


class Interrupts(Sample, frozen=True):
    """Tells where interrupts come from. It is read only for the CPUs on which they take much time."""

    cpus: tuple[IrqCpu, ...] = ()
    received_packets: dict[str, int] = {}
    """By interface."""
    lines_hidden: bool = False
    """`/proc/interrupts` is masked, so no device's line can be seen."""


class Pressure(Sample, frozen=True):
    """Holds, for each resource, the share of the time in which some task stalled on it (PSI)."""

    some: dict[str, float]


class ClockLimits(Record, frozen=True):
    """Holds the rated frequencies and the cpufreq settings that a group of CPUs shares."""

    cpus: str
    max_mhz: int | None = None
    base_mhz: int | None = None
    cap_mhz: int | None = None
    governor: str | None = None
    driver: str | None = None


class Clocks(Sample, frozen=True):
    """Holds each CPU's frequency, and what limits it."""

    cpus: tuple[int, ...]
    mhz: tuple[int | None, ...]
    limits: tuple[ClockLimits, ...] = ()
    turbo_off_by: str | None = None
    """The file that turns turbo off, if one does."""
    max_perf_pct: int | None = None
    hot_cpus: str = ""
    """CPUs whose thermal throttle count rose."""
    heat_hidden: bool = False
    """The thermal throttle counts are masked, so `hot_cpus` is empty whatever the heat."""


class IdleState(Record, frozen=True):
    """Describes one C-state."""

    name: str
    latency_us: int
    disabled_cpus: int = 0
    idle_s: float | None = None
    """Residency, summed over CPUs."""


class IdleStates(Sample, frozen=True):
    """Lists the CPUs' C-states, and what keeps cores out of the deep ones."""

    cpu_count: int
    states: tuple[IdleState, ...] = ()
    latency_limit_us: int | None = None
    boot_limit: str | None = None
    """The kernel argument that keeps cores from deep states."""
