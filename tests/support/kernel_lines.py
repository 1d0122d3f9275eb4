"""Simulated messages of the kernel, in the wordings of its source and of public reports."""

BOOT = "Linux version 6.8.0-49-generic (buildd@builder) (gcc 13.2.0) #49-Ubuntu SMP"
GPU, PORT, NIC = "0000:3b:00.0", "0000:3a:02.0", "0000:5e:00.0"
ON_GPU = f"nvidia {GPU}: enabling device (0140 -> 0142)"
FATAL = f"pcieport {PORT}: PCIe Bus Error: severity=Uncorrected (Fatal), type=Transaction Layer, (Requester ID)"
CANNOT_RECOVER = f"nvidia {GPU}: AER: can't recover (no error_detected callback)"
RECOVERY_FAILED = f"pcieport {PORT}: AER: device recovery failed"
LISTING = [
    f"pci {PORT}: [8086:2030] type 01 class 0x060400",
    f"pci {GPU}: [10de:20b0] type 00 class 0x030200",
    f"pci {PORT}: PCI bridge to [bus 3b]",
]
SLOT_DOWN = f"pcieport {PORT}: pciehp: Slot(4): Link Down"
AMD_VI = f"nvidia {GPU}: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x000e address=0xc0139000 flags=0x0020]"
UNBOUND = "AMD-Vi: Event logged [IO_PAGE_FAULT device=3b:00.0 domain=0x000b address=0x00000000c0139000 flags=0x0050]"
DMAR = "DMAR: [DMA Write NO_PASID] Request device [3b:00.0] fault addr 0xc1139000 [fault reason 0x05] PTE Write access"
SMMU = f"arm-smmu-v3 arm-smmu-v3.4.auto: event: F_TRANSLATION client: {GPU} sid: 0x3b00 ssid: 0x0 iova: 0xffb00000"
NVME_TIMEOUT = "nvme nvme1: I/O tag 77 (104d) opcode 0x2 (I/O Cmd) QID 4 timeout, aborting req_op:READ(0) size:4096"
NVME_RESET = "nvme nvme1: controller is down; will reset: CSTS=0xffffffff, PCI_STATUS=0x10"
IO_ERROR = "I/O error, dev nvme1n1, sector 88120 op 0x1:(WRITE) flags 0x800 phys_seg 1 prio class 2"
NFS_DOWN, NFS_BACK = "nfs: server filer7 not responding, still trying", "nfs: server filer7 OK"
OSC = "scratch-OST001a-osc-ffff9a41c2e07000"
LUSTRE_LOST = f"Lustre: {OSC}: Connection to scratch-OST001a (at 10.2.0.9@o2ib) was lost; in progress operations wait"
LUSTRE_BACK = f"Lustre: {OSC}: Connection restored to 10.2.0.9@o2ib (at 10.2.0.9@o2ib)"
LINK_DOWN, LINK_UP = (f"mlx5_core {NIC} ens2f0np0: Link {state}" for state in ("down", "up"))
HUNG = "INFO: task secret-project:5150 blocked for more than 122 seconds."
SOFT_LOCKUP = "watchdog: BUG: soft lockup - CPU#12 stuck for 26s! [secret-project:5150]"


def killed(victim="secret-project", scope="Memory cgroup out of memory"):
    return f"{scope}: Killed process 5150 ({victim}) total-vm:9100200kB, anon-rss:8100200kB, file-rss:0kB"


def limit(kib):
    return f"memory: usage {kib}kB, limit {kib}kB, failcnt 301"


def stack(*frames):
    rows = (frame.replace("+", "+0x4e/0x1b0") for frame in ("__schedule+", *frames))
    return ["Call Trace:", " <TASK>", *(f" {row}" for row in rows), " </TASK>"]


def firmware(severity, *lines):
    return [f"{{3}}[Hardware Error]: {line}" for line in (f"event severity: {severity}", *lines)]


def of_pcie(severity):
    lines = ("  section_type: PCIe error", f"  device_id: {GPU}", "  slot: 2", "  vendor_id: 0x10de, device_id: 0x20b0")
    return firmware(severity, *lines)


def mlx5(text):
    return f"mlx5_core {NIC}: poll_health:819:(pid 0): {text}"


def amdgpu(text):
    return f"amdgpu {GPU}: amdgpu: {text}"


