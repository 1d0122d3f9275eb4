"""Reads the text of `smartctl` and `nvme smart-log`, and smartctl's JSON for ATA and SCSI. Gives a `Drives` sample."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from stallwatch.probes.files.devices.nvme_smart import MAX_DRIVES, ZERO_C_IN_K, NvmeSmart
from stallwatch.probes.files.devices.output import Pair, PromptedOutputReader, json_pairs
from stallwatch.probes.files.reader import Reading, known
from stallwatch.samples.storage import Drive, Drives, Sectors, Smart

_HEAT_WARNING = 2
_KEYS = {
    "serial_number": "serial",
    "critical_warning": "warnings",
    "temperature": "temperature",
    "current_drive_temperature": "temperature",
    "warning_comp._temp._threshold": "warning_c",
    "critical_comp._temp._threshold": "critical_c",
    "drive_trip_temperature": "critical_c",
    "percentage_used": "used_pct",
    "percentage_used_endurance_indicator": "used_pct",
    "media_errors": "media_errors",
    "media_and_data_integrity_errors": "media_errors",
    "smart_overall-health_self-assessment_test_result": "assessment",
    "smart_health_status": "assessment",
    "elements_in_grown_defect_list": "reallocated",
}
_JSON_KEYS = {"serial_number": "serial", "scsi_grown_defect_list": "reallocated", "protocol": "protocol"}
_JSON_MARKS = ('"ata_smart_attributes"', '"scsi_grown_defect_list"', '"protocol": "ATA"', '"protocol": "SCSI"')
# What smartctl prints for each bit of an NVMe drive's critical warning. With `-H`, it prints nothing else.
_WARNING_BITS = {
    "- available spare has fallen": 1,
    "- temperature is above or below": _HEAT_WARNING,
    "- NVM subsystem reliability": 4,
    "- media has been placed in read only": 8,
    "- volatile memory backup": 16,
}
# Makers use one number for different things, so an ATA attribute is known by its name.
_ATTRIBUTES = {
    "Reallocated_Sector_Ct": "reallocated",
    "Current_Pending_Sector": "pending",
    "Offline_Uncorrectable": "uncorrectable",
    "Temperature_Celsius": "temperature",
}
_ATTRIBUTE_ROW = (
    r"\d{1,3} (\w[\w/-]{2,30}) +(?:0x[0-9a-f]{4}|[POSRCK-]{6}\+?)(?: +[\d-]{3}){3} +(?:[\w-]+ +(?:Always|Offline) +)?"
    r"(-|FAILING_NOW|In_the_past|NOW|Past) +(\d{1,20})"
)
_ATTRIBUTE = re.compile(rf"\s*{_ATTRIBUTE_ROW}")
_SCSI_ERRORS = re.compile(r"\s*(read|write|verify):(?: +\d+){5} +[\d.,]+ +(\d{1,20})$")
_ROW_START = re.compile(r"\s*(?:\d{1,3} \w+ +0x[0-9a-f]{4} |(?:read|write|verify): +\d)")
_LAST_SELF_TEST = re.compile(r"\s*# 1 .{1,30}Completed: (\w+ failure)")
_BANNER = r"smartctl \d\.\d+ |Smart Log for NVME device:"
_DEVICE = re.compile(r"(?:smartctl|smart-log)[ _].{0,60}?[/.]dev[/.](\w{1,32})|Smart Log for NVME device:(\w{1,32})")
# The thousands may be set off by any mark that a locale has for it.
_COUNT = re.compile(r"\d{1,20}(?:[^\w%\[(]{1,3}\d{3}){0,8}")
_TEMPERATURE = re.compile(r"(-?\d{1,3})\W{0,3}([CFK]?)")


def _celsius(text: str) -> float | None:
    if not (found := _TEMPERATURE.match(text)):
        return None
    degrees, unit = int(found[1]), found[2]
    return float(round((degrees - 32) / 1.8) if unit == "F" else degrees - ZERO_C_IN_K if unit == "K" else degrees)


@dataclass
class _Log:
    """Holds the values of one drive, as text."""

    device: str = ""
    values: dict[str, str] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    warnings: int = 0
    failures: list[str] = field(default_factory=list)
    has_torn_row: bool = False

    def count(self, name: str) -> int:
        found = _COUNT.match(self.values.get(name, ""))
        return min(int(re.sub(r"\D", "", found[0])), 2**60) if found else 0

    def note(self, name: str, value: str, line: int) -> None:
        self.values[name], self.lines[name] = value, line

    def note_attribute(self, name: str, raw: str, number: int, *, is_failing: bool) -> None:
        self.lines.setdefault("attributes", number)
        if name in _ATTRIBUTES:
            self.note(_ATTRIBUTES[name], raw, number)
        if is_failing and "Temp" in name:
            self.warnings |= _HEAT_WARNING
        elif is_failing:
            self.failures = [*self.failures[:2], f"{name} is under its threshold"]
            self.lines.setdefault("failure", number)

    def note_row(self, line: str, number: int) -> None:
        """Takes a line that is no pair of a key and a value."""
        if attribute := _ATTRIBUTE.match(line):
            self.note_attribute(attribute[1], attribute[3], number, is_failing=attribute[2].endswith("NOW"))
        elif errors := _SCSI_ERRORS.match(line):
            self.note("uncorrectable", str(self.count("uncorrectable") + int(errors[2])), number)
        elif test := _LAST_SELF_TEST.match(line):
            self.failures = [*self.failures[:3], f"its last self-test ended with a {test[1]}"]
            self.lines.setdefault("failure", number)
        elif _ROW_START.match(line):
            self.has_torn_row = True
        else:
            self.warnings |= sum(bit for words, bit in _WARNING_BITS.items() if line.lstrip().startswith(words))


def _json_logs(pairs: Iterable[Pair]) -> list[_Log]:
    """Returns the ATA and SCSI drives in `smartctl -j`, whose keys come in a fixed order."""
    logs, last_key, name, is_failing = [_Log()], "", "", False
    for number, key, value in pairs:
        if key == "json_format_version" and len(logs) < MAX_DRIVES:
            logs.append(_Log())
        log = logs[-1]
        if key == "name" and last_key == "device":
            log.device = value.removeprefix("/dev/")[:32]
        elif key == "name":
            name = value[:32]
        elif key == "when_failed":
            is_failing = value == "now"
        elif key == "string" and last_key == "raw value":  # its number may pack several figures
            log.note_attribute(name, value, number, is_failing=is_failing)
        elif key == "passed" and last_key == "smart_status":
            log.note("assessment", "FAILED" if value == "false" else "PASSED", number)
        elif key == "total_uncorrected_errors" and value.isdecimal():
            log.note("uncorrectable", str(log.count("uncorrectable") + int(value[:18])), number)
        elif key in _JSON_KEYS:
            log.note(_JSON_KEYS[key], value[:80], number)
        last_key = "raw value" if (last_key, key) == ("raw", "value") else key
    return [log for log in logs if log.values.get("protocol") != "NVMe"]


class SmartText(PromptedOutputReader):
    """Reads each drive's own assessment, warnings, wear, bad sectors and temperature."""

    kind = "SMART log"
    hint = NvmeSmart.hint
    needs_live_check = True
    marks = (
        *("SMART overall-health", "SMART Health Status", "SMART/Health Information", "Smart Log for NVME", "Pre-fail "),
        *("Critical Warning: ", "critical_warning\t", "critical_warning ", "Data Integrity Errors:", "ATTRIBUTE_NAME"),
        *("www.smartmontools.org", " Old_age ", "grown defect list"),
        *_JSON_MARKS,
    )
    start = re.compile(
        rf"{_BANNER}|=== START OF |SMART(?: overall-health| Health Status|/Health Information)|ID# ATTRIBUTE_NAME"
        rf"|(?:Critical Warning|critical_warning|Percentage Used|Media and Data Integrity Errors)\s*: +\d"
        rf"|Elements in grown|(?<!\d){_ATTRIBUTE_ROW}"
        r'|(?:\{ ?)?"(?:json_format_version|ata_smart_attributes)": ?[\[{]'
    )

    def parse(self) -> Reading | None:
        has_json = any(mark in line for _, line in self.lines(whole=True) for mark in _JSON_MARKS)
        logs = self._logs() + (_json_logs(json_pairs(self.lines(whole=True))) if has_json else [])
        logs = [log for log in logs if log.lines.keys() - {"serial", "temperature", "protocol"}]
        drives = {drive.name: drive for drive in (self._drive(log, len(logs)) for log in logs)}
        if not drives:
            return Reading({"drives": 0}) if any(re.search(_BANNER, line) for _, line in self.lines()) else None
        first = next(iter(drives.values()))
        facts = known(
            drives=len(drives),
            temperature_c=first.temperature_c,
            used_pct=first.smart.used_pct if first.smart else None,
            media_errors=first.smart.media_errors if first.smart else None,
        )
        return Reading(facts, [Drives(source=self.name, drives=tuple(drives.values()))])

    def _logs(self) -> list[_Log]:
        """Splits the lines by drive. A command, a banner or a key that comes again begins the next."""
        named = (_DEVICE.search(line) for line in (*reversed(self.lead), self.name))  # a sosreport's file has it
        logs, cut_line = [_Log(next((found[1] or found[2] for found in named if found), ""))], self.cut_line
        for number, line in self.lines():
            words, _, value = line.partition(":")
            name, device = _KEYS.get("_".join(words.lower().split())), _DEVICE.search(line)
            # Other tools print a temperature and a serial number too.
            is_repeated = name in logs[-1].values and name in ("serial", "warnings", "assessment")
            if logs[-1].lines and (device or is_repeated or re.match(rf"\s*(?:{_BANNER})", line)):
                if len(logs) == MAX_DRIVES:
                    break
                logs.append(_Log())
            if device:
                logs[-1].device = device[1] or device[2]
            elif name and name not in logs[-1].values and (number != cut_line or name != "temperature"):
                logs[-1].note(name, value.strip()[:80], number)
            elif not name:
                logs[-1].note_row(line, number)
        return logs

    def _drive(self, log: _Log, drives: int) -> Drive:
        values, serial = log.values, log.values.get("serial", "")
        bits = re.fullmatch(r"0x[0-9a-fA-F]{1,2}|\d", values.get("warnings", ""))
        warnings = log.warnings | (int(bits[0], 16) if bits else 0)
        is_nvme = "warnings" in values or "media_errors" in values or (log.warnings and "attributes" not in log.lines)
        smart = Smart(warnings=warnings, used_pct=log.count("used_pct"), media_errors=log.count("media_errors"))
        shown = (
            "failure",
            "warnings",
            *(name for name in ("pending", "uncorrectable") if log.count(name)),
            "assessment",
        )
        line = next((log.lines[name] for name in shown if name in log.lines), min(log.lines.values()))
        unnamed = f"The drive {serial}" if serial else f"The drive at line {line}" if drives > 1 else "The drive"
        return Drive(
            name=log.device or unnamed,
            source=self.cite(line),
            serial=serial,
            temperature_c=_celsius(values.get("temperature", "")),
            warning_c=_celsius(values.get("warning_c", "")) or None,
            critical_c=_celsius(values.get("critical_c", "")) or None,
            alarm=bool(warnings & _HEAT_WARNING),
            smart=smart if "media_errors" in values or (is_nvme and warnings) or smart.used_pct >= 100 else None,
            sectors=None if is_nvme else _sectors(log),
        )


def _sectors(log: _Log) -> Sectors | None:
    """Returns the health of an ATA or SCSI drive, or None if the log shows no fault, and could not show all."""
    assessment = log.values.get("assessment", "OK")
    has_failed = not any(word.startswith(assessment[: len(word)]) for word in ("OK", "PASSED", "UNKNOWN"))
    own_words = "" if assessment.startswith("FAILED") else f" ({assessment.partition(' [')[0].lower()})"
    failures = [f"it fails its own health check{own_words}"] * has_failed + log.failures
    counts = {name: log.count(name) for name in ("reallocated", "pending", "uncorrectable")}
    is_whole = log.lines.keys() & {"attributes", "uncorrectable"} and not log.has_torn_row
    return Sectors(failures=tuple(failures), **counts) if is_whole or failures or any(counts.values()) else None
