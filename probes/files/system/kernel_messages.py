"""Reads the kernel's log, from `dmesg`, `journalctl`, syslog or `/dev/kmsg`, and gives a `KernelLog` sample."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from stallwatch.probes.devices.pci_identity import full_address
from stallwatch.probes.files.log_times import is_later, time_of
from stallwatch.probes.files.reader import Block, Hint, Reader, Reading, known
from stallwatch.probes.files.system import boot_pci
from stallwatch.probes.files.system.bouts import Bouts
from stallwatch.probes.files.system.device_roles import DeviceRoles
from stallwatch.probes.files.system.kernel_patterns import (
    BOOT,
    BUS_ERROR,
    DRIVER,
    MESSAGES,
    NVRM,
    NVRM_WORDS,
    PCI_WORDS,
    REPORTER,
    XID,
)
from stallwatch.probes.files.system.kernel_signatures import RESTARTED, WORDS, KernelSignatures, ended
from stallwatch.probes.files.system.restarts import Restarts
from stallwatch.samples import AnySample
from stallwatch.samples.devices import Cmdqv, DeviceEvent, EventKind, KernelLog
from stallwatch.samples.matches import Match

Key = tuple[EventKind, str, int | None, bool]
"""Identifies an event by its kind, address and code, and by whether the message calls itself harmless."""

MAX_EVENTS = 512
# After so many subjects have been dropped for lack of room, the rest of a file is not read.
MAX_LEFT_OUT = 30_000
MAX_TEXT = 160
_TOO_MANY = "it has errors of more devices or processes than are kept, so some were left out"
_DOUBTFUL_HEADING = (
    "line {line:,} seems to begin another machine's log, so a restart after it ends no fault before it; if the lines"
    " are wrapped, give them as the program wrote them"
)
_PROCESS = re.compile(r" ?pid=\S+,(?: name=[^,]*,)?")
# nvidia-bug-report.sh lists the boots newest first, each under its command.
_SECTION = re.compile(r"journalctl (?:-\w+ )*-b ?-(\d)|\n_{20}")
_KMSG = re.compile(r"\d+,\d+,(\d{1,18}),")
_CMDQV: dict[str, Cmdqv] = {
    "found companion CMDQV device": "present",
    " entries for vcmdq": "in use",
    "Detected disable_cmdqv=true": "off",
    "Falling back to standard SMMU CMDQ": "off",
}
_GUEST = ("Hypervisor detected", "Booting paravirtualized kernel on KVM")
_XIDS_WITH_SEVERITY = range(144, 151)
# The roles of devices are looked for near a boot, and near the faults that name a device by its address alone.
_ROLE_WORDS = ("Linux version ", "PCIe Bus Error", "Request device [", "IO_PAGE_FAULT", "event: F_", "device_id: ")
# The NVSwitch errors that are fatal to the whole fabric, whichever of their lines is seen.
_FATAL_SXIDS = (12020, 22003, 22011, *range(23001, 23018))


@dataclass
class KernelReading(Reading):
    """Holds one kernel log's sample, and what is needed to date it by the node's other logs."""

    label: str | None = None
    """The words around its messages that could name a machine. None if these may be of several machines."""
    times: dict[str, int | None] = field(default_factory=dict)
    """By the source of each match, the time of its latest message."""

    def samples_among(self, readings: Sequence[Reading]) -> list[AnySample]:
        """Returns its sample, dated by the node's other kernel logs whose lines are labelled like its own."""
        if self.label is None:
            return self.samples
        alike = (other for other in readings if isinstance(other, KernelReading) and other.label == self.label)
        logs = [sample for other in alike for sample in other.samples if isinstance(sample, KernelLog)]
        return [_dated(one, logs, self.times) if isinstance(one, KernelLog) else one for one in self.samples]


