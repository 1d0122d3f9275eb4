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
        raised="The kernel log shows that AMD-Vi, Intel's DMAR or Arm's SMMU blocked a transfer of an accelerator, a"
        " NIC or an NVMe drive. If the message gives only a PCI address, the device is looked up in the rest of the"
        " log or in `lspci` output. A device that stays unknown needs three faults."
        "\nThe daemon reports it for ten minutes after the last message. The cause is usually a setting, so it"
        " warrants no drain.",
        quiet="The faults come from another kind of device, such as the built-in display, or there are only a few in"
        " the first two minutes after boot.",
        cost="It is a risk. The transfer is lost, so a job hangs or gets wrong data.",
        fix="Use passthrough mode, or turn ACS off. Both weaken the isolation of devices.",
        proof="simulated",
        proof_detail="Log messages that we wrote from the kernel's source code and from public reports.",
    ),
    of_node=True,
    needs_load=False,
    breaks=("gpu", "network"),
    cause=lambda one: f"DMA rejected by the IOMMU ({one.subject})",
)
