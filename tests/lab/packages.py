"""Fetches the distribution's packages for a guest of either architecture. Nothing is installed on this machine."""

import os
import re
import subprocess
from functools import cached_property

from support.command import PROJECT

CACHE = PROJECT / ".lab"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def _version_order(text):
    return [int(number) for number in re.findall(r"\d+", text)]


def _mirror():
    """Returns the mirror from which this machine gets Debian."""
    return call("apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian").split()[0]


def unpack(package, root):
    """Unlike `dpkg -x`, this follows /lib to /usr/lib."""
    root.mkdir(parents=True, exist_ok=True)
    script = 'dpkg-deb --fsys-tarfile "$1" | tar -x --keep-directory-symlink --exclude=./usr/share/doc -C "$2"'
    call("bash", "-o", "pipefail", "-c", script, "bash", package, root)


class Archive:
    """This machine's apt sources, or those of another `suite` of Debian, with package lists of our own."""

    def __init__(self, arch, suite=None):
        self.arch, self._suite, self.folder = arch, suite, CACHE / arch / (f"apt-{suite}" if suite else "apt")
        for name in ("lists/partial", "archives/partial"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        if not (self.folder / "updated").exists():
            (self.folder / "status").touch()
            if suite:
                (self.folder / "sources.list").write_text(f"deb [signed-by={KEYRING}] {_mirror()} {suite} main\n")
            self._apt("apt-get", "update")
            (self.folder / "updated").touch()

    @cached_property
    def kernels(self):
        """The newest release of each series, oldest series first."""
        names = self._apt("apt-cache", "pkgnames", "linux-image-").split()
        plain = (re.fullmatch(rf"linux-image-((\d+\.\d+)\.\d+(?:-\d+|\+deb\d+)-{self.arch})", name) for name in names)
        found = sorted(filter(None, plain), key=lambda match: _version_order(match[1]))
        if not found:
            raise RuntimeError(f"apt offers no Debian kernel for {self.arch}; remove {CACHE} to ask again")
        return {match[2]: match[1] for match in found}

    def with_dependencies(self, names):
        plan = self._apt("apt-get", "install", "--simulate", "--no-install-recommends", *names)
        return self.fetch(re.findall(r"^Inst (\S+)", plan, re.MULTILINE))

    def fetch(self, names):
        folder = self.folder / "archives"
        if wanted := [name for name in names if not any(folder.glob(f"{name}_*.deb"))]:
            self._apt("apt-get", "download", *wanted, cwd=folder)
        return [next(folder.glob(f"{name}_*.deb")) for name in names]

    def _apt(self, program, *arguments, **options):
        settings = {
            "APT::Architecture": self.arch,
            "APT::Architectures": self.arch,
            "APT::Sandbox::User": "root",
            "Acquire::Languages": "none",
            "Acquire::GzipIndexes": "false",
            "Acquire::Retries": 3,
            "Dir::State": self.folder,
            "Dir::State::status": self.folder / "status",
            "Dir::Cache": self.folder,
        }
        if self._suite:
            settings |= {"Dir::Etc::SourceList": self.folder / "sources.list", "Dir::Etc::SourceParts": os.devnull}
        return call(program, *(f"-o{key}={value}" for key, value in settings.items()), *arguments, **options)
