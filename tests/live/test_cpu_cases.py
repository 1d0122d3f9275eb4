"""Real CPU faults on this kernel, each beside its healthy twin."""

import os
import re

import pytest

from support.command import alarms, evidence, only, stallwatch, unchecked, undisturbed
from support.marks import needs, needs_ebpf, needs_root, needs_two_cpus
from support.stage import CPUS, as_nobody

pytestmark = [needs_root, needs_two_cpus]
CORE, OTHER = CPUS[-1], CPUS[0]


def check(job, *arguments, **options):
    return undisturbed("check", "--pid", job.pid, "--duration", 3, *arguments, **options)


def under_quota(stage, prefix=()):
    cgroup = stage.cgroup()
    cgroup.limit_cpu(0.3)
    return stage.workload("busy", cgroup=cgroup, prefix=prefix), 0.7, "0.3 CPU"


def beside_hog(stage, prefix=()):
    hog = stage.workload("busy", name="greedy", cpus=[CORE])
    # The scheduler shares a CPU between sessions evenly, as it does between processes.
    return stage.workload("busy", cpus=[CORE], prefix=prefix), 0.5, f"greedy (PID {hog.pid})"


def on_one_core(stage, prefix=()):
    return stage.workload("workers", "any", "any", cpus=[CORE], prefix=prefix), 0.5, f"queue on CPU {CORE}"


faults = pytest.mark.parametrize(
    ("case", "fault"), [("cpu-quota", under_quota), ("cpu-contention", beside_hog), ("cpu-affinity", on_one_core)]
)


def assert_verdict(verdict, job, share, phrase):
    assert (verdict["kind"], verdict["state"], verdict["job"]) == ("stall", "open", f"pid:{job.pid}")
    assert verdict["lost"]["share"] == pytest.approx(share, abs=0.15)
    assert phrase in verdict["summary"]


@needs_ebpf
@faults
def test_check_names_the_fault_and_its_share(stage, case, fault):
    job, share, phrase = fault(stage)
    result = check(job)
    assert (result["status"], result["verdicts"][0]["case"]) == (3, case)
    assert_verdict(result["verdicts"][0], job, share, phrase)
    assert evidence(result["verdicts"][0]) and {item["source"] for item in result["verdicts"][0]["evidence"]} >= {
        "sched_switch"
    }


@needs_ebpf
@needs("tmux")
def test_watch_and_top_show_it_too(stage):
    case, (job, share, phrase) = "cpu-contention", beside_hog(stage)
    stage.daemon()
    assert_verdict(stage.watch("--socket", stage.socket, "--pid", job.pid).wait_for(case=case), job, share, phrase)
    screen = stage.terminal("top", "--socket", stage.socket, "--pid", job.pid).wait_for(case, phrase)
    assert int(re.search(rf"STALL (\d+)% {case}", screen)[1]) == pytest.approx(100 * share, abs=15)


@faults
def test_an_ordinary_user_is_told_too(stage, case, fault):
    job, share, phrase = fault(stage, as_nobody())
    result = check(job, prefix=as_nobody())
    assert (result["status"], result["verdicts"][0]["case"]) == (3, case)
    assert_verdict(result["verdicts"][0], job, share, phrase)
    assert "root" in unchecked(result)["kernel-hotspot"]["enable"]
    assert result["signals"]["jobs"][0]["ledger"]["disk"] is None


