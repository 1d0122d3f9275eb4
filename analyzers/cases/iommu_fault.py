"""Detects DMA of a GPU, NIC or drive that the IOMMU rejects. The signatures of the kernel's log raise it."""

from stallwatch.analyzers.case import Case, Limits, Outcome, Page
from stallwatch.analyzers.queries.kernel_log.matches import without_a_match
from stallwatch.analyzers.window import Window


def judge(window: Window, limits: Limits) -> Outcome:
    return without_a_match(window)


CASE = Case(
    "iommu-fault",
    Limits,
    judge,
    Page(
        title="The IOMMU rejects a device's DMA",
        raised="AMD-Vi, Intel's DMAR or Arm's SMMU logs a fault of an accelerator, a NIC or an NVMe drive. Where the"
        " message gives only an address, the rest of the log or `lspci` tells the device; an unknown one takes three"
        " faults. The daemon reports it for ten minutes. The cause is mostly a setting, so it warrants no drain.",
        quiet="Faults of other devices, such as the built-in display; a few faults while the node boots.",
        cost="A risk: the transfer is lost, so a job hangs or gets wrong data.",
        fix="Use passthrough mode, or turn ACS off. Both weaken the isolation of devices.",
        proof="simulated",
        proof_detail="Messages in the wording of the kernel's source, and of public reports.",
    ),
    of_node=True,
    needs_load=False,
    breaks=("gpu", "network"),
    cause=lambda one: f"DMA rejected by the IOMMU ({one.subject})",
)
