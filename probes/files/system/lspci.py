"""Reads the output of `lspci`, with any of `-vvv`, `-nn`, `-D` and `-xxxx`, and gives a `Pci` sample for each run."""

import re
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from stallwatch.probes.devices import pci_identity
from stallwatch.probes.devices.pci_config import capabilities, read_register
from stallwatch.probes.files.reader import MAX_REPEATS, CommandOutputReader, Hint, Reading
from stallwatch.samples.devices import Bar, Pci, PciDevice, PcieLink, Port

_CLASSES = {
    "VGA compatible controller": 0x0300,
    "3D controller": 0x0302,
    "Display controller": 0x0380,
    "Processing accelerators": 0x1200,
    "Non-Volatile memory controller": 0x0108,
    "Ethernet controller": 0x0200,
    "Infiniband controller": 0x0207,
    "Fabric controller": 0x0208,
    "InfiniBand": 0x0C06,
    "PCI bridge": 0x0604,
    "Host bridge": 0x0600,
}
_VENDORS = {
    "NVIDIA": pci_identity.NVIDIA,
    "Advanced Micro Devices, Inc. [AMD/ATI]": pci_identity.AMD,
    "Habana": pci_identity.HABANA,
    "Intel": pci_identity.INTEL,
    "Mellanox": 0x15B3,
    "Red Hat, Inc. Virtio": 0x1AF4,
    "Red Hat": 0x1B36,
    "VMware": 0x15AD,
    "Microsoft": 0x1414,
}
_EMULATED = ("440FX", "440BX", "82G33/G31/P35/P31 Express DRAM")
_PORTS: dict[str, Port] = {"Root": "root", "Upstream": "upstream", "Downstream": "downstream"}
_ADDRESS = r"(?:[0-9a-f]{4,8}:)?[0-9a-f]{2}:[01][0-9a-f]\.[0-7]"
_HEAD = re.compile(rf"\s*({_ADDRESS}) +([A-Za-z0-9][^:\[]{{2,60}}?)(?: \[([0-9a-f]{{4}})\])?: +(\S.*)")
# After the path that -PP prints, or after a warning that tore the line.
_GLUED_HEAD = re.compile(
    rf"({_ADDRESS}) ([\w -]{{0,30}}(?:bridge|controller|accelerators))(?: \[([0-9a-f]{{4}})\])?: +(\S.*)"
)
_IDS = re.compile(r"(?:^|\[)([0-9a-f]{4}):([0-9a-f]{4})\b")
_HEX = re.compile(r"([0-9a-f]{1,2}0):((?: +[0-9a-f]{2}){16})$")
_REGION = re.compile(r"(?:Region ([0-5]): )?(?:\[virtual\] )?Memory at (\S+) \(([\w-]+), ([\w-]+)\)(.*)")
_OWN_BARS = re.compile(r"(?:\]|Physical) Resizable BAR")
_SIZE = re.compile(r"(\d{1,12})([KMGT]?)(?:B|\])")
_SPEED, _WIDTH = re.compile(r"Speed (\d{1,3}(?:\.\d)?)GT/s"), re.compile(r"Width x(\d{1,2})")


def _sizes(text: str) -> list[int]:
    return [int(number) << 10 * " KMGT".index(unit or " ") for number, unit in _SIZE.findall(text)]


def _size(text: str) -> int | None:
    return next(iter(_sizes(text.partition("size=")[2])), None)


@dataclass
class _Function:
    """Collects what the listing says about one PCI function."""

    fields: dict[str, Any]
    pci_class: int | None
    link: dict[str, Any] = field(default_factory=dict)
    bars: dict[int, Bar] = field(default_factory=dict)
    bus: str | None = None
    config: bytearray = field(default_factory=bytearray)
    section: str = ""
    next_bar: int = 0
    lists_extended: bool = False
    """The text lists capabilities beyond the first 256 bytes, where that of ACS would be."""
    lists_acs: bool = False


