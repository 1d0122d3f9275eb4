"""Bad input, and the commands that need no node."""

import json
import re
import shutil
import socket
import subprocess
import sys

import pytest

import stallwatch as package
from stallwatch.analyzers.registry import CASES
from support.command import STALLWATCH, assert_one_line, stallwatch
from support.marks import needs, needs_root


@pytest.mark.parametrize("command", ["check", "watch", "status", "top", "flame", "silence"])
def test_a_missing_or_stale_socket(stage, command):
    assert_one_line(stallwatch(command, "--socket", stage.socket), 1, stage.socket, "no such socket")
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(stage.socket))
    assert_one_line(stallwatch(command, "--socket", stage.socket), 1, stage.socket, "stale")


@pytest.mark.parametrize("command", ["check", "watch", "top", "flame", "daemon"])
def test_an_unknown_pid_or_cgroup(command):
    assert_one_line(stallwatch(command, "--pid", 4194305), 1, "no process with PID 4194305")
    assert_one_line(stallwatch(command, "--cgroup", "/no/such"), 1, "no cgroup '/no/such'")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("intervall_s = 1", "unknown key 'intervall_s'; did you mean interval_s?"),
        ("[tracker]\nmin_loss = 0.1", "unknown key 'tracker.min_loss'; did you mean min_loss_share?"),
        ("[tracker]\nmin_loss_share = 5", "tracker.min_loss_share: 5 is not valid"),
        ("[tracker]\nclose_after_s = inf", "tracker.close_after_s: inf is not valid"),
        ("[tracker]\ndrain_cases = ['gpu-falt']", "did you mean gpu-fault?"),
        ("tracker = 3", "tracker: expected a table"),
        ("[probes.blok]", "did you mean block?"),
        ("[probes.block]\ninterval_s = 'soon'", 'probes.block.interval_s: "soon" is not valid'),
        ("[cases.cpu_quota]", "did you mean cpu-quota?"),
        ("[cases.cpu-affinity]\nmax_cpu = 4", "unknown key 'cases.cpu-affinity.max_cpu'"),
        ("a = 1\nb = = 2", "line 2"),
    ],
)
def test_a_wrong_config(stage, text, message):
    config = stage.config(text)
    done = stallwatch("daemon", "--config", config, "--socket", stage.socket, "--state-dir", stage.folder)
    assert_one_line(done, 1, config, message)


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["chek"], "chek"),
        (["check", "--duration", "soon"], "soon"),
        (["check", "--duration", "0"], "above zero"),
        (["check", "--pid", "x"], "--pid"),
        (["check", "--require", "cpu-qouta"], "did you mean cpu-quota?"),
        (["explain", "nonsense"], "choose from"),
        (["silence", "cpu-quota"], "--reason"),
        (["flame", "--format", "png"], "png"),
        (["run"], "COMMAND"),
        (["completion"], "bash, zsh, fish"),
    ],
)
def test_bad_usage(arguments, word):
    assert_one_line(stallwatch(*arguments), 2, word)


def test_top_needs_a_terminal():
    assert_one_line(stallwatch("top"), 2, "needs a terminal")


def test_each_case_has_a_page_that_says_how_it_was_proven():
    assert [line.split()[0] for line in stallwatch("explain").stdout.splitlines()] == list(CASES)
    assert re.search(r"Proven +lab\.", stallwatch("explain", "cpu-quota").stdout)
    assert re.search(r"\n\n {12}It is a risk if only the workers", stallwatch("explain", "cpu-quota").stdout)
    assert json.loads(stallwatch("explain", "cpu-affinity", "--json").stdout)["thresholds"]["max_cpus"] == 2


def test_the_daemon_loads_no_heavy_library():
    script = "import sys, stallwatch.cli.commands.daemon, stallwatch.daemon.service; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {"textual", "rich", "asyncio"}.isdisjoint(modules)


def test_the_public_names():
    names = "Answer Client DaemonUnreachable Evidence Lost ProbeStatus Silence StallwatchError Status Unchecked Verdict"
    assert all(hasattr(package, name) for name in names.split())


@needs_root
@needs("systemd-sysusers")
def test_service_install_writes_a_valid_unit_and_its_group(tmp_path):
    unit = tmp_path / "etc/systemd/system/stallwatch.service"
    assert stallwatch("service", "install", "--root", tmp_path).returncode == 0
    assert f"ExecStart={STALLWATCH} daemon" in unit.read_text() and "SYS_ADMIN" not in unit.read_text()
    assert (tmp_path / "etc/group").read_text().startswith("stallwatch:")
    if shutil.which("systemd-analyze"):
        verified = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
        assert verified.returncode == 0 and "stallwatch.service" not in verified.stderr
    unit.write_text("edited")
    assert stallwatch("service", "install", "--root", tmp_path).returncode == 0
    assert unit.with_suffix(".service.old").read_text() == "edited"
