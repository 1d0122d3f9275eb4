"""Detects busy cores that run well under the clock that they should hold."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress
from operator import le
from statistics import median

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact
from stallwatch.analyzers.loss import ThreadInterval
from stallwatch.analyzers.queries.jobs import current_jobs, stalled_jobs
from stallwatch.analyzers.queries.spinning import unless_spinning
from stallwatch.analyzers.window import Window
from stallwatch.config import Positive, Share
from stallwatch.samples import ClockLimits, Clocks, CpuLoad, IdleStates
from stallwatch.schema.verdicts import Evidence
from stallwatch.util.cpulist import format_cpulist, name_cpus, parse_cpulist

CPU = "/sys/devices/system/cpu"
# C1 and C1E wake within this time, and free no power for the busy cores.
SHALLOW_LATENCY_US = 10
# The kernel gives the base clock and the one-core peak, but not the all-core clock that lies between them.
# Where the base is unknown too, it is taken as this share of the peak.
ASSUMED_BASE_SHARE = 0.7
# This lower share is used where a wrong guess would be a false alarm: no server CPU has its base much lower.
LOWEST_BASE_SHARE = 0.57
SCALING_DRIVERS = ("intel_pstate", "amd-pstate-epp")  # under these, `powersave` still follows the load


class FrequencyLimits(Limits, frozen=True):
    """Sets which cores are judged, and which clock is expected of them."""

    # The rated all-core clock from the data sheet. It replaces our estimate.
    all_core_mhz: Positive | None = None
    # A core that is less busy may rightly be clocked down.
    min_busy_share: Share = 0.7
    # A core is slow if it is this far under the expected clock.
    min_drop_share: Share = 0.13


@dataclass(frozen=True)
class Cause:
    """Describes one reason for a low clock, with the clock to expect without it."""

    name: str
    clause: str
    expected_mhz: float
    remedy: str
    evidence: tuple[Evidence, ...] = ()


def judge(window: Window, limits: FrequencyLimits) -> Outcome:
    samples, loads = window.require_recent(Clocks), window.require_recent(CpuLoad)
    is_busy = partial(le, limits.min_busy_share)
    busy = set.intersection(*(set(compress(load.cpus, map(is_busy, load.busy))) for load in loads))
    if of_jobs := [parse_cpulist(job.busy_cpus) for job in current_jobs(window) if job.busy_cpus]:
        busy &= set().union(*of_jobs)
    if not busy:
        return CannotTell("no core is kept busy", "look again under load", idle=True)
    # Keep each core's highest reading, since it must be slow in all of them.
    mhz: dict[int, int] = {}
    for sample in samples:
        for cpu, value in zip(compress(sample.cpus, sample.mhz), filter(None, sample.mhz), strict=True):
            if cpu in busy and value > mhz.get(cpu, 0):
                mhz[cpu] = value
    clocks = samples[-1]
    groups = [(group, parse_cpulist(group.cpus) & mhz.keys()) for group in clocks.limits]
    groups = [(g, cpus) for g, cpus in groups if cpus and (g.max_mhz or g.base_mhz or limits.all_core_mhz)]
    if not groups:
        what = "rated clock" if mhz else "clock"
        return CannotTell(f"the busy cores' {what} is unknown", "set cases.cpu-frequency.all_core_mhz" if mhz else None)

    slow: dict[str, tuple[Cause, dict[int, int]]] = {}
    may_be_hot = False
    for group, cpus in groups:
        causes = list(_causes(window, clocks, group, limits))
        hot_mhz = _all_core_mhz(group, limits) * (1 - limits.min_drop_share)
        may_be_hot |= clocks.heat_hidden and any(mhz[cpu] < hot_mhz for cpu in cpus)
        fast_mhz = max(cause.expected_mhz for cause in causes) * (1 - limits.min_drop_share)
        for cpu in (cpu for cpu in cpus if mhz[cpu] < fast_mhz):
            cause = next((c for c in causes if _explains(c, clocks, group, cpu, mhz[cpu], limits)), None)
            if cause:
                slow.setdefault(cause.name, (cause, {}))[1][cpu] = mhz[cpu]
    rated = bool(limits.all_core_mhz) or all(group.base_mhz for group, _ in groups)
    findings = [finding for cause, cpus in slow.values() for finding in _findings(window, clocks, cause, cpus, rated)]
    if may_be_hot and not findings:
        return CannotTell(
            "busy cores run slowly enough to be throttled by heat, and this container hides the throttle counts",
            f"mount the host's {CPU} at /host{CPU}",
        )
    return findings or _turbo_note(clocks, mhz)


def _explains(cause: Cause, clocks: Clocks, group: ClockLimits, cpu: int, mhz: int, limits: FrequencyLimits) -> bool:
    """Tells whether a cause accounts for one core's low clock."""
    if cause.name == "heat" and cpu not in parse_cpulist(clocks.hot_cpus):
        return False
    if cause.name == "cap" and not 0.85 <= mhz / (_cap_mhz(clocks, group) or mhz) <= 1.1:
        return False  # something else holds it still lower, or the cap is not in force
    return mhz < cause.expected_mhz * (1 - limits.min_drop_share)


