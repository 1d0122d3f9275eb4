"""Lists the signatures of `amd-smi` and `rocm-smi`."""

from dataclasses import replace

from stallwatch.signatures.signature import Signature

_AMD_SMI = "amd-smi, amdsmi_cli/amdsmi_commands.py"
_ROCM_SMI = "rocm-smi, python_smi_tools/rocm_smi.py"
_RESET = "`sudo amd-smi reset --gpureset -g GPU`"

_UNCORRECTABLE = Signature(
    id="amd-smi-uncorrectable",
    case="gpu-fault",
    words=("uncorrectable", "uec", "double_", "ecc_unc"),
    pattern=r"^(?:(?:total_)?uncorrectable(?:_count)?|uec|double_(?:bit_)?ecc): (?P<errors>[1-9]\d{0,19})\b",
    origin=_AMD_SMI,
    severity="drain",
    subject="{device}",
    what="{device} has had uncorrectable errors: {errors} since its driver was loaded",
    remedy=f"Drain the node, save `sudo dmesg`, then {_RESET} or reboot. If it comes back, have the card replaced.",
    verify="`amd-smi metric --ecc` shows no uncorrectable error after a run under load.",
)
_BAD_PAGES = Signature(
    id="amd-smi-bad-pages",
    case="gpu-fault",
    words=("UNRESERVABLE", "threshold_exceeded"),
    pattern=r"^status: UNRESERVABLE|^bad_page_threshold_exceeded: [Tt]rue",
    origin=f"{_AMD_SMI}; the threshold is from public reports",
    severity="drain",
    subject="{device}",
    what="{device} has bad memory that it cannot take out of use",
    remedy=f"Drain the node, then {_RESET}. If it stays so, have the card replaced.",
    verify="`amd-smi bad-pages` lists only retired pages, and few.",
)
_PENDING_PAGES = replace(
    _BAD_PAGES,
    id="amd-smi-pending-pages",
    words=("PENDING",),
    pattern=r"^status: PENDING",
    origin=_AMD_SMI,
    severity="note",
    what="{device} has a bad page to retire at its next reset",
    remedy=f"When the node is next free: {_RESET}.",
)
_XGMI_ERRORS = Signature(
    id="amd-smi-xgmi-errors",
    case="gpu-fault",
    words=("xgmi_err",),
    pattern=r"^xgmi_err: (?:AMDSMI_XGMI_STATUS_)?(?:MULTIPLE_)?ERROR",
    origin=_AMD_SMI,
    subject="{device}",
    what="{device} has had errors on its XGMI links since they were last read",
    remedy="Read them again after a run under load. If there are new ones, drain it and have its board looked at.",
    verify="`amd-smi metric --xgmi-err` shows no errors.",
)
_HEAT = Signature(
    id="amd-smi-heat",
    case="gpu-throttle",
    words=("violation_status",),
    pattern=r"^(?:prochot|\w{1,8}_thermal)_violation_status: ACTIVE",
    origin=_AMD_SMI,
    subject="{device}",
    what="{device} is held down by heat",
    remedy="If it lasts, have its cooling looked at: fans or coolant flow, the heat sink, the inlet temperature.",
    verify="`amd-smi metric --throttle` shows no thermal violation under load.",
)
VALUES = (_UNCORRECTABLE, _BAD_PAGES, _PENDING_PAGES, _XGMI_ERRORS, _HEAT)
"""They are searched for in `key: value`, with the key in lower case."""

XGMI_DOWN = Signature(
    id="amd-smi-xgmi-down",
    case="gpu-fault",
    words=(),
    pattern="",
    origin="amd-smi, CHANGELOG.md",
    severity="drain",
    subject="{device}",
    what="{device} has an XGMI link down, and fewer up than its siblings",
    remedy="Drain the node and power-cycle it. If it stays so, have the board and its modules looked at.",
    verify="`amd-smi xgmi --link-status` shows no D.",
)
XGMI_DOWN_ON_ALL = replace(
    XGMI_DOWN,
    id="amd-smi-xgmi-down-on-all",
    severity="note",
    subject="XGMI",
    what="Every GPU has XGMI links down, which may be by design",
    remedy="Compare with a good node of the same model.",
)

ROCM_SMI_LINES = (
    replace(
        _UNCORRECTABLE,
        id="rocm-smi-uncorrectable",
        words=("ENABLED",),
        pattern=r"^\s*[A-Z][A-Z\d_]{1,15} +ENABLED +\d+ +(?P<errors>[1-9]\d{0,19})$",
        origin=_ROCM_SMI,
    ),
    replace(_BAD_PAGES, id="rocm-smi-bad-pages", words=(" unreservable",), pattern=r"^\s*0x", origin=_ROCM_SMI),
    replace(_PENDING_PAGES, id="rocm-smi-pending-pages", words=(" pending",), pattern=r"^\s*0x", origin=_ROCM_SMI),
    replace(_XGMI_ERRORS, id="rocm-smi-xgmi-errors", words=("XGMI Error",), pattern=r"count: [12]\b", origin=_ROCM_SMI),
)

SIGNATURES = (*VALUES, XGMI_DOWN, XGMI_DOWN_ON_ALL, *ROCM_SMI_LINES)
