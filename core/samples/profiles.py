"""Defines the samples of profilers, and of the IOMMU, whose overhead shows in profiles."""

from stallwatch.samples.devices import Cmdqv
from stallwatch.samples.jobs import Stack
from stallwatch.samples.records import Record, Sample


class Profile(Sample, frozen=True):
    """Holds the stacks that were sampled on CPUs that were not idle."""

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
    """Holds Python stacks from py-spy, for where the kernel cannot read them."""

    hz: float
    stacks: tuple[Stack, ...] = ()
    """The stacks of running threads."""
    anywhere: tuple[Stack, ...] = ()
    """The stacks of ranks that wait for other threads, running or not."""


class Iommu(Sample, frozen=True):
    """Tells how the IOMMU is configured."""

    groups: dict[str, int]
    """The number of groups of each type: `DMA` is strict, `DMA-FQ` lazy."""
    cmdqv: Cmdqv | None = None
    """NVIDIA's extra command queues for an Arm SMMU. None under another IOMMU."""


class Burst(Record, frozen=True):
    """Holds a short window in which every call of one function was timed. The timing's overhead is subtracted."""

    function: str
    span_s: float
    busy_s: float
    """The busy time of all CPUs."""
    calls: int
    spent_s: float
    by_thread_s: dict[int, float] = {}
    frames: tuple[str, ...] = ()
    """The stack of one of the calls."""


class Invalidations(Sample, frozen=True):
    """Holds the latest timings of the IOMMU's wait under a load like the present one; none while devices idle."""

    bursts: tuple[Burst, ...] = ()
    loaded: bool = False