def _cap_mhz(clocks: Clocks, group: ClockLimits) -> float | None:
    """Returns the cap that a setting puts on these cores' clock, if there is one."""
    if not group.max_mhz:
        return None
    cap = min(group.cap_mhz or group.max_mhz, group.max_mhz * (clocks.max_perf_pct or 100) / 100)
    if group.driver == "acpi-cpufreq" and cap >= 0.98 * (group.base_mhz or LOWEST_BASE_SHARE * group.max_mhz):
        return None  # its table of clocks ends at the base, and boost goes beyond it
    return cap if cap < 0.98 * group.max_mhz else None


def _ratings_mhz(group: ClockLimits) -> tuple[float, int]:
    """Returns the base and peak clocks, estimating one that is unknown."""
    peak = group.max_mhz or group.base_mhz or 0
    return min(peak, group.base_mhz or ASSUMED_BASE_SHARE * peak), peak


def _all_core_mhz(group: ClockLimits, limits: FrequencyLimits) -> float:
    return limits.all_core_mhz or sum(_ratings_mhz(group)) / 2


def _causes(window: Window, clocks: Clocks, group: ClockLimits, limits: FrequencyLimits) -> Iterator[Cause]:
    """Yields what could keep these cores slow, the most specific cause first."""
    base, peak = _ratings_mhz(group)
    all_core = _all_core_mhz(group, limits)
    if clocks.hot_cpus:
        yield Cause(
            "heat",
            "they are throttled by heat",
            all_core,
            "Have the node's cooling looked at: fans, heat sinks, inlet temperature.",
            (fact("thermal throttle count rose on CPUs", clocks.hot_cpus, "", f"{CPU}/cpu*/thermal_throttle"),),
        )
    cap = _cap_mhz(clocks, group)
    if clocks.turbo_off_by and (cap is None or cap >= 0.95 * base):
        value = 0 if clocks.turbo_off_by.endswith("no_turbo") else 1
        command = f": `echo {value} > {clocks.turbo_off_by}`, or" if clocks.turbo_off_by.startswith(CPU) else ""
        yield Cause(
            "turbo off",
            "turbo is off",
            all_core,
            f"Turn turbo on{command} in the firmware. It draws more power.",
            (fact("turbo", "off", "", clocks.turbo_off_by),),
        )
    if cap:
        by_percent = cap < (group.cap_mhz or peak)
        file = f"{CPU}/intel_pstate/max_perf_pct" if by_percent else f"{CPU}/cpu*/cpufreq/scaling_max_freq"
        yield Cause(
            "cap",
            f"they are capped at {cap:.0f} MHz",
            all_core,
            f"Lift the cap: `echo {100 if by_percent else peak * 1000} | tee {file}`. It draws more power;"
            " find what set it (tuned, a BMC policy), or it will return.",
            (fact("cap", round(cap), "MHz", file),),
        )
    if blocker := _deep_idle_blocker(window):
        yield Cause(
            "C-states",
            "idle cores are kept out of deep C-states, which denies the busy ones their turbo",
            peak,
            f"Let the idle cores sleep deeply: {blocker[1]}. They then take longer to wake.",
            (blocker[0],),
        )
    if group.governor in ("powersave", "userspace") and group.driver not in (None, *SCALING_DRIVERS):
        yield Cause(
            "governor",
            f"the {group.governor} governor holds them there",
            limits.all_core_mhz or base,
            "Change the governor: `cpupower frequency-set -g performance`. It draws more power.",
            (fact("governor", group.governor, "", f"{CPU}/cpu*/cpufreq/scaling_governor"),),
        )
    clause = "no setting of the kernel explains it"
    remedy = (
        "Look for a power limit or a failed power supply: the firmware's power profile, the BMC's event log"
        " (`ipmitool sel elist`), and PkgWatt in `turbostat`."
    )
    if clocks.heat_hidden:
        clause += ", and this container hides whether heat does"
        remedy = (
            f"On the host, see whether the counts in {CPU}/cpu*/thermal_throttle rise. If so, have the cooling looked"
            f" at, and otherwise the power. {remedy}"
        )
    yield Cause("unknown", clause, limits.all_core_mhz or group.base_mhz or LOWEST_BASE_SHARE * peak, remedy)


