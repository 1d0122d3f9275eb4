"""Records an incident of `stallwatch top --demo` in a guest: `PYTHONPATH=tests .venv/bin/python -m lab.demo [server]`.

That of the training job needs the PyTorch that `make test` installs.
"""

import base64
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from lab import images
from lab.guest import Guest
from lab.rig import CORE, Rig
from lab.scenarios import raid, serving
from lab.scenarios.common import NODE
from support.command import PROJECT, answer, stallwatch, wait_for

TORCH, SCRIPT = "/opt/site-packages", "/srv/train.py"


def start_trainer(rig):
    rig.run(f"mkdir -p {TORCH} /srv; mount /dev/vdc {TORCH}")
    shutil.copy(Path(__file__).with_name("demo_job.py"), SCRIPT)
    command = "taskset", "-c", CORE, sys.executable, SCRIPT, raid.make_array(rig, 1, "ab")
    paths = dict.fromkeys(("PYTHONPATH", "LD_LIBRARY_PATH"), TORCH)
    trainer = rig.start(*command, stdout=subprocess.PIPE, env=os.environ | paths)
    assert trainer.stdout.readline() == b"ready\n"
    return trainer


def has_steps(rig):
    return any(job["steps"] for job in answer("check", "--socket", rig.socket)["signals"]["jobs"])


def record():
    with Rig(Path(tempfile.mkdtemp()), 3) as rig:
        rig.keep_off_the_job()
        cgroup, trainer = rig.cgroup(), start_trainer(rig)
        cgroup.add(trainer)
        with rig.paused():
            rig.daemon("--pid", trainer.pid)
        changes = rig.watch("--socket", rig.socket)
        wait_for(lambda: has_steps(rig), pause_s=3)
        time.sleep(10)
        began = time.time()
        time.sleep(25)  # the baseline is final by then
        cgroup.limit_cpu(0.5)
        changes.wait_for(case="cpu-quota")
        time.sleep(10)
        cgroup.limit_cpu(None)
        changes.wait_for(case="cpu-quota", state="closed")
        time.sleep(15)
        raid.rebuild(rig)
        changes.wait_for(case="raid-rebuild", kind="stall")
        time.sleep(22)
        return export(rig, began)


def has_baseline(rig):
    jobs = answer("check", "--socket", rig.socket)["signals"]["jobs"]
    return any(job["requests"] and job["requests"]["baseline_p50_s"] for job in jobs)


def record_server():
    with Rig(Path(tempfile.mkdtemp()), 3) as rig:
        rig.keep_off_the_job()
        server = serving.reads_array(rig)
        with rig.paused():
            rig.daemon("--pid", server.pid)
        changes = rig.watch("--socket", rig.socket)
        wait_for(lambda: has_baseline(rig), pause_s=3)
        began = time.time()
        time.sleep(20)
        raid.rebuild(rig)
        changes.wait_for(case="raid-rebuild", kind="stall")
        time.sleep(25)
        return export(rig, began)


def export(rig, began):
    done = stallwatch("export", "--socket", rig.socket, "--since", f"@{began:.0f}", "-o", rig.folder / "demo")
    assert not done.returncode, done.stderr
    return base64.b64encode((rig.folder / "demo").read_bytes()).decode()


if __name__ == "__main__":
    demo, serves = importlib.import_module("lab.demo"), sys.argv[1:] == ["server"]
    with Guest(NODE) if serves else Guest(replace(NODE, node_mib=2048), images.torch_disk()) as guest:
        recording = base64.b64decode(guest.call(demo.record_server if serves else demo.record))
    (PROJECT / "cli" / ("demo-server.rec" if serves else "demo.rec")).write_bytes(recording)
