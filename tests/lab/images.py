"""Builds a guest's disks: the distribution, a kernel, and the product as pip installs it. All but the last are kept."""

import hashlib
import os
import shutil
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from lab.packages import CACHE, Archive, call, unpack
from support import nvml
from support.command import PROJECT

PACKAGES = (
    *(
        "base-files",
        "base-passwd",
        "bash",
        "busybox-static",
        "coreutils",
        "dash",
        "e2fsprogs",
        "grep",
        "ibverbs-providers",
    ),
    *("iproute2", "kmod", "libbpf1", "libc-bin", "mdadm", "mount", "numactl", "perftest", "python3", "systemd"),
    *("curl", "jq", "nfs-kernel-server", "util-linux"),
)
BOOT_MODULES = ("virtio_pci", "virtio_blk", "virtio_console", "crc32c_generic", "ext4")
MODULES = (
    "crc32_generic",
    "ib_uverbs",
    "loop",
    "nfsd",
    "nfsv4",
    "nvme",
    "raid1",
    "raid456",
    "rdma_rxe",
    "sch_netem",
    "veth",
)
TORCH = ("torch", "torch-*", "torchgen", "functorch", "sympy", "mpmath", "networkx", "typing_extensions.py")
WHEELS = {"amd64": "x86_64", "arm64": "aarch64"}
INIT = Path(__file__).with_name("init.sh")
# The guest runs this machine's distribution, so this Python writes bytecode that the guest's can use.
SYSTEM_PYTHON = "/usr/bin/python3"

archive = cache(Archive)


def _kept(arch, name, *inputs):
    return CACHE / arch / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:8]}"


@contextmanager
def _scratch():
    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def _make_disk(folder, image, spare_mib=64):
    size_mib = int(call("du", "-sm", folder).split()[0]) * 5 // 4 + spare_mib
    unfinished = image.with_suffix(".part")
    unfinished.unlink(missing_ok=True)
    call("mke2fs", "-q", "-t", "ext4", "-b", 4096, "-O", "^has_journal", "-d", folder, unfinished, f"{size_mib}M")
    unfinished.rename(image)


def _compile(folder, seen_as):
    call(SYSTEM_PYTHON, "-m", "compileall", "-qq", "-j0", "-d", seen_as, folder)


def root_disk(arch, bcc_for=None):
    """`bcc_for` is a kernel release: the disk then has bcc, and that kernel's headers."""
    names = (*PACKAGES, "python3-bpfcc") if bcc_for else PACKAGES
    image = _kept(arch, "root", names, bcc_for)
    if image.exists():
        return image
    packages = archive(arch).with_dependencies(names)
    if bcc_for:
        common = bcc_for.removesuffix(arch) + "common"
        packages += archive(arch).fetch([f"linux-headers-{bcc_for}", f"linux-headers-{common}"])
    with _scratch() as root:
        for name in ("bin", "sbin", "lib", "lib64"):
            (root / "usr" / name).mkdir(parents=True)
            (root / name).symlink_to(f"usr/{name}")
        for package in packages:
            unpack(package, root)
        for name in ("passwd", "group"):
            shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)
        (root / "usr/local").mkdir(exist_ok=True)
        for folder in root.glob("usr/lib/python3*"):
            _compile(folder, f"/usr/lib/{folder.name}")
        _make_disk(root, image, spare_mib=256)
    return image


