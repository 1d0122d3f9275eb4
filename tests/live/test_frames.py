"""Python, native and kernel frames in one stack, on and off a CPU."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from lab import pythons
from stallwatch import Client
from support.command import stallwatch, wait_for
from support.marks import needs, needs_ebpf

pytestmark = needs_ebpf
GETRANDOM = (
    r"<module> \(support/workloads.py:1\);draw_random \(.*\);\[libc[^]]*\] (syscall|\w*getrandom);.*sys_getrandom"
)
OLD_PYTHONS = sorted(Path.home().glob(".pyenv/versions/3.[89].*/bin/python"))


def folded(client, job, **options):
    client.track(pids=[job.pid])
    return lambda: "\n".join(client.flame(**options))


def shows(stacks, pattern):
    return wait_for(lambda: re.search(pattern, stacks()), stacks)


def test_each_installed_python_also_in_a_container_and_after_it_has_gone(stage, tmp_path):
    stage.daemon()
    # Its own PIDs, and a copy of the interpreter at a path that the daemon does not have.
    inside = f'mount -t tmpfs none {tmp_path}; cp "$0" {tmp_path}/py; exec {tmp_path}/py "$@"'
    container = ["unshare", "--mount", "--pid", "--fork", "sh", "-ec", inside]
    home = {**os.environ, "PYTHONHOME": sys.base_prefix}
    starts = [{"python": python} for python in pythons.installed()] + [{"prefix": container, "env": home}]
    for options in starts:
        job = stage.workload("draw_random", **options)
        with Client(stage.socket) as client:
            stacks = folded(client, job)
            shows(stacks, GETRANDOM)
            stage.stop(job)
            assert re.search(GETRANDOM, stacks())


@pytest.mark.skipif(not OLD_PYTHONS, reason="needs pyenv's Python 3.8 or 3.9")
def test_an_unknown_interpreter_keeps_its_native_frames_and_says_so(stage):
    job = stage.workload("draw_random", python=OLD_PYTHONS[-1])
    stage.daemon("--pid", job.pid)
    with Client(stage.socket) as client:
        shows(folded(client, job), r"\[Python older than 3.10: frames not read\];\[libc[^]]*\] (syscall|\w*getrandom);")
        (profile,) = [probe for probe in client.status().probes if probe.name == "profile"]
    assert profile.state == "limited" and "older than 3.10" in profile.reason


@needs("dd")
def test_after_an_exec_no_sample_has_the_old_frames(stage):
    job = stage.workload("busy_until_signalled", "replace_with", shutil.which("dd"), "if=/dev/zero", "of=/dev/null")
    stage.daemon("--pid", job.pid)
    with Client(stage.socket) as client:
        stacks = folded(client, job)
        shows(stacks, r"trainer;.*busy \(")
        job.send_signal(signal.SIGUSR1)
        shows(stacks, r"(?m)^dd;\[libc[^]]*\] \w*read")
        assert not re.search(r"(?m)^dd;.*(\.py:|python)", stacks())


@needs("dd")
def test_in_a_fork_storm_each_child_has_its_own_frames(stage):
    job = stage.workload(
        "fork_storm", shutil.which("dd"), "if=/dev/urandom", "of=/dev/null", "count=999", "status=none"
    )
    stage.daemon("--pid", job.pid)
    with Client(stage.socket) as client:
        stacks = folded(client, job)
        shows(stacks, r"(?m)^trainer;.*;decode \(")
        shows(stacks, r"(?m)^dd;.*random")
        assert not re.search(r"(?m)^dd;.*\.py:|^trainer;.*urandom_read", stacks())
        assert not [verdict for verdict in client.check().verdicts if verdict.case == "input-bound"]


@needs("dd")
def test_a_reused_pid_is_not_the_job(stage):
    job = stage.workload("draw_random")
    stage.daemon("--pid", job.pid)
    with Client(stage.socket) as client:
        shows(folded(client, job), GETRANDOM)
        stage.stop(job)
        stage.workload("with_pid", job.pid, shutil.which("dd"), "if=/dev/zero", "of=/dev/null", name="neighbour")
        shows(lambda: "\n".join(client.flame()), r"(?m)^dd;")
        assert Path(f"/proc/{job.pid}/comm").read_text() == "dd\n"
    with Client(stage.socket) as client:
        assert not re.search(r"(?m)^dd;.*(\.py:|python)", "\n".join(client.flame()))
        assert not [one for one in client.check().signals.jobs if one.origin == "named" and one.name == "dd"]


def test_off_cpu_stacks_weigh_the_time_waited_also_in_a_recording(stage, tmp_path):
    job = stage.workload("two_naps")
    daemon = stage.daemon("--pid", job.pid)
    with Client(stage.socket) as client:
        shows(folded(client, job, off_cpu=True), "short_nap")
    live = stallwatch("flame", "--socket", stage.socket, "--off-cpu", "--format", "folded", "--duration", 3).stdout
    rows = [line.rpartition(" ") for line in live.splitlines()]
    long_us, short_us = (sum(int(us) for stack, _, us in rows if name in stack) for name in ("long_nap", "short_nap"))
    assert long_us / (long_us + short_us) == pytest.approx(0.75, abs=0.1), live
    daemon.terminate()
    daemon.wait()
    assert stallwatch("flame", stage.folder / "state", "--off-cpu", "-o", tmp_path / "off.svg").returncode == 0
    assert all(words in (tmp_path / "off.svg").read_text() for words in ("Off-CPU", "long_nap", "s of waiting"))


def test_a_wait_for_the_interpreters_lock_is_named_and_is_no_wait_for_input(stage):
    stage.daemon()
    for python in pythons.installed():
        job = stage.workload("trains", stage.panel_path, "gpu_s=0.001", "rival=1", python=python)
        with Client(stage.socket) as client:
            shows(folded(client, job, off_cpu=True), r"train \(.*\] the interpreter's lock;")
            if python == pythons.installed()[0]:
                assert "input-bound" not in [verdict.case for verdict in client.check(4).verdicts]
        stage.stop(job)


def test_without_bpf_there_is_no_off_cpu_profile(stage):
    done = stallwatch("flame", "--off-cpu", "--format", "folded", "--config", stage.config("ebpf = false"))
    assert done.returncode == 1 and "traced only with eBPF" in done.stderr
