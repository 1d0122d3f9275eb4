"""Reads NVIDIA's cards into the fields of `devices.Gpu`. It runs only in `child.py`."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stallwatch.probes.gpu import nvml_events, nvml_fabric
else:  # `child.py` has put this folder on the path
    import nvml_events
    import nvml_fabric

Fields = dict[str, Any]

# Most calls take the driver's lock, and many wait for the card's firmware.
SLOW_EVERY_READS, RARE_EVERY_READS = 5, 15
# After any GPU's count of NVLinks has changed, all are counted in so many readings in a row.
RECOUNT_READS = 5
# Under this share of free memory, each reading counts: an allocator may be giving back its cache.
TIGHT_SHARE = 0.1
GONE = {1, 9, 18}  # not initialised, driver not loaded, library and driver differ
LOST, NEEDS_RESET, UNKNOWN_ERROR = 15, 16, 999
NO_POWER, BAD_INTERRUPTS = 8, 11
HIDDEN = {4, 17}  # no permission, blocked by a cgroup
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
    0: "",
    1: "reset",
    2: "reboot",
    3: "drain P2P",
    4: "drain and reset",
    5: "recover IMEX domain",
    6: "bus reset",
    7: "reboot",
}
LINK_STATE_FIELD, ACTIVE, ASLEEP = 165, 1, 2
MIN_GPM_SPAN_S = 0.1


def _text(value: str | bytes | None) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value or ""


def _number(field: Any) -> int:
    return int(field.value.uiVal if field.valueType == 1 else field.value.ullVal)


def _failure(error: Any) -> Fields:
    """Returns the fields of a GPU whose reading ended in this error."""
    return {"recovery": "reset"} if error.value == NEEDS_RESET else {"lost": str(error), "lost_code": error.value}


class Nvml:
    def __init__(self) -> None:
        import pynvml

        self.api = pynvml
        self.errors: list[Any] = []
        """That `ask` has met on the card at hand, other than for what is not there."""
        self.driver, self._started = "", False
        self.unlisted = 0
        """How many GPUs the driver counts and does not let us read."""
        self.counts_links = True
        """Whether this reading counts NVLinks. It holds for all cards, since their counts are compared."""
        self._reads = self._recount_until = 0
        self._events = nvml_events.XidEvents(pynvml)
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

    def recount_links(self) -> None:
        self._recount_until = self._reads + RECOUNT_READS

    def read(self, turn_to: Callable[[str | None, bool], None]) -> list[Fields]:
        """Returns each GPU's fields. `turn_to` is told which GPU is next, and whether it may still have to start."""
        try:
            if not self._started:
                turn_to(None, True)
                self.api.nvmlInit()
                self.driver, self._started = _text(self.ask("nvmlSystemGetDriverVersion")), True
            found, count = [], self.api.nvmlDeviceGetCount()
        except self.api.NVMLError as error:
            if error.value not in (LOST, NO_POWER, BAD_INTERRUPTS):
                raise
            cards = [card.fixed for card in self._cards.values()] or [{"address": "GPU"}]
            return [known | _failure(error) for known in cards]
        self.counts_links = self._reads % RARE_EVERY_READS == 0 or self._reads <= self._recount_until
        xids, self.unlisted = self._events.take(), 0
        for index in range(max(count, 1 + max(self._cards, default=-1))):
            card = self._cards.get(index)
            known: Fields = card.fixed if card else {"address": f"GPU {index}", "index": index}
            turn_to(known["address"], card is None)
            if index < count:
                fields = self._read_card(index, after_xid=index in xids)
            else:
                fields = {"lost": "the driver no longer lists it"} if card else None
            if fields:
                watched = {"xids": xids.get(index, [])} if self._events.is_watching(index) else {}
                found.append(known | fields | watched)
        self._reads += 1
        return found

    def _read_card(self, index: int, *, after_xid: bool) -> Fields | None:
        """Returns a GPU's fields, or None for one that is hidden from us."""
        self.errors = []
        try:
            if index not in self._cards:
                handle = self.api.nvmlDeviceGetHandleByIndex(index)
                self._cards[index] = _Card(self, index, handle)
                self._events.watch(index, handle)
            return self._cards[index].read(after_xid=after_xid)
        except self.api.NVMLError as error:
            if error.value in GONE:
                raise
            if error.value in HIDDEN:
                self.unlisted += 1
                return None
            return _failure(error)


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
    def __init__(self, nvml: Nvml, index: int, handle: Any) -> None:
        self._nvml, self._handle = nvml, handle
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

    def read(self, *, after_xid: bool) -> Fields:
        ask, known = self._ask, self._known
        was_in_mig_mode, slow = self._in_mig_mode, after_xid or self._reads % SLOW_EVERY_READS == 0
        if slow:
            known |= self._health()
            self._in_mig_mode = bool((ask("GetMigMode") or [0])[0])
        changed = self._reads == 0 or self._in_mig_mode != was_in_mig_mode  # MIG turns the links off
        if changed or self._reads % RARE_EVERY_READS == 0:
            known |= self._ratings()
        if changed or self._nvml.counts_links:
            known["nvlinks"] = self._nvlinks()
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
        """Returns how many NVLinks are up. A new count is taken twice, and again in the readings that follow."""
        count = self._count_links()
        if count != self._known.get("nvlinks"):
            self._nvml.recount_links()
            again = self._count_links()
            count = None if count is None or again is None else max(count, again)
        return count

    def _count_links(self) -> int | None:
        """Counts the links that are active or, from Blackwell on, asleep. It is None if one gives no answer."""
        errors = len(self._nvml.errors)
        states = [self._ask("GetNvLinkState", link) for link in range(self._nvml.api.NVML_NVLINK_MAX_LINKS)]
        inactive = [(LINK_STATE_FIELD, link) for link, state in enumerate(states) if state == 0]
        values = (inactive and self._ask("GetFieldValues", inactive)) or ()
        failed = len(self._nvml.errors) > errors or any(value.nvmlReturn not in (0, *NOT_THERE) for value in values)
        if failed or all(state is None for state in states):
            return None
        # A link that slept during the first call may have woken before the second.
        dozing = sum(value.nvmlReturn == 0 and _number(value) in (ACTIVE, ASLEEP) for value in values)
        return sum(map(bool, states)) + dozing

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
            "fabric": nvml_fabric.read(self._ask),
            "recovery": RECOVERIES.get(self._field_values([RECOVERY_FIELD]).get(RECOVERY_FIELD, -1)),
        }
