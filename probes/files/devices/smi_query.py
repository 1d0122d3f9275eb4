"""Reads the output of `nvidia-smi -q`, as text or as XML, and gives a `Gpus` sample for each run of it."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import msgspec

from stallwatch.probes.devices.pci_identity import full_address
from stallwatch.probes.files.reader import MAX_REPEATS, CommandOutputReader, Hint, Reading, known
from stallwatch.samples.devices import Gpu, Gpus, speed_of
from stallwatch.text import some_of

Row = tuple[int, str, str, str]
"""The line, the section, the key and the value, with names as `_name` makes them. Section `gpu` starts a card."""

# A card that has fallen off the bus gives this for most of its fields.
MIN_UNKNOWN_ERRORS = 5
_MIB = 1 << 20
_NUMBER = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(%|MiB|MHz|W|C|x|)$")
_POWER = ("power_readings", "gpu_power_readings")
# By section and key, of the text and of the XML: the field, its unit, and its scale.
_NUMBERS: dict[tuple[str, str], tuple[str, str, float]] = {
    (section, key): (name, unit, scale)
    for name, unit, scale, sections, keys in (
        ("utilisation", "%", 0.01, ("utilization",), ("gpu", "gpu_util")),
        ("memory_active", "%", 0.01, ("utilization",), ("memory", "memory_util")),
        ("memory_bytes", "MiB", _MIB, ("fb_memory_usage",), ("total",)),
        ("used_bytes", "MiB", _MIB, ("fb_memory_usage",), ("used",)),
        ("free_bytes", "MiB", _MIB, ("fb_memory_usage",), ("free",)),
        ("bar1_bytes", "MiB", _MIB, ("bar1_memory_usage",), ("total",)),
        ("sm_mhz", "MHz", 1, ("clocks",), ("sm", "sm_clock")),
        ("max_sm_mhz", "MHz", 1, ("max_clocks",), ("sm", "sm_clock")),
        ("temperature_c", "C", 1, ("temperature",), ("gpu_current_temp", "gpu_temp")),
        ("power_w", "W", 1, _POWER, ("power_draw", "average_power_draw", "instantaneous_power_draw")),
        ("limit_w", "W", 1, _POWER, ("power_limit", "current_power_limit", "enforced_power_limit")),
        ("default_limit_w", "W", 1, _POWER, ("default_power_limit",)),
        ("generation", "", 1, ("pcie_generation", "pcie_gen"), ("current", "current_link_gen")),
        ("max_generation", "", 1, ("pcie_generation", "pcie_gen"), ("max", "max_link_gen")),
        ("width", "x", 1, ("link_width", "link_widths"), ("current", "current_link_width")),
        ("max_width", "x", 1, ("link_width", "link_widths"), ("max", "max_link_width")),
    )
    for section in sections
    for key in keys
}
_REASONS = {
    "idle": "idle",
    "gpu_idle": "idle",
    "sw_power_cap": "power cap",
    "hw_slowdown": "hardware slowdown",
    "sw_thermal_slowdown": "thermal slowdown",
    "hw_thermal_slowdown": "hardware thermal slowdown",
    "hw_power_brake_slowdown": "power brake",
}
_BEYOND_REPAIR = {
    "remapping_failure_occurred": "a row could not be remapped",
    "remapped_row_failure": "a row could not be remapped",
    "sram_threshold_exceeded": "its SRAM has had too many errors",
    "unrepairable_memory": "the driver calls it unrepairable",
}
_PENDING = ("remapped_row_pending", "channel_repair_pending", "pending_page_blacklist", "pending_blacklist")
# The fabric's health, by key and value.
_FABRIC_HEALTH = {
    ("summary", "Unhealthy"): "unhealthy",
    ("summary", "Limited Capacity"): "degraded",
    ("bandwidth", "Degraded"): "degraded",
    **{
        (key, "True"): "degraded"
        for key in ("route_recovery_in_progress", "route_unhealthy", "access_timeout_recovery")
    },
}
# The errors with which a GPU refuses its handle for a hardware reason, and NVML's numbers for them.
_REFUSALS = {"Insufficient External Power": 8, "Interrupt Request Issue": 11}
_RECOVERY = re.compile(r"(?:GPU |Node |Bus |System )?(?:Reset|Reboot)|Drain .{1,30}|Recover IMEX(?: Domain)?")
_LOST = re.compile(
    r"Unable to determine the device handle for (?:GPU|gpu) ?(?:\d+: )?([0-9A-Fa-f:.]+): +([^\n.]{1,60})"
)


def _name(words: str) -> str:
    """Returns a key or a section's title in lower case with underscores, as the XML spells it."""
    return re.sub(r"^clocks_(throttle|event)_reason_", "", "_".join(words.lower().split()))


