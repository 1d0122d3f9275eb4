"""Sampled stacks, and the IOMMU, whose cost shows in them."""

from stallwatch.samples.devices import Cmdqv
from stallwatch.samples.jobs import Stack
from stallwatch.samples.records import Record, Sample


class Profile(Sample, frozen=True):
    """Samples of CPUs that were not idle."""

    hz: float
    stacks: tuple[Stack, ...] = ()
    sees_masked_code: bool = False
    """Samples arrive as NMIs, so code that runs with interrupts off is counted too."""
    sees_python: bool = False
    partial: str | None = None
    """Why a file cannot rule a kernel path out."""
    in_shares: bool = False
    """The counts are parts of a whole, and the number of samples is unknown."""


class Spied(Sample, frozen=True):
    """Python stacks from py-spy, for where the kernel cannot read them."""

    hz: float
    stacks: tuple[Stack, ...] = ()
    """Of running threads."""
    anywhere: tuple[Stack, ...] = ()
    """Of ranks that wait for other threads, running or not."""


class Iommu(Sample, frozen=True):
    groups: dict[str, int]
    """The number of groups of each type: `DMA` is strict, `DMA-FQ` lazy."""
    cmdqv: Cmdqv | None = None
    """NVIDIA's extra command queues for an Arm SMMU. None under another IOMMU."""


class Burst(Record, frozen=True):
    """A moment in which every call of one function was timed. The timing's own cost is taken off."""

    function: str
    span_s: float
    busy_s: float
    """Of all CPUs."""
    calls: int
    spent_s: float
    by_thread_s: dict[int, float] = {}
    frames: tuple[str, ...] = ()
    """Of one call."""


class Invalidations(Sample, frozen=True):
    """The latest bursts of timing the IOMMU's wait, under a load like the present one; none while devices idle."""

    bursts: tuple[Burst, ...] = ()
    loaded: bool = False
