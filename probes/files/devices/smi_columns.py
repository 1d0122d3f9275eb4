"""Reads the columns of `nvidia-smi --query-gpu` and `nvidia-smi dmon`, and gives a `Gpus` sample."""

import re

from stallwatch.probes.devices.pci_identity import full_address
from stallwatch.probes.files.devices.gpu_runs import GpuRuns, figure_in, share_in, whole_in
from stallwatch.probes.files.reader import CommandOutputReader, Reading
from stallwatch.samples.devices import Gpu, Reason
from stallwatch.text import MIB

# By NVML's bit, and by the name of its own column.
_REASONS: tuple[tuple[int, str, Reason], ...] = (
    (0x01, "gpu_idle", "idle"),
    (0x04, "sw_power_cap", "power cap"),
    (0x08, "hw_slowdown", "hardware slowdown"),
    (0x20, "sw_thermal_slowdown", "thermal slowdown"),
    (0x40, "hw_thermal_slowdown", "hardware thermal slowdown"),
    (0x80, "hw_power_brake_slowdown", "power brake"),
)
_GROUPS = "utilization|temperature|power|memory|clocks|clocks_throttle_reasons|clocks_event_reasons|ecc|remapped_rows"
_FIELD = (
    rf"(?:timestamp|index|name|uuid|serial|pstate|driver_version|gpu_\w{{1,20}}|(?:{_GROUPS}|pcie?|fan)\.[\w.]{{1,50}})"
)
_HEADER = re.compile(
    rf"{_FIELD}(?: \[\S{{1,4}}\])?, ?[a-z][\w.]{{1,60}}(?: \[\S{{1,4}}\])?(?=, ?[a-z]| *$)", re.MULTILINE
)
_COMMAND = re.compile(r"nvidia-smi [^\n]{0,80}?--query-(?:gpu|remapped-rows)[= ]([\w.,]{1,1000})")
_SYNONYMS = {
    "gpu_name": "name",
    "gpu_uuid": "uuid",
    "gpu_bus_id": "pci.bus_id",
    "clocks.current.sm": "clocks.sm",
    "power.draw.average": "power.draw",
    "power.draw.instant": "power.draw",
    "enforced.power.limit": "power.limit",
}


def _field(heading: str) -> str:
    name = heading.partition("[")[0].strip().replace("clocks_throttle_reasons", "clocks_event_reasons")
    return _SYNONYMS.get(name, name)


def _reasons(cells: dict[str, str]) -> tuple[Reason, ...] | None:
    """Returns why the clocks are held down. It is None where no column shows a reason and some are left out."""
    if re.fullmatch(r"0x[0-9A-Fa-f]{1,16}", mask := cells.get("clocks_event_reasons.active", "")):
        return tuple(reason for bit, _, reason in _REASONS if int(mask, 16) & bit)
    return (
        tuple(reason for _, name, reason in _REASONS if cells.get(f"clocks_event_reasons.{name}") == "Active") or None
    )


