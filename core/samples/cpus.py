"""The load, interrupts and clocks of CPUs. Tuples run parallel to `cpus`."""

from stallwatch.samples.records import Record, Sample


class CpuLoad(Sample, frozen=True):
    cpus: tuple[int, ...]
    busy: tuple[float, ...]
    steal: tuple[float, ...]
    irq: tuple[float, ...] = ()
    """Interrupts and softirqs. Most kernels count it by the tick, which cannot fall inside a hard interrupt."""
    system: tuple[float, ...] = ()


class IrqLine(Record, frozen=True):
    irq: int
    name: str
    count: int


class IrqCpu(Record, frozen=True):
    cpu: int
    lines: tuple[IrqLine, ...] = ()
    """The busiest first."""
    softirqs: dict[str, int] = {}


class Interrupts(Sample, frozen=True):
    """Where interrupts come from. Read only for the CPUs on which they take much time."""

    cpus: tuple[IrqCpu, ...] = ()
    received_packets: dict[str, int] = {}
    """By interface."""
    lines_hidden: bool = False
    """`/proc/interrupts` is masked, so no device's line can be seen."""


class Pressure(Sample, frozen=True):
    """Share of the time in which some task stalled on each resource."""

    some: dict[str, float]


class ClockLimits(Record, frozen=True):
    """Ratings and settings that a group of CPUs shares."""

    cpus: str
    max_mhz: int | None = None
    base_mhz: int | None = None
    cap_mhz: int | None = None
    governor: str | None = None
    driver: str | None = None


class Clocks(Sample, frozen=True):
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
    name: str
    latency_us: int
    disabled_cpus: int = 0
    idle_s: float | None = None
    """Residency, summed over CPUs."""


class IdleStates(Sample, frozen=True):
    cpu_count: int
    states: tuple[IdleState, ...] = ()
    latency_limit_us: int | None = None
    boot_limit: str | None = None
    """The kernel argument that keeps cores from deep states."""