def _deep_idle_blocker(window: Window) -> tuple[Evidence, str] | None:
    """Returns the evidence and the remedy, if something keeps idle cores out of deep C-states.

    That matters only while most cores idle: with all of them busy there is no turbo to gain.
    """
    idle, load = window.latest(IdleStates), window.latest(CpuLoad)
    if idle is None or load is None or sum(load.busy) > len(load.busy) / 2:
        return None
    deep = [state for state in idle.states if state.latency_us > SHALLOW_LATENCY_US]
    if sum(state.idle_s or 0 for state in deep) > 0.1 * sum(state.idle_s or 0 for state in idle.states):
        return None
    if idle.boot_limit:
        return fact("kernel argument", idle.boot_limit, "", "/proc/cmdline"), f"boot without {idle.boot_limit}"
    if deep and all(state.disabled_cpus > idle.cpu_count / 2 for state in deep):
        return fact("disabled", ", ".join(state.name for state in deep), "", idle.source), "`cpupower idle-set -E`"
    if deep and idle.latency_limit_us is not None and all(s.latency_us > idle.latency_limit_us for s in deep):
        limit = fact("wake-up latency limit", idle.latency_limit_us, "us", "/dev/cpu_dma_latency")
        return limit, "stop what `fuser -v /dev/cpu_dma_latency` lists, often a tuned profile"
    shallow_s = sum(state.idle_s or 0 for state in idle.states)
    if idle.span_s is None and shallow_s > 0.4 * idle.cpu_count:  # turbostat gives shares, and no settings
        evidence = fact("time in shallow states", 100 * shallow_s / idle.cpu_count, "%", idle.source)
        return evidence, "see what `cpupower idle-info`, the kernel's arguments and the firmware allow"
    if not deep and any(state.name.startswith("C1") for state in idle.states):  # not a guest's haltpoll
        return fact("deepest state", idle.states[-1].name, "", idle.source), "allow C6 in the firmware"
    return None


