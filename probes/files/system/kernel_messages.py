"""Reads the kernel's log, from `dmesg`, `journalctl`, syslog or `/dev/kmsg`, and gives a `KernelLog` sample."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import NamedTuple

from msgspec.structs import replace

from stallwatch.probes.devices.pci_identity import full_address
from stallwatch.probes.files.log_times import is_later, time_of
from stallwatch.probes.files.reader import Block, Hint, Reader, Reading, known
from stallwatch.probes.files.system import boot_pci
from stallwatch.probes.files.system.bouts import Bouts
from stallwatch.probes.files.system.origins import Origin, Origins
from stallwatch.samples import AnySample
from stallwatch.samples.devices import Cmdqv, DeviceEvent, EventKind, KernelLog

Key = tuple[EventKind, str, int | None, bool]
"""Identifies an event by its kind, address and code, and by whether the message calls itself harmless."""

MAX_EVENTS = 512
# An event with more origins than this is taken to be current.
MAX_ORIGINS = 64
MAX_TEXT = 160
_ADDRESS = r"([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?)"
_XID = re.compile(rf"Xid \((?:PCI:)?{_ADDRESS}[^)\n]{{0,40}}\): (\d{{1,6}}),([^\n]{{0,400}})")
_NVRM = re.compile(
    rf"NVRM: (?:GPU (?:at )?{_ADDRESS}:? (?:(?:GPU )?has fallen off the bus|(RmInitAdapter failed![^\n]{{0,40}}))"
    rf"|The NVIDIA GPU {_ADDRESS}(?s:.{{0,500}}?)fallen off the bus"
    rf"|BAR([0-5]) is 0M @ 0x0 \(PCI:{_ADDRESS}\)"
    r"|[^\n]{0,80}(Out of memory \[NV_ERR_NO_MEMORY\]))"
)
_BUS_ERROR = re.compile(r"PCIe Bus Error: severity=(Correct\w+|Uncorrect\w+ \((?:Non-)?Fatal\))")
_REPORTER = re.compile(rf"(\S{{1,32}}) {_ADDRESS}: (?:AER: )?$")
_PROCESS = re.compile(r" ?pid=\S+,(?: name=[^,]*,)?")
_BOOT = re.compile(r"Linux version (\d\S*)")
# nvidia-bug-report.sh lists the boots newest first, each under its command.
_SECTION = re.compile(r"journalctl (?:-\w+ )*-b ?-(\d)|\n_{20}")
_DRIVER = re.compile(r"NVRM: loading NVIDIA [^\n]{0,80}?(\d{3}\.\d+(?:\.\d+)?)")
_KMSG = re.compile(r"\d+,\d+,(\d{1,18}),")
_CMDQV: dict[str, Cmdqv] = {
    "found companion CMDQV device": "present",
    " entries for vcmdq": "in use",
    "Detected disable_cmdqv=true": "off",
    "Falling back to standard SMMU CMDQ": "off",
}
_GUEST = ("Hypervisor detected", "Booting paravirtualized kernel on KVM")
_NVRM_WORDS = ("fallen off the bus", "RmInitAdapter", " is 0M @ ", "NV_ERR_NO_MEMORY")
_XIDS_WITH_SEVERITY = range(144, 151)
_PCI_WORDS = (": BAR ", ": reg 0x", "PCI bridge to", "] type 0", "root bus resource")


_ONE_MACHINE, _FURTHER_MACHINES = Origin("", 0), Origin("", -1)


class _Restarts(NamedTuple):
    """Counts one origin's boots and loads of the driver so far."""

    boots: int = 0
    loads: int = 0
    time: int | None = None
    """When the latest of them was."""


class _LogPosition(NamedTuple):
    """Places a message after so many boots and loads of the driver. `prefix` may hold its timestamp."""

    boots: int
    loads: int
    prefix: str


@dataclass
class KernelReading(Reading):
    """Holds one kernel log's sample, and what is needed to date it by the node's other logs."""

    label: str | None = None
    """The words around its messages that could name a machine. None if these may be of several machines."""

    def samples_among(self, readings: Sequence[Reading]) -> list[AnySample]:
        """Returns its sample, dated by the node's other kernel logs whose lines are labelled like its own."""
        if self.label is None:
            return self.samples
        alike = (other for other in readings if isinstance(other, KernelReading) and other.label == self.label)
        logs = [sample for other in alike for sample in other.samples if isinstance(sample, KernelLog)]
        return [_dated(one, logs) if isinstance(one, KernelLog) else one for one in self.samples]


