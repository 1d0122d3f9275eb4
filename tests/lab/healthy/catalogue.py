"""Lists the healthy programs, and how each is started. None needs more than two CPUs."""

import os
import secrets
import socket
import subprocess
import sysconfig
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lab.packages import CACHE
from support.command import wait_for
from support.launchers import OWN_NETWORK
from support.model_servers import install_llama
from support.services import free_port
from support.stage import Stage

BIN = CACHE / "healthy/bin"
PROGRAMS = Path(__file__).with_name("programs")
LIBRARY = Path(sysconfig.get_path("stdlib"))


@dataclass
class Turn:
    """Gives one program its folder, its time and its seed."""

    stage: Stage
    seconds: int
    seed: int

    @property
    def log(self):
        return self.stage.folder / "output.log"

    def start(self, *command):
        folder = self.stage.folder
        env = os.environ | {"HOME": str(folder), "TMPDIR": str(self.stage.public), "PYTHONPATH": str(PROGRAMS)}
        with self.log.open("a") as log:
            return self.stage.start(*command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def script(self, name, *arguments, launcher=(BIN / "python",)):
        return self.start(*launcher, PROGRAMS / f"{name}.py", self.seconds, self.seed, *arguments)

    def serve(self, port, *command):
        server = self.start(*command)

        def listens():
            assert server.poll() is None, self.log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_for(listens, self.log.read_text)


def _script(name, **options):
    return partial(Turn.script, name=name, **options)


def _repeated(command):
    return lambda turn: turn.start("bash", "-ec", f"while ((SECONDS < {turn.seconds})); do {command}; done")


def _build_cpp(turn):
    for unit in range(6):
        headers = "".join(f"#include <{name}>\n" for name in ("regex", "map", "future", "iostream"))
        body = f'bool match{unit}(std::string text) {{ return std::regex_match(text, std::regex("a+{unit}")); }}\n'
        (turn.stage.folder / f"unit{unit}.cpp").write_text(headers + body)
    return _repeated("ls *.cpp | xargs -P2 -n1 g++ -O2 -fPIC -c; g++ -shared *.o")(turn)


def _gunicorn(turn):
    port = free_port()
    turn.serve(port, BIN / "gunicorn", "--workers=2", "--preload", f"--bind=127.0.0.1:{port}", "embeddings:app")
    return turn.script("clients", f"http://127.0.0.1:{port}/embed", 20, '{"size": SIZE}')


def _llama(turn):
    (program, model), port = install_llama(), free_port()
    turn.serve(port, program, "-m", model, "--host", "127.0.0.1", "--port", port, "-t", 1, "-np", 4, "--offline")
    wait_for(lambda: "model loaded" in turn.log.read_text(), turn.log.read_text)
    body = '{"prompt": "word1", "n_predict": SIZE, "ignore_eos": true, "stream": true, "temperature": 0}'
    return turn.script("clients", f"http://127.0.0.1:{port}/completion", 1.5, body)


def _file_server(turn):
    for size in range(1, 501):
        (turn.stage.folder / f"{size}.bin").write_bytes(bytes(size * size * 16))
    port = free_port()
    turn.serve(port, BIN / "python", "-m", "http.server", "--bind", "127.0.0.1", port)
    return turn.script("clients", f"http://127.0.0.1:{port}/SIZE.bin", 40, "")


# Four programs map their large buffers anew again and again. That really costs them time (docs/accuracy.md), and is
# rightly a `kernel-hotspot`, so they run with that verdict's fix.
KEEP_MEMORY = ("env", "MALLOC_TRIM_THRESHOLD_=1073741824", "MALLOC_MMAP_THRESHOLD_=33554432", "MALLOC_MMAP_MAX_=0")
KEEPING_PYTHON = (*KEEP_MEMORY, BIN / "python")
TORCHRUN = (
    *OWN_NETWORK,
    *KEEPING_PYTHON,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--master-addr=127.0.0.1",
)
# Each starts a program, and returns the process whose end is the end of its turn.
KINDS = {
    "trainers": {
        "Transformers": _script("finetune_bert"),
        "Lightning": _script("train_autoencoder", launcher=KEEPING_PYTHON),
        "torchrun": _script("train_lstm", launcher=TORCHRUN),
        "Stable-Baselines3": _script("train_ppo"),
        "GAN": _script("train_gan"),
        "Keras": _script("train_keras", launcher=KEEPING_PYTHON),
        "sweep": _script("sweep"),
        "LightGBM": _script("fit_trees"),
    },
    "data preparation": {
        "tokenizers": _script("tokenize_corpus"),
        "DuckDB": _script("join_tables", launcher=KEEPING_PYTHON),
        "Pillow": _script("shard_images"),
        "generate": _script("generate_text"),
        "tar": _repeated(f"tar -C {LIBRARY} --exclude=site-packages -c . | xz -T2 -1 > all.txz; xz -t all.txz"),
    },
    "compilers": {
        "g++": _build_cpp,
        "torch.compile": _script("compile_models"),
    },
    "servers": {"gunicorn": _gunicorn, "llama.cpp": _llama, "http.server": _file_server},
}
IDLE = "JupyterLab with an open notebook that has trained, and TensorBoard"


def start_idle_programs(turn):
    """Starts the programs that stay open for the whole run."""
    jupyter, board, token = free_port(), free_port(), secrets.token_hex(16)
    options = ("--ip=127.0.0.1", f"--port={jupyter}", f"--IdentityProvider.token={token}", "--allow-root")
    turn.serve(jupyter, BIN / "jupyter-lab", "--no-browser", "--LabApp.extension_manager=readonly", *options)
    turn.serve(board, BIN / "tensorboard", "--logdir=.", "--host=127.0.0.1", f"--port={board}", "--load_fast=false")
    turn.script("notebook_user", jupyter, token)
    wait_for(lambda: "the cell ended: ok" in turn.log.read_text(), turn.log.read_text)