def kernel(arch, release, suite=None):
    """A folder with `vmlinuz` and `initrd`. The latter also carries the modules that the scenarios load."""
    folder = _kept(arch, release, BOOT_MODULES, MODULES, INIT.read_text())
    if folder.exists():
        return folder
    (image,) = archive(arch, suite).fetch([f"linux-image-{release}"])
    (busybox,) = archive(arch).fetch(["busybox-static"])
    with _scratch() as scratch:
        whole, initrd, result = scratch / "whole", scratch / "initrd", scratch / "result"
        (whole / "usr/lib").mkdir(parents=True)
        (whole / "lib").symlink_to("usr/lib")
        unpack(image, whole)
        unpack(busybox, whole)
        call("depmod", "-b", whole, release)

        def copy_modules(names):
            plan = call("modprobe", "-C", os.devnull, "-d", whole, "-S", release, "--show-depends", "-a", *names)
            paths = dict.fromkeys(Path(line.split()[1]) for line in plan.splitlines() if line.startswith("insmod"))
            for path in paths:
                shutil.copy(path, modules)
                if path.suffix == ".xz":
                    call("xz", "-df", modules / path.name)
            return [path.name.removesuffix(".xz") for path in paths]

        modules = initrd / "lib/modules" / release
        modules.mkdir(parents=True)
        (initrd / "boot-modules").write_text("\n".join(copy_modules(BOOT_MODULES)))
        copy_modules(MODULES)
        for name in ("modules.builtin", "modules.builtin.modinfo", "modules.order"):
            shutil.copy(whole / "lib/modules" / release / name, modules)
        call("depmod", "-b", initrd, release)
        shutil.copy(next(whole.glob("**/bin/busybox")), initrd / "busybox")
        shutil.copy(INIT, initrd / "init")
        (initrd / "init").chmod(0o755)
        result.mkdir()
        call("sh", "-c", 'find . | cpio --quiet -o -H newc -R 0:0 > "$0"', result / "initrd", cwd=initrd)
        shutil.copy(whole / f"boot/vmlinuz-{release}", result / "vmlinuz")
        result.rename(folder)
    return folder


def torch_disk():
    """The lab's PyTorch and what it imports, for an amd64 guest with the same version of Python."""
    site = next(CACHE.glob("frameworks/lib/python3*/site-packages"), None)
    if not site:
        raise RuntimeError(f"PyTorch is not installed in {CACHE / 'frameworks'}")
    sources = sorted(path for pattern in TORCH for path in site.glob(pattern))
    image = _kept("amd64", "torch", [path.name for path in sources])
    if not image.exists():
        with _scratch() as folder:
            call("cp", "-a", *sources, folder)
            shutil.copy("/usr/lib/x86_64-linux-gnu/libstdc++.so.6", folder)
            _make_disk(folder, image, spare_mib=512)
    return image


@cache
def _wheel():
    folder = CACHE / "wheel"
    shutil.rmtree(folder, ignore_errors=True)
    with _scratch() as source:  # a build in place would reuse files that have since been removed
        skipped = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tests")
        shutil.copytree(PROJECT, source, ignore=skipped, dirs_exist_ok=True)
        call("env", "STALLWATCH_PORTABLE=1", sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, source)
    return next(folder.glob("*.whl"))


@cache
def product_disk(arch):
    """The guest's /usr/local: stallwatch from its wheel, and the lab."""
    version = call(SYSTEM_PYTHON, "-c", "import sys; print(*sys.version_info[:2], sep='.')").strip()
    image = CACHE / arch / "product"
    with _scratch() as local:
        site = local / f"lib/python{version}/dist-packages"
        platforms = [f"--platform=manylinux{glibc}_{WHEELS[arch]}" for glibc in ("2014", "_2_28")]
        options = ["--no-compile", "--only-binary=:all:", f"--python-version={version}", *platforms]
        call(sys.executable, "-m", "pip", "install", "--target", site, *options, _wheel())
        (site / "bin").rename(local / "bin")
        command = local / "bin/stallwatch"
        command.write_text(f"#!{SYSTEM_PYTHON}\n{command.read_text().partition(chr(10))[2]}")
        for name in ("lab", "support"):
            shutil.copytree(PROJECT / "tests" / name, site / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copytree(PROJECT / "deploy/chat", site / "deploy/chat")
        if WHEELS[arch] == os.uname().machine:
            nvml.build(site / "support")
        _compile(local, "/usr/local")
        _make_disk(local, image)
    return image
