"""Reads an NVMe drive's SMART log, as JSON from `smartctl -j` or `nvme smart-log -o json`, and gives `Drives`.

The keys are picked out one by one, since a JSON parser would refuse a prompt above them or a cut-off end.
"""

import re
from itertools import islice

from stallwatch.probes.files.reader import CommandOutputReader, Hint, Reading, known
from stallwatch.samples import Drive, Drives, Smart

ZERO_C_IN_K = 273
MAX_OBJECTS, MAX_DRIVES = 100_000, 1024
# Some versions of nvme-cli quote their numbers, or give the warning's bits an object of their own.
_BITS = re.compile(r'"critical_warning"\s*:\s*\{[^{}]*\}')
_PAIR = re.compile(r'"(\w{1,40})"\s*:\s*(?:"value"\s*:\s*)?(?:"([^"\n]{0,80})"|(\d{1,40})(?=[\s,}.]))')
_FLAT_OBJECT = re.compile(r"[^{}]+\}?")
_DEVICE = re.compile(r'"name"\s*:\s*"/dev/([^"\n]{1,32})"')
_SERIAL = re.compile(r'"serial_number"\s*:\s*"([^"\n]{0,80})"')
_NUMBERS = {
    "critical_warning": "warnings",
    "percentage_used": "used_pct",
    "percent_used": "used_pct",
    "media_errors": "media_errors",
    "temperature": "temperature",
}


class NvmeSmart(CommandOutputReader):
    """Finds each drive's warnings, wear, media errors and temperature."""

    kind = "NVMe SMART log"
    command = "`sudo smartctl -j -a /dev/nvme0`"
    source_of = Drives
    hint = Hint("SMART log", r"smartctl", "it has to be whole")
    needs_live_check = True
    marks = ('"critical_warning"',)
    start = re.compile(r'\{\s*"|"critical_warning"')

    def parse(self) -> Reading | None:
        text = self.whole_text() + ("\n" if self.cut_line is None else "")
        numbers = [number for number, _ in self.lines()]
        text = _BITS.sub(lambda match: match[0].replace("{", " ").replace("}", " "), text)
        logs: list[dict[str, int]] = []
        for found in islice(_FLAT_OBJECT.finditer(text), MAX_OBJECTS):
            if (at := found[0].find('"critical_warning"')) >= 0 and len(logs) < MAX_DRIVES:
                logs.append({"line": numbers[text.count("\n", 0, found.start() + at)]})
                for key, quoted, bare in _PAIR.findall(found[0]):
                    if key in _NUMBERS and (value := (quoted or bare).replace(",", "")).isdecimal():
                        logs[-1].setdefault(_NUMBERS[key], min(int(value), 2**63 - 1))
        logs = [log for log in logs if "warnings" in log]
        names = (pattern.findall(text) for pattern in (_DEVICE, _SERIAL))
        device, serial = (dict(enumerate(some)) if len(some) == len(logs) else {} for some in names)
        drives = tuple(self._drive(log, device.get(at, ""), serial.get(at, "")) for at, log in enumerate(logs))
        if not drives:
            return None
        smart, whole = drives[0].smart, "media_errors" in logs[0]
        facts = known(
            drives=len(drives),
            temperature_c=drives[0].temperature_c,
            used_pct=smart.used_pct if smart else None,
            media_errors=smart.media_errors if smart and whole else None,
        )
        return Reading(facts, [Drives(source=self.name, drives=drives)])

    def _drive(self, log: dict[str, int], device: str, serial: str) -> Drive:
        temperature = log.get("temperature")
        if temperature is not None and temperature > 200:  # nvme-cli gives kelvins
            temperature -= ZERO_C_IN_K
        smart = Smart(
            warnings=log["warnings"], used_pct=log.get("used_pct", 0), media_errors=log.get("media_errors", 0)
        )
        return Drive(
            name=device or f"The drive in {self.name}",
            source=self.cite(log["line"]),
            serial=serial,
            temperature_c=temperature,
            smart=smart if "media_errors" in log or smart.warnings else None,
        )
