"""Lists the packages, and compiles the BPF programs and the command's launcher. The rest is in pyproject.toml."""

import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Command, find_packages, setup
from setuptools.command.build_py import build_py

FOLDERS = {"stallwatch": "core"} | {
    f"stallwatch.{folder}": folder for folder in ("probes", "analyzers", "daemon", "cli", "systemd")
}
PACKAGES = [*FOLDERS, *(f"{name}.{inner}" for name, folder in FOLDERS.items() for inner in find_packages(folder))]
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


LAUNCHER_SOURCE, LAUNCHER = Path("cli/launcher.c"), Path("build/launcher/stallwatch")
LAUNCHER_FLAGS = ["-Os", "-s", "-target", f"{platform.machine()}-linux-gnu.2.17", "-Wall", "-Werror"]
# A wheel for any machine has no launcher: its command is the Python script itself.
HAS_LAUNCHER = (
    platform.libc_ver()[0] == "glibc"
    and platform.machine() in ("x86_64", "aarch64")
    and not os.environ.get("STALLWATCH_PORTABLE")
)


def compile_c(source: Path, target: Path, flags: list[str]) -> None:
    inputs = [source, Path(__file__), *source.parent.glob("*.h")]
    if target.exists() and all(target.stat().st_mtime > path.stat().st_mtime for path in inputs):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache}
        command = [sys.executable, "-m", "ziglang", "cc", *flags, str(source), "-o", str(target)]
        if subprocess.run(command, env=env).returncode:
            sys.exit(f"cannot compile {source}")  # an editable install would only warn of an exception


class BuildWithBpf(build_py):
    def run(self) -> None:
        for source in sorted(BPF_DIR.glob("*.bpf.c")):
            compile_c(source, source.with_suffix(".o"), [*FLAGS, "-c"])
        # The list of package data may have been made before the objects existed.
        self.__dict__.pop("data_files", None)
        super().run()


class BuildLauncher(Command):
    """Takes the place of `build_scripts`, which would copy the source as it is."""

    def initialize_options(self) -> None:
        self.build_dir: str | None = None

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_scripts", "build_dir"))

    def get_source_files(self) -> list[str]:
        return [str(LAUNCHER_SOURCE)]

    def run(self) -> None:
        compile_c(LAUNCHER_SOURCE, LAUNCHER, LAUNCHER_FLAGS)
        self.mkpath(str(self.build_dir))
        self.copy_file(str(LAUNCHER), str(self.build_dir))


if HAS_LAUNCHER:
    setup(
        packages=PACKAGES,
        package_dir=FOLDERS,
        cmdclass={"build_py": BuildWithBpf, "build_scripts": BuildLauncher},
        entry_points={"console_scripts": [".python-stallwatch = stallwatch.cli.launch:main"]},
        scripts=[str(LAUNCHER_SOURCE)],
        options={"bdist_wheel": {"plat_name": sysconfig.get_platform()}},
    )
else:
    setup(
        packages=PACKAGES,
        package_dir=FOLDERS,
        cmdclass={"build_py": BuildWithBpf},
        entry_points={"console_scripts": ["stallwatch = stallwatch.cli.main:main"]},
    )
