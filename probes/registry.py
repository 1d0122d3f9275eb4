"""Every probe, in the order of a tick. `gpu`, `jobs` and `cpu` are first, since others read what they found."""

from stallwatch.config import Config, ConfigError
from stallwatch.probes.cpu.clocks import ClocksProbe
from stallwatch.probes.cpu.idle import IdleProbe
from stallwatch.probes.cpu.interrupts import InterruptsProbe
from stallwatch.probes.cpu.load import CpuProbe
from stallwatch.probes.cpu.pressure import PressureProbe
from stallwatch.probes.gpu.probe import GpuProbe
from stallwatch.probes.jobs.environment.probe import ViewsProbe
from stallwatch.probes.jobs.probe import JobsProbe
from stallwatch.probes.memory.numa import NumaProbe
from stallwatch.probes.memory.numa_locality import PlacementProbe
from stallwatch.probes.memory.usage import MemoryProbe
from stallwatch.probes.network.nic import NicProbe
from stallwatch.probes.network.rdma import RdmaProbe
from stallwatch.probes.pci.invalidations import InvalidationsProbe
from stallwatch.probes.pci.iommu import IommuProbe
from stallwatch.probes.pci.probe import PciProbe
from stallwatch.probes.probe import Probe
from stallwatch.probes.profiling.profile import ProfileProbe
from stallwatch.probes.profiling.spy import SpyProbe
from stallwatch.probes.storage.block import BlockProbe
from stallwatch.probes.storage.drives import DrivesProbe
from stallwatch.probes.storage.io_limits import IoLimitsProbe
from stallwatch.probes.storage.mounts import MountsProbe
from stallwatch.probes.storage.raid import RaidProbe
from stallwatch.probes.storage.volumes import VolumesProbe
from stallwatch.probes.system.kernel_log import KernelLogProbe
from stallwatch.probes.system.settings import SettingsProbe
from stallwatch.text import unknown_name

PROBES: tuple[type[Probe], ...] = (
    GpuProbe,
    JobsProbe,
    CpuProbe,
    BlockProbe,
    ProfileProbe,
    SpyProbe,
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
    PlacementProbe,
    PciProbe,
    KernelLogProbe,
    ViewsProbe,
)


def check_probe_names(config: Config) -> None:
    known = [probe.name for probe in PROBES]
    for name in config.probes:
        if name not in known:
            raise ConfigError(f"probes.{name}: {unknown_name('probe', name, known)}")
