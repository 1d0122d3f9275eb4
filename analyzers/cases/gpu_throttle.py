"""Detects a GPU whose clocks are held down by heat, by its power supply, or by a low power limit."""

from statistics import median

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact, lacks
from stallwatch.analyzers.findings.gpu_outliers import is_held_by_heat, siblings_of, usual
from stallwatch.analyzers.queries.gpus import is_loaded, past_readings, recent_readings, require_gpus, selector, title
from stallwatch.analyzers.window import Window
from stallwatch.config import Positive, Share
from stallwatch.samples.devices import Gpu, Gpus, Reason
from stallwatch.schema.verdicts import Evidence

_COOLING = "Have its cooling looked at: fans or coolant flow, the heat sink's seating, the inlet temperature."
_POWER = "Have the power supplies and cables looked at; `sudo ipmitool sel elist` shows a failed one."
# The most specific come first: the plain hardware slowdown is also set with either of the first two.
CAUSES: dict[Reason, tuple[str, str]] = {
    "power brake": ("the system's power brake", _POWER),
    "hardware thermal slowdown": ("heat", _COOLING),
    "hardware slowdown": ("a hardware slowdown", f"It comes from heat or from the power supply. {_POWER}"),
    "thermal slowdown": ("heat", _COOLING),
}
_REGULATED = (
    "The driver keeps it at its highest operating temperature, which is normal for a while. If it lasts, have its"
    " cooling looked at: fans or coolant flow, the heat sink's seating, the inlet temperature."
)


class ThrottleLimits(Limits, frozen=True):
    """Sets which power limit is too low, and when a thermal slowdown warrants a drain."""

    # The least share of the default power limit. Sites take 10 or 20% off on purpose, which costs little.
    min_limit_share: Share = 0.75
    # The software's thermal slowdown warrants a drain after this long, with the clock under this share of its highest.
    drain_thermal_s: Positive = 180.0
    drain_clock_share: Share = 0.7


def judge(window: Window, limits: ThrottleLimits) -> Outcome:
    gpus = require_gpus(window)
    checked = (
        _slowdown_finding(window, gpu, limits)
        or _power_limit_finding(gpu, limits)
        or (_outlier_finding(gpu, gpus, limits) if window.snapshots and gpu.reasons is None else None)
        for gpu in gpus
    )
    if findings := list(filter(None, checked)):
        return findings
    if any(gpu.reasons is None for gpu in gpus):
        return CannotTell("the reasons for the clocks are unknown")
    return [] if window.recent(Gpus) else lacks(window, Gpus)


def _causes(gpu: Gpu) -> list[Reason]:
    """Returns the reasons that slow a GPU. For an idle one the last two are ignored: they come as it changes state."""
    reasons = gpu.reasons or ()
    return [one for one in list(CAUSES)[: 2 if "idle" in reasons else None] if one in reasons]


def _readings(gpu: Gpu) -> list[Evidence]:
    figures = (
        ("SM clock", "sm_mhz", "MHz"),
        ("its highest", "max_sm_mhz", "MHz"),
        ("temperature", "temperature_c", "°C"),
        ("power", "power_w", "W"),
    )
    return [fact(name, value, unit, gpu.cite(field)) for name, field, unit in figures if (value := getattr(gpu, field))]


def _is_overheated(window: Window, gpu: Gpu, limits: ThrottleLimits) -> bool:
    """Tells whether the software's thermal slowdown has lasted, with the clock well down over the last minute."""
    if (gpu.thermal_slowdown_s or 0.0) < limits.drain_thermal_s or not gpu.max_sm_mhz:
        return False
    clocks_mhz = [reading.sm_mhz for reading in past_readings(window, gpu.address) if reading.sm_mhz]
    return bool(clocks_mhz) and median(clocks_mhz) < limits.drain_clock_share * gpu.max_sm_mhz


def _slowdown_finding(window: Window, gpu: Gpu, limits: ThrottleLimits) -> Finding | None:
    readings = recent_readings(window, gpu.address)
    if not (readings and all(map(_causes, readings))):
        return None
    reason = _causes(readings[-1])[0]
    cause, remedy = CAUSES[reason]
    by_hardware = all(_causes(reading)[0] != "thermal slowdown" for reading in readings)
    drains = by_hardware or _is_overheated(window, gpu, limits)
    lasted = [fact("thermal slowdown for", gpu.thermal_slowdown_s, "s", gpu.source)] if gpu.thermal_slowdown_s else []
    clock = f" at {gpu.sm_mhz} of {gpu.max_sm_mhz} MHz" if gpu.sm_mhz and gpu.max_sm_mhz else ""
    return Finding(
        subject=gpu.address,
        owner="node",
        culprit=reason,
        what=f"{title(gpu)} is held{clock or ' down'} by {cause}",
        inconclusive=not drains,
        evidence=(fact(reason, "active", "", gpu.cite(reason)), *lasted, *_readings(gpu)),
        remedy=_REGULATED if reason == "thermal slowdown" and not drains else remedy,
        verify=f"`nvidia-smi -q -d PERFORMANCE -i {selector(gpu.address)}` shows no slowdown under load.",
    )