class SmiCsv(CommandOutputReader):
    """Reads the rows under a header, or under the command where that asks for none."""

    kind = "nvidia-smi --query-gpu"
    lists_gpus = True
    marks = (
        *("--query-gpu", "utilization.gpu", "temperature.gpu", "power.draw", "memory.used [", "remapped_rows."),
        *("ecc.errors.", "clocks_throttle_reasons.", "clocks_event_reasons.", "gpu_recovery_action"),
    )
    start = re.compile(f"{_COMMAND.pattern}|{_HEADER.pattern}", re.MULTILINE)

    def parse(self) -> Reading | None:
        runs, fields, row, cut_line = GpuRuns(self.name), list[str](), 0, self.cut_line
        for number, line in self.lines():
            cells = [cell.strip() for cell in line.split(",")]
            if command := _COMMAND.search(line):
                fields, row = list(map(_field, command[1].split(","))), 0
            elif _HEADER.match(line.strip()):
                fields, row = list(map(_field, cells)), 0
            elif len(cells) == len(fields) > 1:
                row += 1
                if number == cut_line and fields[-1].startswith("power") and not cells[-1].endswith("W"):
                    cells[-1] = ""  # the start of a figure would pass for a low one
                runs.add(self._gpu(dict(zip(fields, cells, strict=True)), row - 1, number))
            elif line:
                fields = []
        return runs.reading()

    def _gpu(self, cells: dict[str, str], row: int, line: int) -> Gpu:
        address, index = full_address(cells.get("pci.bus_id", "")), whole_in(cells.get("index"))
        uuid = cells.get("uuid", "")[:64]
        if not (address or uuid or index is not None):  # its rows may be one GPU's over time
            cells = {name: cell for name, cell in cells.items() if not name.startswith(("util", "temp", "power.d"))}
        errors = (whole_in(cell) for name, cell in cells.items() if name.startswith("ecc.errors.uncorrected.volatile"))
        recovery = cells.get("gpu_recovery_action", "").lower()
        needs_reset = any("requires reset" in cell for cell in cells.values())
        return Gpu(
            address=address or f"GPU {(uuid or row) if index is None else index}",
            index=row if index is None and not (address or uuid) else index,
            name=cells.get("name", "")[:100],
            uuid=uuid,
            source=self.cite(line),
            utilisation=share_in(cells.get("utilization.gpu")),
            memory_active=share_in(cells.get("utilization.memory")),
            memory_bytes=whole_in(cells.get("memory.total"), MIB),
            used_bytes=whole_in(cells.get("memory.used"), MIB),
            sm_mhz=whole_in(cells.get("clocks.sm")),
            max_sm_mhz=whole_in(cells.get("clocks.max.sm")),
            reasons=_reasons(cells),
            temperature_c=figure_in(cells.get("temperature.gpu")),
            power_w=figure_in(cells.get("power.draw")),
            limit_w=figure_in(cells.get("power.limit")),
            default_limit_w=figure_in(cells.get("power.default_limit")),
            uncorrected_errors=max((count for count in errors if count is not None), default=None),
            beyond_repair="a row could not be remapped" if cells.get("remapped_rows.failure") in ("1", "Yes") else None,
            remap_pending=cells.get("remapped_rows.pending") in ("1", "Yes") or None,
            recovery="reset" if needs_reset else recovery if re.match("reset|reboot|drain", recovery) else None,
            lost="GPU is lost" if any("GPU is lost" in cell for cell in cells.values()) else None,
        )


class SmiDmon(CommandOutputReader):
    """Reads the load, power, temperature, clock and double-bit errors in the rows of `nvidia-smi dmon`."""

    kind = "nvidia-smi dmon"
    lists_gpus = True
    marks = ("# Idx ", " gtemp ", " Idx  ")
    start = re.compile(r"# ?(?:Date +)?(?:Time +)?gpu +(?:pwr|sm|mclk|fb|sbecc|pviol|rxpci) ")

    def parse(self) -> Reading | None:
        runs, fields, cut_line, width = GpuRuns(self.name), list[str](), self.cut_line, 0
        for number, line in self.lines():
            if self.start.search(line):
                fields = line.partition("#")[2].split()
            elif len(values := line.split()) == len(fields) and (number != cut_line or len(line) >= width):
                cells, width = dict(zip(fields, values, strict=True)), len(line)
                if re.fullmatch(r"\d{1,3}", index := cells.get("gpu", "")):
                    runs.add(self._gpu(int(index), cells, number))
        return runs.reading()

    def _gpu(self, index: int, cells: dict[str, str], line: int) -> Gpu:
        return Gpu(
            address=f"GPU {index}",
            index=index,
            source=self.cite(line),
            utilisation=share_in(cells.get("sm")),
            memory_active=share_in(cells.get("mem")),
            used_bytes=whole_in(cells.get("fb"), MIB),
            sm_mhz=whole_in(cells.get("pclk")),
            temperature_c=figure_in(cells.get("gtemp") or cells.get("temp")),
            power_w=figure_in(cells.get("pwr")),
            uncorrected_errors=whole_in(cells.get("dbecc")),
        )
