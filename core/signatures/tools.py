"""Lists the signatures of the output of diagnostic tools. Those of DCGM and of AMD's tools have their own files.

A signature with no pattern is one that its reader picks by itself, from the cells of a table.
"""

from dataclasses import replace

from stallwatch.signatures import amd, dcgm
from stallwatch.signatures.signature import Signature

_REPORTS = "public reports"

SMI_NO_DEVICES = Signature(
    id="smi-no-devices",
    case="gpu-fault",
    words=("No devices were found",),
    pattern=r"^No devices were found$",
    origin=_REPORTS,
    subject="driver",
    what="nvidia-smi finds no GPU, though the driver is loaded",
    remedy="In a container or a job that was given no GPU, that is expected. On the host, the driver could not start"
    " them: look for RmInitAdapter and Xids in `sudo dmesg`.",
    verify="`nvidia-smi -L` lists every GPU.",
)
SMI_MESSAGES = (
    SMI_NO_DEVICES,
    Signature(
        id="smi-inforom",
        case="gpu-fault",
        words=("WARNING: infoROM is corrupted",),
        pattern=r" at gpu ",
        origin=_REPORTS,
        subject="{address}",
        what="GPU {address} has a corrupt InfoROM, where it records its memory errors",
        remedy="It may run jobs as before. Power-cycle the node when it is next free; if it stays, tell the vendor.",
        verify="`nvidia-smi` prints no warning.",
    ),
    replace(
        SMI_NO_DEVICES,
        id="smi-version-mismatch",
        words=("Failed to initialize NVML: Driver/library version mismatch",),
        pattern="",
        severity="note",
        what="No new job can use the GPUs: the driver's libraries are of another version than the loaded module",
        remedy="The GPUs are not at fault: the driver's packages were upgraded while it was loaded. Reboot once the"
        " running jobs have ended. In a container, remove the image's own copy of the libraries.",
    ),
    replace(
        SMI_NO_DEVICES,
        id="smi-no-driver",
        words=("NVIDIA-SMI has failed because", "Failed to initialize NVML: Driver Not Loaded"),
        pattern="",
        severity="note",
        what="NVIDIA's driver is not loaded",
        remedy="On a node with GPUs, see `dkms status` and `sudo modprobe nvidia`: the module is often missing after a"
        " new kernel, or refused by Secure Boot. `sudo dmesg` says why.",
    ),
    replace(
        SMI_NO_DEVICES,
        id="smi-no-access",
        words=("Failed to initialize NVML: Unknown Error", "Failed to initialize NVML: Insufficient Permissions"),
        pattern="",
        severity="note",
        what="nvidia-smi may not open the GPUs",
        remedy="Run it on the host. If it works there, the container has lost its right to the devices, as after"
        " `systemctl daemon-reload`: restart the container.",
    ),
)
SMI_SENSORS = Signature(
    id="smi-sensors",
    case="gpu-fault",
    words=(),
    pattern="",
    origin=_REPORTS,
    subject="{address}",
    what="GPU {index} ({address}) shows ERR! for several of its readings",
    remedy="Look for Xids in `sudo dmesg`. If it stays so, reset the GPU when the node is next free.",
    verify="`nvidia-smi` shows no ERR!.",
)
SMI_SENSOR = replace(
    SMI_SENSORS,
    id="smi-sensor",
    severity="note",
    what="GPU {index} ({address}) shows ERR! for one reading, which is often over in a moment",
)

OLD_LINK_ERRORS = Signature(
    id="perfquery-old-errors",
    case="rdma-link",
    words=(),
    pattern="",
    origin="rdma-core, libibmad/fields.c",
    severity="note",
    subject="{port}",
    what="RDMA port {port} has counted many link errors, but one reading does not show when",
    remedy="Run perfquery again after a minute under load, and give both readings.",
    verify="Its error counters stand still.",
)

WRONG_VALUES = Signature(
    id="nccl-tests-wrong-values",
    case="data-corruption",
    words=(),
    pattern="",
    origin="nccl-tests, src/common.cu and src/util.cu",
    subject="{ranks}",
    what="{test} returned wrong values{sizes}, among {ranks}",
    remedy="Do not train on these nodes until the test passes. It does not say whose values were wrong, so run it on"
    " each node alone and then on pairs. If all fail, suspect what they share: try another version of NCCL, and check"
    " ACS and the IOMMU. If one does, run `sudo dcgmi diag -r 3` on it.",
    verify="The same test, with `-c 1`, ends with `Out of bounds values : 0 OK`.",
)
VALUES_WERE_RIGHT = "values-were-right"
"""The signature of a `Match` for a test that compared its results and found none wrong. It makes no verdict."""

GPU_BURN = Signature(
    id="gpu-burn-faulty",
    case="data-corruption",
    words=(": FAULTY",),
    pattern=r"GPU (?P<index>\d{1,3}): FAULTY",
    origin="gpu-burn, gpu_burn-drv.cpp",
    subject="GPU {index}",
    what="GPU {index} computed wrong values in gpu-burn",
    remedy="Do not train on this node. Run `sudo dcgmi diag -r 3`, and send both results to the vendor.",
    verify="gpu-burn reports every GPU as OK.",
)
KILLED_FOR_MEMORY = Signature(
    id="scheduler-out-of-memory",
    case="memory-pressure",
    words=("OUT_OF_ME", "OOMKilled"),
    pattern=r"\bOUT_OF_ME(?:MORY|\+)|Reason: +OOMKilled",
    origin=_REPORTS,
    owner="job",
    subject="memory",
    what="A job was killed for using more of the host's memory than it had asked for",
    remedy="Ask for more memory, or use fewer loader workers. `sudo dmesg -T` on its node names the process.",
    verify="The job runs to its end.",
)

SIGNATURES = (
    *dcgm.SIGNATURES,
    *amd.SIGNATURES,
    *SMI_MESSAGES,
    SMI_SENSORS,
    SMI_SENSOR,
    OLD_LINK_ERRORS,
    WRONG_VALUES,
    GPU_BURN,
    KILLED_FOR_MEMORY,
)
