"""Starts real inference servers on loopback: uvicorn with a PyTorch model, and llama.cpp's."""

import json
import os
import secrets
import shutil
import subprocess
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from unittest import SkipTest
from urllib.parse import urlencode

from support.command import PROJECT, wait_for
from support.launchers import ENVIRONMENT, PYTHON, require_frameworks
from support.services import free_port

APP, MODEL_WRITER = (Path(__file__).with_name(f"model_servers_{name}.py") for name in ("app", "gguf"))
LLAMA = PROJECT / ".lab/llama"


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    log: Path
    host: str = "127.0.0.1"

    @property
    def pid(self):
        return self.process.pid

    def get(self, path):
        connection = HTTPConnection(self.host, self.port, timeout=60)
        try:
            connection.request("GET", path)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()
        finally:
            connection.close()

    def wait_until_ready(self):
        def ready():
            assert self.process.poll() is None, self.log.read_text()
            try:
                return self.get("/health")[0] == 200
            except ConnectionError:
                return False

        wait_for(ready, self.log.read_text)
        return self


class PythonServer(Server):
    def request(self, **knobs):
        """Returns the path and the body of a request, for `load.start_load`."""
        return f"/generate?{urlencode(knobs)}", '{"prompt": "hello"}'

    def set(self, **knobs):
        """Changes knobs of `model_servers_app.py`, by what counts as a health check."""
        assert self.get(f"/health?{urlencode(knobs)}")[0] == 200


class LlamaServer(Server):
    def request(self, tokens=16, stream=0):
        """Returns the path and the body of a request, for `load.start_load`."""
        body = {"prompt": "word1", "n_predict": tokens, "ignore_eos": True, "stream": bool(stream), "temperature": 0}
        return "/completion", json.dumps(body)


def _start(stage, command, cpus, cgroups, prefix):
    log = stage.folder / f"server-{secrets.token_hex(4)}.log"
    joins = "".join(f"echo $$ > {cgroup.folder}/cgroup.procs; " for cgroup in cgroups)
    pin = ["taskset", "-c", ",".join(map(str, cpus))] if cpus else []
    with log.open("w") as file:
        command = ("sh", "-c", f'{joins}exec "$@"', "sh", *prefix, *pin, *command)
        options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, "env": os.environ | ENVIRONMENT}
        return stage.start(*command, **options), log


def python_server(stage, *, cpus=None, cgroups=(), prefix=(), wait=True, python=PYTHON, **options):
    """Starts `model_servers_app.py`. `options` are its options and knobs."""
    if python == PYTHON:
        require_frameworks()
    options = {"port": free_port(), "host": "127.0.0.1"} | options
    command = [python, APP, *(f"{name}={value}" for name, value in options.items())]
    process, log = _start(stage, command, cpus, cgroups, prefix)
    server = PythonServer(process, options["port"], log, options["host"])
    return server.wait_until_ready() if wait else server


def install_llama():
    """Installs llama.cpp from conda-forge and writes its model, once. Returns the program and the model."""
    program, model = LLAMA / "bin/llama-server", LLAMA / "tiny.gguf"
    if not program.exists():
        if not shutil.which("micromamba"):
            raise SkipTest("needs micromamba, to install llama.cpp")
        create = ["micromamba", "create", "-qy", "-p", LLAMA.resolve(), "-c", "conda-forge", "llama.cpp=*=cpu*"]
        subprocess.run(create, check=True, capture_output=True)
    if not model.exists():
        require_frameworks()
        subprocess.run([PYTHON, MODEL_WRITER, model], check=True)
    return program, model


def llama_server(stage, *arguments, slots=1, model=None, cpus=None, cgroups=(), prefix=(), wait=True):
    """Starts llama.cpp's server with one thread, and its metrics. It may install it first, so it is for the lab."""
    (program, tiny), port = install_llama(), free_port()
    command = [program, "--model", model or tiny, "--host", "127.0.0.1", "--port", port, "--metrics", "--threads", 1]
    command += ["--parallel", slots, "--ctx-size", 16384, "--cache-ram", 0, "--offline", *arguments]
    process, log = _start(stage, command, cpus, cgroups, prefix)
    server = LlamaServer(process, port, log)
    return server.wait_until_ready() if wait else server
