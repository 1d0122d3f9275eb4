"""Compares a server's start, and llama.cpp's own metrics, as the daemon gives them, with the server's own account."""

import json
import os
import secrets
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from stallwatch import Client, wire
from stallwatch.config import DEFAULT_PATH
from support.command import stallwatch, wait_for
from support.launchers import PYTHON
from support.load import start_load
from support.model_servers import MODEL_WRITER, install_llama, llama_server, python_server
from support.server_pages import page_server, reply, vllm
from support.stage import Stage

MIB = 1 << 20
LIMIT_BYTES_PER_S = 16 * MIB
HIDDEN = 20480  # gives a model of 245 MiB
MAX_ERROR = 0.15
STARTS = ("python-read", "llama-mmap", "llama-read", "python-fuse")


@contextmanager
def _stage():
    with tempfile.TemporaryDirectory(prefix="stallwatch-lab-") as folder, Stage(Path(folder)) as stage:
        yield stage


def _model_on_a_disk(stage):
    """Returns a model that is not in the page cache, and its device."""
    install_llama()
    device, mount = stage.loop_device(mib=400), stage.folder / "models"
    mount.mkdir()
    subprocess.run(["mkfs.ext4", "-q", device], check=True)
    subprocess.run(["mount", device, mount], check=True)
    stage.callback(subprocess.run, ["umount", "--lazy", mount], check=True)
    subprocess.run([PYTHON, MODEL_WRITER, model := mount / "model.gguf", str(HIDDEN)], check=True)
    with model.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return model, device


def _model_on_fuse(stage):
    (mount := stage.folder / "bucket").mkdir()
    stage.panel.server_s = 0.02
    stage.workload("serve", "fuse", stage.panel_path, mount, name="slowfs")
    stage.callback(subprocess.run, ["umount", "--lazy", "--no-canonicalize", mount], check=True)
    return mount / secrets.token_hex(4)


def _signal(client, server, field):
    """Returns a field of the server's job, once it has one. The daemon has to find that job by itself."""

    def found():
        jobs = client.check(1).signals.jobs or ()
        return next((getattr(job, field) for job in jobs if job.id.endswith(f":{server.pid}")), None)

    return wait_for(found, server.log.read_text)


def check_start(name):
    """Has a server load its model behind an I/O limit or from FUSE, and asks the daemon for its start afterwards."""
    with _stage() as stage:
        if name == "python-fuse":
            model, cgroups = _model_on_fuse(stage), []
            source = f"FUSE {model.parent}"
        else:
            (model, device), cgroups = _model_on_a_disk(stage), [stage.cgroup("io")]
            cgroups[0].limit_io(device, "rbps", LIMIT_BYTES_PER_S)
            source = device.name
        stage.daemon()
        began = time.monotonic()
        if name.startswith("python"):
            server = python_server(stage, weights=model, cgroups=cgroups)
        else:
            server = llama_server(stage, *["--no-mmap"] * (name == "llama-read"), model=model, cgroups=cgroups)
        ready_s = time.monotonic() - began
        with Client(stage.socket) as client:
            client.check(4)  # the wait for a first request must not count
            start_load(stage, server, server.request(tokens=2), rate=4)
            start = _signal(client, server, "start")
        said = f"ready after {ready_s:.1f} s with {model.stat().st_size / MIB:.0f} MiB; {start}"
    assert abs(start.seconds / ready_s - 1) < MAX_ERROR and start.read_from == source, said
    if cgroups:
        assert start.throttled and abs(start.bytes_per_s / LIMIT_BYTES_PER_S - 1) < MAX_ERROR, said
    return said


def check_llama_metrics():
    """Three clients share one slot, so one request runs and two wait."""
    with _stage() as stage:
        server = llama_server(stage)
        stage.daemon("--server-metrics", f"127.0.0.1:{server.port}")
        load = start_load(stage, server, server.request(tokens=400), clients=3)
        with Client(stage.socket) as client:
            _signal(client, server, "server")
            began = time.monotonic()
            jobs = client.check(10).signals.jobs
            token_s = (time.monotonic() - began) / (400 * len(load.replies(began)))
    (own,) = [job.server for job in jobs if job.id.endswith(f":{server.pid}")]
    said = f"{1000 * token_s:.2f} ms a token by the client's clock; {own}"
    assert own.server == "llama.cpp" and own.waiting in (1, 2), said
    assert abs(own.between_tokens_s / token_s - 1) < MAX_ERROR, said
    return said


def check_service():
    """In a guest with systemd: the unit's sandbox keeps a page out until `service install` has seen its URL."""

    def scrape():
        probes = json.loads(stallwatch("status", "--socket", wire.DEFAULT_SOCKET, "--json").stdout)["probes"]
        return next(probe for probe in probes if probe["name"] == "scrape")

    def run(command):
        subprocess.run(command, shell=True, check=True, capture_output=True)

    run("ip link set lo up && stallwatch service install")
    with page_server(lambda number: [reply(vllm(number))]) as (port, requests):
        DEFAULT_PATH.parent.mkdir(exist_ok=True)
        DEFAULT_PATH.write_text(f'server_metrics = ["127.0.0.1:{port}"]')
        run("systemctl restart stallwatch")
        refused = wait_for(lambda: (probe := scrape())["reason"] and probe)
        assert "service install" in refused["enable"] and not requests, refused
        run("stallwatch service install && systemctl restart stallwatch")
        wait_for(lambda: len(requests) > 1 and scrape()["state"] == "ok", scrape)
    return refused["reason"]
