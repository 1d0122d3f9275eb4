"""Lists the signatures of `dcgmi diag` and `dcgmi health`.

dcgmi cuts its messages across the rows of a table. So a message is searched with its blanks left out, and the patterns
ignore their own.
"""

from stallwatch.signatures.signature import Severity, Signature

_ERRORS = "DCGM, dcgmlib/dcgm_errors.h"
_AGAIN = "`sudo dcgmi diag -r 3` passes on the idle node."
_RESET = (
    "Drain the node, and reset the GPU with `sudo nvidia-smi --gpu-reset`, or reboot. If it comes back, have the card"
    " replaced."
)
_REPLACE = "Drain the node, and send this output to the vendor, who will ask for a field diagnostic of the card."
_RERUN = (
    "Run the test again on the idle node, and compare with a good one. If only this node fails, drain it, and look for"
    " Xids in `sudo dmesg`."
)
_COOLING = "Have its cooling looked at: fans or coolant flow, the heat sink's seating, the inlet temperature."
_SLOT = (
    "Compare with a node of the same model: a slot may be narrow by design, and DCGM's limits may not fit it. If only"
    " this one fails, have the card and its riser reseated; `sudo lspci -vvv` shows which link it is."
)
_SETUP = "This shows no fault of a GPU. Change what the message names, or end the other processes, and run it again."
_FATAL_XIDS = "46|48|62|64|74|79|95|119|120|140|143"
_HARMLESS_XIDS = "8|11|13|25|31|32|43|45|69|80|92"


def _message(name: str, pattern: str, what: str, severity: Severity, remedy: str, case: str = "gpu-fault") -> Signature:
    return Signature(
        id=f"dcgm-{name}",
        case=case,
        words=(),
        pattern=f"(?ix){pattern}",
        origin=_ERRORS,
        severity=severity,
        subject="{test}" if case == "host-tuning" else "{device}",
        what=what,
        remedy=remedy,
        verify=_AGAIN,
    )


def _xid(codes: str) -> str:
    return rf"Detected (?:XID (?:{codes}) for|(?:{codes}) xid_errors)|\(XID (?:{codes})\)"


