"""Compiles the BPF programs into the package. Everything else is in pyproject.toml."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

BPF_DIR = Path("probes/bpf")
FLAGS = [
    "-O2",
    "-g",  # CO-RE relocations and map definitions travel as BTF
    "-target",
    "bpfel-freestanding",  # one object serves x86-64 and arm64
    "-mcpu=v2",  # newer instruction sets use atomics that Linux 5.10 refuses
    "-fno-unwind-tables",
    "-fno-asynchronous-unwind-tables",
    "-fdebug-compilation-dir=.",
    "-Wall",
    "-Werror",
]


def compile_bpf(source: Path) -> None:
    target = source.with_suffix(".o")
    inputs = [source, Path(__file__), *BPF_DIR.glob("*.h")]
    if target.exists() and all(target.stat().st_mtime > path.stat().st_mtime for path in inputs):
        return
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache}
        command = [sys.executable, "-m", "ziglang", "cc", *FLAGS, "-c", str(source), "-o", str(target)]
        subprocess.run(command, check=True, env=env)


class BuildWithBpf(build_py):
    def run(self) -> None:
        for source in sorted(BPF_DIR.glob("*.bpf.c")):
            compile_bpf(source)
        # The list of package data may have been made before the objects existed.
        self.__dict__.pop("data_files", None)
        super().run()


setup(cmdclass={"build_py": BuildWithBpf})