class _GpuBuilder:
    """Builds one `Gpu` from the rows of its section."""

    def __init__(self, address: str, source: str) -> None:
        self.fields: dict[str, Any] = {"address": address, "source": source, "lines": {}}
        self._errors: dict[tuple[str, str], int] = {}
        self._in_volatile = self._in_mig_devices = False
        self._unknown_errors = 0

    def note(self, number: int, section: str, key: str, value: str) -> None:
        """Takes one row. Figures and throttle reasons are handled here, and all else by `_note_words`."""
        fields, figure = self.fields, _NUMBER.match(value)
        self._in_volatile = section == "volatile" or (self._in_volatile and section in ("single_bit", "double_bit"))
        if section in ("mig_device", "mig_devices"):
            self._in_mig_devices = True  # each has memory and errors of its own
        if key in ("accounting_mode", "serial_number", "serial"):
            self._in_mig_devices = False
        if self._in_mig_devices:
            return
        if (wanted := _NUMBERS.get((section, key))) and figure and figure[2] == wanted[1]:
            amount = float(figure[1]) * wanted[2]
            self._set(wanted[0], round(amount, 2) if wanted[1] in ("%", "W", "C") else int(amount), number)
        elif key in _REASONS and value in ("Active", "Not Active"):
            others = [one for one in fields.get("reasons", ()) if one != _REASONS[key]]
            fields["reasons"] = [*others, _REASONS[key]] if value == "Active" else others
            fields["lines"][_REASONS[key]] = number
        elif self._in_volatile and figure and ("uncorrectable" in key or (section, key) == ("double_bit", "total")):
            self._errors[section, key] = int(float(figure[1]))
            if self._errors[section, key] or "uncorrected_errors" not in fields:
                self._set("uncorrected_errors", sum(self._errors.values()), number)
        else:
            self._note_words(number, section, key, value)

    def _note_words(self, number: int, section: str, key: str, value: str) -> None:
        fields = self.fields
        if key == "product_name" and "name" not in fields and value != "Unknown Error":
            fields["name"] = value[:100]
        elif key in ("gpu_uuid", "uuid") and value.startswith("GPU-"):
            fields["uuid"] = value[:64]
        elif key in _BEYOND_REPAIR and value == "Yes":
            self._set("beyond_repair", _BEYOND_REPAIR[key], number)
        elif value == "Yes" and (key in _PENDING or (section, key) == ("remapped_rows", "pending")):
            self._set("remap_pending", True, number)
        elif section == "health" and (key, value) in _FABRIC_HEALTH:
            if fields.get("fabric", "ready") == "ready":  # a state or an error says more
                self._set("fabric", _FABRIC_HEALTH[key, value], number)
        elif key == "gpu_recovery_action" and value == "None":
            fields.setdefault("recovery", "")
        elif key == "handle" and value in _REFUSALS:
            self._set("lost", value, number)
            fields["lost_code"] = _REFUSALS[value]
        elif key == "gpu_recovery_action" and _RECOVERY.fullmatch(value):
            self._set("recovery", value.lower(), number)
        elif key in ("reset_required", "drain_and_reset_recommended") and value == "Yes":
            self._set("recovery", "reset", number)
        elif (section, key) == ("fabric", "state") and value in ("Completed", "In Progress", "Not Started"):
            self._set("fabric", "ready" if value == "Completed" else value.lower(), number)
        elif (section, key) == ("fabric", "status") and fields.get("fabric") == "ready":
            if not any(word.startswith(value) for word in ("Success", "N/A", "NVML_SUCCESS")):
                self._set("fabric", f"error: {value[:60]}", number)
        elif key in ("process_id", "pid") and value.isdecimal():
            fields["pids"] = [*fields.get("pids", ())[:256], int(value[:10])]
        elif key == "processes" and value == "None":
            fields["pids"] = []
        elif value == "GPU requires reset":
            self._set("recovery", "reset", number)
        elif value in ("GPU is lost", "Unknown Error"):
            self._unknown_errors += 1
            if "lost" in value or key == "handle" or self._unknown_errors == MIN_UNKNOWN_ERRORS:
                self._set("lost", value, number)

    def _set(self, name: str, value: object, number: int) -> None:
        self.fields[name], self.fields["lines"][name] = value, number

    def gpu(self) -> Gpu:
        fields, source = self.fields, self.fields["source"]
        line = fields["lines"].get("generation") or fields["lines"].get("width")
        link = {
            "speed_gts": speed_of(fields.get("generation")),
            "max_speed_gts": speed_of(fields.get("max_generation")),
            "width": fields.get("width"),
            "max_width": fields.get("max_width"),
            "source": f"{source}:{line}",
        }
        return msgspec.convert(fields | {"link": link if line else None}, Gpu)