def _dated(log: KernelLog, logs: list[KernelLog]) -> KernelLog:
    """Returns the log with those faults marked as before a restart that another log shows to be of an earlier boot."""

    def is_old(event: DeviceEvent) -> bool:
        booted = [other for other in logs if other is not log and other.has_boot]
        again = any(
            (one.address, one.kind, one.code) == (event.address, event.kind, event.code) and not one.before_restart
            for other in booted
            for one in other.events
        )
        # A boot with no wall time is from the kernel's own buffer, which is always the latest.
        since = (is_later(other.boot_time, event.time) or (event.time and other.boot_time is None) for other in booted)
        return event.before_restart or (not again and any(since))

    return replace(log, events=tuple(replace(event, before_restart=is_old(event)) for event in log.events))


class KernelMessages(Reader):
    """Collects GPU and PCIe faults, the boot's PCI tree and restarts, from a file or from the live probe."""

    kind = "kernel log"
    command = "`sudo dmesg`"
    source_of = KernelLog
    hint = Hint("kernel log", r"dmesg", "it has to reach back to the boot", r"dmesg(?: -T)?", short_command=command)
    priority = 2
    shows_boots = True
    marks = ("NVRM:", "Xid (", "pci 0000:", ": BAR ", "PCIe Bus Error")
    words = ("Linux version ", "journalctl -", "NVRM: loading", *_NVRM_WORDS, *_PCI_WORDS, *_CMDQV, *_GUEST)
    shape = re.compile(
        r"\[ {0,5}\d{1,9}\.\d{6}\] ?[\[A-Za-z]|(?:^| )kernel(?::| - -) |^\d{1,3},\d+,\d+,[-c+][;,]"
        r"|T\d\d:\d\d:\d\d,\d{6}[+-]\d\d:?\d\d "
        r"|^\[[A-Z][a-z]{2} [A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d \d{4}\] ",
        re.MULTILINE,
    )
    start = re.compile(
        r"(?:kern  :[a-z ]{6}: |<\d>)?(?:\[ {0,5}\d{1,9}\.\d{6}\](?! \S+ kernel:)"
        r"|\[\w{3} \w{3} [ \d]\d [\d:]{8} \d{4}\]|\d{4}-\d\d-\d\dT[\d:]{8},\d{6}[+-])"
        r"|\b\d{1,3},\d+,\d+,[-c+][;,]|\bkernel(?::| - -) "
        r"|NVRM: |nvidia-nvswitch\d|Linux version \d|\b(?:pci|pcieport|nvidia) [0-9a-f]{4}:"
    )
    of_node = True

    def __init__(self, name: str, *, numbered: bool = True) -> None:
        super().__init__(name)
        self.changes = 0
        self._numbered = numbered
        self._events: dict[Key, DeviceEvent] = {}
        self._counts: Counter[Key] = Counter()
        self._bouts: defaultdict[Key, Bouts] = defaultdict(Bouts)
        self._origins = Origins()
        self._last: dict[Key, dict[Origin, _LogPosition]] = {}
        """Each event's latest message from each origin. The latest of all comes last."""
        self._offsets: dict[Key, dict[Origin, int]] = {}
        """Likewise, in the text at hand."""
        self._restarts: dict[Origin, _Restarts] = {}
        self._pci, self._virtual = boot_pci.BootPci(), False
        self._boot_time: int | None = None
        self._of_earlier_boot = False
        self._kernel = self._driver = ""
        self._cmdqv: Cmdqv | None = None

    def feed(self, block: Block) -> None:
        text, start = block.text, 0
        self._block = block
        self._origins.begin(block)
        found = _BOOT.finditer(text) if block.has("Linux version ") else ()
        boots = [one for one in found if "/proc/version" not in text[max(0, one.start() - 200) : one.start()]]
        loads = _DRIVER.finditer(text) if block.has("NVRM: loading") else ()
        sections = _SECTION.finditer(text) if self._of_earlier_boot or block.has("journalctl -") else ()
        latest_boot = boots[-1].start() if boots else 0
        for match in sorted((*boots, *loads, *sections), key=re.Match.start):
            self._read(start, match.start(), pci=start >= latest_boot and match.re is not _BOOT)
            start = match.end()
            if match.re is _SECTION:
                self._of_earlier_boot = match[1] not in (None, "0")
            elif not self._of_earlier_boot:
                self._note_restart(match)
        self._read(start, len(text), pci=True)

    def _origin(self, match: re.Match[str], *, is_fault: bool) -> Origin:
        """Returns the message's origin. Only a file, whose lines are numbered, can hold several machines' messages."""
        return self._origins.at(match.start(), is_fault=is_fault) if self._numbered else _ONE_MACHINE

    def _note_restart(self, match: re.Match[str]) -> None:
        """Notes a boot, or a load of the driver."""
        time, self.changes = time_of(self._block.dated(match.start())), self.changes + 1
        origin, is_boot = self._origin(match, is_fault=False), match.re is _BOOT
        boots, loads, latest = self._restarts.get(origin, _Restarts())
        if origin in self._restarts or len(self._restarts) < MAX_EVENTS:
            latest = latest if is_later(latest, time) else time
            self._restarts[origin] = _Restarts(boots + is_boot, loads + (not is_boot), latest)
        if is_boot:
            self._kernel, self._driver, self._cmdqv, self._pci = match[1], "", None, boot_pci.BootPci()
            self._boot_time = time
        else:
            self._driver = match[1]

    def _cite(self, match: re.Match[str]) -> str:
        return self.cite(self._block.line_at(match.start())) if self._numbered else self.name

    def _read(self, start: int, end: int, *, pci: bool) -> None:
        """Reads a stretch of the block that holds no restart. With `pci`, its messages on the PCI tree count too."""
        text, pci = self._block.text, pci and not self._of_earlier_boot

        def has(words: str) -> bool:
            return self._block.has(words) and text.find(words, start, end) >= 0

        for match in _XID.finditer(text, start, end) if has("Xid (") else ():
            kind: EventKind = "switch xid" if text[match.start() - 1 : match.start()] == "S" else "xid"
            rest = match[3]
            code = int(match[2])
            harmless = (
                "Fatal" not in rest
                if kind != "xid" or code in _XIDS_WITH_SEVERITY
                else code == 154 and "to 0x0 (" in rest
            )
            self._note(match, (kind, match[1], code, harmless), rest)
            if code == 154 and harmless:  # the recovery has been made
                origin = self._origin(match, is_fault=False)
                for table in (self._last, self._offsets):
                    table.get((kind, match[1], code, False), {}).pop(origin, None)
        for match in _NVRM.finditer(text, start, end) if any(map(has, _NVRM_WORDS)) else ():
            if match[4]:
                self._pci.note_unassigned_bar(full_address(match[5]) or match[5], int(match[4]), self._cite(match))
                self.changes += 1
            else:
                kind = "out of memory" if match[6] else "start failed" if match[2] else "lost"
                self._note(match, (kind, match[1] or match[3] or "", None, False), match[2] or "")
        for match in _BUS_ERROR.finditer(text, start, end) if has("PCIe Bus Error") else ():
            if reporter := _REPORTER.search(self._block.before(match.start())[-80:]):
                kind = "correctable" if match[1][0] == "C" else "nonfatal" if "Non-" in match[1] else "fatal"
                self._note(match, (kind, reporter[2], None, False), reporter[1])
        if pci and any(map(has, _PCI_WORDS)):
            for match in boot_pci.MESSAGE.finditer(text, start, end):
                self._pci.note(match, self._cite)
                self.changes += 1
        if pci:
            self._cmdqv = next((state for words, state in reversed(_CMDQV.items()) if has(words)), self._cmdqv)
        self._date_events()
        self._virtual |= pci and bool(self._kernel) and any(map(has, _GUEST))

    def _note(self, match: re.Match[str], key: Key, text: str) -> None:
        """Counts one message of an event. The first one gives the event its text and source."""
        if key not in self._events and len(self._events) >= MAX_EVENTS:
            return
        # Each Xid 154 takes the place of the one before: it may ask for a reboot where that asked for a reset.
        if key not in self._events or (key[2] == 154 and not (self._of_earlier_boot or self._is_older(match, key))):
            kind, address, code, nonfatal = key
            self._events[key] = DeviceEvent(
                kind=kind,
                address=full_address(address) or "",
                source=self._cite(match),
                code=code,
                text=_PROCESS.sub("", text, count=1).strip()[:MAX_TEXT],  # the name may be another user's
                nonfatal=nonfatal,
            )
        self._counts[key] += 1
        if self._numbered:
            self._bouts[key].add(time_of(self._block.dated(match.start())), self._cite(match))
        offsets, origin = self._offsets.setdefault(key, {}), self._origin(match, is_fault=True)
        offsets.pop(origin, None)
        offsets[origin] = match.start()
        self.changes += 1

    def _is_older(self, match: re.Match[str], key: Key) -> bool:
        """Returns whether this message is older than the event's previous one, as in `journalctl -r`."""
        if offsets := self._offsets.get(key):
            last = self._block.dated(next(reversed(offsets.values())))
        else:
            last = next((position.prefix for position in reversed(self._last.get(key, {}).values())), "")
        return is_later(time_of(last), time_of(self._block.dated(match.start())))

    def _date_events(self) -> None:
        """Records after how many restarts each event of the stretch just read came."""
        for key, offsets in self._offsets.items():
            positions = self._last.setdefault(key, {})
            for origin, offset in offsets.items():
                # A card that is gone when the driver looks for it is logged before the driver's own start.
                ahead = self._block.text.startswith("NVRM: The NVIDIA GPU", offset)
                boots, loads, _ = self._restarts.get(origin, _Restarts())
                position = _LogPosition(boots, loads + ahead, self._block.dated(offset))
                if not self._of_earlier_boot:
                    positions.pop(origin, None)
                    positions[origin if len(positions) < MAX_ORIGINS else _FURTHER_MACHINES] = position
                elif not positions:
                    positions[origin] = position._replace(boots=-1)
        self._offsets.clear()

    def _is_before_restart(self, origin: Origin, position: _LogPosition) -> bool:
        boots, loads, time = self._restarts.get(origin, _Restarts())
        is_followed = position.boots < boots or position.loads < loads
        return is_followed and not is_later(time_of(position.prefix), time)  # as from `journalctl -r`

    def _event(self, key: Key, positions: dict[Origin, _LogPosition], uptime_s: float | None) -> DeviceEvent:
        prefix = next(reversed(positions.values())).prefix
        record, time = _KMSG.match(prefix), time_of(prefix)
        return replace(
            self._events[key],
            count=self._counts[key],
            age_s=round(max(0.0, uptime_s - int(record[1]) / 1e6)) if uptime_s and record else None,
            before_restart=all(starmap(self._is_before_restart, positions.items())),
            time=time,
        )

    def sample(self, uptime_s: float | None = None) -> KernelLog:
        """Returns what the log has shown so far. With `uptime_s`, events from `/dev/kmsg` get their age."""
        devices, emulated = self._pci.devices(self.name)
        events = tuple(self._event(key, positions, uptime_s) for key, positions in self._last.items() if positions)
        return KernelLog(
            source=self.name,
            events=events,
            devices=devices,
            host_windows=self._pci.host_windows.copy(),
            virtual=self._virtual or emulated,
            has_boot=bool(self._kernel),
            boot_time=self._boot_time,
            has_driver_start=bool(self._driver),
            cmdqv=self._cmdqv,
        )

    def finish(self) -> Reading | None:
        if not (self.claimed or self.changes):
            return None
        sample, xids = self.sample(), Counter[int]()
        for event in sample.events:
            if event.kind == "xid":
                xids[event.code or 0] += event.count
        counts = {f"xid_{code}": count for code, count in sorted(xids.items()) if count}
        facts = known(kernel=self._kernel, driver=self._driver, xids=xids.total(), **counts)
        origins = {*self._restarts, *(origin for positions in self._last.values() for origin in positions)}
        moments = {self._events[key].source: starts for key, bouts in self._bouts.items() if (starts := bouts.starts())}
        label = origins.pop().label if len(origins) == 1 else None
        return KernelReading(facts, [sample], moments=moments, label=label)
