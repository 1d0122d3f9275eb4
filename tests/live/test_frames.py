"""Python, native and kernel frames in one stack, on and off a CPU."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from lab import pythons
from stallwatch import Client
from stallwatch.daemon.history.reader import open_history
from stallwatch.probes.symbols.own_code import Origin, python_frame
from stallwatch.samples import GIL, Jobs, Profile, Spied
from support import two_lines
from support.command import STALLWATCH, stallwatch, wait_for
from support.marks import needs, needs_ebpf
from support.source_paths import ORIGINS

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


def line_named(comment, function):
    lines = Path(two_lines.__file__).read_text().splitlines()
    (number,) = [at for at, line in enumerate(lines, 1) if line.endswith(f"# {comment}")]
    return f"{function} (support/two_lines.py:{number})"


def samples_in(path, kind):
    with open_history(path) as history:
        ticks = [tick for segment in history.segments for tick in history.ticks(segment)]
    return [sample for tick in ticks for sample in tick.frame.samples if isinstance(sample, kind)]


def recorded(stage, job, kind):
    """Returns the job's stacks in the samples of this kind that the daemon has stored so far."""
    with Client(stage.socket) as client:
        client.flush()
    samples = samples_in(stage.folder / "state", kind)
    return [
        one
        for sample in samples
        for one in (sample.waiting or () if kind is Jobs else sample.stacks)
        if one.pid == job.pid
    ]


def has_shares(stage, job, kind, least, shares):
    """Waits until the lines have a count of `least` in all, and each has its share of that."""
    counts = Counter()

    def fits():
        counts.clear()
        for stack in recorded(stage, job, kind):
            counts[stack.own_line] += 0 if stack.symbol == GIL else stack.count
        total = sum(counts[line] for line in shares)
        return total >= least and {line: counts[line] / total for line in shares} == pytest.approx(shares, abs=0.07)

    return wait_for(fits, lambda: str(counts))


COMPUTES = f"computes (support/two_lines.py:{two_lines.computes.__code__.co_firstlineno})"
DRAWS = {line_named("long draw", "computes"): 0.75, line_named("short draw", "computes"): 0.25}


@pytest.mark.parametrize("python", pythons.at_hand())
def test_each_line_of_a_function_has_its_share_on_and_off_a_cpu(stage, python):
    job = stage.start(python, two_lines.__file__, "everything")
    stage.daemon("--pid", job.pid, "--config", stage.config("interval_s = 0.2\n[profile]\nhz = 499"))
    has_shares(stage, job, Profile, 100, DRAWS)
    sleeps = {line_named("long sleep", "sleeps"): 0.75, line_named("short sleep", "sleeps"): 0.25}
    has_shares(stage, job, Jobs, 1e6, sleeps)
    waits = {line_named("long wait", "first"): 0.375, line_named("short wait", "first"): 0.125}
    waits |= {line_named("other wait", "second"): 0.25, line_named("last wait", "second"): 0.25}
    has_shares(stage, job, Jobs, 1e6, waits)
    drawing = {stack.python[-1] for stack in recorded(stage, job, Profile) if stack.own_line in DRAWS}
    assert drawing == {COMPUTES}


@pytest.mark.parametrize("installed", [False, True])
def test_the_own_line_is_outside_libraries_and_in_a_package_only_if_the_job_is_one(stage, tmp_path, installed):
    script = tmp_path / ("site-packages" if installed else "") / "support/two_lines.py"
    script.parent.mkdir(parents=True)
    job = stage.start(sys.executable, shutil.copy(two_lines.__file__, script), "calls", *ORIGINS)
    stage.daemon("--pid", job.pid, "--config", stage.config("interval_s = 0.2"))
    expected = {
        python_frame("nap", path, 1): python_frame("nap", path, 3)
        if origin >= (Origin.INSTALLED if installed else Origin.OWN)
        else line_named("call", "calls")
        for path, origin in ORIGINS.items()
    }

    def found():
        return {
            (one.python[-1], one.own_line)
            for one in recorded(stage, job, Jobs)
            if one.python and one.python[-1] in expected
        }

    wait_for(lambda: found() == expected.items(), lambda: str(found() ^ expected.items()))


def test_a_wait_that_never_ends_has_its_line_also_at_the_end_of_a_long_function(stage, tmp_path):
    script = tmp_path / "long.py"
    start = "import select, time\ndef wait():\n while not select.select([0], [], [], 0.01)[0]: pass\nwait()\n"
    script.write_text(start + "a = len(__name__) + 1\n" * 1000 + "time.sleep(999)\n")
    job = stage.start(sys.executable, script, stdin=subprocess.PIPE)
    stage.daemon("--pid", job.pid, "--config", stage.config("interval_s = 0.2"))
    wait_for(lambda: any(stack.own_line for stack in recorded(stage, job, Jobs)))
    job.stdin.close()
    line = f"<module> ({tmp_path.name}/long.py:1005)"
    wait_for(lambda: line in [stack.own_line for stack in recorded(stage, job, Jobs)])


@pytest.mark.skipif(not shutil.which("py-spy", path=sysconfig.get_path("scripts")), reason="needs py-spy")
def test_py_spy_gives_the_running_lines_beside_the_first_ones(stage, tmp_path):
    config, record = stage.config('interval_s = 0.2\nloader = "procfs"'), tmp_path / "run.db"
    job = [sys.executable, two_lines.__file__, "computes_until_input_ends"]
    run = stage.start(STALLWATCH, "run", "--config", config, "--record", record, "--", *job, stdin=subprocess.PIPE)
    rounds = set()

    def has_read_three_rounds():
        for child in psutil.Process(run.pid).children(recursive=True):
            with suppress(psutil.Error):
                rounds.update([child.pid] if "--function" in child.cmdline() else [])
        return len(rounds) > 3

    wait_for(has_read_three_rounds, pause_s=0.2)
    run.stdin.close()
    assert run.wait() == 0
    stacks = [stack for sample in samples_in(record, Spied) for stack in sample.stacks if stack.own_line in DRAWS]
    assert {stack.own_line for stack in stacks} == DRAWS.keys()
    assert {stack.python[-1] for stack in stacks} == {COMPUTES}


def test_without_bpf_there_is_no_off_cpu_profile(stage):
    done = stallwatch("flame", "--off-cpu", "--format", "folded", "--config", stage.config("ebpf = false"))
    assert done.returncode == 1 and "traced only with eBPF" in done.stderr
