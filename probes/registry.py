"""Lists every probe. In a tick each runs after the probes that it `needs`, and otherwise in the order of the list."""

from stallwatch.config import Config, ConfigError
from stallwatch.probes.cpu.clocks import ClocksProbe
from stallwatch.probes.cpu.idle import IdleProbe
from stallwatch.probes.cpu.interrupts import InterruptsProbe
from stallwatch.probes.cpu.load import CpuProbe
from stallwatch.probes.cpu.pressure import PressureProbe
from stallwatch.probes.gpu.probe import GpuProbe
from stallwatch.probes.hangs.exits import ExitsProbe
from stallwatch.probes.hangs.probe import PausesProbe
from stallwatch.probes.jobs.environment.probe import EnvironmentProbe
from stallwatch.probes.jobs.probe import JobsProbe
from stallwatch.probes.memory.numa import NumaProbe
from stallwatch.probes.memory.numa_locality import NumaLocalityProbe
from stallwatch.probes.memory.usage import MemoryProbe
from stallwatch.probes.network.nic import NicProbe
from stallwatch.probes.network.rdma import RdmaProbe
from stallwatch.probes.pci.invalidations import InvalidationsProbe
from stallwatch.probes.pci.iommu import IommuProbe
from stallwatch.probes.pci.probe import PciProbe
from stallwatch.probes.probe import Probe
from stallwatch.probes.profiling.profile import ProfileProbe
from stallwatch.probes.profiling.spy import SpyProbe
from stallwatch.probes.queues.probe import QueuesProbe
from stallwatch.probes.requests.probe import RequestsProbe
from stallwatch.probes.servers.metrics import ServerMetricsProbe
from stallwatch.probes.servers.starts import StartsProbe
from stallwatch.probes.steps.probe import StepsProbe
from stallwatch.probes.storage.block import BlockProbe
from stallwatch.probes.storage.drives import DrivesProbe
from stallwatch.probes.storage.io_limits import IoLimitsProbe
from stallwatch.probes.storage.mounts import MountsProbe
from stallwatch.probes.storage.raid import RaidProbe
from stallwatch.probes.storage.volumes import VolumesProbe
from stallwatch.probes.system.kernel_log import KernelLogProbe
from stallwatch.probes.system.settings import SettingsProbe
from stallwatch.text import unknown_name


def in_tick_order(*probes: type[Probe]) -> tuple[type[Probe], ...]:
    """Returns the probes in the given order, but with each moved ahead of the first one that needs it."""
    by_sample = {probe.yields: probe for probe in probes}

    def with_needs(probe: type[Probe]) -> list[type[Probe]]:
        return [*(earlier for kind in probe.needs for earlier in with_needs(by_sample[kind])), probe]

    return tuple(dict.fromkeys(one for probe in probes for one in with_needs(probe)))


PROBES = in_tick_order(
    GpuProbe,
    JobsProbe,
    CpuProbe,
    BlockProbe,
    ProfileProbe,
    SpyProbe,
    StepsProbe,
    RequestsProbe,
    QueuesProbe,
    PausesProbe,
    ExitsProbe,
    MountsProbe,
    PressureProbe,
    InterruptsProbe,
    MemoryProbe,
    IoLimitsProbe,
    ClocksProbe,
    IdleProbe,
    IommuProbe,
    InvalidationsProbe,
    NumaProbe,
    RaidProbe,
    RdmaProbe,
    NicProbe,
    DrivesProbe,
    VolumesProbe,
    SettingsProbe,
    NumaLocalityProbe,
    PciProbe,
    KernelLogProbe,
    EnvironmentProbe,
    ServerMetricsProbe,
    StartsProbe,
)


def check_probe_names(config: Config) -> None:
    known = [probe.name for probe in PROBES]
    for name in config.probes:
        if name not in known:
            raise ConfigError(f"probes.{name}: {unknown_name('probe', name, known)}")
