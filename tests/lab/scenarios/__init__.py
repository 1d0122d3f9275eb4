"""Every scenario, by name."""

from lab.scenario import with_twins
from lab.scenarios import (
    containers,
    cpu,
    everyday,
    fabric,
    iommu,
    irq,
    memory,
    mixed,
    numa,
    pcie,
    pytorch,
    raid,
    serving,
    steps,
    storage,
    training,
    upkeep,
)

_GROUPS = (
    cpu,
    irq,
    memory,
    storage,
    everyday,
    training,
    pytorch,
    steps,
    serving,
    mixed,
    raid,
    upkeep,
    numa,
    fabric,
    iommu,
    containers,
    pcie,
)
SCENARIOS = {one.name: one for one in with_twins(*(one for group in _GROUPS for one in group.SCENARIOS))}