def _power_limit_finding(gpu: Gpu, limits: ThrottleLimits) -> Finding | None:
    limit, default = gpu.limit_w, gpu.default_limit_w
    if not (limit and default) or limit >= limits.min_limit_share * default:
        return None
    of_nvidia = f"`sudo nvidia-smi -i {selector(gpu.address)} -pl {default:.0f}`"
    command = {"nvidia": of_nvidia, "amd": "amd-smi", "gaudi": "hl-smi"}[gpu.make]
    return Finding(
        subject=gpu.address,
        owner="node",
        culprit="power limit",
        advice=not (is_loaded(gpu) or "power cap" in (gpu.reasons or ())),
        inconclusive=True,  # a whole fleet may be set so
        what=f"{title(gpu)} is limited to {limit:.0f} of its default {default:.0f} W",
        evidence=(
            fact("power limit", limit, "W", gpu.cite("limit_w")),
            fact("default", default, "W", gpu.cite("default_limit_w")),
            *_readings(gpu),
        ),
        remedy=f"If the rack can supply and cool it, lift the limit with {command}. Find what set it, or it will"
        " return.",
        verify="The SM clock rises under load.",
    )


def _outlier_finding(gpu: Gpu, gpus: list[Gpu], limits: ThrottleLimits) -> Finding | None:
    """Judges a GPU by its siblings, where a table gives neither the reasons for its clocks nor its default limit."""
    siblings = siblings_of(gpu, gpus)
    usual_w, usual_c = usual(siblings, "limit_w"), usual(list(filter(is_loaded, siblings)), "temperature_c")
    if is_held_by_heat(gpu, gpus):
        what = f"is at {gpu.temperature_c:.0f} °C and its siblings at {usual_c:.0f} °C, so heat probably holds it down"
        culprit, remedy, evidence = "heat", _COOLING, _readings(gpu)
    elif gpu.limit_w and usual_w and not gpu.default_limit_w and gpu.limit_w < limits.min_limit_share * usual_w:
        what = f"is limited to {gpu.limit_w:.0f} W, and its siblings to {usual_w:.0f} W"
        culprit, remedy = "power limit", "If the rack can supply and cool it, lift the limit. Find what set it."
        evidence = [fact("power limit", gpu.limit_w, "W", gpu.cite("limit_w")), *_readings(gpu)]
    else:
        return None
    return Finding(
        subject=gpu.address,
        owner="node",
        culprit=culprit,
        advice=not is_loaded(gpu),
        inconclusive=True,
        what=f"{title(gpu)} {what}",
        evidence=tuple(evidence),
        remedy=remedy,
        verify="Under load, its power and its clock are like its siblings'.",
    )


CASE = Case(
    "gpu-throttle",
    ThrottleLimits,
    judge,
    Page(
        title="A GPU is throttled",
        raised="A GPU stays in a thermal, hardware or power-brake slowdown, or works under a power limit that is less"
        " than 75% of its default. Slowdowns are also read from the output of `dcgmi` and `amd-smi`."
        "\nA slowdown by the hardware warrants a drain. The driver's own thermal slowdown is normal regulation. It"
        " warrants a drain only after three minutes, with the clock under 70% of its maximum, and a single `nvidia-smi"
        " -q` cannot show that. A low power limit never warrants a drain."
        "\nThe table of nvidia-smi does not say why clocks are low. There, the case is raised for a busy GPU that is"
        " much hotter and slower than the node's other GPUs, or has a much lower power limit.",
        quiet="A GPU at full load reaches its default power limit, or a slowdown lasts only a moment. On an idle GPU,"
        " a low power limit is a note.",
        cost="It is a risk, because what a job loses to a lower clock depends on its kernels.",
        fix="Check the cooling, the power supply and the power limit.",
        proof="real file",
        proof_detail="Real `nvidia-smi -q` output of eight H100 GPUs under a power brake. That of RTX 4090 GPUs at"
        " their normal power cap raises nothing, nor does a live H100 at its own. Heat and low power limits are"
        " simulated.",
    ),
    of_node=True,
    tenant_safe=True,
    idles_gpus=True,
    lowers=("sm",),
    cause=lambda one: f"the throttling of GPU {one.subject}",
)
