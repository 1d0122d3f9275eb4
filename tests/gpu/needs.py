"""Finds what `make test-gpu` needs, and says what is missing. It imports only the standard library."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
SUBPACKAGES = ("probes", "analyzers", "daemon", "cli", "systemd")
IMPORT_LIMIT_S = 60
_TRY_TORCH = """
import importlib.util
if not importlib.util.find_spec("torch"):
    raise SystemExit("has no PyTorch")
import torch
if not torch.version.cuda:
    raise SystemExit(f"has PyTorch {torch.__version__}, which is not built for CUDA")
if not torch.cuda.is_available():
    raise SystemExit(f"has PyTorch {torch.__version__}, which finds no GPU")
print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
"""


class Missing(Exception):
    """Says what is missing, and how to get it."""


def _is_installed(name):
    try:
        return bool(importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        return False


def use_stallwatch(scratch):
    """Makes `stallwatch` importable here and in children: the installed one, or else this checkout's sources."""
    if importlib.util.find_spec("stallwatch"):
        return
    listed = re.search(
        r"^dependencies = \[(.*?)^\]", (PROJECT / "pyproject.toml").read_text(), re.DOTALL | re.MULTILINE
    )
    names = [name for name in re.findall(r'"([\w-]+)', listed[1]) if name != "tomli" or sys.version_info < (3, 11)]
    if lacking := [name for name in names if not _is_installed(name)]:
        raise Missing(
            f"{sys.executable} lacks stallwatch's dependencies: {', '.join(lacking)}.\n"
            "  Run `make install` while there is a network, or set PYTHON to a Python that has them."
        )
    package = scratch / "stallwatch"
    package.mkdir()
    for source in (*(PROJECT / "core").iterdir(), *(PROJECT / name for name in SUBPACKAGES)):
        (package / source.name).symlink_to(source)
    sys.path.insert(0, str(scratch))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(scratch), os.environ.get("PYTHONPATH"))))


def _candidates():
    if chosen := os.environ.get("GPU_PYTHON"):
        return [shutil.which(chosen) or chosen]
    homes = (os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX"))
    folders = [*(f"{home}/bin" for home in homes if home), *os.get_exec_path(), "/opt/conda/bin", "/opt/venv/bin"]
    found = (shutil.which("python3", path=folder) or shutil.which("python", path=folder) for folder in folders)
    # The Python of a virtual environment is a link, so only its folder tells it from the one that it was made of.
    return list({Path(path).parent.resolve(): path for path in (*filter(None, found), sys.executable)}.values())


def find_torch(env):
    """Returns the first Python whose PyTorch sees a GPU, and a line that names both."""
    tried = []
    for python in _candidates():
        try:
            done = subprocess.run(
                [python, "-c", _TRY_TORCH], env=env, capture_output=True, text=True, timeout=IMPORT_LIMIT_S
            )
        except subprocess.TimeoutExpired:
            tried.append(f"{python} did not load PyTorch within {IMPORT_LIMIT_S} s")
        except OSError as error:
            tried.append(f"{python} cannot be run: {error.strerror}")
        else:
            if not done.returncode:
                return python, done.stdout.strip().rpartition("\n")[2]
            tried.append(f"{python} {done.stderr.strip().rpartition(chr(10))[2] or 'crashed'}")
    lines = "".join(f"  {line}\n" for line in tried)
    raise Missing(f"No Python here has a PyTorch that sees a GPU.\n{lines}  Set GPU_PYTHON to one that has.")


def require_nvml():
    import pynvml

    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise Missing(f"There is no NVIDIA driver to ask: {error}.\n  Run it where `nvidia-smi` works.") from None
    if not count:
        raise Missing("NVIDIA's driver lists no GPU.\n  Give this container or Slurm job a GPU.")