def _dated(log: KernelLog, logs: list[KernelLog], times: dict[str, int | None]) -> KernelLog:
    """Returns the log with those faults marked as before a restart that another log shows to be of an earlier boot."""

    booted = [other for other in logs if other is not log and other.has_boot]

    def has_booted_since(time: int | None) -> bool:
        # A boot with no wall time is from the kernel's own buffer, which is always the latest.
        return any(is_later(other.boot_time, time) or (time and other.boot_time is None) for other in booted)

    def is_old(event: DeviceEvent) -> bool:
        again = any(
            (one.address, one.kind, one.code) == (event.address, event.kind, event.code) and not one.before_restart
            for other in booted
            for one in other.events
        )
        return event.before_restart or (not again and has_booted_since(event.time))

    def dated(match: Match) -> Match:
        again = any(one.signature == match.signature and not one.over for other in booted for one in other.matches)
        return ended(match, RESTARTED) if not again and has_booted_since(times[match.source]) else match

    events = tuple(replace(event, before_restart=is_old(event)) for event in log.events)
    return replace(log, events=events, matches=tuple(map(dated, log.matches)))


class KernelMessages(Reader):
    """Collects the faults, the boot's PCI tree and restarts, from a file or from the live probe."""

    kind = "kernel log"
    command = "`sudo dmesg`"
    source_of = KernelLog
    hint = Hint("kernel log", r"dmesg", "it has to reach back to the boot", r"dmesg(?: -T)?", short_command=command)
    priority = 2
    shows_boots = True
    marks = ("NVRM:", "Xid (", "pci 0000:", ": BAR ", "PCIe Bus Error", *WORDS)
    words = (
        "Linux version ",
        "journalctl -",
        "NVRM: loading",
        *NVRM_WORDS,
        *PCI_WORDS,
        *_CMDQV,
        *_GUEST,
        *_ROLE_WORDS,
    )
    shape = re.compile(
        r"\[ {0,5}\d{1,9}\.\d{6}\] ?[\[A-Za-z]|(?:^| )kernel(?::| - -) |^\d{1,3},\d+,\d+,[-c+][;,]"
        r"|T\d\d:\d\d:\d\d,\d{6}[+-]\d\d:?\d\d "
        r"|^\[[A-Z][a-z]{2} [A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d \d{4}\] "
        r"|^\[ {0,3}\+\d{1,4}\.\d{6}\] |^[a-z][\w-]{1,31} [0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]: "
        r"|^(?:nvme nvme\d+|DMAR|AMD-Vi|EDAC MC\d*|Lustre|LNet|EXT4-fs \(\S+\)|XFS \(\S+\)): ",
        re.MULTILINE,
    )
    start = re.compile(
        r"(?:kern  :[a-z ]{6}: |<\d>)?(?:\[ {0,5}\d{1,9}\.\d{6}\](?! \S+ kernel:)"
        r"|\[\w{3} \w{3} [ \d]\d [\d:]{8} \d{4}\]|\d{4}-\d\d-\d\dT[\d:]{8},\d{6}[+-])"
        r"|\b\d{1,3},\d+,\d+,[-c+][;,]|\bkernel(?::| - -) "
        r"|NVRM: |nvidia-nvswitch\d|Linux version \d|\b(?:pci|pcieport|nvidia|amdgpu|mlx5_core) [0-9a-f]{4}:"
        r"|\b(?:nvme nvme\d+: |nfs: server |Lustre(?:Error)?: |DMAR: |INFO: task \S+:\d+ blocked"
        r"|EDAC MC\d|mce: \[|Killed /\S+ due to)"
        r"|(?:Memory cgroup o|O)ut of memory: Kill"
    )
    messages = MESSAGES
    of_node = True

    def __init__(self, name: str, *, numbered: bool = True, uptime_s: float = 0.0) -> None:
        """Records of `/dev/kmsg` are not `numbered`. Those long before `uptime_s` are searched for no signature."""
        super().__init__(name)
        self._changes = 0
        self._numbered = numbered
        self._events: dict[Key, DeviceEvent] = {}
        self._counts: Counter[Key] = Counter()
        self._bouts: defaultdict[Key, Bouts] = defaultdict(Bouts)
        self._restarts = Restarts(is_one_machine=not numbered)
        self._signatures = KernelSignatures(self._restarts, self._cite, live=not numbered, uptime_s=uptime_s)
        self._roles = DeviceRoles()
        self._pci, self._virtual = boot_pci.BootPci(), False
        self._boot_time: int | None = None
        self._kernel = self._driver = ""
        self._cmdqv: Cmdqv | None = None

    @property
    def changes(self) -> int:
        """A count that rises with each message that may change the sample."""
        return self._changes + self._signatures.changes

    def wants(self, block: Block) -> bool:
        if self._signatures.left_out <= MAX_LEFT_OUT:
            return super().wants(block)
        self.unread = f"{_TOO_MANY}, and it was read only to line {self._block.numbers[-1]:,}"
        return False

    def feed(self, block: Block) -> None:
        text, start = block.text, 0
        self._block = block
        self._restarts.begin(block)
        if self._numbered and (block.numbers[0] == 1 or block.has(*_ROLE_WORDS)):
            self._roles.read(text)
        found = BOOT.finditer(text) if block.has("Linux version ") else ()
        boots = [one for one in found if "/proc/version" not in text[max(0, one.start() - 200) : one.start()]]
        loads = DRIVER.finditer(text) if block.has("NVRM: loading") else ()
        sections = _SECTION.finditer(text) if self._restarts.in_earlier_boot or block.has("journalctl -") else ()
        latest_boot = boots[-1].start() if boots else 0
        for match in sorted((*boots, *loads, *sections), key=re.Match.start):
            self._read(start, match.start(), pci=start >= latest_boot and match.re is not BOOT)
            start = match.end()
            if match.re is _SECTION:
                self._restarts.in_earlier_boot = match[1] not in (None, "0")
            elif not self._restarts.in_earlier_boot:
                self._note_restart(match)
        self._read(start, len(text), pci=True)

    def _note_restart(self, match: re.Match[str]) -> None:
        """Notes a boot, or a load of the driver."""
        is_boot, self._changes = match.re is BOOT, self._changes + 1
        self._restarts.note_restart(match.start(), is_boot=is_boot)
        if is_boot:
            self._kernel, self._driver, self._cmdqv, self._pci = match[1], "", None, boot_pci.BootPci()
            self._boot_time = self._signatures.boot_time = time_of(self._block.dated(match.start()))
        else:
            self._driver = match[1]

    def _cite(self, match: re.Match[str]) -> str:
        return self.cite(self._block.line_at(match.start())) if self._numbered else self.name

    def _read(self, start: int, end: int, *, pci: bool) -> None:
        """Reads a stretch of the block that holds no restart. With `pci`, its messages on the PCI tree count too."""
        text, pci = self._block.text, pci and not self._restarts.in_earlier_boot

        def has(words: str) -> bool:
            return self._block.has(words) and text.find(words, start, end) >= 0

        for match in XID.finditer(text, start, end) if has("Xid (") else ():
            kind: EventKind = "switch xid" if text[match.start() - 1 : match.start()] == "S" else "xid"
            rest = match[3]
            code = int(match[2])
            harmless = (
                "Fatal" not in rest and code not in _FATAL_SXIDS
                if kind != "xid" or code in _XIDS_WITH_SEVERITY
                else code == 154 and "to 0x0 (" in rest
            )
            self._note(match, (kind, match[1], code, harmless), rest)
            if code == 154 and harmless:  # the recovery has been made
                self._restarts.note_recovery((kind, match[1], code, False), match.start())
        for match in NVRM.finditer(text, start, end) if any(map(has, NVRM_WORDS)) else ():
            if match[4]:
                self._pci.note_unassigned_bar(full_address(match[5]) or match[5], int(match[4]), self._cite(match))
                self._changes += 1
            else:
                kind = "out of memory" if match[6] else "start failed" if match[2] else "lost"
                self._note(match, (kind, match[1] or match[3] or "", None, False), match[2] or "")
        for match in BUS_ERROR.finditer(text, start, end) if has("PCIe Bus Error") else ():
            if reporter := REPORTER.search(self._block.before(match.start())[-80:]):
                kind = "correctable" if match[1][0] == "C" else "nonfatal" if "Non-" in match[1] else "fatal"
                self._note(match, (kind, reporter[2], None, False), reporter[1])
        if pci and any(map(has, PCI_WORDS)):
            for match in boot_pci.MESSAGE.finditer(text, start, end):
                self._pci.note(match, self._cite)
                self._changes += 1
        if pci:
            self._cmdqv = next((state for words, state in reversed(_CMDQV.items()) if has(words)), self._cmdqv)
        self._signatures.read(self._block, start, end)
        self.unread = _TOO_MANY if self._signatures.left_out else self.unread
        self._restarts.end_stretch()
        self._virtual |= pci and bool(self._kernel) and any(map(has, _GUEST))

    def _note(self, match: re.Match[str], key: Key, text: str) -> None:
        """Counts one message of an event. The first one gives the event its text and source."""
        if key not in self._events and len(self._events) >= MAX_EVENTS:
            self.unread = _TOO_MANY
            return
        # Each Xid 154 takes the place of the one before: it may ask for a reboot where that asked for a reset.
        if key not in self._events or (key[2] == 154 and not self._restarts.is_older(key, match.start())):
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
        if self._numbered and (time := time_of(self._block.dated(match.start()))) is not None:
            self._bouts[key].add(time, lambda: self._cite(match))
        self._restarts.note_fault(key, match.start())
        self._changes += 1

    def _event(self, key: Key, prefix: str, uptime_s: float | None) -> DeviceEvent:
        record, time = _KMSG.match(prefix), time_of(prefix)
        return replace(
            self._events[key],
            count=self._counts[key],
            age_s=round(max(0.0, uptime_s - int(record[1]) / 1e6)) if uptime_s and record else None,
            before_restart=self._restarts.have_followed(key),
            time=time,
        )

    def sample(self, uptime_s: float | None = None) -> KernelLog:
        """Returns what the log has shown so far. With `uptime_s`, events from `/dev/kmsg` get their age."""
        devices, emulated = self._pci.devices(self.name)
        prefixes = ((key, self._restarts.latest_prefix(key)) for key in self._events)
        events = tuple(self._event(key, prefix, uptime_s) for key, prefix in prefixes if prefix is not None)
        matches = self._signatures.matches(uptime_s)
        named = {one.values[name] for one in matches for name in ("address", "below") if name in one.values}
        addresses = sorted(named | {event.address for event in events}) if self._numbered else ()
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
            matches=matches,
            roles=self._roles.of(addresses, self._pci.addresses),
        )

    def finish(self) -> Reading | None:
        if not (self.claimed or self.changes):
            return None
        if line := self._restarts.doubtful_heading:
            self.unread = self.unread or _DOUBTFUL_HEADING.format(line=line)
        sample, xids = self.sample(), Counter[int]()
        for event in sample.events:
            if event.kind == "xid":
                xids[event.code or 0] += event.count
        counts = {f"xid_{code}": count for code, count in sorted(xids.items()) if count}
        facts = known(kernel=self._kernel, driver=self._driver, xids=xids.total(), **counts)
        moments = {self._events[key].source: bouts.starts() for key, bouts in self._bouts.items()}
        moments |= self._signatures.moments()
        return KernelReading(
            facts, [sample], moments=moments, label=self._restarts.label, times=self._signatures.latest_times()
        )
