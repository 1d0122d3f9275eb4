"""The IOMMU's groups, by translation mode."""

from collections import Counter

from stallwatch.probes.host import Host
from stallwatch.probes.probe import Probe
from stallwatch.samples import Iommu

GROUPS = "/sys/kernel/iommu_groups"


def group_types(host: Host) -> Counter[str]:
    return Counter(host.text(f"{GROUPS}/{group}/type") or "unknown" for group in host.names(GROUPS))


class IommuProbe(Probe):
    name = "iommu"
    yields = Iommu
    ticks = 60

    def read(self, span_s: float | None) -> Iommu:
        types = group_types(self.host)
        if not types:
            raise self.lacking("IOMMU", GROUPS)
        return Iommu(source=GROUPS, groups=dict(sorted(types.items())))