class _QueryReader(CommandOutputReader):
    """Turns the rows of either format into samples."""

    command = "`nvidia-smi -q`, while the job runs"
    source_of = Gpus
    hint = Hint(
        "GPU query",
        r"`nvidia-smi -q`",
        "it has to be whole, and taken on the host while the job runs",
        short_command="`nvidia-smi -q`",
    )
    priority = 1
    lists_gpus = True

    @abstractmethod
    def _rows(self) -> Iterator[Row]: ...

    def parse(self) -> Reading | None:
        runs: list[dict[str, _GpuBuilder]] = [{}]
        card, driver, attached = None, "", 0
        versions: dict[str, set[str]] = {"cuda_version": set(), "vbios_version": set()}
        for number, section, key, value in self._rows():
            if section == "gpu" and key == "" and (address := full_address(value)):
                runs += [{}] if address in runs[-1] else []
                if len(runs) > MAX_REPEATS:
                    break
                card = runs[-1][address] = _GpuBuilder(address, self.name)
                card.fields["lines"]["address"] = number
            elif key == "driver_version":
                driver = value[:32]
            elif key in versions:
                versions[key].add(value[:32])
            elif key == "attached_gpus" and re.fullmatch(r"[0-9]{1,4}", value):
                attached = int(value)
            elif card:
                card.note(number, section, key, value)
        samples = [
            Gpus(source=self.name, gpus=gpus, driver=driver, unlisted=max(0, attached - len(gpus)))
            for cards in runs
            if (gpus := tuple(card.gpu() for card in cards.values()))
        ]
        if not samples:
            return None
        facts = known(gpus=len(samples[0].gpus), model=samples[0].gpus[0].name, driver=driver)
        facts |= known(**{key.removesuffix("_version"): some_of(sorted(found)) for key, found in versions.items()})
        return Reading(facts, [samples[0]], [[sample] for sample in samples[1:]])


class SmiText(_QueryReader):
    """Reads the text format of `nvidia-smi -q`."""

    kind = "nvidia-smi -q"
    marks_node_report = True
    marks = ("NVSMI LOG", "Product Name", "GPU Link Info", "GPU 0000000", "Unable to determine the device handle")
    start = re.compile(
        r"={3,40}NVSMI LOG|Driver Version\s*: |GPU [0-9A-F]{4,8}:[0-9A-F]{2}:[0-9A-F]{2}\.\d *\n"
        r"|Unable to determine the device handle"
    )

    def _rows(self) -> Iterator[Row]:
        """Yields the rows. A pasted file may have lost its indentation, so a section lasts until the next."""
        section = ""
        for number, line in self.lines():
            line = line.strip()
            key, colon, value = line.partition(": ")
            if card := re.fullmatch(r"GPU ([0-9A-Fa-f:.]{10,16})", line):
                yield number, "gpu", "", card[1]
            elif lost := _LOST.match(line):
                yield number, "gpu", "", lost[1]
                yield number, "", "handle", lost[2].strip()
            elif colon:
                yield number, section, _name(key), value.strip()
            elif line[:1].isupper() and len(line) < 60:
                section = _name(line)
                yield number, section, "-", ""


class SmiXml(_QueryReader):
    """Reads the XML format, of `nvidia-smi -q -x`."""

    kind = "nvidia-smi -q -x"
    marks = ('<gpu id="',)
    start = re.compile(r'<\?xml |<nvidia_smi_log>|<gpu id="')
    # An XML parser would refuse a file that is cut off, or has a prompt above it.
    _TAG: ClassVar = re.compile(r'<(/?)(\w{1,64})(?: id="([^"]{1,32})")?>(?:([^<]{1,200})</\2>)?')

    def _rows(self) -> Iterator[Row]:
        path = [""]
        for number, line in self.lines(whole=True):
            for closes, tag, address, value in self._TAG.findall(line):
                if value:
                    yield number, path[-1], _name(tag), value.strip()
                elif closes:
                    del path[path.index(tag) if tag in path else len(path) :]
                else:
                    path = ["", tag] if address else [*path[:16], tag]
                    yield (number, "gpu", "", address) if address else (number, tag, "-", "")
