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
from stallwatch.samples.requests import Requests
from stallwatch.schema.verdicts import Silence
from support.cluster import address, gpus, ranks, samples, with_others
from support.command import PROJECT, assert_one_line, stallwatch
from support.history import CALM
from support.marks import needs
from support.metrics import Metered
from support.request_signals import BY_THE_HOST, requests, slowed
from support.samples import job, rank
from support.services import DEPLOY
from support.stepping_node import SteppingJob

THROTTLED = with_others(samples(), ranks(waits=0.0, quota=0.3))
LOST = '{case="cpu-quota",silenced="false"}'
PRODUCTIVE = "productive_gpu_seconds_total"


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


def of_gpu(node, name, gpu=None):
    return node.series().get(f'{name}{{gpu="{gpu or address(0)}"}}')


def test_steps_are_counted_once_for_a_job_and_the_gauges_follow_a_slowdown():
    node, training = Metered(), SteppingJob(ranks(waits=0.0))
    training.play(node, 3)
    assert of_gpu(node, "step_median_seconds") == pytest.approx(0.25, rel=0.01)
    assert (of_gpu(node, "step_baseline_seconds"), of_gpu(node, "goodput_ratio")) == (None, None)
    training.play(node, 57)
    before = node.series()
    training.play(node, 90, extra_s=0.25)
    after = node.series()
    gauges = ("step_median_seconds", "step_p99_seconds", "step_baseline_seconds", "goodput_ratio", "step_idle_seconds")
    assert [of_gpu(node, name) for name in gauges] == pytest.approx([0.5, 0.5, 0.25, 0.45, 0], abs=0.005)
    assert of_gpu(node, "steps_total") == 60 * 4 + 90 * 2
    phases = {name.split('"')[3]: value for name, value in after.items() if name.startswith("step_seconds_total")}
    assert (sum(phases.values()), phases["input"]) == pytest.approx((150, 420 * 0.025))
    productive_s, held_s = (after[name] - before[name] for name in (PRODUCTIVE, "job_gpu_seconds_total"))
    assert (held_s, productive_s / held_s) == pytest.approx((8 * 90, 0.45), abs=0.01)
    training.play(node, 10, extra_s=99)
    assert of_gpu(node, "step_idle_seconds") == 10
    ended = node.play(1, replace(job(), jobs=())).series()
    assert of_gpu(node, "step_median_seconds") is None and ended[PRODUCTIVE] >= after[PRODUCTIVE]


def test_with_no_steps_gpu_time_is_productive_unless_it_is_lost_and_its_counter_never_falls():
    node = Metered().play(5, *samples())
    values = [node.play(1, *THROTTLED).series()[PRODUCTIVE] for _ in range(40)]
    series = node.series()
    assert values == sorted(values) and not [name for name in series if name.startswith(("step", "goodput"))]
    assert values[-1] == pytest.approx(series["job_gpu_seconds_total"] - series["lost_gpu_seconds_total" + LOST])


def test_new_jobs_make_no_new_series_of_steps():
    node, names = Metered(), set()
    for number in range(5):
        (one,) = job(rank(70 + number)).jobs
        SteppingJob(replace(job(), jobs=(replace(one, id=f"slurm:{number}"),)), second=node.second).play(node, 2)
        names.add(frozenset(name for name in node.series() if name.startswith("step")))
    assert len(names) == 1 and of_gpu(node, "steps_total", "none") == 5 * 8


SERVER = '{gpu="none",port="8000"}'


def test_a_servers_requests_make_histograms_and_gauges():
    series = Metered().play(20, CALM, requests(seconds=0.08)).series()
    bucket = 'request_%s_seconds_bucket{gpu="none",le="%s",port="8000"}'
    assert [series[bucket % ("duration", le)] for le in ("0.05", "0.1", "0.35", "+Inf")] == [0, 760, 800, 800]
    assert [series[bucket % ("first_byte", le)] for le in ("0.01", "0.02", "0.05")] == [0, 760, 800]
    names = ("duration_seconds_sum", "median_seconds", "p99_seconds", "baseline_p99_seconds")
    assert [series[f"request_{name}{SERVER}"] for name in names] == pytest.approx([70.4, 0.08, 0.24, 0.24], rel=0.01)
    assert (series["requests_in_flight" + SERVER], series["server_host_stalled" + SERVER]) == (4, 0)
    assert series["requests_total" + SERVER] == 800


@pytest.mark.parametrize(
    ("fields", "stalled"),
    [
        ({}, 1),
        ({"requests": None}, 1),
        ({"case": "request-latency", "requests": replace(BY_THE_HOST, cause="load")}, 0),
        ({"case": "job-hang", "requests": None}, 0),
        ({"job": "slurm:1"}, 0),
        ({"silenced": Silence(id="1", reason="known", until="")}, 0),
    ],
)
def test_the_autoscalers_metric_is_1_only_while_the_host_is_the_cause(fields, stalled):
    node = Metered().play(1, CALM, requests())
    node.engine.open_verdicts = lambda: [replace(slowed(), **fields)]
    assert node.series()["server_host_stalled" + SERVER] == stalled


def test_unknown_requests_are_absent_and_servers_that_come_and_go_make_few_series():
    node = Metered().play(1, CALM, requests(0, reason="it speaks HTTP/2"))
    assert [name for name in node.series() if SERVER in name] == ["server_host_stalled" + SERVER]
    for port in range(30):
        node.play(1, CALM, requests(ports=(port,)))
    assert node.series()['request_duration_seconds_count{gpu="other",port="other"}'] == 15 * 40
    node.second += 600
    assert not [name for name in node.play(1, CALM, Requests()).series() if name.startswith(("request", "server"))]


def test_each_metric_is_in_the_manual():
    text = (PROJECT / "docs/prometheus.md").read_text()
    assert [name for name in METRICS if f"`{name}`" not in text] == []


@needs("promtool")
def test_the_alert_and_autoscaling_rules():
    tests = sorted(DEPLOY.glob("prometheus/*.test.yml"))
    done = subprocess.run(["promtool", "test", "rules", *tests], capture_output=True, text=True)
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
