"""Detects a drive that is hot, worn or failing, and a data volume that is nearly full."""

from collections.abc import Iterator

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, NotApplicable, Outcome, Page, fact, lacks
from stallwatch.analyzers.window import Window
from stallwatch.config import Count, Share
from stallwatch.samples import Drive, Drives, Sectors, Volume, Volumes
from stallwatch.text import count, figure, percent, size

HEAT_BIT = 2
WARNINGS = {
    1: "has run low on spare blocks",
    4: "reports that it is no longer reliable",
    8: "has turned read-only",
    16: "has lost its power-loss protection",
}


class HealthLimits(Limits, frozen=True):
    """Sets how worn a drive and how full a volume may be."""

    # Wear is a note from this percentage of the rated endurance, and a risk from 100.
    note_used_pct: Count = 90
    full_share: Share = 0.8
    # An ATA or SCSI drive has thousands of spare sectors. Fewer than this in use are a note.
    min_reallocated: Count = 100


def judge(window: Window, limits: HealthLimits) -> Outcome:
    drives, volumes = window.latest(Drives), window.latest(Volumes)
    findings = [one for drive in (drives.drives if drives else ()) for one in _drive_findings(window, drive, limits)]
    sized = [volume for volume in volumes.volumes if volume.used_bytes is not None] if volumes else []
    findings += [finding for volume in sized if (finding := _full_volume_note(volume, limits))]
    if findings:
        return findings
    if drives is None:
        outcome = lacks(window, Drives)
        return [] if sized and isinstance(outcome, NotApplicable) else outcome
    if unreadable := [drive.name for drive in drives.drives if not (drive.smart or drive.sectors)]:
        enable = "run as root on the node, or start stallwatch-devices.timer"
        if window.snapshots and not drives.drives[0].source.startswith("/sys/"):
            enable = "add the output of `sudo smartctl -a`"
        return CannotTell(f"the wear and errors of {', '.join(unreadable)} cannot be read", enable)
    return []


def _smart_log(drive: Drive) -> str:
    """Returns the command that shows a drive's SMART log, with a placeholder where nvme-cli's log named no drive."""
    if drive.sectors:
        return f"`smartctl -a /dev/{drive.name if drive.name.isalnum() else 'sdX'}`"
    return f"`nvme smart-log /dev/{drive.name if drive.name.startswith('nvme') else 'nvmeN'}`"


def _drive_findings(window: Window, drive: Drive, limits: HealthLimits) -> Iterator[Finding]:
    smart, now_c, limit_c = drive.smart, drive.temperature_c, drive.warning_c or drive.critical_c
    too_hot = now_c is not None and limit_c is not None and now_c >= limit_c
    if too_hot or drive.alarm or (smart and smart.warnings & HEAT_BIT):
        readings = {"temperature": now_c, "its warning threshold": drive.warning_c, "critical at": drive.critical_c}
        state = f"is at {figure(now_c or 0)} °C, past its threshold of {figure(limit_c or 0)} °C"
        yield Finding(
            key=f"{drive.name} heat",
            subject=drive.name,
            owner="node",
            culprit=drive.serial or None,
            what=f"{drive.name} {state if too_hot else 'raises its temperature alarm'}, and may slow itself down",
            evidence=tuple(fact(name, c, "°C", drive.source) for name, c in readings.items() if c is not None)
            or (fact("temperature alarm", "raised", "", drive.source),),
            remedy="Check the fans, the air flow and the blanks in empty bays. Until then, give the drive less to do.",
            verify=f"{_smart_log(drive)} shows {'no failure' if drive.sectors else 'critical_warning 0'} under load.",
        )
    if drive.sectors and (finding := _sectors_finding(drive, drive.sectors, limits)):
        yield finding
    if smart is None:
        return
    worn = f"has used {smart.used_pct}% of its rated endurance"
    faults = [text for bit, text in WARNINGS.items() if smart.warnings & bit]
    if smart.used_pct >= 100:
        faults.append(worn)
    if smart.new_media_errors:
        faults.append(f"has had {count(smart.new_media_errors, 'media error')} in the last hour")
    signs = [worn] if smart.used_pct >= limits.note_used_pct else []
    if smart.media_errors > 0:
        signs.append(f"has had {count(smart.media_errors, 'media error')} in its life")
    if window.snapshots and smart.media_errors:  # a copy cannot show that they have stopped
        faults = list(dict.fromkeys(faults + signs))
    if faults or signs:
        figures = {"critical_warning": smart.warnings, "percentage_used": smart.used_pct}
        figures["media_errors"] = smart.media_errors
        source = drive.source if window.snapshots else "SMART log"
        which = f"the drive with serial {drive.serial}" if drive.serial else "the drive"
        yield Finding(
            key=f"{drive.name} media",
            subject=drive.name,
            owner="node",
            culprit=drive.serial or None,
            advice=not faults,
            what=f"{drive.name} {' and '.join(faults or signs)}",
            evidence=tuple(fact(name, value, "", source) for name, value in figures.items()),
            remedy=f"Copy off what matters, and replace {which}." if faults else f"Have a spare ready for {which}.",
            verify=f"{_smart_log(drive)} shows no warning and no new errors.",
        )