# By signature: how its case ends, and the lines.
EXAMPLES = {
    "oom-kill": ("risk", [killed(scope="Out of memory")]),
    "oom-kill-at-limit": ("risk", [limit(64 << 20), killed()]),
    "oom-kill-of-service": ("note", [limit(200 << 10), killed("fluent-bit")]),
    "oomd-kill": ("risk", ["Killed /user.slice/train.scope due to memory pressure for /user.slice being 71% > 50%"]),
    "earlyoom-kill": ("risk", ['sending SIGTERM to process 5150 uid 1000 "python": badness 912, VmRSS 60110 MiB']),
    "pcie-fatal-unrecovered": ("drain", [FATAL, CANNOT_RECOVER, RECOVERY_FAILED]),
    "pcie-fatal": ("risk", [FATAL, f"pcieport {PORT}: AER: device recovery successful"]),
    "pcie-contained": ("risk", [f"pcieport {PORT}: DPC: containment event, status:0x1f01 source:0x0000"]),
    "pcie-fatal-by-firmware": ("drain", of_pcie("fatal")),
    "pcie-fatal-received": ("risk", [f"pcieport {PORT}: AER: Uncorrectable (Fatal) error message received from {GPU}"]),
    "pcie-unrecovered": ("risk", [CANNOT_RECOVER, RECOVERY_FAILED]),
    "pcie-uncorrected-by-firmware": ("risk", of_pcie("recoverable")),
    "pcie-corrected-by-firmware": ("risk", of_pcie("corrected") * 10),
    "pcie-slot-down": ("risk", [*LISTING, SLOT_DOWN]),
    "pcie-inaccessible": ("risk", [f"nvme {NIC}: Unable to change power state from D3cold to D0, device inaccessible"]),
    "amd-vi-fault": ("risk", [AMD_VI]),
    "amd-vi-flood": ("risk", [AMD_VI] * 10),
    "amd-vi-unbound-fault": ("risk", [ON_GPU, UNBOUND]),
    "amd-vi-unbound-flood": ("risk", [ON_GPU, *[UNBOUND] * 10]),
    "dmar-fault": ("risk", [ON_GPU, DMAR]),
    "dmar-flood": ("risk", [ON_GPU, *[DMAR] * 10]),
    "smmu-fault": ("risk", [ON_GPU, SMMU]),
    "smmu-flood": ("risk", [ON_GPU, *[SMMU] * 10]),
    "smmu-unnamed-fault": ("risk", ["arm-smmu-v3 arm-smmu-v3.4.auto: event 0x10 received:"] * 3),
    "nvme-removed": ("risk", ["nvme nvme1: Disabling device after reset failure: -19"]),
    "nvme-reset": ("risk", [NVME_RESET]),
    "medium-error": ("risk", ["print_req_error: critical medium error, dev nvme1n1, sector 88120"]),
    "scsi-medium-error": ("risk", ["sd 2:0:1:0: [sdc] tag#9 Sense Key : Medium Error [current]"]),
    "nvme-timeouts": ("risk", [NVME_TIMEOUT] * 3),
    "io-errors": ("risk", [IO_ERROR] * 2),
    "nvme-timeout": ("note", ["nvme nvme1: I/O 77 QID 4 timeout, completion polled"]),
    "scsi-offline": ("risk", ["sd 2:0:1:0: Device offlined - not ready after error recovery"]),
    "ata-errors": ("risk", ["ata3.00: failed command: READ FPDMA QUEUED"] * 3),
    "file-system-stopped": ("risk", ["XFS (md0): Log I/O Error (0x2) detected at xlog. Shutting down filesystem."]),
    "file-system-damaged": ("risk", ["EXT4-fs error (device sdc1): ext4_lookup:1855: inode #2: comm secret-project"]),
    "md-disk-failure": ("risk", ["md/raid1:md0: Disk failure on sdc1, disabling device."]),
    "nfs-not-responding": ("risk", [NFS_DOWN]),
    "lustre-evicted": ("risk", [f"LustreError: 167-0: {OSC}: This client was evicted by scratch-OST001a", LUSTRE_BACK]),
    "lustre-connection-lost": ("risk", [LUSTRE_LOST]),
    "lustre-timeouts": (
        "risk",
        [
            "Lustre: 310:0:(client.c:2295:ptlrpc_expire_one_request()) @@@ Request sent has timed out for slow reply:"
            f" [sent 17/real 17]  req@000000007d x17/t0(0) o4->{OSC}@10.2.0.9@o2ib:6/4 lens 488/448"
        ]
        * 3,
    ),
    "mlx5-firmware-failed": ("drain", [mlx5("device's health compromised - reached miss count")]),
    "mlx5-link-flaps": ("drain", [LINK_DOWN, LINK_UP] * 3),
    "mlx5-hot": ("risk", [mlx5("Port module event[error]: module 0, Cable error, High Temperature")]),
    "mlx5-cable-error": (
        "risk",
        [mlx5("Port module event[error]: module 0, Cable error, Bad or shorted cable/module")],
    ),
    "mlx5-link-down": ("risk", [LINK_DOWN]),
    "mlx5-command-timeout": ("risk", [mlx5("CREATE_QP(0x500) timeout. Will cause a leak of a command resource")]),
    "efa-command-timeout": (
        "risk",
        [f"efa {NIC} rdmap94s0: The device didn't send any completion for admin cmd REG_MR"],
    ),
    "bnxt-firmware-stall": ("risk", [f"bnxt_en {NIC}: bnxt_re_is_fw_stalled: FW STALL Detected. cmdq[0xe]=0x3 waited"]),
    "edac-uncorrected": ("drain", ["EDAC MC2: 1 UE memory read error on CPU_SrcID#1_MC#0_Chan#1_DIMM#0 (channel:1)"]),
    "machine-check-uncorrected": (
        "drain",
        ["mce: [Hardware Error]: CPU 9: Machine Check Exception: 7 Bank 1: bd80000000100134"],
    ),
    "firmware-fatal-error": ("risk", firmware("fatal", "  section_type: general processor error")),
    "firmware-memory-error": ("drain", firmware("recoverable", "  section_type: memory error")),
    "memory-failure": (
        "risk",
        ["Memory failure: 0x2f1c3: Sending SIGBUS to secret-project:5150 due to hardware memory corruption"],
    ),
    "edac-corrected": ("note", ["EDAC MC0: 4 CE on mc#0csrow#2channel#1 (csrow:2 channel:1 page:0x0)"] * 12),
    "firmware-recoverable-error": ("note", firmware("recoverable", "  section type: unknown")),
    "firmware-corrected-error": ("note", firmware("corrected", "  section_type: memory error")),
    "machine-check-logged": ("note", ["mce: [Hardware Error]: CPU 0: Machine Check: 0 Bank 4: a600000000020408"]),
    "amdgpu-uncorrectable": (
        "drain",
        [amdgpu("socket: 2, die: 0, 3 new uncorrectable hardware errors detected in umc")],
    ),
    "amdgpu-lost": ("drain", [amdgpu("device lost from bus!")]),
    "amdgpu-reset-failed": ("drain", [amdgpu("GPU reset begin!"), amdgpu("GPU reset(2) failed")]),
    "amdgpu-bad-pages": ("drain", [amdgpu("Saved bad pages 130 reaches threshold value 128")]),
    "amdgpu-poison": ("risk", [amdgpu("Poison is consumed by client 10, kick off gpu reset flow")]),
    "amdgpu-too-hot": ("drain", [amdgpu("ERROR: GPU over temperature range(SW CTF) detected!")]),
    "amdgpu-start-failed": ("risk", [amdgpu("Fatal error during GPU init")]),
    "amdgpu-corrected": ("note", [amdgpu("2 correctable hardware errors detected in umc block")]),
    "amdgpu-page-fault": ("note", [amdgpu("[gfxhub0] no-retry page fault (src_id:0 ring:24 vmid:8 pasid:32770)")] * 20),
    "amdgpu-reset": ("risk", [amdgpu("ring gfx timeout"), amdgpu("GPU reset begin!")]),
    "nvidia-no-power": ("drain", [f"NVRM: GPU {GPU}: GPU does not have the necessary power cables connected."]),
    "nvidia-start-failed": ("risk", ["NVRM: RmInitAdapter failed! (0x26:0xffff:1113)"]),
    "nvidia-version-mismatch": ("note", ["NVRM: API mismatch: the client has the version 550.90.07, but"]),
    "nvidia-unsupported": ("note", ["NVRM: installed in this system is not supported by the"]),
    "nvidia-not-probed": ("note", ["NVRM: The NVIDIA probe routine was not called for 2 device(s)."]),
    "hung-on-nfs": ("risk", [HUNG, *stack("io_schedule+", "nfs_file_read+ [nfs]")]),
    "hung-on-lustre": ("risk", [HUNG, *stack("ll_file_read_iter+ [lustre]")]),
    "hung-on-other-mount": ("risk", [HUNG, *stack("request_wait_answer+")]),
    "hung-in-gpu-driver": ("risk", [HUNG, *stack("os_acquire_rwlock_write+ [nvidia]")]),
    "hung-on-disk": ("risk", [HUNG, *stack("? nfs_getattr+ [nfs]", "jbd2_log_wait_commit+")]),
    "stuck-in-gpu-driver": ("risk", [SOFT_LOCKUP, *stack("_nv012345rm+ [nvidia]")]),
    "kernel-panic": ("risk", ["Kernel panic - not syncing: Fatal exception in interrupt"]),
    "hard-lockup": ("risk", ["NMI watchdog: Watchdog detected hard LOCKUP on cpu 3"]),
    "kernel-oops": ("risk", ["BUG: kernel NULL pointer dereference, address: 0000000000000008"]),
    "soft-lockup": ("risk", [SOFT_LOCKUP, "Modules linked in: nvidia(POE) nfs", *stack("smp_call_function_many+")]),
    "rcu-stall": ("risk", ["rcu: INFO: rcu_sched self-detected stall on CPU"]),
    "hung-task": ("risk", [HUNG, *stack("rwsem_down_write_slowpath+")]),
}


def stamped(lines, start=5000, step=30):
    """Returns the lines as `dmesg` prints them, `step` seconds apart."""
    return "".join(f"[{start + step * number:12.6f}] {line}\n" for number, line in enumerate(lines))


SEEDS = [
    stamped(EXAMPLES[name][1])
    for name in ("oom-kill-at-limit", "pcie-fatal-unrecovered", "pcie-fatal-by-firmware", "dmar-fault", "hung-on-nfs")
] + [stamped([LINK_DOWN, LINK_UP, NFS_DOWN, NFS_BACK, LUSTRE_LOST, NVME_TIMEOUT, BOOT])]
SEEDS += [f"Jan  5 03:00:00 gpu17 kernel: {NFS_DOWN}\n"]
