"""Fills dist/: the sdist, the plain wheel, a wheel that carries this distribution's libbpf, and an offline set."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from email.parser import HeaderParser
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = Path(__file__).resolve().parents[1]
DIST = PROJECT / "dist"
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
LIBBPF = "libbpf.so.1"
BUNDLE = "stallwatch/probes/bpf/bundled"
OLDEST_GLIBC = 17
_OF_GLIBC = re.compile(r"lib(c|m|dl|rt|pthread)\.so|ld-")


@dataclass(frozen=True)
class Library:
    soname: str
    path: Path
    package: str
    source: str
    """The source package and its version, which the LGPL asks a distributor to offer."""
    notices: tuple[Path, ...]


def output_of(*command: object) -> str:
    environment = {**os.environ, "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin", "LC_ALL": "C"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def run_module(*arguments: object) -> None:
    output_of(sys.executable, "-m", *arguments)


def packaged(soname: str, path: Path) -> Library:
    """Debian's notices refer to licence texts that lie elsewhere, so those come too."""
    path = path.resolve()
    # dpkg may know the file by its name from before /lib became a link.
    package = output_of("dpkg-query", "--search", f"*{str(path).removeprefix('/usr')}").partition(": ")[0]
    source = output_of("dpkg-query", "--show", "--showformat=${source:Package}=${source:Version}", package)
    package = package.partition(":")[0]
    notice = Path("/usr/share/doc", package, "copyright")
    if not notice.is_file():
        sys.exit(f"{notice} is missing, and {soname} may not be passed on without it")
    texts = re.findall(r"/usr/share/common-licenses/[\w.-]*\w", notice.read_text())
    return Library(soname, path, package, source, (notice, *map(Path, sorted(set(texts)))))


def libraries() -> list[Library]:
    """libbpf and what it needs beyond glibc, each after those that it needs."""
    if not shutil.which("dpkg-query"):
        sys.exit("The libraries and their notices are taken from Debian or Ubuntu; build there.")
    installed = re.search(rf"\t{re.escape(LIBBPF)} .* => (.*)", output_of("ldconfig", "-p"))
    if not installed:
        sys.exit(f"{LIBBPF} is not installed; install the package libbpf1")
    ordered: dict[str, Library] = {}

    def add(soname: str, path: Path) -> None:
        if soname not in ordered and not _OF_GLIBC.match(soname):
            for name, found in re.findall(r"\t(\S+) => (/\S+)", output_of("ldd", path)):
                add(name, Path(found))
            ordered[soname] = packaged(soname, path)

    add(LIBBPF, Path(installed[1]))
    return list(ordered.values())


def glibc_needed(carried: list[Library]) -> int:
    """The minor number of the newest symbol version that they ask for."""
    contents = b"".join(library.path.read_bytes() for library in carried)
    minors = [int(minor) for minor in re.findall(rb"\0GLIBC_2\.(\d+)", contents)]
    return max(OLDEST_GLIBC, *minors, 36 * (b"\0GLIBC_ABI_DT_RELR" in contents))


def with_libraries(native: Path, carried: list[Library], tag: str) -> Path:
    """Returns the wheel that has this machine's launcher, with the distribution's files added unchanged."""
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(native) as wheel:
        wheel.extractall(scratch)
        for launcher in Path(scratch).glob("*.data/scripts/*"):
            launcher.chmod(0o755)  # zipfile does not keep modes
        (info,), bundle, notices = Path(scratch).glob("*.dist-info"), Path(scratch, BUNDLE), ""
        bundle.mkdir()
        for library in carried:
            shutil.copyfile(library.path, bundle / library.soname)
            (info / "licenses" / library.package).mkdir(exist_ok=True)
            for notice in library.notices:
                shutil.copyfile(notice, info / "licenses" / library.package / notice.name)
                notices += f"License-File: {library.package}/{notice.name}\n"
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
        (bundle / "CONTENTS").write_text("".join(f"{one.soname} from {one.source} of {system}\n" for one in carried))
        # MIT alone no longer describes it.
        _rewrite(info / "METADATA", "License-Expression: .*\n", notices)
        _rewrite(info / "WHEEL", "Root-Is-Purelib: true", "Root-Is-Purelib: false")
        _rewrite(info / "WHEEL", "Tag: .*", f"Tag: py3-none-{tag}")
        run_module("wheel", "pack", "--dest-dir", DIST, scratch)
    return DIST / f"{native.name.rpartition('-')[0]}-{tag}.whl"


def _rewrite(path: Path, pattern: str, replacement: str) -> None:
    text, found = re.subn(pattern, replacement, path.read_text(encoding="utf-8"), count=1)
    if not found:
        sys.exit(f"the wheel's {path.name} has no line {pattern.strip()}")
    path.write_text(text, encoding="utf-8")


def requirements(wheel: Path, python: str) -> list[str]:
    """pip would judge their markers by the Python that runs it, whichever it downloads for."""
    (metadata,) = (path / "METADATA" for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info"))
    wanted = map(Requirement, HeaderParser().parsestr(metadata.read_bytes().decode()).get_all("Requires-Dist", []))
    there = {"python_version": python, "extra": "py-spy"}
    return [f"{one.name}{one.specifier}" for one in wanted if not one.marker or one.marker.evaluate(there)]


def fill_offline(wheel: Path, glibc: int) -> None:
    """With pip itself, which Debian's Python comes without."""
    folder, machine = DIST / "offline", platform.machine()
    folder.mkdir()
    shutil.copy(wheel, folder)
    tags = [*(f"manylinux_2_{minor}" for minor in range(glibc, 4, -1)), "manylinux2014"]
    download = [
        "pip",
        "download",
        "--only-binary=:all:",
        "--dest",
        folder,
        *(f"--platform={t}_{machine}" for t in tags),
    ]
    run_module(*download, "--python-version", PYTHONS[0], "pip")
    for python in PYTHONS:
        run_module(*download, "--python-version", python, *requirements(wheel, python))


def main() -> None:
    carried = libraries()
    glibc = glibc_needed(carried)
    shutil.rmtree(DIST, ignore_errors=True)
    output_of("env", "STALLWATCH_PORTABLE=1", sys.executable, "-m", "build", "--outdir", DIST, PROJECT)
    with tempfile.TemporaryDirectory() as scratch:
        run_module("build", "--outdir", scratch, PROJECT)
        (native,) = Path(scratch).glob("*.whl")
        fill_offline(with_libraries(native, carried, f"manylinux_2_{glibc}_{platform.machine()}"), glibc)
    for path in sorted(DIST.iterdir()):
        size_bytes = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
        print(f"{path.relative_to(PROJECT)}  {size_bytes / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