class TestHealthyWithoutEbpf:
    @pytest.fixture(autouse=True)
    def loader(self, stage):
        self.config = stage.config("ebpf = false")

    def assert_quiet(self, job):
        result = check(job, "--config", self.config)
        assert (result["verdicts"], result["status"]) == ([], 0)
        assert {"cpu-quota", "cpu-contention", "cpu-affinity"} <= set(result["ruled_out"])

    def test_left_alone(self, stage):
        self.assert_quiet(stage.workload("busy"))

    def test_hog_on_another_core(self, stage):
        stage.workload("busy", name="greedy", cpus=[OTHER])
        self.assert_quiet(stage.workload("busy", cpus=[CORE]))

    def test_one_worker_a_core(self, stage):
        self.assert_quiet(stage.workload("workers", CORE, OTHER))

    def test_quota_not_reached_after_it_once_was(self, stage):
        cgroup = stage.cgroup()
        cgroup.limit_cpu(0.2)
        job = stage.workload("half_busy", cgroup=cgroup)
        cgroup.limit_cpu(1.5)
        self.assert_quiet(job)

    def test_job_fills_every_core(self, stage):
        self.assert_quiet(stage.workload("workers", *["any"] * (2 * len(CPUS))))


@needs_ebpf
def test_quota_of_an_ancestor_on_a_job_named_by_cgroup(stage):
    parent = stage.cgroup()
    child = stage.cgroup(parent=parent)
    parent.limit_cpu(0.4)
    stage.workload("busy", cgroup=child)
    verdict = only(undisturbed("check", "--cgroup", child.folder, "--duration", 3), "cpu-quota")
    assert verdict["subject"].endswith(parent.folder.name) and verdict["job"].endswith(child.folder.name)
    assert verdict["lost"]["share"] == pytest.approx(0.6, abs=0.15)
    assert str(parent.folder) in verdict["remedy"]


@needs_ebpf
def test_two_causes_at_once_share_the_loss(stage):
    cgroup = stage.cgroup()
    cgroup.limit_cpu(0.25)
    stage.workload("busy", name="greedy", cpus=[CORE])
    result = check(stage.workload("busy", cpus=[CORE], cgroup=cgroup))
    assert [case for case, _ in alarms(result)] == ["cpu-contention", "cpu-quota"]
    assert sum(verdict["lost"]["share"] for verdict in result["verdicts"]) == pytest.approx(0.75, abs=0.1)


@needs_ebpf
def test_the_thread_that_main_waits_for_is_the_critical_one(stage):
    stage.workload("busy", name="greedy", cpus=[CORE])
    job = stage.workload("in_thread", cpus=[CORE])
    result = check(job)
    assert only(result, "cpu-contention")["culprit"] == "greedy"
    assert result["signals"]["jobs"][0]["ranks"][0]["tid"] != job.pid


@needs_ebpf
def test_a_hog_that_squeezes_unpinned_workers_is_blamed(stage):
    both = [OTHER, CORE]
    stage.workload("busy", name="greedy", cpus=[OTHER])
    verdict = only(check(stage.workload("workers", "any", "any", cpus=both)), "cpu-contention")
    assert verdict["culprit"] == "greedy" and verdict["lost"]["share"] > 0.2


@needs_ebpf
def test_short_lived_children_are_the_jobs_own(stage):
    result = check(stage.workload("short_children", cpus=[CORE]))
    assert "cpu-contention" in result["ruled_out"]
    assert result["signals"]["jobs"][0]["ledger"]["cpu_wait"] > 0.1


@needs_ebpf
def test_a_name_cannot_steer_the_terminal(stage):
    stage.workload("busy", name="\x1b[2J) S 1 ;x", cpus=[CORE])
    done = stallwatch("check", "--pid", stage.workload("busy", cpus=[CORE]).pid, "--duration", 3)
    assert "\\x1b[2J)" in done.stdout and "\x1b" not in done.stdout


@needs_ebpf
def test_ranks_in_lockstep_lose_what_the_worst_does(stage):
    stage.workload("busy", name="greedy", cpus=[CORE])
    apart = stage.workload("workers", CORE, OTHER)
    mean = only(check(apart), "cpu-contention")["lost"]["share"]
    stage.stop(apart)
    together = stage.workload("workers", CORE, OTHER, env={**os.environ, "WORLD_SIZE": "2"})
    worst = only(check(together), "cpu-contention")["lost"]["share"]
    assert worst > 0.4 and mean == pytest.approx(worst / 2, abs=0.08)
