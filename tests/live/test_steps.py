"""The steps of real PyTorch and JAX jobs, against their own clocks. The lab has every style of loop."""

import os
import re
import shutil
import signal
import sys

import pytest

from lab import harmless
from stallwatch import Client
from support import own_clock
from support.command import PROJECT, wait_for
from support.marks import needs_ebpf, needs_two_cpus

pytestmark = [needs_ebpf, needs_two_cpus]
HAS_UPROBE_LINKS = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 6)


def test_loops_of_several_styles_are_timed_as_by_their_own_clocks(stage):
    stage.daemon()
    styles = {"accumulation": "optimizer", "two_optimizers_no_loader": "optimizer", "jax": "executions"}
    jobs = {style: own_clock.start(stage, style) for style in styles}
    with Client(stage.socket, timeout_s=120) as client:
        for job in jobs.values():
            own_clock.wait_until(client, job.wait_for_steps(3), lambda steps: steps.count > 10)
        for style, job in jobs.items():
            compared = own_clock.compare(client, job, 3)[1]
            assert compared.counted_by == styles[style] and compared.median_error < 0.03, (style, compared)
            if style == "accumulation":
                assert compared.phase_error < 0.05, compared


def test_a_baseline_outlasts_the_daemon_and_a_slowdown_is_named(stage):
    daemon, job = stage.daemon(), own_clock.start(stage).wait_for_steps(3)
    with Client(stage.socket, timeout_s=120) as client:
        own_clock.wait_until(client, job, lambda steps: steps.baseline_s)
    daemon.send_signal(signal.SIGTERM)
    daemon.wait()
    job.panel.slower_forward = 0.6
    stage.daemon("--config", stage.config("[cases.step-slowdown]\nlasts_s = 4"))
    verdict = stage.watch("--socket", stage.socket).wait_for(case="step-slowdown")
    steps = verdict["steps"]
    assert steps["phase"] == "forward" and steps["now_s"] > 1.3 * steps["before_s"]


def test_a_larger_model_in_the_same_process_gets_its_own_baseline(stage):
    stage.daemon()
    job = own_clock.start(stage, "sweep").wait_for_steps(3)
    with Client(stage.socket, timeout_s=120) as client:
        own_clock.wait_until(client, job, lambda steps: steps.baseline_s)
        job.panel.trial = 1
        own_clock.wait_until(client, job, lambda steps: (steps.baseline_s or 0) > 1.4 * job.panel.step_s)


def test_a_flood_of_ranges_is_detached_and_the_steps_go_on(stage):
    stage.daemon()
    job = own_clock.start(stage, "accumulation").wait_for_steps(3)
    with Client(stage.socket, timeout_s=120) as client:
        own_clock.wait_until(client, job, lambda steps: steps.count > 5)
        job.panel.ranges = 400
        wait_for(lambda: "named ranges a second" in (own_clock.signal_of(client.check(), job).steps_unknown or ""))
        client.check(2)
        compared = own_clock.compare(client, job, 3)[1]
    assert compared.counted_by == "optimizer" and compared.median_error < 0.15, compared


@pytest.mark.parametrize(("damage", "reason"), [("stripped", "lacks the symbols"), ("malformed", "malformed")])
def test_a_library_with_no_use_costs_only_the_steps(stage, damage, reason):
    library = stage.public / "libtorch_cpu.so"
    shutil.copy(next(line.split()[-1] for line in open("/proc/self/maps") if "/libm." in line), library)  # noqa: SIM115
    if damage == "malformed":  # the loader needs no section headers
        with library.open("r+b") as file:
            file.seek(0x28)
            file.write((library.stat().st_size - 7).to_bytes(8, "little"))
    as_large_as_a_framework = "kept = b'x' * (32 << 20)\nwhile True: pass"
    job = stage.start("env", f"LD_PRELOAD={library}", sys.executable, "-c", as_large_as_a_framework)
    stage.daemon("--pid", job.pid)
    with Client(stage.socket, timeout_s=120) as client:

        def own():
            return next((one for one in client.check().signals.jobs if one.id == f"pid:{job.pid}"), None)

        wait_for(lambda: own() and reason in (own().steps_unknown or ""), own, 0.3)
        assert own().steps is None and own().ledger is not None and not client.status().failures


@pytest.mark.skipif(not HAS_UPROBE_LINKS, reason="it counts uprobe links, which came in Linux 6.6")
def test_a_job_under_seccomp_computes_the_same_whatever_ends_the_daemon():
    assert harmless.check(rounds=2) > 2


def test_the_capabilities_of_the_service_are_enough(stage):
    unit = (PROJECT / "systemd/stallwatch.service").read_text()
    capabilities = ",".join(f"+{name[4:].lower()}" for name in re.search("AmbientCapabilities=(.*)", unit)[1].split())
    user = "--reuid=65533", "--regid=65533", "--clear-groups"
    stage.public.chmod(0o777)
    prefix = "setpriv", *user, f"--inh-caps={capabilities}", f"--ambient-caps={capabilities}"
    stage.daemon("--state-dir", stage.public / "state", prefix=prefix)
    job = own_clock.start(stage, container=True).wait_for_steps(3)
    with Client(stage.socket, timeout_s=120) as client:
        if HAS_UPROBE_LINKS:
            own_clock.wait_until(client, job, lambda steps: steps.phases and steps.phases.input > 0.05)
        else:
            wait_for(lambda: any("CAP_SYS_ADMIN" in one.reason for one in client.check().unchecked))