class Lspci(CommandOutputReader):
    """Finds each device's link, BARs, ACS settings and place in the PCI tree."""

    kind = "lspci"
    command = "`sudo lspci -vvv`"
    source_of = Pci
    hint = Hint(
        "PCI listing",
        r"lspci",
        "it has to be of the whole host, and taken as root with -vvv or -xxxx",
        short_command=command,
        order=1,
    )
    priority = 3
    marks = ("LnkSta:", *(f".0 {name}" for name in _CLASSES))
    shape = re.compile(r":[01][0-9a-f]\.[0-7] (?:[\w /-]{0,40}(?:bridge|controller)[: ]|(?:Class )?[0-9a-f]{4}: )")
    start = re.compile(
        rf"(?<![\w.]){_ADDRESS} +(?:[\w /-]{{0,40}}(?:[Bb]ridge|controller|accelerators|device|peripheral)"
        r"(?: \[[0-9a-f]{4}\])?: |(?:Class )?[0-9a-f]{4}: (?:Device )?[0-9a-f]{4}:)"
    )

    def parse(self) -> Reading | None:
        runs: list[dict[str, _Function]] = [{}]
        current, virtual = None, False
        for number, line in self.lines():
            if head := _HEAD.match(line) or ("." in line and _GLUED_HEAD.search(line)):
                current = self._function(head, number)
                runs += [{}] if current.fields["address"] in runs[-1] else []
                if len(runs) > MAX_REPEATS:
                    break
                runs[-1][current.fields["address"]] = current
                virtual |= any(name in line for name in _EMULATED)
            elif current:
                self._note(current, line.strip(), number)
        runs.sort(key=lambda functions: -sum(1 + bool(one.link) for one in functions.values()))
        first, *rest = (self._sample(functions, virtual) for functions in runs)
        counts = {f"{role}s": sum(one.role == role for one in first.devices) for role in ("gpu", "nic", "nvme")}
        return Reading({"functions": len(runs[0]), **counts}, [first], [[one] for one in rest]) if runs[0] else None

    def _sample(self, functions: dict[str, _Function], virtual: bool) -> Pci:
        devices = [self._device(function) for function in functions.values()]
        bridges = {f"{address[:-7]}{one.bus}": address for address, one in functions.items() if one.bus}
        kept = pci_identity.listed_tree(devices, bridges)
        return Pci(source=self.name, devices=kept, virtual=virtual or any(map(pci_identity.is_emulated, devices)))

    def _function(self, head: re.Match[str], number: int) -> _Function:
        address, class_name, class_number, rest = head.groups()
        numeric, ids = re.fullmatch(r"(?:Class )?([0-9a-f]{4})", class_name), _IDS.search(rest)
        class_number = class_number or (numeric and numeric[1])
        unnamed = re.search(r"Device ([0-9a-f]{4})\b", rest)
        fields = {
            "address": pci_identity.full_address(address),
            "source": self.cite(number),
            "vendor": int(ids[1], 16) if ids else next((n for s, n in _VENDORS.items() if rest.startswith(s)), None),
            "device": int(ids[2], 16) if ids else int(unnamed[1], 16) if unnamed else None,
            "name": re.sub(r" \((?:rev|prog-if) .*", "", rest)[:100],
            "lost": "(rev ff)" in rest,
        }
        return _Function(fields, int(class_number, 16) if class_number else _CLASSES.get(class_name))

    def _note(self, function: _Function, line: str, number: int) -> None:
        """Takes one line of a function's details or of its hex dump."""
        fields, bars, source = function.fields, function.bars, self.cite(number)
        if row := _HEX.match(line):
            if int(row[1], 16) == len(function.config):
                function.config += bytes.fromhex(row[2])
        elif line.startswith("Capabilities:"):
            function.section = line
            function.lists_extended |= bool(re.match(r"Capabilities:\s+\[[0-9a-f]{3}\b", line))
            function.lists_acs |= "Access Control Services" in line
            if kind := re.search(r"Express \(v\d\) (\w+) Port", line):
                fields["port"] = _PORTS.get(kind[1])
        elif line.startswith(("LnkCap:", "LnkSta:")):
            most = "max_" if line.startswith("LnkCap") else ""
            speed, width = _SPEED.search(line), _WIDTH.search(line)
            lanes = int(width[1]) if width else 0
            if width and lanes in (1, 3) and width.end() == len(line) and number == self.cut_line:
                lanes = 0  # it may be what a cut has left of 16 or 32
            function.link |= {f"{most}speed_gts": speed and float(speed[1]), f"{most}width": lanes or None}
            function.link |= {} if most else {"source": source}
        elif "Unknown header type 7f" in line:
            fields["lost"] = True
        elif line.startswith("Kernel driver in use:"):
            fields["driver"] = line.partition(": ")[2][:32]
        elif line.startswith("ACSCtl:"):
            fields |= {"redirects": bool(re.search(r"(Redir|EgressCtrl)\+", line)), "acs_source": source}
        elif bus := re.match(r"Bus: primary=\w+, secondary=([0-9a-f]{2}),", line):
            function.bus = bus[1] if bus[1] != "00" else None
        elif node := re.search(r"NUMA node:? (\d{1,4})", line):
            fields["numa_node"] = int(node[1])
        elif line.startswith("Prefetchable memory behind bridge:"):
            fields["window_bytes"] = 0 if "disabled" in line else _size(line)
        elif (region := _REGION.match(line)) and not function.section:
            # `lspci -v` does not number them. A 64-bit BAR takes two places.
            index = int(region[1]) if region[1] else function.next_bar
            function.next_bar = index + 1 + (region[3] == "64-bit")
            bars[index] = Bar(
                index=index,
                size_bytes=_size(region[5]),
                largest_bytes=bars[index].largest_bytes if index in bars else None,
                assigned=not region[2].startswith("<") and bool(region[2].strip("0")),
                prefetchable=region[4] == "prefetchable",
                source=source,
            )
        elif (sizes := re.match(r"BAR ([0-5]): current size: (.*)", line)) and _OWN_BARS.search(function.section):
            now, *supported = _sizes(sizes[2]) or [0]
            bar = bars.get(int(sizes[1])) or Bar(index=int(sizes[1]))
            if supported:
                bars[bar.index] = replace(bar, size_bytes=now, largest_bytes=max(supported), source=source)

    def _device(self, function: _Function) -> PciDevice:
        if len(function.config) >= 64:
            _decode_config_space(function)
        fields = function.fields
        if fields.get("port") and function.lists_extended and not function.lists_acs:
            fields.setdefault("redirects", False)
        return PciDevice(
            **fields,
            role=pci_identity.role_of(fields["address"], function.pci_class, fields["vendor"]),
            link=PcieLink(**function.link) if function.link else None,
            bars=tuple(function.bars[index] for index in sorted(function.bars)),
        )


