"""Lists the signatures of PCIe errors. The case counts the corrected errors that AER itself logs."""

from functools import partial

from stallwatch.signatures.kernel.signature import LINUX, OLDER, PCI, TAG, KernelSignature

_NO_HANDLER = r"(?:can't recover \(|device has no AER-aware driver)"
_BELOW = rf"(?P<below>{PCI}): (?:(?:AER: )?{_NO_HANDLER}|.{{0,60}}(?:pci_err_detected|PCI error: detected))"
_FAILED = r"(?:AER: )?(?:[Dd]evice recovery failed|subordinate device reset failed)"
_REPORT_END = r"recovery successful|(?<=recovery failed)|\(Fatal\), type|containment event"
_DEVICE_ID = rf"device_id: (?P<address>{PCI})(?:(?s:.{{0,500}}?)vendor_id: 0x(?P<vendor>[0-9a-f]{{4}}))?"
_link = partial(
    KernelSignature,
    case="pcie-link",
    origin=f"{LINUX}drivers/pci/pcie/{{aer,dpc,err}}.c{OLDER}",
    subject="{address}",
    of_device=True,
    remedy="Have the card, its riser and its cables reseated, and its power supply looked at. A cold boot trains the"
    " link anew.",
    verify="`sudo lspci -vv -s {address}` shows the link up, and `sudo dmesg` no new errors.",
)
_error = partial(_link, report_end=_REPORT_END, details=_BELOW, min_count_if_unknown=1)
_of_firmware = partial(_link, origin=f"{LINUX}drivers/firmware/efi/cper.c", words=(), pattern=_DEVICE_ID)

SIGNATURES = (
    _link(
        id="pcie-fatal-unrecovered",
        words=(),
        pattern=_FAILED,
        within=("pcie-fatal", "pcie-contained"),
        severity="drain",
        min_count_if_unknown=1,
        what="The PCIe link of {device} had a fatal error, and its recovery failed",
    ),
    _error(
        id="pcie-fatal",
        words=("severity=Uncorrected (Fatal)", "severity=Uncorrectable (Fatal)"),
        pattern=rf"{TAG}(?:AER: )?PCIe Bus Error: severity=Uncorrect\w+ \(Fatal\)",
        what="The PCIe link of {device} had a fatal error",
    ),
    _error(
        id="pcie-contained",
        words=("containment event",),
        pattern=rf"\b[\w-]{{1,32}} (?P<address>{PCI})(?::pcie\w+)?: (?:DPC:? )?containment event",
        what="The PCIe link of {device} was taken down to contain an error",
    ),
    _of_firmware(
        id="pcie-fatal-by-firmware",
        within=("firmware-fatal-error",),
        severity="drain",
        ends_jobs=True,
        min_count_if_unknown=1,
        what="The firmware reported a fatal PCIe error of {device}",
    ),
    _error(
        id="pcie-fatal-received",
        words=("(Fatal) error ",),
        pattern=rf"{TAG}AER: (?:Multiple )?Uncorrect\w+ \(Fatal\) error (?:message )?received",
        is_secondary=True,
        what="The PCIe link of {device} had a fatal error",
    ),
    # A driver with no handler for errors, as NVIDIA's, fails the recovery from a mild one too.
    _link(
        id="pcie-unrecovered",
        words=("can't recover (", "has no AER-aware driver"),
        pattern=rf"{TAG}(?:AER: )?{_NO_HANDLER}",
        is_secondary=True,
        what="The PCIe link of {device} had an uncorrected error, from which its driver cannot recover",
    ),
    _of_firmware(
        id="pcie-uncorrected-by-firmware",
        within=("firmware-recoverable-error",),
        what="The firmware reported an uncorrected PCIe error of {device}",
    ),
    _of_firmware(
        id="pcie-corrected-by-firmware",
        within=("firmware-corrected-error",),
        min_count=10,
        what="The firmware keeps reporting corrected PCIe errors of {device}",
    ),
    _link(
        id="pcie-slot-down",
        words=("pciehp: Slot(", "pcie004: Slot(", "pcie04: Slot("),
        pattern=rf"\b\w{{1,32}} (?P<address>{PCI})(?::pcie\w+)?: (?:pciehp: )?Slot\([^)]{{1,32}}\): "
        r"(?:Link Down(?!/)|Power fault)",
        origin=f"{LINUX}drivers/pci/hotplug/pciehp_ctrl.c{OLDER}",
        settle_s=120,
        is_secondary=True,
        ended_by=rf"(?P<address>{PCI})(?::pcie\w+)?: (?:pciehp: )?Slot\([^)]{{1,32}}\): Link Up",
        ending="it has come up again",
        what="The PCIe link of {device} went down",
    ),
    _link(
        id="pcie-inaccessible",
        words=("device inaccessible", "config space inaccessible"),
        pattern=rf"{TAG}(?:Unable to|can't) change power state from \w+ to D0"
        r"(?:, device inaccessible| \(config space inaccessible\))",
        origin=f"{LINUX}drivers/pci/pci.c{OLDER}",
        is_secondary=True,
        what="The PCIe link of {device} does not answer, so the device cannot be woken",
    ),
)
