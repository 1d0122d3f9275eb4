"""Reads NVIDIA GPUs through pynvml into the fields of `devices.Gpu`. It runs only in `child.py`."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stallwatch.probes.gpu.nvidia import nvml_events, nvml_fabric
else:  # `child.py` has put this folder on the path
    import nvml_events
    import nvml_fabric

Fields = dict[str, Any]

# Most calls take the driver's lock, and many wait for the card's firmware, so what changes slowly is read less often.
SLOW_EVERY_READS, RARE_EVERY_READS = 5, 15
# After any GPU's count of NVLinks has changed, all are counted in this many readings in a row.
RECOUNT_READS = 5
# Under this share of free memory, memory is read every time: an allocator may be giving back its cache.
LOW_MEMORY_SHARE = 0.1
DRIVER_GONE = {1, 9, 18}  # not initialised, driver not loaded, library and driver differ
LOST, NEEDS_RESET, UNKNOWN_ERROR = 15, 16, 999
NO_POWER, BAD_INTERRUPTS = 8, 11
HIDDEN = {4, 17}  # no permission, blocked by a cgroup
NO_FUNCTION = 13
UNSUPPORTED = {2, 3, 6, NO_FUNCTION}  # invalid argument, not supported, not found
REASONS = {
    0x1: "idle",
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
# For each GPM metric's id: the field that it adds to, and its scale.
_PCIE_MIB, _NVLINK_MIB = ("pcie_bytes_per_s", 1 << 20), ("nvlink_bytes_per_s", 1 << 20)
GPM_METRICS = {
    1: ("utilisation", 0.01),
    2: ("sm_active", 0.01),
    5: ("tensor_active", 0.01),
    10: ("memory_active", 0.01),
}
GPM_METRICS |= {20: _PCIE_MIB, 21: _PCIE_MIB, 60: _NVLINK_MIB, 61: _NVLINK_MIB}
# The same by field id, for a card without GPM. The call for PCIe's throughput is not used, as it measures for 20 ms.
COUNTERS = {197: ("pcie_bytes_per_s", 1), 198: ("pcie_bytes_per_s", 1)}
NVLINK_COUNTERS = {138: ("nvlink_bytes_per_s", 1024), 139: ("nvlink_bytes_per_s", 1024)}
ALL_LINKS = 0xFFFFFFFF
RECOVERY_FIELD = 230
RECOVERY_ACTIONS = ("", "reset", "reboot", "drain P2P", "drain and reset", "recover IMEX domain", "bus reset", "reboot")
RECOVERIES = dict(enumerate(RECOVERY_ACTIONS))
LINK_STATE_FIELD, ACTIVE, ASLEEP = 165, 1, 2
MIN_GPM_SPAN_S = 0.1
UTILISATION_SAMPLES = 1


def _text(value: str | bytes | None) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value or ""


def _number(field: Any) -> int:
    return int(field.value.uiVal if field.valueType == 1 else field.value.ullVal)


def _failure(error: Any) -> Fields:
    """Returns the fields of a GPU whose reading ended in this error."""
    return {"recovery": "reset"} if error.value == NEEDS_RESET else {"lost": str(error), "lost_code": error.value}


class Reader:
    """Initialises NVML and reads every GPU."""

    def __init__(self) -> None:
        import pynvml

        self.api = pynvml
        self.errors: list[Any] = []
        """The errors that `call` has met on the present card, except those for unsupported features."""
        self.driver, self._started = "", False
        self.unlisted = 0
        """How many GPUs the driver counts and does not let us read."""
        self.counts_links = True
        """Whether this reading counts NVLinks. It holds for all cards, since their counts are compared."""
        self._reads = self._recount_until = 0
        self._events = nvml_events.XidEvents(pynvml)
        self._cards: dict[int, _Card] = {}
        self._missing_functions: set[str] = set()

    def call(self, name: str, *arguments: Any) -> Any:
        """Calls an NVML function. Returns None if the card, the driver or this version of pynvml does not offer it.

        Other errors give None too, and are added to `errors`. Only the loss of the GPU or of the driver is raised.
        """
        if name in self._missing_functions or not hasattr(self.api, name):
            return None
        try:
            return getattr(self.api, name)(*arguments)
        except self.api.NVMLError as error:
            if error.value in (*DRIVER_GONE, LOST):
                raise
            if error.value == NO_FUNCTION:
                self._missing_functions.add(name)
            elif error.value not in UNSUPPORTED:
                self.errors.append(error)
            return None

    def recount_links(self) -> None:
        self._recount_until = self._reads + RECOUNT_READS

    def read(self, on_progress: Callable[[str | None, bool], None]) -> list[Fields]:
        """Returns each GPU's fields. Tells `on_progress` which GPU is next, and whether it may still have to start."""
        try:
            if not self._started:
                on_progress(None, True)
                self.api.nvmlInit()
                self.driver, self._started = _text(self.call("nvmlSystemGetDriverVersion")), True
            gpus, count = [], self.api.nvmlDeviceGetCount()
        except self.api.NVMLError as error:
            if error.value not in (LOST, NO_POWER, BAD_INTERRUPTS):
                raise
            cards = [card.identity for card in self._cards.values()] or [{"address": "GPU"}]
            return [identity | _failure(error) for identity in cards]
        self.counts_links = self._reads % RARE_EVERY_READS == 0 or self._reads <= self._recount_until
        xids, self.unlisted = self._events.take(), 0
        for index in range(max(count, 1 + max(self._cards, default=-1))):
            card = self._cards.get(index)
            identity: Fields = card.identity if card else {"address": f"GPU {index}", "index": index}
            on_progress(identity["address"], card is None)
            if index < count:
                fields = self._read_card(index, after_xid=index in xids)
            else:
                fields = {"lost": "the driver no longer lists it"} if card else None
            if fields:
                watched = {"xids": xids.get(index, [])} if self._events.is_watching(index) else {}
                gpus.append(identity | fields | watched)
        self._reads += 1
        return gpus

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
            if error.value in DRIVER_GONE:
                raise
            if error.value in HIDDEN:
                self.unlisted += 1
                return None
            return _failure(error)


