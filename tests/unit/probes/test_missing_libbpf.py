"""The advice on a node that has no libbpf 1.0. The distribution's tools are simulated."""

import os
import subprocess

import pytest

from stallwatch.probes.bpf import libbpf
from stallwatch.probes.probe import Unavailable
from support.command import PROJECT


def test_the_probe_points_ubuntu_22_04_to_the_platform_wheel(monkeypatch, tmp_path):
    def no_library(name):
        raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setattr(libbpf.ctypes, "CDLL", no_library)
    monkeypatch.setattr(libbpf, "BUNDLE", tmp_path / "none")
    with pytest.raises(Unavailable) as refusal:
        libbpf._open()
    assert "Ubuntu 22.04, install stallwatch's platform wheel" in refusal.value.enable


@pytest.mark.parametrize(("offered", "installs"), [("libbpf0", False), ("libbpf1", True)])
def test_make_run_asks_apt_only_for_a_package_that_the_release_has(tmp_path, offered, installs):
    calls = tmp_path / "calls"
    calls.touch()
    tools = {
        "ldconfig": "true",
        "id": "echo 0",
        "apt-cache": f'[ "$2" = {offered} ]',
        "apt-get": f'echo "$@" >>{calls}',
    }
    for name, script in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}"}
    done = subprocess.run([PROJECT / "scripts/system-packages", "run"], env=env, capture_output=True, text=True)
    assert (done.returncode, "libbpf1" in calls.read_text()) == (0, installs)
    assert ("platform wheel" in done.stderr) != installs
