"""Readers of kernel interfaces, on this kernel."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from stallwatch.probes.bpf import perf
from support.command import answer, stallwatch
from support.marks import needs, needs_ebpf, needs_root
from support.stage import WORKLOADS

MSR = Path("/sys/bus/event_source/devices/msr/type")


@needs_ebpf
@pytest.mark.skipif(not MSR.exists(), reason="needs the msr PMU")
def test_a_group_of_msr_counters_is_read_in_one_go():
    tsc = (int(MSR.read_text()), 0)
    leader = perf.open_event(tsc, 0)
    member = perf.open_event(tsc, 0, leader=leader)
    first, second = perf.read_group(leader), perf.read_group(leader)
    os.close(member)
    os.close(leader)
    assert len(first) == 2 and all(after > before for before, after in zip(first, second, strict=True))


@needs_root
@needs("ip")
def test_driver_statistics_are_found_again_when_their_number_changes():
    # A real veth, in namespaces of its own; the RDMA device above it is simulated.
    script = """
import os
from stallwatch.config import Config
from stallwatch.probes.network.driver_statistics import DriverStatistics
from stallwatch.probes.host import Host
from stallwatch.probes.network.nic import NicProbe
from stallwatch.probes.probe import Context

os.makedirs("/sys/class/infiniband/rxe0/ports/1/gid_attrs/ndevs")
open("/sys/class/infiniband/rxe0/ports/1/gid_attrs/ndevs/0", "w").write("v0")
probe = NicProbe(Context(Host(), Config()))
print([nic.name for nic in probe.read(None).nics], probe.loader, probe.limit)
statistics = DriverStatistics("v0", lambda name: name.endswith(("peer_ifindex", "2_drops")))
print(statistics.read())
os.system("ip link del v0; ip link add v0 index 70 numrxqueues 3 numtxqueues 3 type veth peer name v1 index 72")
print(statistics.read())
"""
    setup = 'ip link add v0 index 70 type veth peer name v1 index 71 && mount -t tmpfs none /sys/class && exec "$@"'
    command = ["unshare", "--net", "--mount", "sh", "-c", setup, "sh", sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "['v0'] procfs, ethtool None",
        "{'peer_ifindex': 71}",
        "{'peer_ifindex': 72, 'rx_queue_2_drops': 0}",
    ], done.stderr


@needs_ebpf
@needs("unshare")
@needs("gcc")
def test_a_process_that_opens_an_accelerator_is_found_and_its_forks_are_no_ranks(stage):
    # The device file is a stand-in, in a mount namespace of its own, and so is CUDA's library.
    cuda = stage.public / "libcuda.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", cuda, Path(WORKLOADS).with_name("cuda.c")], check=True)
    stage.daemon("--config", stage.config("interval_s = 0.3"))
    holding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /dev && exec "$@" 9>/dev/nvidia3', "sh"]
    job = stage.workload("workers", "any", prefix=[*holding, "env", f"LD_PRELOAD={cuda}"])
    stage.workload("half_busy", name="monitor", prefix=holding)
    jobs = answer("check", "--socket", stage.socket, "--duration", 2)["signals"]["jobs"]
    (found,) = [entry for entry in jobs if entry["origin"] == "accelerator"]
    assert (found["id"], found["processes"]) == (f"pid:{job.pid}", 2)
    assert [(rank["pid"], rank["accelerators"]) for rank in found["ranks"]] == [(job.pid, ["/dev/nvidia3"])]


@needs_ebpf
@needs("unshare")
def test_inside_a_pid_namespace_it_reads_proc_and_not_the_hosts_pids():
    inside = ["unshare", "--pid", "--fork", "--mount-proc"]
    done = stallwatch("run", sys.executable, WORKLOADS, "trainer", "busy", 3, prefix=inside, input="")
    assert "(trainer, root), over" in done.stderr
    probes = {probe["name"]: probe for probe in answer("status", prefix=inside)["probes"]}
    assert "host's PID namespace" in probes["jobs"]["enable"]


@needs_ebpf
@pytest.mark.parametrize("python", [sys.executable, "/usr/bin/python3"])
def test_a_setting_that_a_job_makes_after_its_start_is_seen(stage, python):
    if not os.path.exists(python):
        pytest.skip(f"needs {python}")
    script = (
        "import os; os.environ['NCCL_ALGO'] = 'Tree'; del os.environ['NCCL_PROTO']; print(flush=True)\nwhile 1: pass"
    )
    job = stage.start(python, "-c", script, env={"NCCL_PROTO": "LL"}, stdout=subprocess.PIPE)
    with job.stdout:
        job.stdout.readline()
    settings = answer("check", "--pid", job.pid, "--duration", 2)["configuration"]["nccl_settings"]
    assert "NCCL_ALGO=Tree" in settings and "NCCL_PROTO" not in settings