class _GpmSampler:
    """Measures a card's or a MIG instance's activity between two readings, with the GPM of Hopper and later."""

    def __init__(self, nvml: Reader) -> None:
        self._nvml, self._taken_at = nvml, 0.0
        self._samples = [nvml.call("nvmlGpmSampleAlloc") for _ in range(2)]

    def read(self, function: str, *arguments: Any) -> Fields:
        now, call = time.monotonic(), self._nvml.call
        if any(sample is None for sample in self._samples) or now - self._taken_at < MIN_GPM_SPAN_S:
            return {}
        self._samples.reverse()
        has_previous = bool(self._taken_at)
        self._taken_at = 0.0 if call(function, *arguments, self._samples[1]) is None else now
        if not (has_previous and self._taken_at):
            return {}
        query = self._nvml.api.c_nvmlGpmMetricsGet_t()
        query.version, query.numMetrics, query.sample1, query.sample2 = 1, len(GPM_METRICS), *self._samples
        for metric, number in zip(query.metrics, GPM_METRICS, strict=False):
            metric.metricId = number
        fields: Fields = {}
        for metric in query.metrics[: len(GPM_METRICS)] if call("nvmlGpmMetricsGet", query) else ():
            if metric.nvmlReturn == 0 and 0 <= metric.value < 1e12:
                name, scale = GPM_METRICS[metric.metricId]
                fields[name] = round(fields.get(name, 0) + scale * metric.value, 3)
        return fields


