"""Lists the signatures of DMA that the IOMMU rejected."""

from functools import partial

from stallwatch.signatures.kernel.signature import ADDRESS, LINUX, OLDER, TAG, KernelSignature

_SHORT = r"(?P<address>(?:[0-9a-f]{4}:)?(?:0x)?[0-9a-f]{2}:(?:0x)?[0-9a-f]{2}\.[0-7])"
_fault = partial(
    KernelSignature,
    case="iommu-fault",
    subject="{address}",
    of_device=True,
    live_s=600,
    what="The IOMMU rejects the DMA of {device}",
    remedy="If it comes with peer-to-peer traffic or GPUDirect on bare metal, boot with `iommu=pt` (on Arm,"
    " `iommu.passthrough=1`), and turn ACS off on the switches between the devices. Devices can then reach all memory"
    " and each other, so do neither where untrusted guests or devices share the node. Otherwise update the device's"
    " driver and firmware.",
    verify="`sudo dmesg` shows no new fault while the job runs.",
)


def _signatures(name: str, words: tuple[str, ...], pattern: str, origin: str) -> tuple[KernelSignature, ...]:
    """Returns one signature for a fault at work, and one for a flood, which counts during the boot too."""
    form = partial(_fault, words=words, pattern=pattern, origin=origin)
    return form(id=f"{name}-fault", settle_s=120, min_count_if_unknown=3), form(id=f"{name}-flood", min_count=10)


SIGNATURES = (
    *_signatures(
        "amd-vi",
        ("[IO_PAGE_FAULT domain",),
        rf"{TAG}(?:AMD-Vi: )?Event logged \[IO_PAGE_FAULT domain",
        f"{LINUX}drivers/iommu/amd/iommu.c",
    ),
    *_signatures(
        "amd-vi-unbound",
        ("[IO_PAGE_FAULT device=",),
        rf"(?:\b[\w-]{{1,32}} \S{{12}}: )?AMD-Vi: Event logged \[IO_PAGE_FAULT device={_SHORT}",
        f"{LINUX}drivers/iommu/amd/iommu.c{OLDER}",
    ),
    *_signatures(
        "dmar",
        ("] Request device [",),
        rf"(?:(?:dmar|DMAR): ?){{0,2}}\[DMA (?:Read|Write)[^\]]{{0,30}}\] Request device \[{_SHORT}\]",
        f"{LINUX}drivers/iommu/intel/dmar.c{OLDER}",
    ),
    *_signatures(
        "smmu",
        (": event: F_",),
        rf"arm-smmu-v3 \S{{1,64}}: event: F_\w+ client: {ADDRESS}",
        "arm-smmu-v3 after Linux 6.12, from public reports",
    ),
    _fault(
        id="smmu-unnamed-fault",
        words=(*(f"event 0x1{number} received" for number in range(4)), "Unhandled context fault"),
        pattern=r"arm-smmu(?:-v3)? (?P<unit>\S{1,64}): (?:event 0x1[0-3] received|Unhandled context fault)",
        origin=f"{LINUX}drivers/iommu/arm",
        subject="{unit}",
        of_device=False,
        live_s=0,
        settle_s=120,
        min_count=3,
        is_secondary=True,
        what="The IOMMU {unit} keeps rejecting the DMA of a device that it does not name",
    ),
)
