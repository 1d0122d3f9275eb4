"""The lab's own bookkeeping, on made-up results."""

from lab import failures, scoreboard
from lab.cuda import delays
from lab.scenarios import SCENARIOS
from lab.trial import Result
from stallwatch.analyzers.registry import CASES


def perfect_run():
    trials = [Result(scenario=n, loader="auto", named=bool(one.cases), seconds=3.0) for n, one in SCENARIOS.items()]
    return scoreboard.Run(seed=7, trials=trials, kernels={"6.1": [("running", 0.5, 0.52, 0.1)]})


def result(run, name):
    return next(one for one in run.trials if one.scenario == name)


def test_a_case_is_labelled_lab_only_if_it_has_a_fault_and_a_healthy_scenario():
    staged = {case for one in SCENARIOS.values() for case in one.cases}
    assert staged | {*failures.CASES} == {name for name, case in CASES.items() if case.page.proof == "lab"}
    assert staged == {one.like for one in SCENARIOS.values() if not one.cases}


def test_a_miss_and_a_false_alarm_are_counted_and_listed():
    run = perfect_run()
    assert scoreboard.failures(run) == [] and "Misses" not in scoreboard.markdown(run)
    result(run, "packet-flood").named = False
    result(run, "compile").false_alarms = ["irq-saturation"]
    page = scoreboard.markdown(run)
    row = next(line for line in page.splitlines() if line.startswith("| [`irq-saturation`]")).split(" | ")
    assert (row[1], row[2], row[3], row[5]) == ("2", "1", "1", "1")
    assert "- `packet-flood`" in page and "- `compile`" in page
    assert scoreboard.failures(run) == ["compile raised irq-saturation"]  # one miss in a hundred is allowed
    result(run, "page-faults").named = False
    assert {"packet-flood was missed", "page-faults was missed"} < set(scoreboard.failures(run))


def test_a_false_alarm_beside_a_fault_fails_the_run():
    run = perfect_run()
    result(run, "quota").false_alarms = ["input-bound"]
    assert scoreboard.failures(run) == ["quota raised input-bound"]


def test_the_page_says_on_how_many_versions_of_the_code_it_was_played():
    run = perfect_run()
    run.done, run.versions = ["quota", "hogs"], {"quota": "old", "hogs": "new"}
    assert "on 2 versions of" in scoreboard.markdown(run)
    run.forget({"quota"})
    assert "on one version of" in scoreboard.markdown(run)


def test_the_lab_and_the_healthy_run_each_keep_the_others_part_of_the_page():
    first, second = (f"{scoreboard.HEALTHY_HEADING}\n\n{word}\n" for word in ("first", "second"))
    page = scoreboard.with_healthy_section("# Accuracy\n", first)
    assert scoreboard.healthy_section(page) == first
    assert scoreboard.with_healthy_section(page, second) == f"# Accuracy\n\n{second}"
    assert scoreboard.with_healthy_section("# Accuracy\n", scoreboard.healthy_section("# Old\n")) == "# Accuracy\n"


def test_a_run_fails_on_many_misses_a_fault_ruled_out_or_a_wrong_count():
    run = perfect_run()
    for one in run.played(faults=True)[:5]:
        one.named = False
    run.trials.append(Result(scenario="quota", loader="perf", ends={"cpu-quota": "ruled out"}))
    run.kernels["6.12"] = [("requests", 999, 1000, 0)]
    assert scoreboard.failures(run)[4:] == [
        f"{run.played(faults=True)[4].scenario} was missed",
        "quota with perf: WRONG: ruled out",
        "6.12: requests: 999, not 1000",
    ]


def test_a_cost_on_the_simulated_gpu_must_be_near_the_truth_and_a_hidden_delay_must_get_none():
    def played(play, view, truth, stated):
        figures = {"step_s": 0.1, "launches_per_s": 9000, "slack": 0.3, "delayed": 0.4}
        return delays.Result(play=play, view=view, truth=truth, stated=stated, found=True, **figures)

    run = perfect_run()
    run.delays = {
        "near": played("exposed", "MIG", 0.34, {"input-bound": 0.3}),
        "off": played("exposed", "MIG", 0.34, {"input-bound": 0.4}),
        "bound": played("longer-than-slack-from-start", "MIG", 0.4, {"input-bound": 0.8}),
        "hidden": played("hidden-by-copy", "NVML", 0.0, {"input-bound": 0.05}),
    }
    assert scoreboard.failures(run) == ["CUDA off: said 0.4 of a true 0.34", "CUDA hidden: blamed input-bound"]
    assert "| MIG | 30 | 40 | 40 | `input-bound` at most 80 | cost unknown |" in scoreboard.markdown(run)
