"""Lists the signatures of errors of the host's CPUs and memory: machine checks, EDAC, and the firmware's reports."""

from functools import partial

from stallwatch.signatures.kernel.signature import HOUR_S, LINUX, OLDER, KernelSignature

_MODULE = r"(?:.{0,60}? )?on (?P<module>.{1,100}?) \("
_error = partial(
    KernelSignature,
    case="machine-check",
    origin="the machine check handler of x86, from public reports",
    subject="hardware",
    live_s=HOUR_S,
    remedy="Find the module or CPU in the BMC's event log (`ipmitool sel elist`) or with `ras-mc-ctl --errors`, and"
    " have it replaced. Restart the job from a checkpoint.",
    verify="A memory test passes, and `sudo dmesg` shows no new hardware error.",
)
_corrected = partial(
    _error,
    severity="note",
    remedy="No data was lost. If they keep coming, have the part that `ras-mc-ctl --errors` names replaced when the"
    " node is next free.",
)
_EDAC, _CPER = f"{LINUX}drivers/edac/{{edac_mc,mce_amd}}.c", f"{LINUX}drivers/firmware/efi/cper.c"
_REPORT = r"(?:\{\d+\})?\[Hardware Error\]: event severity: "
_of_firmware = partial(_error, origin=_CPER, report_end="event severity: ")

SIGNATURES = (
    _error(
        id="edac-uncorrected",
        words=(" UE memory", " UE on ", " UE error", " UE Multi-bit", " UE multi-bit", " UE Uncorrected", " UE Scrub"),
        pattern=rf"EDAC MC\d+: [1-9]\d* UE {_MODULE}",
        origin=_EDAC,
        severity="drain",
        ends_jobs=True,
        what="The host's memory had an uncorrected error, on {module}",
    ),
    _error(
        id="machine-check-uncorrected",
        words=("Machine Check Exception", "Uncorrected hardware memory", "]: Uncorrected, soft", "]: System Fatal"),
        pattern=r"(?:mce: )?(?:\[Hardware Error\]: (?:CPU \d+: Machine Check Exception: [0-9a-f]+ Bank \d+: [abef]"
        r"[0-9a-f]{15}|Uncorrected, software \w+ error|System Fatal error)|Uncorrected hardware memory error)",
        severity="drain",
        ends_jobs=True,
        what="The host's CPU or memory had an uncorrected error",
    ),
    _of_firmware(
        id="firmware-fatal-error",
        words=("event severity: fatal",),
        pattern=f"{_REPORT}fatal",
        ends_jobs=True,
        what="The firmware reported a fatal hardware error",
    ),
    _error(
        id="firmware-memory-error",
        words=(),
        pattern=r"section_type: memory error",
        within=("firmware-fatal-error", "firmware-recoverable-error"),
        origin=_CPER,
        severity="drain",
        ends_jobs=True,
        what="The firmware reported an uncorrected error of the host's memory",
    ),
    # A GPU's memory that the host has mapped is poisoned in the same words.
    _error(
        id="memory-failure",
        words=("due to hardware memory corruption", ": recovery action for "),
        pattern=r"(?:Memory failure:|MCE:?) (?:0x[0-9a-f]+: )?"
        r"(?:recovery action for|(?=.{1,80}due to hardware memory corruption)(?:Killing|Sending SIGBUS))",
        origin=f"{LINUX}mm/memory-failure.c{OLDER}",
        ends_jobs=True,
        what="A page of memory had an uncorrected error, which ends any process that uses it",
    ),
    _corrected(
        id="edac-corrected",
        words=(" CE memory", " CE on ", " CE error", " CE Single-bit", " CE single-bit"),
        pattern=rf"EDAC MC\d+: [1-9]\d* CE {_MODULE}",
        origin=_EDAC,
        what="The host's memory had corrected errors, first on {module}",
    ),
    _of_firmware(
        id="firmware-recoverable-error",
        words=("event severity: recoverable",),
        pattern=f"{_REPORT}recoverable",
        severity="note",
        what="The firmware reported a hardware error that the node can recover from",
    ),
    _corrected(
        id="firmware-corrected-error",
        words=("event severity: corrected",),
        pattern=f"{_REPORT}corrected",
        origin=_CPER,
        report_end="event severity: ",
        what="The firmware reported a corrected hardware error",
    ),
    _corrected(
        id="machine-check-logged",
        words=("Machine check events logged", ": Machine Check: ", "]: Corrected error, no", "]: Deferred error, no"),
        pattern=r"(?:mce: )?\[Hardware Error\]: (?:Machine check events logged|CPU \d+: Machine Check: "
        r"|(?:Corrected|Deferred) error, no action required)",
        what="A CPU logged a machine check that did not stop it",
    ),
)
