"""Reads NVIDIA's cards into the fields of `devices.Gpu`. It runs only in `child.py`."""

import ctypes
import time
from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]

# Most calls take the driver's lock, and many wait for the card's firmware.
SLOW_EVERY_READS, RARE_EVERY_READS = 5, 15
# Under this share of free memory, each reading counts: an allocator may be giving back its cache.
TIGHT_SHARE = 0.1
GONE = {1, 9, 18}  # not initialised, driver not loaded, library and driver differ
LOST, NEEDS_RESET, UNKNOWN_ERROR = 15, 16, 999
NO_FUNCTION = 13
NOT_THERE = {2, 3, 6, NO_FUNCTION}  # invalid argument, not supported, not found
REASONS = {
    0x1: "idle",
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
# With what each is multiplied.
METRICS = {
    2: ("sm_active", 0.01),
    5: ("tensor_active", 0.01),
    10: ("memory_active", 0.01),
    20: ("pcie_bytes_per_s", 1 << 20),
    21: ("pcie_bytes_per_s", 1 << 20),
    60: ("nvlink_bytes_per_s", 1 << 20),
    61: ("nvlink_bytes_per_s", 1 << 20),
}
# For a card without those. The call for PCIe's throughput is not used, as it measures for 20 ms.
COUNTERS = {197: ("pcie_bytes_per_s", 1), 198: ("pcie_bytes_per_s", 1)}
NVLINK_COUNTERS = {138: ("nvlink_bytes_per_s", 1024), 139: ("nvlink_bytes_per_s", 1024)}
ALL_LINKS = 0xFFFFFFFF
RECOVERY_FIELD = 230
RECOVERIES = {
    1: "reset",
    2: "reboot",
    3: "drain P2P",
    4: "drain and reset",
    5: "recover IMEX domain",
    6: "bus reset",
    7: "reboot",
}
LINK_STATE_FIELD, ASLEEP = 165, 2
FABRIC_STATES = {1: "not started", 2: "in progress"}
MIN_GPM_SPAN_S = 0.1


def _text(value: str | bytes | None) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value or ""


def _number(field: Any) -> int:
    return int(field.value.uiVal if field.valueType == 1 else field.value.ullVal)


class Nvml:
    def __init__(self) -> None:
        import pynvml

        self.api = pynvml
        self.errors: list[Any] = []
        """That `ask` has met on the card at hand, other than for what is not there."""
        self.driver, self._started = "", False
        self.unlisted = 0
        """How many GPUs the driver counts and does not let us read."""
        self._cards: dict[int, _Card] = {}
        self._lacking: set[str] = set()

    def ask(self, name: str, *arguments: Any) -> Any:
        """None for what the card, the driver or this version of pynvml does not offer."""
        if name in self._lacking or not hasattr(self.api, name):
            return None
        try:
            return getattr(self.api, name)(*arguments)
        except self.api.NVMLError as error:
            if error.value in (*GONE, LOST):
                raise
            self._lacking |= {name} if error.value == NO_FUNCTION else set()
            self.errors += [] if error.value in NOT_THERE else [error]
            return None

    def read(self, turn_to: Callable[[str], None]) -> list[Fields]:
        try:
            if not self._started:
                self.api.nvmlInit()
                self.driver, self._started = _text(self.ask("nvmlSystemGetDriverVersion")), True
            found, count = [], self.api.nvmlDeviceGetCount()
        except self.api.NVMLError as error:
            if error.value != LOST:
                raise
            return [one.fixed | {"lost": str(error)} for one in self._cards.values()] or [
                {"address": "GPU", "lost": str(error)}
            ]
        for index in range(max(count, 1 + max(self._cards, default=-1))):
            card, self.errors = self._cards.get(index), []
            known: Fields = card.fixed if card else {"address": f"GPU {index}", "index": index}
            turn_to(known["address"])
            if index >= count:
                found += [known | {"lost": "the driver no longer lists it"}] if card else []
                continue
            try:
                card = self._cards[index] = card or _Card(self, index)
                found.append(card.read())
            except self.api.NVMLError as error:
                if error.value in GONE:
                    raise
                if error.value in (LOST, UNKNOWN_ERROR):
                    found.append(known | {"lost": str(error)})
                elif error.value == NEEDS_RESET:  # with any other, it is hidden from us
                    found.append(known | {"recovery": "reset"})
        self.unlisted = max(0, count - len(found))
        return found


class _Activity:
    """The activity of a card or of a MIG instance between two readings, from Hopper on."""

    def __init__(self, nvml: Nvml) -> None:
        self._nvml, self._taken_at = nvml, 0.0
        self._samples = [nvml.ask("nvmlGpmSampleAlloc") for _ in range(2)]

    def read(self, call: str, *arguments: Any) -> Fields:
        now, ask = time.monotonic(), self._nvml.ask
        if any(sample is None for sample in self._samples) or now - self._taken_at < MIN_GPM_SPAN_S:
            return {}
        self._samples.reverse()
        had_one = bool(self._taken_at)
        self._taken_at = 0.0 if ask(call, *arguments, self._samples[1]) is None else now
        if not (had_one and self._taken_at):
            return {}
        query = self._nvml.api.c_nvmlGpmMetricsGet_t()
        query.version, query.numMetrics, query.sample1, query.sample2 = 1, len(METRICS), *self._samples
        for metric, number in zip(query.metrics, METRICS, strict=False):
            metric.metricId = number
        fields: Fields = {}
        for metric in query.metrics[: len(METRICS)] if ask("nvmlGpmMetricsGet", query) else ():
            if metric.nvmlReturn == 0 and 0 <= metric.value < 1e12:
                name, scale = METRICS[metric.metricId]
                fields[name] = round(fields.get(name, 0) + scale * metric.value, 3)
        return fields


class _Card:
    def __init__(self, nvml: Nvml, index: int) -> None:
        self._nvml, self._handle = nvml, nvml.api.nvmlDeviceGetHandleByIndex(index)
        pci, support = self._ask("GetPciInfo"), nvml.ask("nvmlGpmQueryDeviceSupport", self._handle)
        self.fixed: Fields = {
            "address": (_text(pci.busId) if pci else "") or f"GPU {index}",
            "index": index,
            "name": _text(self._ask("GetName")),
            "uuid": _text(self._ask("GetUUID")),
        }
        self._has_gpm = bool(support and support.isSupportedDevice)
        self._activities: dict[int | None, _Activity] = {}
        self._known: Fields = {}
        """What is not read every time."""
        self._in_mig_mode = False
        self._totals: dict[int, tuple[float, int]] = {}
        self._reads = 0

    def _ask(self, name: str, *arguments: Any, of: Any = None) -> Any:
        return self._nvml.ask(f"nvmlDevice{name}", of or self._handle, *arguments)

    def read(self) -> Fields:
        ask, known = self._ask, self._known
        was_in_mig_mode, slow = self._in_mig_mode, self._reads % SLOW_EVERY_READS == 0
        if slow:
            known |= self._health()
            self._in_mig_mode = bool((ask("GetMigMode") or [0])[0])
        # All cards in the same reading, since their links are compared. MIG turns them off.
        if self._reads % RARE_EVERY_READS == 0 or self._in_mig_mode != was_in_mig_mode:
            known |= self._ratings() | {"nvlinks": self._nvlinks()}
        use, power = ask("GetUtilizationRates"), ask("GetPowerUsage")
        # A link that saved power a moment ago must not be taken for that of a card at work.
        if slow or (known["generation"], known["width"]) != (known["max_generation"], known["max_width"]):
            known |= {"generation": ask("GetCurrPcieLinkGeneration"), "width": ask("GetCurrPcieLinkWidth")}
        used = known.get("used_bytes")
        tight = (known.get("free_bytes") or 0) <= TIGHT_SHARE * (known.get("memory_bytes") or 0)
        if tight or self._reads % 2 == 0 or not (use or power):
            known |= self._memory(self._handle)
        if slow or known["used_bytes"] != used:
            known["pids"] = self._pids(self._handle)
        reasons = ask("GetCurrentClocksEventReasons")
        reasons = ask("GetCurrentClocksThrottleReasons") if reasons is None else reasons
        fields = {
            "utilisation": use and use.gpu / 100,
            "memory_active": use and use.memory / 100,
            "sm_mhz": ask("GetClockInfo", 1),
            "reasons": None if reasons is None else [name for bit, name in REASONS.items() if reasons & bit],
            "power_w": power and power / 1000,
            "slices": self._slices() if self._in_mig_mode else None,
        }
        activity = self._activity(None, "nvmlGpmSampleGet") or self._traffic()
        errors = {error.value: error for error in self._nvml.errors}
        if UNKNOWN_ERROR in errors and not (use or power or known["memory_bytes"]):
            raise errors[UNKNOWN_ERROR]
        self._reads += 1
        return self.fixed | known | fields | activity | ({"recovery": "reset"} if NEEDS_RESET in errors else {})

    def _activity(self, instance: int | None, call: str, *arguments: Any) -> Fields:
        if not self._has_gpm:
            return {}
        if instance not in self._activities:
            self._activities[instance] = _Activity(self._nvml)
        return self._activities[instance].read(call, self._handle, *arguments)

    def _memory(self, handle: Any) -> Fields:
        memory = self._ask("GetMemoryInfo", of=handle)
        sizes = (memory.total, memory.used, memory.free) if memory else (None, None, None)
        return dict(zip(("memory_bytes", "used_bytes", "free_bytes"), sizes, strict=True))

    def _pids(self, handle: Any) -> list[int] | None:
        """By version: on an old driver, pynvml's call without one raises an error that is none of NVML's."""
        processes = self._ask("GetComputeRunningProcesses_v3", of=handle)
        processes = self._ask("GetComputeRunningProcesses_v2", of=handle) if processes is None else processes
        return None if processes is None else sorted({process.pid for process in processes})

    def _slices(self) -> list[Fields]:
        slices, activities = [], {}
        for index in range(self._ask("GetMaxMigDeviceCount") or 0):
            if handle := self._ask("GetMigDeviceHandleByIndex", index):
                instance = self._ask("GetGpuInstanceId", of=handle)
                if instance is not None and instance not in activities:
                    activities[instance] = self._activity(instance, "nvmlGpmMigSampleGet", instance)
                name = _text(self._ask("GetName", of=handle)) or f"MIG {index}"
                pids = self._pids(handle)
                described: Fields = {"name": name} if pids is None else {"name": name, "pids": pids}
                slices.append(described | self._memory(handle) | activities.get(instance, {}))
        return slices

    def _field_values(self, wanted: list[Any]) -> dict[int, int]:
        values = self._ask("GetFieldValues", wanted) or ()
        return {value.fieldId: _number(value) for value in values if value.nvmlReturn == 0}

    def _traffic(self) -> Fields:
        links = [(number, ALL_LINKS) for number in NVLINK_COUNTERS if self._known.get("nvlinks")]
        now, before, rates = time.monotonic(), self._totals, dict[str, float]()
        self._totals = {number: (now, total) for number, total in self._field_values([*COUNTERS, *links]).items()}
        for number in self._totals.keys() & before.keys():
            (name, scale), rise = (COUNTERS | NVLINK_COUNTERS)[number], self._totals[number][1] - before[number][1]
            rates[name] = rates.get(name, 0) + (scale * rise / (now - before[number][0]) if rise >= 0 else float("nan"))
        return {name: round(rate) for name, rate in rates.items() if rate >= 0}  # a counter that wrapped is unknown

    def _ratings(self) -> Fields:
        bar, default = self._ask("GetBAR1MemoryInfo"), self._ask("GetPowerManagementDefaultLimit")
        return {
            "bar1_bytes": bar and bar.bar1Total,
            "max_sm_mhz": self._ask("GetMaxClockInfo", 1),
            "default_limit_w": default and default / 1000,
            "max_generation": self._ask("GetMaxPcieLinkGeneration"),
            "max_width": self._ask("GetMaxPcieLinkWidth"),
        }

    def _nvlinks(self) -> int | None:
        """Those that are up. From Blackwell on, one may sleep to save power."""
        errors = len(self._nvml.errors)
        states = [self._ask("GetNvLinkState", link) for link in range(self._nvml.api.NVML_NVLINK_MAX_LINKS)]
        # A link that gave no answer is not down.
        if len(self._nvml.errors) > errors or all(state is None for state in states):
            return None
        inactive = [(LINK_STATE_FIELD, link) for link, state in enumerate(states) if state == 0]
        values = (inactive and self._ask("GetFieldValues", inactive)) or ()
        return sum(map(bool, states)) + sum(value.nvmlReturn == 0 and _number(value) == ASLEEP for value in values)

    def _fabric(self) -> str | None:
        info = self._nvml.api.c_nvmlGpuFabricInfo_t()
        if self._ask("GetGpuFabricInfo", ctypes.byref(info)) is None:
            return None
        if not (state := info.state & 0xFF):  # pynvml takes the byte's padding for a part of it
            return None
        return FABRIC_STATES.get(state) or (f"error {info.status}" if info.status else "ready")

    def _health(self) -> Fields:
        rows = self._ask("GetRemappedRows")
        limit = self._ask("GetEnforcedPowerLimit") or self._ask("GetPowerManagementLimit")
        return {
            "limit_w": limit and limit / 1000,
            "temperature_c": self._ask("GetTemperature", 0),
            "replays": self._ask("GetPcieReplayCounter"),
            "uncorrected_errors": self._ask("GetTotalEccErrors", 1, 0),
            "remap_pending": rows and bool(rows[2]),
            "beyond_repair": rows and ("a row could not be remapped" if rows[3] else ""),
            "fabric": self._fabric(),
            "recovery": RECOVERIES.get(self._field_values([RECOVERY_FIELD]).get(RECOVERY_FIELD, 0)),
        }
