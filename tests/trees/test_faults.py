"""Faults that befall a real daemon, which reads `/proc` here. Those that reach BPF are in `live/test_faults.py`."""

import os
import shutil
import signal
import socket
import subprocess
import sysconfig
from contextlib import ExitStack, suppress

import psutil
import pytest

from stallwatch import Client, wire
from stallwatch.schema.verdicts import unix_time
from support.command import STALLWATCH, wait_for
from support.faults import TWO_NODES, Witness, hostile, is_gone
from support.marks import needs, needs_root
from support.trees import write

pytestmark = needs_root

HELLO = wire.encode(wire.Hello(wire.PROTOCOL))
STEPPED_CLOCK = """
import os, time
real = time.time
time.time = lambda: real() + int(os.readlink(os.environ["CLOCK_OFFSET"]))
"""


def connect(stack, path, data):
    """It sends as much as the socket takes, and never reads."""
    client = stack.enter_context(socket.socket(socket.AF_UNIX))
    client.connect(str(path))
    with suppress(OSError):
        client.send(data, socket.MSG_DONTWAIT)


def test_two_hundred_clients_that_never_read(stage):
    node = Witness(stage)
    manners = (
        b"",
        b"\0\0\0\3abc",
        b"\xff\xff\xff\xff",
        HELLO + b"\0\0\xff\xff" + bytes(60_000),
        HELLO + wire.encode(wire.Follow()),
        HELLO + wire.encode(wire.Watch()),
        HELLO + wire.encode(wire.Check()) * 5000,
        HELLO + wire.encode(wire.Check(jobs=("ab",) * 20_000)) * 3,
    )
    with ExitStack() as stack:
        for data in manners * 25:
            connect(stack, stage.socket, data)
        node.verdicts_flow()
        node.nothing_is_lost()


def test_clients_cannot_take_the_probes_descriptors(stage):
    node = Witness(stage, prefix=["prlimit", "--nofile=128"])
    with ExitStack() as stack:
        for _ in range(200):
            connect(stack, stage.socket, b"")
        node.verdicts_flow()
        node.nothing_is_lost()


def test_a_state_folder_that_fills_up(stage):
    (state := stage.folder / "state").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", state]).returncode:
        pytest.skip("cannot mount a tmpfs")
    stage.callback(subprocess.run, ["umount", "--lazy", state])
    node = Witness(stage)
    with pytest.raises(OSError, match="No space"):
        (state / "filler").write_bytes(bytes(3 << 20))
    with Client(stage.socket) as client:
        wait_for(lambda: client.flush()[1])
        node.verdicts_flow()
        assert "full" in client.status().store_error
    (state / "filler").unlink()
    node.nothing_is_lost()


def test_the_clock_steps_back_and_forth_in_the_daemon_alone(stage):
    def step_to(seconds):
        (stage.folder / "next").symlink_to(str(seconds))
        (stage.folder / "next").replace(stage.folder / "offset")

    step_to(0)
    site = write(stage.folder / "site", {"sitecustomize.py": STEPPED_CLOCK})
    node = Witness(stage, env=os.environ | {"PYTHONPATH": str(site), "CLOCK_OFFSET": str(stage.folder / "offset")})
    began = unix_time(node.told.since)
    for offset_s in (-3600, 400 * 86400):
        step_to(offset_s)
        node.until(lambda answer, offset_s=offset_s: abs(unix_time(answer.time) - began - offset_s) < 600)
        node.verdicts_flow()
    assert node.told.lost.seconds < 600
    node.nothing_is_lost(breaks=["clock step"] * 2)