SETUP = _message(
    "setup",
    r"Persistence mode|graphics contexts|other process|denylist|blacklisted driver|environment variable"
    r"|could not be accessed"
    r"|Cannot open library|libnvidia-ml|have permissions|host engine|number of devices NVML|is skipped|Skipping"
    r"|aborted early|n't allocate at least|Cannot allocate|out of memory|in a pending state|MCUTIL|MIG (?:mode|conf)"
    r"|Unable to (?:add field|generate|get field)|Could not query|busy or unavailable|driver version is insufficient"
    r"|no kernel image|Cannot reliably read|No such file|Permission denied|Bad parameter"
    r"|Not enough memory|too small to run|A child process|of child process",
    "DCGM's {test} check stumbles on a setting or another process",
    "note",
    _SETUP,
    "host-tuning",
)
MESSAGES = (
    _message("lost", r"fallen off the bus|GPU is lost", "{device} has fallen off the bus", "drain", _RESET),
    _message(
        "worn-memory",
        r"remapping (?:has )?failed|row remap limit|or more retired pages|excess of \d+ retired|SRAM Threshold Count",
        "{device} has memory beyond repair, by DCGM's check of its remapped rows and retired pages",
        "drain",
        _REPLACE,
    ),
    _message(
        "wrong-memory",
        r"faulty memory elements|(?:memory|buffer) mismatch|miscompare|NaN-value|unsuccessfully (?:written|wrote)",
        "{device} returned wrong data in DCGM's {test} test",
        "drain",
        _REPLACE,
    ),
    _message(
        "uncorrectable",
        r"double-bit ECC|ecc_dbe_volatile|together with a DBE|uncontained error|uncorrectable ECC"
        r"|uncorrectable memory errors and row remappings are pending",
        "{device} has had an uncorrectable memory error",
        "drain",
        _RESET,
    ),
    _message("fatal-xid", _xid(_FATAL_XIDS), "{device} has had an Xid that calls for a reset", "drain", _RESET),
    _message(
        "recovery",
        r"\((?:GPU_RESET|NODE_REBOOT)\)|reduced capacity due to a fault|requires (?:a )?reset",
        "{device} needs a recovery, by its driver's word",
        "drain",
        _RESET,
    ),
    _message(
        "nvlink",
        r"NvLink (?:link|port)? \d+ is (?:currently )?down|NvLinks are up out of"
        r"|Detected fatal (?:errors on )?NvSwitch",
        "{device} has an NVLink that is down, or an NVSwitch that has failed",
        "risk",
        "A PCIe card may have no bridge, and MIG turns the links off. If `nvidia-smi nvlink --status` shows fewer links"
        " up than on its siblings, drain the node and reset its GPUs.",
    ),
    _message(
        "nvlink-errors",
        r"NvLink errors|(?:effective|symbol) BER",
        "{device} takes errors on its NVLinks",
        "risk",
        _RERUN,
    ),
    _message(
        "remap-pending",
        r"remappings are pending|pending retired page|rows were remapped|had a contained error",
        "{device} has had memory errors, and takes the bad memory out of use at its next reset",
        "risk",
        "When the node is next free, reset the GPU with `sudo nvidia-smi --gpu-reset`.",
    ),
    _message(
        "inforom",
        r"corrupt InfoROM",
        "{device} has a corrupt InfoROM, where it records its memory errors",
        "risk",
        "It may run jobs as before. Power-cycle the node when it is next free; if it stays, send this to the vendor.",
    ),
    _message(
        "fabric",
        r"Fabric Manager \(Cluster|Fabric State is|IMEX .{1,40}status is|FabricManager is running|system not yet init",
        "{device} is not part of a ready NVSwitch fabric",
        "risk",
        "See `systemctl status nvidia-fabricmanager`: it has to run, in the driver's very version.",
    ),
    _message(
        "slow",
        r"did not reach desired|only achieved a memory bandwidth|GFLOPs? for GPU",
        "{device} fell short of the speed or power that DCGM's {test} test expects",
        "risk",
        _RERUN,
        "gpu-throttle",
    ),
    _message(
        "hardware-slowdown",
        r"reason_hw_(?:thermal_|power_brake_)?slowdown",
        "{device} was slowed by its hardware, for heat or power, in DCGM's {test} test",
        "drain",
        f"{_COOLING} `sudo ipmitool sel elist` shows a failed power supply.",
        "gpu-throttle",
    ),
    _message(
        "heat",
        r"thermal violations totaling (?!0\.0)|due to thermal violation|sw_thermal_slowdown"
        r"|maximum allowed temperature",
        "{device} is held down by heat, by DCGM's {test} check",
        "risk",
        _COOLING,
        "gpu-throttle",
    ),
    _message(
        "power-cap",
        r"due to power violation|Enforced power limit|thermal violations totaling 0\.0",
        "{device} has met its power limit, or for an instant its highest temperature",
        "note",
        "That is normal under full load. `nvidia-smi -q -d POWER` shows whether the limit is under its default.",
        "gpu-throttle",
    ),
    _message(
        "pcie-replays",
        r"PCIe?[_]? replay",
        "The PCIe link of {device} has to send again and again",
        "risk",
        "Have the card and its riser reseated. AER's messages in `sudo dmesg` show which link it is.",
        "pcie-link",
    ),
    _message(
        "pcie-slow",
        r"running at PCI link|minimum required bandwidth|maximum allowed latency",
        "The PCIe link of {device} is slower than DCGM expects",
        "risk",
        _SLOT,
        "pcie-link",
    ),
    _message(
        "harmless",
        rf"single-bit ECC|ecc_sbe_volatile|nonfatal errors on NvSwitch|{_xid(_HARMLESS_XIDS)}",
        "{device} has had corrected errors, or an Xid that a job causes",
        "note",
        "It calls for no reset. If it keeps coming with different jobs, report it to the vendor.",
    ),
    SETUP,
)
"""A message with `SETUP` and another of these counts as the other."""

_SETUP_TESTS = (
    r"Denylist|Blacklist|NVML Library|CUDA (?:Main|Toolkit|Runtime) Library|Permissions and OS Blocks|Persistence Mode"
    r"|Environment Variables|Graphics Processes|software"
)
TEST_NAMES = (
    rf"{_SETUP_TESTS}|Page Retirement(?:/Row Remap)?|Inforom|PCIe|(?:GPU )?Memory|Memory[ _]Bandwidth|Diagnostic"
    r"|(?:SM|Targeted)[ _](?:Stress|Power)|Memtest|Pulse[ _]Test|EUD(?: Test)?|nvbandwidth|Context[ _]Create"
    r"|Fabric Manager"
)
"""A pattern for the names of the tests, in any case."""

_FAILS = "{device} fails DCGM's {test} check"
TESTS = (
    _message("setup-test", _SETUP_TESTS.replace(" ", "[ ]"), SETUP.what, "note", _SETUP, "host-tuning"),
    _message("pcie-test", "PCIe", _FAILS, "risk", _SLOT, "pcie-link"),
    _message("power-test", "Thermal|Power", _FAILS, "risk", _RERUN, "gpu-throttle"),
    _message("other-test", "", _FAILS, "risk", _RERUN),
)
"""For a failure with no known message. The first whose pattern the test's name has is taken."""

WARNING = _message("warning", "", "DCGM's {test} check warns of {device}", "note", _RERUN)

SIGNATURES = (*MESSAGES, *TESTS, WARNING)
