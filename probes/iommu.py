"""The IOMMU's groups, by translation mode."""

from collections import Counter

from stallwatch.probes.probe import Probe
from stallwatch.samples import Iommu

GROUPS = "/sys/kernel/iommu_groups"


class IommuProbe(Probe):
    name = "iommu"
    yields = Iommu
    ticks = 60

    def read(self, span_s: float | None) -> Iommu:
        groups = self.host.names(GROUPS)
        if not groups:
            raise self.lacking("IOMMU", GROUPS)
        types = Counter(self.host.text(f"{GROUPS}/{group}/type") or "unknown" for group in groups)
        return Iommu(source=GROUPS, groups=dict(sorted(types.items())))
