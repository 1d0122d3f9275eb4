"""Reads the output of `amd-smi`, as text or JSON, and gives `Gpus` and `Matches`.

It knows the default table, `monitor`, `metric`, `static`, `bad-pages` and `xgmi`.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise

from stallwatch.probes.devices.pci_identity import full_address
from stallwatch.probes.files.devices.gpu_runs import MAX_GPUS, NO_ROWS, GpuRuns, figure_in, share_in, whole_in
from stallwatch.probes.files.devices.output import MatchList, json_pairs
from stallwatch.probes.files.reader import CommandOutputReader, Reading
from stallwatch.probes.files.system.kernel_messages import KernelMessages
from stallwatch.samples.devices import Gpu
from stallwatch.signatures import amd
from stallwatch.text import MIB

Row = tuple[int, str, str]
"""The line, the key in lower case, and the value. The key `gpu` begins a GPU."""

_ADDRESS = r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.\d"
_FIRST_ROW = re.compile(rf"\s*\| ({_ADDRESS}) ([^|]*)\|([^|]*)\|")
_SECOND_ROW = re.compile(r"\s*\| +(\d{1,3}) [^|]*\|([^|]*)\|")
_MONITOR = r"(?:TIMESTAMP +)?GPU +(?:XCP +)?(?:POWER|GPU_T|GFX|MEM|SINGLE_ECC|VRAM_|PCIE_|PVIOL)"
_MONITOR_HEADER = re.compile(rf"\s*{_MONITOR}")
_CELL = re.compile(r"(?:N/A|[^\s/]+)(?:/ *\S+)?(?: (?:%|°?C|W|MHz|[MG]B|Mb/s)(?!\S))?")
_PAIR = re.compile(r"\s*([A-Z][A-Z_\d]{1,50}):(?: (.*))?$")
_LINKS = re.compile(rf"\s*GPU(\d{{1,3}})\s+{_ADDRESS}((?:\s+(?:[UDX]|SELF|N/A))+)$")
_KEYS = {
    **dict.fromkeys(("gfx_activity", "gfx_util", "gfx%", "gfx"), "utilisation"),
    **dict.fromkeys(("socket_power", "average_socket_power", "power_usage", "power"), "power"),
    **dict.fromkeys(("pwr_cap", "power_limit", "socket_power_limit", "max_power"), "limit"),
    **dict.fromkeys(("hotspot", "hotspot_temperature", "gpu_t", "gpu_temp"), "temperature"),
    **dict.fromkeys(("used_vram", "vram_used"), "used"),
    **dict.fromkeys(("total_vram", "vram_total"), "total"),
    **dict.fromkeys(("gfx_clk", "gfx_clock"), "clock"),
    **{key: key for key in ("bdf", "market_name", "vram_usage")},
}


def _bytes(cell: str | None, unit_of: str) -> int | None:
    return whole_in(cell, 1024 * MIB if "GB" in unit_of else MIB)


class AmdSmi(CommandOutputReader):
    """Brings all of amd-smi's formats to rows of keys and values, and reads those."""

    kind = "amd-smi"
    follow_up = KernelMessages
    marks = (
        *(
            "    BDF: ",
            "REPLAY_COUNT: ",
            "DEEP_SLEEP: ",
            "PROCESS_INFO:",
            "MEMORY_PARTITION: ",
            "HOTSPOT: ",
            "USED_VRAM: ",
        ),
        *(
            "| AMD-SMI ",
            " GFX-Uti ",
            "GPU  POWER ",
            "GPU  XCP ",
            " DOUBLE_ECC",
            " GFX_CLK ",
            "GFX_ACTIVITY: ",
            "UN_RES:",
        ),
        *("CORRECTABLE_COUNT: ", "SOCKET_POWER: ", "MARKET_NAME: ", "XGMI_ERR: ", "RETIRED:", "_VIOLATION_STATUS: "),
        *("XGMI LINK STATUS", "GPU LINK PORT STATUS", "LINK METRIC TABLE", "BAD_PAGE_THRESHOLD", '"gfx_activity"'),
        *('correctable_count"', '"socket_power"', '"un_res"', '"xgmi_err"', '"link_status"', '"hotspot_temperature"'),
    )
    start = re.compile(
        rf"\| AMD-SMI |\| BDF +GPU-Name|{_MONITOR}|GPU: \d{{1,3}} *\n|(?:XGMI LINK|GPU LINK PORT) STATUS"
        r'|LINK METRIC TABLE|(?:\[?\{ ?)?"gpu(?:_data)?": ?[\d\[]'
    )

    def parse(self) -> Reading | None:
        runs, matches = GpuRuns(self.name), MatchList()
        sections: list[tuple[int, int, dict[str, str]]] = []
        links: dict[int, tuple[int, list[str]]] = {}
        for number, key, value in self._rows():
            if key == "gpu" and (index := whole_in(value)) is not None and index < MAX_GPUS:
                self._add(runs, sections)
                sections = [(index, number, {})]
            elif sections and key == "link_status":
                states = links.setdefault(sections[0][0], (number, []))[1]
                states += value.split()[: max(0, 64 - len(states))]
            elif sections:
                matches.search(amd.VALUES, self.cite(number), f"{key}: {value}", device=f"GPU {sections[0][0]}")
                if key in _KEYS and value and value != "N/A":
                    sections[0][2].setdefault(_KEYS[key], value)
        self._add(runs, sections)
        self._add_links(links, matches)
        if reading := runs.reading(matches.samples()):
            return reading
        if any(_MONITOR_HEADER.match(line) or "| AMD-SMI " in line for _, line in self.lines()) and not sections:
            return Reading(NO_ROWS)
        return Reading() if sections or any("LINK METRIC TABLE" in line for _, line in self.lines()) else None

    def _add(self, runs: GpuRuns, sections: list[tuple[int, int, dict[str, str]]]) -> None:
        for index, line, cells in (one for one in sections if one[2].keys() & {"utilisation", "power"}):
            used, _, total = cells.get("vram_usage", "").partition("/")
            used, total = cells.get("used", used), cells.get("total", total)
            gpu = Gpu(
                address=full_address(cells.get("bdf", "")) or f"GPU {index}",
                index=index,
                make="amd",
                name=cells.get("market_name", "").strip()[:100],
                source=self.cite(line),
                utilisation=share_in(cells.get("utilisation")),
                power_w=figure_in(cells.get("power")) or None,
                limit_w=figure_in(cells.get("limit")) or None,
                temperature_c=figure_in(cells.get("temperature")),
                sm_mhz=whole_in(cells.get("clock")),
                used_bytes=_bytes(used, total),
                memory_bytes=_bytes(total, total),
            )
            runs.add(gpu)

    def _add_links(self, links: Mapping[int, tuple[int, list[str]]], matches: MatchList) -> None:
        """Adds the GPUs with links that are down. A guest sees all as down, and some boards leave ports unwired."""
        down = {index: states.count("D") for index, (_, states) in links.items()}
        for index, (line, states) in links.items():
            if down[index] and any("U" in others for _, others in links.values()):
                signature = amd.XGMI_DOWN if down[index] > min(down.values()) else amd.XGMI_DOWN_ON_ALL
                matches.add(signature, self.cite(line), " ".join(states), device=f"GPU {index}")

    def _rows(self) -> Iterator[Row]:
        yield from self._text_rows()
        if any('"gpu"' in line for _, line in self.lines(whole=True)):
            yield from self._json_rows()

    def _text_rows(self) -> Iterator[Row]:
        columns, cut_line, width = list[str](), self.cut_line, 0
        for (number, line), (_, following) in pairwise([*self.lines(), (0, "")]):
            if pair := _PAIR.match(line):
                yield number, pair[1].lower(), pair[2] or ""
            elif links := _LINKS.match(line):
                yield from ((number, "gpu", links[1]), (number, "link_status", links[2]))
            elif (first := _FIRST_ROW.match(line)) and (second := _SECOND_ROW.match(following)):
                cells = {"gpu": second[1], "bdf": first[1], "market_name": first[2]}
                cells |= zip(("memory", "gpu_t", "uec", "power"), _CELL.findall(first[3]), strict=False)
                cells |= zip(("gfx%", "fan", "vram_usage"), _CELL.findall(second[2]), strict=False)
                cells["pwr_cap"] = cells.get("power", "").rpartition("/")[2] if "/" in cells.get("power", "") else ""
                yield from ((number, key, value) for key, value in cells.items())
            elif _MONITOR_HEADER.match(line):
                columns = line.lower().split()
            elif columns and (number != cut_line or len(line) >= width) and line.lstrip()[:1].isdecimal():
                values, width = _CELL.findall(line), len(line)
                pairs = zip(columns, values, strict=True) if len(values) == len(columns) else ()
                yield from ((number, key, value) for key, value in pairs)

    def _json_rows(self) -> Iterator[Row]:
        """Yields the pairs. A figure is an object with a value and a unit, and belongs to that object's key."""
        outer = ""
        for number, key, value in json_pairs(self.lines(whole=True)):
            outer = outer if key in ("", "value", "unit") else key
            if key != "unit":
                yield number, outer, value
