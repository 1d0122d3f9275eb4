"""Reads `/sys/kernel/iommu_groups` and the Arm SMMU's parameters and interrupts, and gives `Iommu` samples."""

import re
from collections import Counter

from stallwatch.probes.host import Host
from stallwatch.probes.masked import read_interrupts
from stallwatch.probes.probe import Probe
from stallwatch.samples import Iommu
from stallwatch.samples.devices import Cmdqv

GROUPS = "/sys/kernel/iommu_groups"
SMMU = "/sys/module/arm_smmu_v3/parameters"
ACPI = "/sys/bus/acpi/devices"
# Linux has called a lazy group `DMA-FQ` only since 5.15. The 5.14 in use is Red Hat's, which has newer drivers.
FIRST_WITH_LAZY_TYPE = (5, 14)


def _is_lazy_unsaid(host: Host) -> bool:
    """Tells whether the groups of type `DMA` are lazy, as they are by default on x86 with an old kernel."""
    release = re.match(r"(\d+)\.(\d+)", host.text("/proc/sys/kernel/osrelease") or "")
    if not release or (int(release[1]), int(release[2])) >= FIRST_WITH_LAZY_TYPE:
        return False
    arguments = host.text("/proc/cmdline") or ""
    if any(unit.startswith(("dmar", "ivhd")) for unit in host.names("/sys/class/iommu")):
        return not re.search(r"\bintel_iommu=\S*strict|\bamd_iommu=\S*fullflush", arguments)
    return "iommu.strict=0" in arguments.split()


def group_types(host: Host) -> Counter[str]:
    """Counts the IOMMU groups by their translation mode, under the names that current kernels give."""
    types = Counter(host.text(f"{GROUPS}/{group}/type") or "unknown" for group in host.names(GROUPS))
    if types["DMA"] and _is_lazy_unsaid(host):
        types["DMA-FQ"] += types.pop("DMA")
    return types


def _cmdqv(host: Host) -> Cmdqv | None:
    """Returns the state of NVIDIA Grace's virtual command queues (CMDQV), or None if there is no sign of an SMMU.

    It is inferred, since no file says that the queues are in use, and their interrupt is optional.
    """
    if any(host.text(f"{SMMU}/{name}") in ("Y", "1") for name in ("disable_cmdqv", "bypass_vcmdq")):
        return "off"
    interrupts = read_interrupts(host) if host.exists(SMMU) or not host.live else None
    if "tegra241-cmdqv" in (interrupts or ""):
        return "in use"
    if any(name.startswith("NVDA200C") for name in host.names(ACPI)):
        if not host.exists(f"{SMMU}/disable_cmdqv"):  # the kernel has no driver for it
            return "off"
        return "present, use unseen" if interrupts == "" else "present"
    on_arm = any(name.startswith("smmu3") for name in host.names("/sys/class/iommu"))
    return "absent" if on_arm and (host.live or host.exists(ACPI)) else None


class IommuProbe(Probe):
    """Reports how many IOMMU groups are in each translation mode, and the state of CMDQV."""

    name = "iommu"
    yields = Iommu
    ticks = 60

    def read(self, span_s: float | None) -> Iommu:
        types = group_types(self.host)
        if not types:
            raise self.lacking("IOMMU", GROUPS)
        return Iommu(source=GROUPS, groups=dict(sorted(types.items())), cmdqv=_cmdqv(self.host))
