"""Checks each Python function's share of the time against py-spy's, on every interpreter that can be had."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from pathlib import Path

from lab.packages import CACHE
from lab.rig import Rig
from support.command import stallwatch

VERSIONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
POINTS, HZ, SECONDS = 3, 499, 8
FUNCTIONS = ("decode", "normalise", "größe")
_DESCRIBE = "import sys; print(sys.version.split()[0], 'libpython' in open('/proc/self/maps').read())"


def installed():
    """This Python, the distribution's, and pyenv's."""
    found = [sys.executable, "/usr/bin/python3"]
    found += [path for version in VERSIONS for path in Path.home().glob(f".pyenv/versions/{version}.*/bin/python")]
    return list(dict.fromkeys(str(Path(path).resolve()) for path in found if Path(path).exists()))


def at_hand():
    """The installed ones, and those that the lab has fetched."""
    return [*installed(), *map(str, sorted(CACHE.glob("pythons/*/bin/python")))]


def from_conda_forge(version):
    prefix = CACHE / "pythons" / version
    if not prefix.exists() and shutil.which("micromamba"):
        create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", f"python={version}"]
        subprocess.run(create, check=True, capture_output=True)
    return str(prefix / "bin/python") if prefix.exists() else None


def describe(python):
    version, shared = subprocess.check_output([python, "-c", _DESCRIBE], text=True).split()
    return f"{version}, {'shared' if shared == 'True' else 'static'}"


def _shares(folded):
    totals = Counter()
    for stack, _, weight in (line.rpartition(" ") for line in folded.splitlines()):
        names = re.findall(r"(\w+) \([^;]*\.py", stack)
        totals[names[-1] if names else None] += int(weight)
    return {name: round(totals[name] / totals.total(), 3) for name in FUNCTIONS}


def measure(python):
    """Returns `[function, our share, py-spy's]`, from the same seconds."""
    with tempfile.TemporaryDirectory(prefix="stallwatch-lab-") as folder, Rig(Path(folder), 0) as rig:
        rig.keep_off_the_job()
        job = rig.job("three_functions", python=python)
        rig.daemon("--pid", job.pid, "--config", rig.config(f"[profile]\nhz = {HZ}\nburst_hz = {HZ}"))
        stallwatch("check", "--socket", rig.socket)
        record = ["record", "--pid", job.pid, "--duration", SECONDS, "--rate", HZ, "--format", "raw", "--nonblocking"]
        spy = rig.start(
            Path(sysconfig.get_path("scripts"), "py-spy"), *record, "-o", f"{folder}/spied", stdout=subprocess.DEVNULL
        )
        done = stallwatch(
            "flame", "--socket", rig.socket, "--pid", job.pid, "--format", "folded", "--duration", SECONDS
        )
        assert spy.wait() == 0 and done.stdout, done.stderr
        ours, theirs = _shares(done.stdout), _shares(Path(folder, "spied").read_text())
    return [[name, ours[name], theirs[name]] for name in FUNCTIONS]


def wrong(rows):
    return [f"{name}: {ours}, not {theirs}" for name, ours, theirs in rows if abs(ours - theirs) > POINTS / 100]
