"""Judges the four jobs' figures, and lays them out as one table."""

from typing import NamedTuple

from gpu.truth import Figures

STEP_ERROR, IDLE_ERROR = 0.03, 0.05
HEAD = (
    ("", "step, ms", "", "", "GPU idle, %", "", "", "", "", ""),
    ("job", "ours", "events", "profiler", "ours", "probes", "events", "profiler", "verdicts", "result"),
)
LEGEND = (
    "A dash is unknown. Ours must be within 3% and 5 points of the events'; the profiler slows the host, so it is not\n"
    "judged. `probes` is our idle share without NVML, which only root gets, and only for a job that has slack.\n"
)


class Row(NamedTuple):
    name: str
    case: str | None
    """The verdict that the job should get."""
    ours: Figures = Figures()
    probed_idle: float | None = None
    events: Figures = Figures()
    profiler: Figures = Figures()
    verdicts: dict[str, float | None] | None = None
    unchecked: str | None = None
    """Why that case could not be checked."""
    error: str | None = None


def faults(row, *, is_root):
    """Without root, a figure may be unknown and a case unchecked, but nothing may be wrong."""
    if row.error:
        return [row.error]
    if row.events.step_s is None:
        return ["the job measured no step"]
    found = []
    if row.ours.step_s is None:
        found += ["we saw no step"] * is_root
    elif abs(row.ours.step_s / row.events.step_s - 1) > STEP_ERROR:
        found.append("our step time is off")
    for name, idle in (("our idle share", row.ours.idle), ("the probes' idle share", row.probed_idle)):
        if None not in (idle, row.events.idle) and abs(idle - row.events.idle) > IDLE_ERROR:
            found.append(f"{name} is off")
    if row.case is None:
        found += [f"false alarm: {case}" for case in row.verdicts]
    elif row.case not in row.verdicts and (is_root or not row.unchecked):
        found.append(f"missed {row.case}" + (f": {row.unchecked}" if row.unchecked else ""))
    return found


def cell(value, scale):
    return "-" if value is None else f"{scale * value:.1f}"


def _cells(row, is_root):
    verdicts = [case if share is None else f"{case} {share:.0%}" for case, share in (row.verdicts or {}).items()]
    return (
        row.name,
        *(cell(one.step_s, 1000) for one in (row.ours, row.events, row.profiler)),
        *(cell(idle, 100) for idle in (row.ours.idle, row.probed_idle, row.events.idle, row.profiler.idle)),
        ", ".join(verdicts) or ("-" if row.error else "unchecked" if row.unchecked else "none"),
        "FAILED" if faults(row, is_root=is_root) else "ok",
    )


def columns(lines):
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)


def render(rows, *, is_root):
    text = columns([*HEAD, *(_cells(row, is_root) for row in rows)])
    remarks = [f"{row.name}: {fault}\n" for row in rows for fault in faults(row, is_root=is_root)]
    remarks += [f"{row.name}: unchecked: {row.unchecked}\n" for row in rows if row.unchecked and not is_root]
    return f"{text}\n{LEGEND}{''.join(remarks)}"
