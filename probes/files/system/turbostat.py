"""Reads the output of `turbostat`, and gives `CpuLoad`, `Clocks` and `IdleStates` samples."""

import re
from collections import defaultdict
from statistics import mean

from stallwatch.probes.files.reader import CommandOutputReader, Hint, Reading, known
from stallwatch.samples import AnySample, ClockLimits, Clocks, CpuLoad, IdleState, IdleStates
from stallwatch.util.cpulist import format_cpulist

MAX_CPUS = 8192
_FIGURE = re.compile(r"\d{1,7}(\.\d+)?")
_PEAK = re.compile(r"= (\d{3,5})(?:\.\d+)? MHz max turbo")
_STATE = re.compile(r"(POLL|C\d+\w*)%")
# turbostat gives no latencies, and a state's name tells only whether it is shallow or deep.
SHALLOW_US, DEEP_US = 1, 100


class Turbostat(CommandOutputReader):
    """Averages each CPU's rows over all intervals. The rows of a core's second thread lack the cells at the end."""

    kind = "turbostat"
    command = "`sudo turbostat sleep 10`, while the job runs"
    source_of = Clocks
    hint = Hint("table of clocks", r"turbostat", "it has to be taken while the job runs")
    marks = ("Bzy_MHz",)
    start = re.compile(
        r"turbostat version |\b\d+ \* [\d.]+ = [\d.]+ MHz max turbo"
        r"|(?<![\w%])(?:[A-Z%u][\w%]{0,30}[ \t]+){0,20}Bzy_MHz"
    )

    def parse(self) -> Reading | None:
        columns: list[str] = []
        rows: defaultdict[int | None, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        peak, source, turbo_off, cut_line = None, self.name, None, self.cut_line
        for number, line in self.lines():
            cells = line.split()
            if "Bzy_MHz" in cells:
                source, columns = source if columns else self.cite(number), [c.replace("%Busy", "Busy%") for c in cells]
            elif match := _PEAK.search(line):
                peak = max(peak or 0, int(match[1]))
            elif "No-TURBO" in line and "MSR_IA32_MISC_ENABLE" in line:
                turbo_off = self.cite(number)
            elif columns and len(cells) <= len(columns) and len(rows) < MAX_CPUS:
                row = dict(zip(columns, cells[:-1] if number == cut_line else cells, strict=False))
                cpu = row.get("CPU", "-")
                if _is_whole(row):
                    for name, cell in row.items():
                        if _FIGURE.fullmatch(cell):
                            rows[int(cpu[:6]) if cpu.isdecimal() else None][name].append(float(cell))
        means = {cpu: {name: mean(values) for name, values in row.items()} for cpu, row in rows.items()}
        if not means:
            return None
        summary = {name: values[0] for name, values in (rows.get(None) or {}).items()}
        facts = known(
            cpus=len(means.keys() - {None}) or None,
            busy_pct=summary.get("Busy%"),
            busy_mhz=summary.get("Bzy_MHz"),
            tsc_mhz=summary.get("TSC_MHz"),
        )
        by_cpu = {cpu: row for cpu, row in means.items() if cpu is not None} or {0: means[None]}
        return Reading(facts, _samples(by_cpu, source, peak, turbo_off))


def _is_whole(row: dict[str, str]) -> bool:
    """Returns whether the cells stand under their columns, as those of a torn or wrapped row do not."""
    busy, mhz = row.get("Busy%", ""), row.get("Bzy_MHz", "")
    return bool(_FIGURE.fullmatch(busy) and _FIGURE.fullmatch(mhz)) and "." in busy and float(busy) < 110


def _samples(
    rows: dict[int, dict[str, float]], source: str, peak: int | None, turbo_off: str | None
) -> list[AnySample]:
    cpus = tuple(sorted(rows))
    base = round(rows[cpus[0]].get("TSC_MHz", 0)) or None  # the counter runs at the base clock
    states = tuple(
        IdleState(
            name=match[1],
            latency_us=SHALLOW_US if re.fullmatch(r"POLL|C1E?(_ACPI)?", match[1]) else DEEP_US,
            idle_s=sum(row.get(match[0], 0.0) for row in rows.values()) / 100,
        )
        for match in filter(None, map(_STATE.fullmatch, rows[cpus[0]]))
    )
    busy = tuple(min(1.0, rows[cpu]["Busy%"] / 100) for cpu in cpus)
    return [
        CpuLoad(source=source, cpus=cpus, busy=busy, steal=(0.0,) * len(cpus)),
        Clocks(
            source=source,
            cpus=cpus,
            mhz=tuple(round(rows[cpu]["Bzy_MHz"]) for cpu in cpus),
            limits=(ClockLimits(cpus=format_cpulist(cpus), base_mhz=base, max_mhz=peak),),
            turbo_off_by=turbo_off,
            hot_cpus=format_cpulist(cpu for cpu in cpus if rows[cpu].get("CoreThr")),
        ),
        *([IdleStates(source=source, cpu_count=len(cpus), states=states)] if states else []),
    ]