def _turbo_note(clocks: Clocks, mhz: dict[int, int]) -> list[Finding]:
    """Returns a note if turbo is off. Drivers then lower the peak that they report, so the gain is often unknown."""
    if not clocks.turbo_off_by:
        return []
    return [
        Finding(
            key="turbo off",
            subject="turbo",
            owner="node",
            advice=True,
            what=f"Turbo is off; busy cores run at {round(median(mhz.values()))} MHz",
            evidence=(fact("turbo", "off", "", clocks.turbo_off_by),),
            remedy=f"If the CPU has turbo and this is not on purpose, turn it on in {clocks.turbo_off_by}.",
            verify="Bzy_MHz in `turbostat` rises under load.",
        )
    ]


def _findings(window: Window, clocks: Clocks, cause: Cause, slow: dict[int, int], rated: bool) -> Iterator[Finding]:
    """Yields the findings for one cause. They have a loss only if the expected clock comes from the CPU's ratings."""
    where, mhz = name_cpus(format_cpulist(slow)), round(median(slow.values()))

    def lost_s(thread: ThreadInterval) -> float:
        clock = slow.get(-1 if thread.rank.cpu is None else thread.rank.cpu, cause.expected_mhz)
        return unless_spinning(window, thread, thread.ledger.running_s * (1 - clock / cause.expected_mhz))

    state = f"busy cores run at {mhz} of {cause.expected_mhz:.0f} MHz: {cause.clause}"
    basis = "the base and peak clocks" if rated else "an estimate from the peak clock"
    for job, loss in stalled_jobs(window, lost_s) if rated else [(None, None)]:
        yield Finding(
            key=cause.name,
            subject=where,
            owner="node",
            job=job,
            loss=loss,
            culprit=None if cause.name == "unknown" else cause.name,
            what=f"because {state}" if loss else state[0].upper() + state[1:],
            evidence=(
                fact("busy clock", mhz, "MHz", clocks.source),
                fact("expected clock", round(cause.expected_mhz), "MHz", basis),
                *cause.evidence,
            ),
            remedy=cause.remedy,
            verify="Bzy_MHz in `turbostat` rises under load.",
        )


CASE = Case(
    "cpu-frequency",
    FrequencyLimits,
    judge,
    Page(
        title="Busy cores run at a low clock",
        raised="Cores that a job keeps busy stay at least 13% under their expected clock. The verdict names the cause"
        " if it can: heat, turbo that is turned off, a frequency cap, the governor, or idle cores that cannot enter"
        " deep C-states."
        "\nThe kernel does not know a CPU's rated all-core clock, so it is estimated unless you set `all_core_mhz`."
        " For heat, turbo and caps, the estimate is halfway between the base and peak clocks. For C-states it is the"
        " peak clock, and otherwise the base clock. On a large node, at most 24 busy CPUs are read, and those of ranks"
        " come first.",
        quiet="Only idle cores are slow, or busy cores hold an all-core clock that is under the single-core peak. The"
        " powersave governor is fine under intel_pstate and amd-pstate-epp. Shallow C-states are fine while most cores"
        " are busy."
        "\nThe case is unchecked in a virtual machine that shows no clock. It is also unchecked if slow cores may be"
        " hot, but a container hides the thermal throttle counts.",
        cost="The rank's running time on those cores, multiplied by the share of the clock that is missing. Code that"
        " mostly waits for memory would gain less than that. If the running time or the base clock is unknown, it is a"
        " risk.",
        fix="Change the setting that the verdict names. Do not disable C-states, which can lower busy cores' clocks.",
        proof="simulated",
        proof_detail="Simulated sysfs trees with cpufreq, CPPC and cpuidle files. The tree of a real, healthy Xeon"
        " raises nothing.",
        incidents=(
            "Busy cores ran at 3.0 instead of 3.8 GHz, because idle cores were held in C1. It was one of three causes"
            " that made Llama 3 70B train 12% slower on H100 (NVIDIA Technical Blog, Exemplar Cloud, 2026).",
        ),
    ),
    of_node=True,
    tenant_safe=True,
    replicas_help=False,
    cause=lambda one: f"a low CPU clock ({one.culprit})" if one.culprit else "a low CPU clock",
)
