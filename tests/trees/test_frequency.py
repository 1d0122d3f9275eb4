"""`cpu-frequency` on simulated trees: 8 CPUs with a base clock of 2.0 GHz and a peak of 3.8."""

import pytest

from support.command import alarms, evidence, only, unchecked
from support.trees import CPU, check, load, process

TWO_BUSY, ALL_BUSY = load([1, 1, 0, 0, 0, 0, 0, 0]), load([1] * 8)


def clocks(mhz, *, idle_mhz=800, cap=3800, peak=3800, base=2000, governor="performance", driver="intel_pstate", busy=2):
    values = {"cpuinfo_max_freq": peak * 1000, "scaling_max_freq": cap * 1000, "base_frequency": base and base * 1000}
    values |= {"scaling_governor": governor, "scaling_driver": driver}
    return {
        f"{CPU}/cpu{cpu}/cpufreq/{name}": value
        for cpu in range(8)
        for name, value in {**values, "scaling_cur_freq": 1000 * (mhz if cpu < busy else idle_mhz)}.items()
    }


def idle_states(*, c6_disabled=0, c6_used=False):
    return lambda step: {
        f"{CPU}/cpu{cpu}/cpuidle/state{index}/{name}": value
        for cpu in range(8)
        for index, state in enumerate(
            (("C1", 1, 0, 9**6 * step * (not c6_used)), ("C6", 290, c6_disabled, 9**6 * step * c6_used))
        )
        for name, value in zip(("name", "latency", "disable", "time"), state, strict=True)
    }


def heat(rise):
    return lambda step: {f"{CPU}/cpu{cpu}/thermal_throttle/core_throttle_count": 900 + rise * step for cpu in (0, 1)}


NO_TURBO = {f"{CPU}/intel_pstate/no_turbo": 1}


@pytest.mark.parametrize(
    ("parts", "culprit", "fix"),
    [
        ([clocks(1500, cap=1500)], "cap", "echo 3800000 | tee"),
        ([clocks(1520), {f"{CPU}/intel_pstate/max_perf_pct": 40}], "cap", "max_perf_pct"),
        ([clocks(2000, cap=2000), NO_TURBO], "turbo off", "echo 0 > /sys/devices/system/cpu/intel_pstate/no_turbo"),
        ([clocks(2000), {f"{CPU}/cpufreq/boost": 0}], "turbo off", "echo 1 > /sys/devices/system/cpu/cpufreq/boost"),
        ([clocks(2100), heat(40)], "heat", "cooling"),
        ([clocks(3000), idle_states(c6_disabled=1)], "C-states", "idle-set -E"),
        ([clocks(3000), {"proc/cmdline": "ro idle=poll"}], "C-states", "without idle=poll"),
        ([clocks(3000), idle_states(), {"dev/cpu_dma_latency": b"\2\0\0\0"}], "C-states", "cpu_dma_latency"),
        ([clocks(800, governor="powersave", driver="acpi-cpufreq")], "governor", "-g performance"),
        ([clocks(1000), heat(0)], None, "power"),
        ([clocks(1700, base=None)], None, "power"),
    ],
)
def test_raised_with_its_cause(tmp_path, parts, culprit, fix):
    result = check(tmp_path, TWO_BUSY, *parts)
    verdict = only(result, "cpu-frequency")
    assert (result["status"], verdict["kind"], verdict["lost"]) == (3, "risk", None)
    assert (verdict["culprit"], verdict["subject"]) == (culprit, "CPUs 0-1")
    assert fix in verdict["remedy"]


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param([TWO_BUSY, clocks(3700)], id="slow idle cores"),
        pytest.param([ALL_BUSY, clocks(2600, busy=8)], id="all-core under the peak"),
        pytest.param([ALL_BUSY, clocks(2700, busy=8, base=None)], id="the same, base unknown"),
        pytest.param([TWO_BUSY, clocks(3600, governor="powersave")], id="powersave under intel_pstate"),
        pytest.param([ALL_BUSY, clocks(3000, busy=8), idle_states(c6_disabled=1)], id="no core to idle"),
        pytest.param([TWO_BUSY, clocks(3000), idle_states(c6_used=True)], id="deep states in use"),
        pytest.param(
            [TWO_BUSY, clocks(3000), idle_states(), {"proc/cmdline": "intel_idle.max_cstate=0"}], id="acpi_idle"
        ),
        pytest.param([ALL_BUSY, clocks(2200, busy=8, base=None)], id="near an unknown base"),
        pytest.param([TWO_BUSY, clocks(2400, cap=2400, base=None, driver="acpi-cpufreq")], id="boost is no cap"),
        pytest.param([TWO_BUSY, clocks(3000), {f"{CPU}/cpu0/cpuidle/state0/name": "haltpoll idle"}], id="haltpoll"),
        pytest.param([TWO_BUSY, clocks(2400), heat(0)], id="old throttles"),
        pytest.param([TWO_BUSY, clocks(3500, cap=3500)], id="a slight cap"),
    ],
)
def test_look_alikes_are_ruled_out(tmp_path, parts):
    result = check(tmp_path, *parts)
    assert (result["verdicts"], result["status"]) == ([], 0)
    assert "cpu-frequency" in result["ruled_out"]


def test_turbo_off_with_an_unknown_gain_is_a_note(tmp_path):
    result = check(tmp_path, TWO_BUSY, clocks(2000, cap=2000, peak=2000), NO_TURBO)
    assert (only(result, "cpu-frequency")["kind"], result["status"]) == ("note", 0)


@pytest.mark.parametrize(
    ("parts", "snapshots", "reason"),
    [
        ([load([0] * 8), clocks(800)], 2, "no core is kept busy"),
        ([TWO_BUSY], 2, "no APERF/MPERF"),
        ([TWO_BUSY, clocks(800)], 1, "one snapshot"),
    ],
)
def test_unknown_is_unchecked(tmp_path, parts, snapshots, reason):
    result = check(tmp_path, *parts, snapshots=snapshots, arguments=["--require", "cpu-frequency"])
    assert reason in unchecked(result)["cpu-frequency"]["reason"] and result["status"] == 5


def test_cppc_counters_outrank_the_requested_clock(tmp_path):
    def cppc(step):
        values = {"nominal_freq": 3000, "nominal_perf": 300, "reference_perf": 100}
        values["feedback_ctrs"] = f"ref:{10**9 * (1 + step)} del:{5 * 10**9 + 15 * 10**8 * step}"
        return {f"{CPU}/cpu{cpu}/acpi_cppc/{name}": value for cpu in range(8) for name, value in values.items()}

    verdict = only(check(tmp_path, TWO_BUSY, clocks(3400, base=None, peak=3400, cap=3400), cppc), "cpu-frequency")
    assert evidence(verdict) == {"busy clock": 1500, "expected clock": 3000}


def test_the_ledger_prices_it_and_other_cores_do_not_count(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text("[cases.cpu-frequency]\nall_core_mhz = 3000")
    parts, named = [load([1, 1, 1, 0, 0, 0, 0, 0]), clocks(1500, idle_mhz=3500)], ["--pid", 70, "--config", config]
    verdict = only(check(tmp_path / "a", *parts, process(70, cpu=1, running=0.8), arguments=named), "cpu-frequency")
    assert (verdict["kind"], verdict["lost"]["share"], verdict["subject"]) == ("stall", 0.4, "CPU 1")
    assert alarms(check(tmp_path / "b", *parts, process(70, cpu=2), arguments=named)) == []
