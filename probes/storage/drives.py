"""Reads the NVMe drives' hwmon files under `/sys/class/nvme` and their SMART logs, and gives `Drives` samples."""

import time
from contextlib import suppress

from msgspec.structs import replace

from stallwatch.probes import saved
from stallwatch.probes.probe import Context, Probe, Unavailable
from stallwatch.probes.storage import smart
from stallwatch.samples import Drive, Drives, Smart

# A media error counts as new for this long.
NEW_FOR_S = 3600.0
# The temperature, its threshold and its alarm each take a command to the drive. Most reads take only the alarm.
DESCRIBE_EVERY_READS = 6
# A drive with no threshold reports 0 K, or the highest value that the field holds.
_PLAUSIBLE_C = range(1, 200)


def _plausible(celsius: float | None) -> float | None:
    return celsius if celsius is not None and int(celsius) in _PLAUSIBLE_C else None


class DrivesProbe(Probe):
    """Reports the temperature, wear and media errors of each local NVMe drive."""

    name = "drives"
    yields = Drives
    ticks = 10  # each reading is a command to the drive
    deadline_s = 2.0

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._errors: dict[tuple[str, str], list[tuple[float, int]]] = {}
        """For each drive, the times at which its count of media errors changed, each with the new count."""
        self._drives: dict[str, Drive] = {}
        self._listed: list[str] = []
        self._reads = 0

    def read(self, span_s: float | None) -> Drives:
        host = self.host
        names = host.names(smart.CONTROLLERS)
        if self._reads % DESCRIBE_EVERY_READS == 0 or not host.live or names != self._listed:
            self._listed = names
            self._drives = {name: self._describe(name) for name in smart.local_controllers(host)}
        self._reads += 1
        if not self._drives:
            raise self.lacking("NVMe drives", smart.CONTROLLERS)
        self._drives = {name: self._refresh(drive) for name, drive in self._drives.items()}
        drives = tuple(self._drives.values())
        self.limit = None if all(drive.smart for drive in drives) else Unavailable("no SMART logs", saved.ENABLE)
        return Drives(source=smart.CONTROLLERS, drives=drives)

    def _describe(self, name: str) -> Drive:
        host, folder = self.host, f"{smart.CONTROLLERS}/{name}"
        parents = (folder, f"{folder}/hwmon", f"{folder}/device/hwmon")
        hwmon = next((f"{up}/hwmon{number}" for up in parents for number in host.numbered(up, "hwmon")), folder)
        return self._with_temperatures(Drive(name=name, source=hwmon, serial=host.text(f"{folder}/serial") or ""))

    def _with_temperatures(self, drive: Drive) -> Drive:
        def celsius(file: str) -> float | None:
            value = self.host.number(f"{drive.source}/temp1_{file}")
            return _plausible(None if value is None else value / 1000)

        return replace(drive, temperature_c=celsius("input"), warning_c=celsius("max"), critical_c=celsius("crit"))

    def _refresh(self, drive: Drive) -> Drive:
        """Returns the drive with its present alarm and SMART log. An alarm makes it read the temperatures too."""
        log = b""
        with suppress(OSError):
            log = smart.read_log(drive.name) if self.host.live else b""
        alarm = bool(log[0] & smart.HEAT_WARNING) if log else self.host.number(f"{drive.source}/temp1_alarm") == 1
        if alarm or drive.alarm:
            drive = self._with_temperatures(drive)
        if log:
            drive = replace(drive, temperature_c=_plausible(smart.temperature_c(log)))
        health = smart.parse_log(log or saved.load(drive.name) or b"") if self.host.live else None
        return replace(drive, alarm=alarm, smart=health and self._with_new_errors((drive.name, drive.serial), health))

    def _with_new_errors(self, drive: tuple[str, str], log: Smart) -> Smart:
        now, counts = time.monotonic(), self._errors.setdefault(drive, [])
        if not counts or counts[-1][1] != log.media_errors:
            counts.append((now, log.media_errors))
        while len(counts) > 1 and counts[1][0] < now - NEW_FOR_S:
            del counts[0]
        return replace(log, new_media_errors=max(0, log.media_errors - counts[0][1]))