@needs("ip")
def test_a_cpu_and_a_port_that_come_and_go(stage):
    # The CPU and the RDMA port are simulated. The port's interface is a real veth, in a namespace of its own.
    classes, stat, ticks = stage.folder / "class", stage.folder / "stat", iter(range(1000, 10**6, 10))
    port = {"state": "4: ACTIVE", "rate": 100, "gid_attrs/ndevs/0": "v0", "counters/port_xmit_data": 5}

    def has(cpus, ports):
        def holds(answer):
            with stat.open("r+") as file:  # the daemon keeps it open
                now = next(ticks)
                file.write("".join(f"cpu{cpu} {now} 0 0 {now} 0 0 0 0 0 0\n" for cpu in cpus).ljust(200))
            signals = answer.signals
            names = [one.name for one in (*(signals.rdma or ()), *(signals.nics or ()))]
            return signals.cpu and (list(signals.cpu.cpus), names) == (cpus, ports)

        node.until(holds)

    def come(*commands):
        for command in commands:
            subprocess.run(["nsenter", f"--target={node.daemon.pid}", "--net", "ip", *command.split()], check=True)

    write(stage.folder, {"stat": "cpu0 1 0 0 1 0 0 0 0 0 0", "class/infiniband/rxe9/ports/1/state": "1: DOWN"})
    mounts = f'mount --bind {classes} /sys/class; mount --bind {stat} /proc/stat; exec "$@"'
    config = 'loader = "procfs"\nprobes.nic.interval_s = 0.05'
    node = Witness(stage, config, prefix=["unshare", "--net", "--mount", "sh", "-ec", mounts, "sh"])
    come("link add v0 type veth peer name v1")
    write(classes / "infiniband/rxe0/ports/1", port)
    has([0, 1], ["rxe0:1", "rxe9:1", "v0"])
    come("link delete v0")
    shutil.rmtree(classes / "infiniband/rxe0")
    has([0], ["rxe9:1"])
    node.verdicts_flow()
    node.nothing_is_lost()


def test_a_job_whose_files_have_names_that_are_no_text(stage):
    node = Witness(stage)
    log = write(stage.folder, {os.fsdecode(b"\xff\x1b/hcl.log"): "[HCL] Gaudi-direct is disabled"})
    job = hostile(stage, "holds", *log.glob("*/hcl.log"), env=TWO_NODES | {"HCCL_OVER_OFI": "1"})
    with Client(stage.socket) as client:
        client.track(pids=[job.pid])
        node.until(lambda answer: any(verdict.case == "host-memory-bounce" for verdict in answer.verdicts))
        node.verdicts_flow()
    node.nothing_is_lost()


def test_a_job_whose_settings_are_made_to_be_slow_to_read(stage):
    node = Witness(stage)
    slow = '"' + '\\"' * 2_000_000 + '\n"force_compat_mode": true'
    files = write(stage.folder, {"cufile.json": slow, "cufile.log": "", "cache": "/" * 4_000_000})
    env = TWO_NODES | {"CUFILE_ENV_PATH_JSON": str(files / "cufile.json"), "PATH": os.environ["PATH"]}
    inside = ["unshare", "--mount", "sh", "-ec", f'mount --bind {files}/cache /etc/ld.so.cache; exec "$@"', "sh"]
    job = hostile(stage, "holds", files / "cufile.log", prefix=inside, env=env)
    with Client(stage.socket) as client:
        client.track(pids=[job.pid])
        node.until(lambda answer: any(verdict.case == "gds-fallback" for verdict in answer.verdicts))
        node.verdicts_flow()


@pytest.mark.skipif(not shutil.which("py-spy", path=sysconfig.get_path("scripts")), reason="needs py-spy")
def test_py_spy_does_not_outlive_a_kill(stage):
    job, config = stage.workload("half_busy"), stage.config('interval_s = 0.1\nloader = "procfs"')
    command = stage.start(STALLWATCH, "check", "--pid", job.pid, "--duration", 600, "--config", config)
    spy, *_ = wait_for(lambda: [one for one in psutil.Process(command.pid).children() if one.name() == "py-spy"])
    wait_for(lambda: spy.num_threads() > 1)
    spy.send_signal(signal.SIGSTOP)  # or its round would end by itself
    command.kill()
    wait_for(lambda: is_gone(spy))


def test_a_state_folder_that_is_read_only_from_the_start(stage):
    node = Witness(stage)
    with Client(stage.socket) as client:
        silence = client.silence(case="cpu-quota", reason="known", duration_s=600)
        client.flush()
    stage.stop(node.daemon)
    state = node.state
    node.start(prefix=["unshare", "--mount", "sh", "-ec", f'mount --bind -o ro {state} {state}; exec "$@"', "sh"])
    node.verdicts_flow()
    assert node.told.silenced == silence
    with Client(stage.socket) as client:
        assert "read-only" in client.status().store_error
    subprocess.run(
        ["nsenter", f"--target={node.daemon.pid}", "--mount", "mount", "-o", "remount,bind,rw", state], check=True
    )
    node.nothing_is_lost()