def _decode_config_space(function: _Function) -> None:
    """Fills in what the text does not say from the hex dump of the function's configuration space."""
    config, fields, source = bytes(function.config), function.fields, function.fields["source"]

    def read(offset: int, size: int) -> bytes:
        return config[offset : offset + size]

    if config[:16] == b"\xff" * 16:
        fields["lost"] = True
    if config[:2] == b"\xff\xff":  # also a virtual function's
        return
    found, is_bridge = capabilities(read), config[0x0E] & 0x7F == 1
    fields |= {
        "vendor": read_register(read, 0, 2),
        "device": read_register(read, 2, 2),
        "port": fields.get("port") or found.port,
    }
    function.pci_class = read_register(read, 0x0A, 2)
    if is_bridge and config[0x19]:
        function.bus = f"{config[0x19]:02x}"
    if "redirects" not in fields and found.redirects is not None:
        fields |= {"redirects": found.redirects, "acs_source": source}
    if found.link and not function.link:
        function.link = {name: getattr(found.link, name) for name in found.link.__struct_fields__} | {"source": source}
    index = 0
    while index < 6 and not is_bridge:
        wide = config[0x10 + 4 * index] & 7 == 4
        value = read_register(read, 0x10 + 4 * index, 8 if wide else 4) or 0
        if value and not value & 1:
            bar = Bar(index=index, assigned=value > 15, prefetchable=bool(value & 8), source=source)
            bar = function.bars.setdefault(index, bar)
            if index in found.resizable and not bar.largest_bytes:
                now, most = found.resizable[index]
                function.bars[index] = replace(bar, size_bytes=now, largest_bytes=most)
        index += 1 + wide
