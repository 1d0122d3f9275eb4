"""Metrics of simulated samples, and the files in deploy/ that need no server."""

import json
import os
import subprocess
import time

import pytest
from msgspec.structs import replace

from stallwatch.daemon.metrics.catalogue import METRICS
from stallwatch.probes.registry import PROBES
from stallwatch.samples import Disk, Disks, Missing, Transfers
from support.cluster import address, gpus, ranks, samples, with_others
from support.command import PROJECT, assert_one_line, stallwatch
from support.marks import needs
from support.metrics import Metered
from support.services import DEPLOY

THROTTLED = with_others(samples(), ranks(waits=0.0, quota=0.3))
LOST = '{case="cpu-quota",silenced="false"}'


def test_a_wide_node_has_under_1000_series_however_its_jobs_and_disks_change():
    node, moved = Metered().play(8, *THROTTLED), Transfers(requests=1, histogram={140: 1})
    for number in range(40):
        kinds = ("nvme", "ssd", "hdd", "virtual")
        disks = Disks(disks=tuple(Disk(name=f"{kind}{number}", kind=kind, reads=moved, writes=moved) for kind in kinds))
        jobs = replace(THROTTLED[0], jobs=(replace(THROTTLED[0].jobs[0], id=f"slurm:{number}"),))
        node.play(1, *with_others(THROTTLED, disks, jobs))
    series = node.series()
    assert len(series) + 3 * len(PROBES) + 4 < 1000
    assert series['disk_requests_total{device="other",operation="read"}'] == 160


def test_lost_time_is_the_verdicts_and_goes_on_after_a_restart():
    node = Metered().play(5, *samples()).play(20, *THROTTLED)
    lost, series = node.outcome("cpu-quota").lost, node.series()
    assert series["lost_seconds_total" + LOST] == pytest.approx(lost.seconds, abs=0.1) and lost.seconds > 5
    assert series["lost_gpu_seconds_total" + LOST] == pytest.approx(8 * lost.seconds, abs=0.5)
    assert series['rank_seconds_total{part="quota"}'] == pytest.approx(8 * 20 * 0.3)
    assert sum(value for name, value in series.items() if name.startswith("rank_")) == pytest.approx(8 * 25)
    again = Metered(earlier=node.engine.tracker.entries(), second=25).play(10, *THROTTLED)
    assert again.series()["lost_seconds_total" + LOST] == pytest.approx(3, abs=0.1)
    calm = node.play(200, *samples()).series()
    assert calm["lost_seconds_total" + LOST] >= series["lost_seconds_total" + LOST]
    assert not [name for name in calm if name.startswith('verdicts_open{case="cpu-quota"')]


def test_the_histogram_is_exact_at_its_edges():
    edge = Transfers(requests=3, latency_s=0.01, histogram={20 * 8 - 1: 1, 20 * 8: 2})
    series = Metered().play(1, Disks(disks=(Disk(name="sda", kind="ssd", reads=edge),))).series()
    name = 'disk_request_duration_seconds_bucket{class="ssd",le="%s",operation="read"}'
    assert [series[name % le] for le in ("0.000524288", "0.001048576", "0.002097152", "+Inf")] == [0, 1, 3, 3]


def test_what_is_unknown_is_absent():
    node = Metered().play(5, gpus(gpu0={"sm_active": None}))
    series = node.series()
    assert [f'gpu_sm_active_ratio{{gpu="{address(n)}"}}' in series for n in (0, 1)] == [False, True]
    assert "lost_seconds_total" + LOST not in series and not [name for name in series if name.startswith("disk_")]
    assert not [name for name in node.play(1, Missing(kind="Gpus", reason="gone")).series() if name.startswith("gpu_")]


def test_each_metric_is_in_the_manual():
    text = (PROJECT / "docs/prometheus.md").read_text()
    assert [name for name in METRICS if f"`{name}`" not in text] == []


@needs("promtool")
def test_the_alert_rules():
    done = subprocess.run(
        ["promtool", "test", "rules", DEPLOY / "prometheus/alerts.test.yml"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@needs("systemd-sysusers")
def test_the_service_gets_a_port_only_when_asked(tmp_path):
    drop_in = tmp_path / "etc/systemd/system/stallwatch.service.d/metrics.conf"
    assert stallwatch("service", "install", "--root", tmp_path).returncode == 0 and not drop_in.exists()
    assert stallwatch("service", "install", "--root", tmp_path, "--metrics", "127.0.0.1:9877").returncode == 0
    assert "STALLWATCH_METRICS=[127.0.0.1]:9877" in drop_in.read_text()
    assert_one_line(stallwatch("daemon", "--metrics", "9877"), 2, "HOST:PORT")


def script(path, *arguments, **env):
    env = {name: str(value) for name, value in env.items()}
    return subprocess.run(
        [DEPLOY / path, *arguments], capture_output=True, text=True, timeout=30, env={"PATH": os.defpath} | env
    )


@pytest.mark.parametrize(
    ("status", "codes"), [(0, [0, 0]), (1, [2, 2]), (2, [2, 2]), (3, [0, 1]), (4, [1, 1]), (5, [2, 2])]
)
def test_the_detectors_plugin_has_that_programs_exit_codes(tmp_path, status, codes):
    rules = json.loads((DEPLOY / "kubernetes/npd-monitor.json").read_text())["rules"]
    (file := tmp_path / "health").write_text(f"{status} {time.time():.0f} words\n")
    assert [script("kubernetes/npd-plugin", *rule["args"], file).returncode for rule in rules] == codes
    (command := tmp_path / "stallwatch").write_text(f"#!/bin/sh\necho words; exit {status}\n")
    command.chmod(0o755)
    path = f"{tmp_path}:{os.defpath}"
    assert [
        script("kubernetes/npd-plugin", *r["args"], tmp_path / "none", PATH=path).returncode for r in rules
    ] == codes


@pytest.mark.parametrize("text", ["4 1790000000 old\n", "", "4 soon words\n"])
def test_a_stale_or_garbled_health_file_is_unknown(tmp_path, text):
    (file := tmp_path / "health").write_text(text)
    assert script("kubernetes/npd-plugin", "drain", file).returncode == 2


@pytest.mark.parametrize("settings", ["STALLWATCH=/nowhere", "if then (", "exit 9"])
def test_the_slurm_scripts_succeed_with_broken_settings(tmp_path, settings):
    (file := tmp_path / "settings").write_text(settings)
    assert [script(f"slurm/{name}", STALLWATCH_SETTINGS=file).returncode for name in ("epilog", "health-check")] == [
        0,
        0,
    ]