class _Card:
    """Reads one GPU, each group of its fields at its own interval."""

    def __init__(self, nvml: Reader, index: int, handle: Any) -> None:
        self._nvml, self._handle = nvml, handle
        pci, support = self._query("GetPciInfo"), nvml.call("nvmlGpmQueryDeviceSupport", self._handle)
        self.identity: Fields = {
            "address": (_text(pci.busId) if pci else "") or f"GPU {index}",
            "index": index,
            "name": _text(self._query("GetName")),
            "uuid": _text(self._query("GetUUID")),
        }
        self._has_gpm = bool(support and support.isSupportedDevice)
        self._gpm_samplers: dict[int | None, _GpmSampler] = {}
        self._cached: Fields = {}
        """The latest values of the fields that are not read every time."""
        self._in_mig_mode = False
        self._totals: dict[int, int] = {}
        self._totals_at, self._reads = 0.0, 0
        self._sampled_until_us = 0

    def _query(self, name: str, *arguments: Any, of: Any = None) -> Any:
        """Calls `nvmlDevice<name>` on this GPU, or on the MIG instance `of`."""
        return self._nvml.call(f"nvmlDevice{name}", of or self._handle, *arguments)

    def read(self, *, after_xid: bool) -> Fields:
        query, cached = self._query, self._cached
        was_in_mig_mode, slow = self._in_mig_mode, after_xid or self._reads % SLOW_EVERY_READS == 0
        if slow:
            cached |= self._health()
            self._in_mig_mode = bool((query("GetMigMode") or [0])[0])
        changed = self._reads == 0 or self._in_mig_mode != was_in_mig_mode  # MIG turns the links off
        if changed or self._reads % RARE_EVERY_READS == 0:
            cached |= self._ratings()
        if changed or self._nvml.counts_links:
            cached["nvlinks"] = self._nvlinks()
        use, power = query("GetUtilizationRates"), query("GetPowerUsage")
        # An idle card slows its link to save power. So a slow link is read every time, in case the card now works.
        if slow or (cached["generation"], cached["width"]) != (cached["max_generation"], cached["max_width"]):
            cached |= {"generation": query("GetCurrPcieLinkGeneration"), "width": query("GetCurrPcieLinkWidth")}
        used = cached.get("used_bytes")
        low_memory = (cached.get("free_bytes") or 0) <= LOW_MEMORY_SHARE * (cached.get("memory_bytes") or 0)
        if low_memory or self._reads % 2 == 0 or not (use or power):
            cached |= self._memory(self._handle)
        if slow or cached["used_bytes"] != used:
            cached["pids"] = self._pids(self._handle)
        reasons = query("GetCurrentClocksEventReasons")
        reasons = query("GetCurrentClocksThrottleReasons") if reasons is None else reasons
        fields = {
            "memory_active": use and use.memory / 100,
            "sm_mhz": query("GetClockInfo", 1),
            "reasons": None if reasons is None else [name for bit, name in REASONS.items() if reasons & bit],
            "power_w": power and power / 1000,
            "slices": self._slices() if self._in_mig_mode else None,
        }
        activity = self._activity(None, "nvmlGpmSampleGet") or self._traffic()
        if not use or "utilisation" not in activity:
            activity["utilisation"] = use and self._sampled_utilisation(use.gpu)
        else:
            activity["utilisation"], self._sampled_until_us = min(1.0, activity["utilisation"]), 0
        errors = {error.value: error for error in self._nvml.errors}
        if UNKNOWN_ERROR in errors and not (use or power or cached["memory_bytes"]):
            raise errors[UNKNOWN_ERROR]
        self._reads += 1
        return self.identity | cached | fields | activity | ({"recovery": "reset"} if NEEDS_RESET in errors else {})

    def _sampled_utilisation(self, latest_percent: int) -> float:
        """Returns the mean of the driver's samples since the last reading, or else its latest figure.

        That figure covers only a fifth of a second on an H100, so a GPU that works in bursts reads as idle or as full.
        The samples take 2 ms of CPU time to fetch, so they are only for a card whose GPM does not tell.
        """
        is_first = not self._sampled_until_us  # the samples then go back to before we watched
        _, samples = self._query("GetSamples", UTILISATION_SAMPLES, self._sampled_until_us) or (None, ())
        new = [one for one in samples if one.timeStamp > self._sampled_until_us]
        self._sampled_until_us = max((one.timeStamp for one in new), default=self._sampled_until_us)
        percents = [latest_percent] if is_first or not new else [one.sampleValue.uiVal for one in new]
        return round(float(sum(percents)) / len(percents) / 100, 3)

    def _activity(self, instance: int | None, function: str, *arguments: Any) -> Fields:
        if not self._has_gpm:
            return {}
        if instance not in self._gpm_samplers:
            self._gpm_samplers[instance] = _GpmSampler(self._nvml)
        return self._gpm_samplers[instance].read(function, self._handle, *arguments)

    def _memory(self, handle: Any) -> Fields:
        memory = self._query("GetMemoryInfo", of=handle)
        sizes = (memory.total, memory.used, memory.free) if memory else (None, None, None)
        return dict(zip(("memory_bytes", "used_bytes", "free_bytes"), sizes, strict=True))

    def _pids(self, handle: Any) -> list[int] | None:
        """Returns the PIDs that compute on a GPU or a MIG instance, or None if the driver does not tell.

        The calls name their version: on an old driver, pynvml's call without one raises an error that is not NVML's.
        """
        processes = self._query("GetComputeRunningProcesses_v3", of=handle)
        processes = self._query("GetComputeRunningProcesses_v2", of=handle) if processes is None else processes
        return None if processes is None else sorted({process.pid for process in processes})

    def _slices(self) -> list[Fields]:
        """Returns the fields of each MIG instance."""
        slices, activities = [], {}
        for index in range(self._query("GetMaxMigDeviceCount") or 0):
            if handle := self._query("GetMigDeviceHandleByIndex", index):
                instance = self._query("GetGpuInstanceId", of=handle)
                if instance is not None and instance not in activities:
                    activities[instance] = self._activity(instance, "nvmlGpmMigSampleGet", instance)
                    activities[instance].pop("utilisation", None)
                name = _text(self._query("GetName", of=handle)) or f"MIG {index}"
                pids = self._pids(handle)
                described: Fields = {"name": name} if pids is None else {"name": name, "pids": pids}
                slices.append(described | self._memory(handle) | activities.get(instance, {}))
        return slices

    def _field_values(self, wanted: list[Any]) -> dict[int, int]:
        values = self._query("GetFieldValues", wanted) or ()
        return {value.fieldId: _number(value) for value in values if value.nvmlReturn == 0}

    def _traffic(self) -> Fields:
        """Returns the PCIe and NVLink throughput since the last call, from the driver's byte counters."""
        links = [(number, ALL_LINKS) for number in NVLINK_COUNTERS if self._cached.get("nvlinks")]
        now, before, rates = time.monotonic(), self._totals, dict[str, float]()
        elapsed_s, self._totals_at = now - self._totals_at, now
        self._totals = self._field_values([*COUNTERS, *links])
        for number in self._totals.keys() & before.keys():
            (name, scale), rise = (COUNTERS | NVLINK_COUNTERS)[number], self._totals[number] - before[number]
            rates[name] = rates.get(name, 0) + (scale * rise / elapsed_s if rise >= 0 else float("nan"))
        return {name: round(rate) for name, rate in rates.items() if rate >= 0}  # a counter that wrapped is unknown

    def _ratings(self) -> Fields:
        bar, default = self._query("GetBAR1MemoryInfo"), self._query("GetPowerManagementDefaultLimit")
        return {
            "bar1_bytes": bar and bar.bar1Total,
            "max_sm_mhz": self._query("GetMaxClockInfo", 1),
            "default_limit_w": default and default / 1000,
            "max_generation": self._query("GetMaxPcieLinkGeneration"),
            "max_width": self._query("GetMaxPcieLinkWidth"),
        }

    def _nvlinks(self) -> int | None:
        """Returns how many NVLinks are up. A new count is taken twice, and again in the readings that follow."""
        count = self._count_links()
        if count != self._cached.get("nvlinks"):
            self._nvml.recount_links()
            again = self._count_links()
            count = None if count is None or again is None else max(count, again)
        return count

    def _count_links(self) -> int | None:
        """Counts the links that are active or, from Blackwell on, asleep. It is None if one gives no answer."""
        errors = len(self._nvml.errors)
        states = [self._query("GetNvLinkState", link) for link in range(self._nvml.api.NVML_NVLINK_MAX_LINKS)]
        inactive = [(LINK_STATE_FIELD, link) for link, state in enumerate(states) if state == 0]
        values = (inactive and self._query("GetFieldValues", inactive)) or ()
        failed = len(self._nvml.errors) > errors or any(value.nvmlReturn not in (0, *UNSUPPORTED) for value in values)
        if failed or all(state is None for state in states):
            return None
        # A link that slept during the first call may have woken before the second.
        asleep = sum(value.nvmlReturn == 0 and _number(value) in (ACTIVE, ASLEEP) for value in values)
        return sum(map(bool, states)) + asleep

    def _health(self) -> Fields:
        rows = self._query("GetRemappedRows")
        limit = self._query("GetEnforcedPowerLimit") or self._query("GetPowerManagementLimit")
        return {
            "limit_w": limit and limit / 1000,
            "temperature_c": self._query("GetTemperature", 0),
            "replays": self._query("GetPcieReplayCounter"),
            "uncorrected_errors": self._query("GetTotalEccErrors", 1, 0),
            "remap_pending": rows and bool(rows[2]),
            "beyond_repair": rows and ("a row could not be remapped" if rows[3] else ""),
            "fabric": nvml_fabric.read(self._query),
            "recovery": RECOVERIES.get(self._field_values([RECOVERY_FIELD]).get(RECOVERY_FIELD, -1)),
        }