def _sectors_finding(drive: Drive, sectors: Sectors, limits: HealthLimits) -> Finding | None:
    counts = {"pending": sectors.pending, "uncorrectable": sectors.uncorrectable, "reallocated": sectors.reallocated}
    signs = [
        *sectors.failures,
        *(f"it has {count(number, f'{name} sector')}" for name, number in counts.items() if number),
    ]
    if not signs:
        return None
    # Some SSDs show one pending sector now and then while they move data.
    has_lost_data = sectors.pending > 1 or sectors.uncorrectable > 0
    is_failing = bool(sectors.failures) or has_lost_data or sectors.reallocated >= limits.min_reallocated
    which = f"the drive with serial {drive.serial}" if drive.serial else "the drive"
    return Finding(
        key=f"{drive.name} sectors",
        subject=drive.name,
        owner="node",
        culprit=drive.serial or None,
        advice=not is_failing,
        what=f"{drive.name} {'is failing' if is_failing else 'shows wear'}: {'; '.join(signs)}",
        evidence=tuple(fact(f"{name} sectors", number, "", drive.source) for name, number in counts.items()),
        remedy=f"Copy off what matters, and replace {which}." if is_failing else f"Have a spare ready for {which}.",
        verify=f"{_smart_log(drive)} shows no failure, and these counts stand still.",
    )


def _full_volume_note(volume: Volume, limits: HealthLimits) -> Finding | None:
    used, free = volume.used_bytes or 0, volume.free_bytes or 0
    if used <= limits.full_share * (used + free):
        return None
    return Finding(
        subject=volume.mount,
        owner="node",
        advice=True,
        what=f"{volume.mount} is {percent(used / (used + free))} full, with {size(free)} left",
        evidence=(fact("used", 100 * used / (used + free), "%", f"statvfs {volume.mount}"),),
        remedy="Remove old checkpoints and caches: a full volume fails the next checkpoint, and flash writes more"
        " slowly as it fills.",
        verify=f"`df` shows it under {percent(limits.full_share)}.",
    )


CASE = Case(
    "storage-health",
    HealthLimits,
    judge,
    Page(
        title="A drive is hot, worn or failing",
        raised="An NVMe drive is above its own temperature threshold, reports a critical warning, has used up its"
        " rated endurance, or has new media errors. Old media errors, 90% wear and a local data volume that is over"
        " 80% full are notes."
        "\nIn a saved SMART log, any media errors are a risk, because one log cannot show that they have stopped. An"
        " ATA or SCSI drive is a risk if it fails its own health check, has unreadable sectors, or has at least 100"
        " reallocated ones."
        "\nIn a kernel log, it is raised for NVMe resets, repeated timeouts, medium errors, I/O errors, and a file"
        " system that has shut down.",
        quiet="A drive is warm but under its threshold, or reports 0% spare capacity without a warning. System volumes"
        " and read-only volumes may be full. Error log entries, unsafe shutdowns, CRC errors on the cable and the raw"
        " error rates of ATA drives are ignored.",
        cost="It is a risk. If the drive is also slow, `storage-latency` measures that cost.",
        fix="Cool or replace the drive, or free some space.",
        proof="lab",
        proof_detail="An emulated drive that overheats and reports critical warnings, read through the real driver. A"
        " file system that fills up. The SMART log of a real drive with media errors. Wear, and ATA and SCSI drives,"
        " are simulated.",
    ),
    of_node=True,
    lowers=("storage",),
    breaks=("storage",),
    cause=lambda one: f"a hot, worn, full or failing drive ({one.subject})",
)
