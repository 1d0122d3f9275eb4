"""Installs PyTorch's CUDA build into an environment of its own, and compiles the stand-in libraries under it."""

import subprocess
import sys
from pathlib import Path

from lab.packages import CACHE
from support import nvml

ENVIRONMENT = CACHE / "cuda"
PYTHON = ENVIRONMENT / "bin/python"
# The stand-ins follow the CUDA 13 of this release.
PACKAGES = ("torch==2.14.1", "numpy")
DRIVER, RUNTIME, BLAS, NCCL = "libcuda.so.1", "libcudart.so.13", "libcublas.so.13", "libnccl.so.2"
SOURCES = Path(__file__).parent


def install():
    """Returns the environment's site-packages. The first call takes minutes, and 5.3 GB."""
    stamp, wanted = ENVIRONMENT / "installed", " ".join(PACKAGES)
    if not stamp.exists() or stamp.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
        options = "--quiet", "--disable-pip-version-check", "--no-compile"
        subprocess.run([PYTHON, "-m", "pip", "install", *options, *PACKAGES], check=True)
        stamp.write_text(wanted)
    return next(ENVIRONMENT.glob("lib/python*/site-packages"))


def _imports(packages):
    """The functions that PyTorch's libraries import, as `name@library`."""
    libraries = sorted((packages / "torch/lib").glob("lib*.so"))
    listing = subprocess.run(["nm", "-D", "-u", *libraries], check=True, capture_output=True, text=True)
    return set(listing.stdout.split())


def _compile(folder, name, source, imports=()):
    """Each function in `imports` that `source` lacks gets a body that only succeeds."""
    names = sorted(one.partition("@")[0] for one in imports if one.endswith(f"@{name}"))
    stubs, versions = folder / f"{name}.c", folder / f"{name}.map"
    stubs.write_text("".join(f"__attribute__((weak)) int {one}(void) {{ return 0; }}\n" for one in names))
    versions.write_text(f"{name} {{ global: *; }};")
    linked = [f"-Wl,--version-script={versions}", folder / DRIVER] if name != DRIVER else []
    # With frame pointers a function begins with `push`, as the real ones do, and a uprobe on it costs as little.
    options = "-O0", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{name}"
    subprocess.run(["gcc", *options, "-o", folder / name, SOURCES / source, stubs, *linked], check=True)


def libraries(folder, *, for_torch):
    """Builds the stand-ins, NVML's included, into `folder`."""
    nvml.build(folder)
    imports = _imports(install()) if for_torch else ()
    _compile(folder, DRIVER, "driver.c")
    _compile(folder, RUNTIME, "runtime.c", imports)
    _compile(folder, BLAS, "blas.c", imports)
    _compile(folder, NCCL, "nccl.c", [f"{name}@{NCCL}" for name in imports if name.startswith("nccl")])
    return folder
