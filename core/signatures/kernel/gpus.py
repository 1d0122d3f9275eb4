"""Lists the signatures of AMD's GPUs, and those of NVIDIA's driver that are no Xid."""

from functools import partial

from stallwatch.signatures.kernel.signature import ADDRESS, HOUR_S, LINUX, OLDER, KernelSignature

_AMD = rf"amdgpu {ADDRESS}: .{{0,80}}?"
_REPLACE = "Drain the node and power-cycle it. If it comes back, have the card replaced."
_amd = partial(
    KernelSignature,
    case="gpu-fault",
    origin=f"{LINUX}drivers/gpu/drm/amd/amdgpu/amdgpu_{{ras,ras_eeprom,device}}.c{OLDER}",
    subject="{address}",
    severity="drain",
    live_s=HOUR_S,
    remedy=_REPLACE,
    verify="`amd-smi metric --ecc` shows no uncorrectable errors, and `sudo dmesg` no new reset.",
)
_amd_note = partial(_amd, severity="note", live_s=0)
_nvidia = partial(
    KernelSignature,
    case="gpu-fault",
    origin="NVIDIA's open kernel modules: nv.c, osapi.c, osinit.c",
    subject="driver",
    verify="`nvidia-smi` lists every GPU.",
)

SIGNATURES = (
    _amd(
        id="amdgpu-uncorrectable",
        words=("uncorrectable hardware error",),
        pattern=rf"{_AMD}(?:uncorrectable hardware error ?\(|\b[1-9]\d* (?:new )?uncorrectable hardware errors)",
        what="GPU {address} had an uncorrectable hardware error",
    ),
    _amd(
        id="amdgpu-lost",
        words=("device lost from bus",),
        pattern=rf"{_AMD}device lost from bus",
        what="GPU {address} has fallen off the bus",
    ),
    _amd(
        id="amdgpu-reset-failed",
        words=("GPU reset(", "GPU Recovery Failed", "ASIC reset failed", "GPU mode1 reset failed"),
        pattern=rf"{_AMD}(?:GPU reset\(\d+\) failed|GPU Recovery Failed|ASIC reset failed|GPU mode1 reset failed)",
        ended_by=rf"{_AMD}GPU reset\(\d+\) succeeded",
        ending="a later one succeeded",
        ends_jobs=True,
        what="A reset of GPU {address} failed",
    ),
    _amd(
        id="amdgpu-bad-pages",
        words=("reaches threshold value", " exceed threshold:"),
        pattern=rf"{_AMD}(?:Saved bad pages \d+ reaches threshold|RAS records:\d+ exceed threshold)",
        what="GPU {address} has retired more bad pages than it may",
        remedy="Drain the node, and have the card replaced. `amd-smi bad-pages` lists the pages.",
    ),
    _amd(
        id="amdgpu-poison",
        words=("poison consumption is issued", "oison is consumed by client"),
        pattern=rf"{_AMD}(?:RAS poison consumption is issued|[Pp]oison is consumed by client)",
        severity="risk",
        what="A job read memory of GPU {address} that had an uncorrectable error",
        remedy="Restart the job from a checkpoint. If it comes again, have the card replaced.",
    ),
    _amd(
        id="amdgpu-too-hot",
        words=("CTF) detected",),
        pattern=rf"{_AMD}ERROR: GPU .{{1,60}}CTF\) detected",
        origin=f"{LINUX}drivers/gpu/drm/amd/pm",
        what="GPU {address} reached its critical temperature, which shuts the node down",
        remedy="Drain the node, and have its fans and the card's cooling looked at.",
    ),
    _amd(
        id="amdgpu-start-failed",
        words=("Fatal error during GPU init",),
        pattern=rf"{_AMD}Fatal error during GPU init",
        origin="amdgpu, from public reports",
        severity="risk",
        live_s=0,
        what="The driver failed to start GPU {address}",
        remedy="The lines before it name the part that failed. Install missing firmware, or else power-cycle the node.",
    ),
    _amd_note(
        id="amdgpu-corrected",
        words=(" correctable hardware errors",),
        pattern=rf"{_AMD}\b[1-9]\d* (?:new )?correctable hardware errors",
        what="GPU {address} had corrected hardware errors",
        remedy="It calls for no reset. If they keep coming, report it to the vendor.",
    ),
    _amd_note(
        id="amdgpu-page-fault",
        words=("retry page fault (", "] page fault (src_id"),
        pattern=rf"{_AMD}page fault \(src_id",
        origin="amdgpu, from public reports",
        owner="job",
        what="GPU {address} logged a job's bad memory access",
        remedy="Nothing is wrong with the node so far. If a job failed then, run it under `rocgdb`.",
    ),
    _amd(
        id="amdgpu-reset",
        words=("GPU reset begin", "GPU reset succe", "GPU reset(", "GPU reset end"),
        pattern=rf"{_AMD}GPU reset begin",
        severity="risk",
        live_s=0,
        ended_by=rf"{_AMD}GPU reset(?:(?:\(\d+\))? succe| end with ret = 0)",
        ending="the reset succeeded",
        what="GPU {address} stopped, and its driver began to reset it",
        remedy="Restart a job that failed then. A job's own kernel can cause it; if others do too, tell the vendor.",
    ),
    _nvidia(
        id="nvidia-no-power",
        words=("necessary power cables",),
        pattern=rf"NVRM: GPU {ADDRESS}: GPU does not have the necessary power cables",
        subject="{address}",
        severity="drain",
        live_s=HOUR_S,
        what="GPU {address} lacks power from its cables",
        remedy="Drain the node, and have the card's power cables and their supply looked at.",
    ),
    _nvidia(
        id="nvidia-start-failed",
        words=("NVRM: RmInitAdapter failed", "NVRM: loading"),
        pattern=r"NVRM: RmInitAdapter failed",
        origin="NVIDIA's older drivers, from public reports",
        ended_by="NVRM: loading",
        ending="the driver has been loaded again since",
        what="NVIDIA's driver failed to start a GPU",
        remedy="Power-cycle the node. If it comes back, save `sudo nvidia-bug-report.sh` for the vendor.",
    ),
    _nvidia(
        id="nvidia-version-mismatch",
        words=("NVRM: API mismatch",),
        pattern=r"NVRM: API mismatch: the client (?:has the version [\d.]+, but|'.{1,32}' \(pid)",
        severity="note",
        what="NVIDIA's libraries differ in version from the loaded driver, as after an upgrade",
        remedy="Reboot when the node is free. Until then, new processes cannot use the GPUs.",
    ),
    _nvidia(
        id="nvidia-unsupported",
        words=("installed in this system is not supported by",),
        pattern=r"NVRM: installed in this system is not supported by",
        severity="note",
        what="NVIDIA's driver does not support one of the GPUs",
        remedy="If jobs need that GPU, install a driver that lists it.",
    ),
    _nvidia(
        id="nvidia-not-probed",
        words=("probe routine was not called",),
        pattern=r"NVRM: The NVIDIA probe routine was not called for \d+ device",
        severity="note",
        what="Another driver, such as nouveau or vfio-pci, holds some of NVIDIA's GPUs",
        remedy="Unless they are meant for guests, blacklist the driver that `lspci -k` shows, and reboot.",
    ),
)
