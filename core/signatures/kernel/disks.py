"""Lists the signatures of local drives, file systems and md arrays that fail."""

from functools import partial

from stallwatch.signatures.kernel.signature import HOUR_S, LINUX, OLDER, KernelSignature

_NVME = r"nvme (?P<drive>nvme\d{1,4}): "
_TIMEOUT = rf"{_NVME}I/O .{{1,80}}? QID \d+ timeout, "
_BLOCK = r"(?:(?:blk_update_request|print_req_error|end_request): )?"
# Loop devices, optical drives and network block devices fail in ordinary use.
_DEV = r" error, dev (?P<drive>nvme\d{1,4}|(?:sd|vd|xvd)[a-z]{1,3})[cn\d]{0,12}, sector "
_VOLUME = r"(?P<volume>(?!loop|nbd)[\w-]{1,32})"
# Not all are live: a volume that is detached from a healthy node leaves I/O errors and a stopped file system.
_drive = partial(
    KernelSignature,
    case="storage-health",
    subject="{drive}",
    remedy="Copy off what matters, read the drive's SMART log, and have it replaced if the errors go on.",
    verify="`sudo dmesg` shows no new error of {drive} under load.",
)
_nvme = partial(
    _drive,
    live_s=HOUR_S,
    origin=f"{LINUX}drivers/nvme/host/{{pci,core}}.c{OLDER}",
    remedy="Read `nvme smart-log /dev/{drive}`, and update the drive's firmware. If it fails when idle, boot with"
    " `nvme_core.default_ps_max_latency_us=0`, which costs power. If it comes again, have the drive replaced.",
)
_timeout = partial(_nvme, words=(" timeout, aborting", " timeout, completion polled"))
_volume = partial(
    _drive,
    origin=f"{LINUX}fs/ext4/super.c, fs/xfs/xfs_fsops.c, fs/btrfs{OLDER}",
    subject="{volume}",
    remedy="Look for errors of its drive just before. Unmount it, and check it with fsck or xfs_repair.",
    verify="A file can be written on {volume}, and `sudo dmesg` shows no new error.",
)

SIGNATURES = (
    _nvme(
        id="nvme-removed",
        words=("Removing after probe failure", "Disabling device after reset", "Device not ready; aborting"),
        pattern=rf"{_NVME}(?:Removing after probe failure|Disabling device after reset failure"
        r"|Device not ready; aborting (?:reset|initialisation))",
        severity="drain",
        what="{drive} stopped answering, failed its reset, and is out of use",
    ),
    _nvme(
        id="nvme-reset",
        words=(" timeout, reset controller", " timeout, disable controller", "controller is down; will reset"),
        pattern=rf"{_NVME}(?:I/O .{{1,80}}? timeout, (?:reset|disable) controller|controller is down; will reset)",
        what="{drive} stopped answering, and had to be reset",
    ),
    _drive(
        id="medium-error",
        live_s=HOUR_S,
        words=("critical medium error",),
        pattern=rf"{_BLOCK}critical medium{_DEV}\d+",
        origin=f"{LINUX}block/blk-core.c{OLDER}",
        what="{drive} has sectors that it cannot read or write",
    ),
    _drive(
        id="scsi-medium-error",
        live_s=HOUR_S,
        words=("Sense Key : Medium Error", "Sense Key : Hardware Error"),
        pattern=r"sd [\d:]{7,20} \[(?P<drive>sd[a-z]{1,3})\] .{0,20}Sense Key : (?:Medium|Hardware) Error",
        origin="the SCSI disk driver, from public reports",
        what="{drive} reports an error of its medium or hardware",
    ),
    _timeout(
        id="nvme-timeouts",
        pattern=rf"{_TIMEOUT}(?:aborting|completion polled)",
        min_count=3,
        apart_s=10,
        what="Requests to {drive} time out again and again",
    ),
    # Sector 0 is read to probe a device, and a drive may refuse to discard or zero.
    _drive(
        id="io-errors",
        words=("I/O error, dev ", "timeout error, dev ", "critical target error, dev "),
        pattern=rf"{_BLOCK}(?:I/O|timeout|critical target){_DEV}[1-9]\d*\b"
        r"(?! op \S+(?:DISCARD|WRITE_ZEROES|WRITE_SAME))",
        origin=f"{LINUX}block/blk-core.c{OLDER}",
        min_count=2,
        what="Reads or writes of {drive} fail",
    ),
    _timeout(
        id="nvme-timeout",
        pattern=rf"{_TIMEOUT}(?:aborting|completion polled)",
        severity="note",
        live_s=0,
        what="A request to {drive} timed out",
        remedy="One timeout that the drive got over calls for nothing. Watch for more.",
    ),
    _drive(
        id="scsi-offline",
        words=("Device offlined - ",),
        pattern=r"sd (?P<drive>\d+:\d+:\d+:\d+): Device offlined - not ready after error recovery",
        origin=f"{LINUX}drivers/scsi/scsi_error.c",
        is_secondary=True,
        what="The SCSI drive {drive} stopped answering, and is offline",
    ),
    _drive(
        id="ata-errors",
        words=("failed command: READ", "failed command: WRITE", "failed command: FLUSH"),
        pattern=r"\b(?P<drive>ata\d{1,3})\.\d\d: failed command: (?:READ|WRITE|FLUSH) (?:FPDMA|DMA|CACHE)",
        origin=f"{LINUX}drivers/ata/libata-eh.c",
        min_count=3,
        apart_s=2,
        is_secondary=True,
        what="Commands to the drive on {drive} fail again and again",
        remedy="See `smartctl -x`. CRC errors point to the cable, and pending sectors to the drive.",
    ),
    _volume(
        id="file-system-stopped",
        words=(
            "Remounting filesystem read-only",
            "Shutting down filesystem",
            "shut down due to log",
            "forced readonly",
        ),
        pattern=rf"(?:EXT[34]-fs|XFS|BTRFS \w+) \((?:device )?{_VOLUME}[^)]{{0,20}}\): .{{0,160}}?"
        r"(?:Remounting filesystem read-only|Shutting down filesystem|has been shut down due to|forced readonly)",
        what="The file system on {volume} has stopped taking writes after an error",
    ),
    _volume(
        id="file-system-damaged",
        words=("EXT4-fs error (device ", "Metadata corruption detected", "Metadata CRC error detected"),
        pattern=rf"(?:EXT4-fs error \(device |XFS \((?=.{{1,40}}Metadata (?:corruption|CRC error))){_VOLUME}\)",
        is_secondary=True,
        what="The file system on {volume} is damaged",
    ),
    KernelSignature(
        id="md-disk-failure",
        case="raid-rebuild",
        words=(": Disk failure on ", ": recovery done"),
        pattern=r"md/(?:raid\d{0,2}|linear):?(?P<array>md\w{1,20}): Disk failure on (?P<member>[\w-]{1,32})",
        origin=f"{LINUX}drivers/md/raid*.c",
        ended_by=r"md: (?P<array>md\w{1,20}): recovery done",
        ending="it has been rebuilt since",
        subject="{array}",
        what="{array} has lost its member {member}",
        remedy="See `cat /proc/mdstat`. Replace {member}, then `mdadm /dev/{array} --add /dev/NEW`. An array with no"
        " redundancy left has to be made anew.",
        verify="`cat /proc/mdstat` shows {array} with all its members.",
    ),
)
