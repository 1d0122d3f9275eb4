"""Reads GPUDirect Storage's `cufile.log`, `cufile.json` and `gdscheck -p`. Each gives `Views` with one `CuFile`."""

import re

from stallwatch.probes.files.reader import Block, CommandOutputReader, Hint, Reader, Reading, known
from stallwatch.samples.environment import CuFile, SourcedValue, Views

_PHRASES = {
    "compatible": ("running in compatible mode", "forcing cufile into compatible mode", "operating on compatible mode"),
    "direct": ("operating on compatible and P2P mode", "using P2PDMA and compatible mode"),
    "no_driver": ("failed to open /proc/driver/nvidia-fs", "nvidia_fs not loaded", "nvidia-fs driver is not loaded"),
}
_PID = re.compile(r"\[pid=(\d{1,10})")
_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*"?)|//.*|/\*.*?(?:\*/|$)')
_SWITCH = re.compile(r'"(allow_compat_mode|force_compat_mode|use_pci_p2pdma)"\s*:\s*(true|false)')


class CufileLog(Reader):
    """Finds whether cuFile last started in compatible mode or with a direct path."""

    kind = "cufile.log"
    command = "`cat cufile.log`, in the job's working directory"
    hint = Hint(
        "cuFile log",
        r"cufile\.log",
        "it has to be at level INFO, which cufile.json sets",
        short_command="`cat cufile.log`",
    )
    marks = (" compatible ",)
    words = tuple(phrase for phrases in _PHRASES.values() for phrase in phrases)
    shape = re.compile(r"\[pid=\d+ tid=\d+\] +[A-Z]{4,6} ")
    start = re.compile(r" ?\d\d-\d\d-\d{4} [\d:]{12} \[pid=")
    of_node = True

    def __init__(self, name: str, pids: set[int] | None = None) -> None:
        """With `pids`, only the lines of those processes count, since several runs append to one file."""
        super().__init__(name)
        self._pids = pids
        self._seen: dict[str, tuple[int, SourcedValue]] = {}

    def feed(self, block: Block) -> None:
        for name, phrases in _PHRASES.items():
            at, phrase = max((self._last(block, phrase), phrase) for phrase in phrases)
            if at >= 0:
                line = block.line_at(at)
                self._seen[name] = line, SourcedValue(value=phrase, source=self.cite(line))

    def _last(self, block: Block, phrase: str) -> int:
        """Returns the offset of the phrase's last occurrence in a line that counts, or -1."""
        at = len(block.text) if block.has(phrase) else 0
        while (at := block.text.rfind(phrase, 0, at)) >= 0:
            before = block.before(at)
            pid = _PID.search(before)
            if self._pids is None and (pid or re.search(r"cufi|nvidia_fs", before + phrase, re.IGNORECASE)):
                break
            if self._pids and pid and int(pid[1]) in self._pids:
                break
        return at

    def view(self) -> CuFile:
        """Returns what the lines so far show. The live probe calls this too."""
        seen = dict(self._seen)
        if "direct" in seen and "compatible" in seen:  # the latest start decides
            del seen[min("direct", "compatible", key=lambda name: seen[name][0])]
        found = {name: one for name, (_, one) in seen.items()}
        return CuFile(
            source=self.name,
            compatible=found.get("compatible"),
            direct=found.get("direct"),
            no_driver=found.get("no_driver") if "compatible" in found else None,
        )

    def finish(self) -> Reading | None:
        view = self.view()
        facts = known(mode="compatible" if view.compatible else "P2PDMA" if view.direct else None)
        return Reading(facts, [Views(source=self.name, cufile=(view,))]) if self.claimed or self._seen else None


def parse_switches(lines: list[tuple[int, str]]) -> dict[str, tuple[bool, int]]:
    """Returns the settings of `cufile.json` that matter, with their lines. A switch that is on anywhere is on."""
    found: dict[str, tuple[bool, int]] = {}
    for number, line in lines:
        bare = _COMMENT.sub(lambda match: match[1] or "", line[: 1 << 16]) if '"' in line else ""
        for name, value in _SWITCH.findall(bare):
            found[name] = max(found.get(name, (False, 0)), (value == "true", number))
    return found


class CufileJson(CommandOutputReader):
    """Finds whether `cufile.json` forces compatible mode."""

    kind = "cufile.json"
    follow_up = CufileLog
    marks = ('_compat_mode"', '"max_direct_io_size_kb"')
    start = re.compile(r'\{\s*\n|"\w+_compat_mode"|"max_direct_io_size_kb"')

    def parse(self) -> Reading | None:
        found = parse_switches(list(self.lines(whole=True)))
        forced, line = found.get("force_compat_mode", (False, 0))
        view = CuFile(
            source=self.name, forced=SourcedValue(value="force_compat_mode", source=self.cite(line)) if forced else None
        )
        facts = known(**{name: str(value).lower() for name, (value, _) in found.items()})
        return Reading(facts, [Views(source=self.name, cufile=(view,))])


class GdsCheck(CommandOutputReader):
    """Finds which kinds of storage `gdscheck -p` lists as supported, and whether compatible mode is forced."""

    kind = "gdscheck"
    hint = Hint("GDS check", r"gdscheck", "it has to be whole", r"[\w/]*gdscheck -p", short_command="`gdscheck -p`")
    follow_up = CufileLog
    marks = ("DRIVER CONFIGURATION:", "GDS release version")
    start = re.compile(r"GDS release version|DRIVER CONFIGURATION:")

    def parse(self) -> Reading | None:
        facts: dict[str, float | str] = {}
        paths: dict[str, SourcedValue] = {}
        forced = unsupported = None
        for number, line in self.lines():
            key, _, value = (part.strip() for part in line.partition(":"))
            seen = SourcedValue(value=f"{key}: {value}"[:80], source=self.cite(number))
            if key in ("GDS release version", "nvidia_fs version", "IOMMU") and value:
                facts[key.split()[0].lower()] = value.split()[0][:32]
            elif re.match(r"Supported$|(?:\w+, ?)*(?:nvfs|p2pdma|dmabuf|nvidia_peermem)\b", value):
                paths[key[:40]] = seen
            elif key == "NVMe" and value in ("Unsupported", "compat"):
                unsupported = seen
            elif key.lower().endswith("force_compat_mode") and value.lower() == "true":
                forced = seen
            elif key == "CUFILE CONFIGURATION" and unsupported:
                facts["supported"] = "none"  # the list is whole
        facts |= {"supported": ", ".join(paths)} if paths else {}
        view = CuFile(
            source=self.name,
            forced=forced,
            unsupported=unsupported if facts.get("supported") == "none" else None,
            direct=next(iter(paths.values()), None),
        )
        return Reading(facts, [Views(source=self.name, cufile=(view,))])
