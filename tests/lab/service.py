"""The shipped units, in a guest where systemd is PID 1."""

import grp
import json
import os
import re
import signal
import tempfile
import time
from pathlib import Path

from lab import uprobes
from lab.machine import OLDEST_SUITE, Machine
from lab.rig import CORE, Rig
from support import nvml
from support.command import stallwatch, wait_for
from support.services import scrape
from support.stage import NOBODY
from support.webhook import start_webhook

STRICT = "iommu.strict=1 intel_iommu=on,strict"  # Linux 5.10 heeds only the latter
MACHINES = [
    Machine(arch, kernel, suite, arguments=STRICT, drives="a", iommu=True, systemd=True)
    for arch, kernel, suite in (("amd64", 0, OLDEST_SUITE), ("amd64", 0, None), ("arm64", -1, None))
]
NO_BTF = Machine(drives="a", systemd=True, bcc=True, node_mib=2048)
SOCKET = "--socket=/run/stallwatch/stallwatch.sock"


def _user(*groups):
    return ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", f"--groups={','.join(map(str, (NOBODY, *groups)))}"]


def _probes(prefix=()):
    done = stallwatch("status", SOCKET, "--json", prefix=prefix)
    assert not done.returncode, done.stderr
    return {probe["name"]: probe for probe in json.loads(done.stdout)["probes"]}


def _show(rig, name):
    return rig.run(f"systemctl show stallwatch --value -p {name}")


def _names(rig, job, case, prefix):
    def named():
        done = stallwatch("check", SOCKET, "--json", "--pid", job.pid, "--duration", 5, prefix=prefix)
        return done.returncode == 3 and json.loads(done.stdout)["verdicts"][0]["case"] == case

    wait_for(named, lambda: rig.run("journalctl -u stallwatch -n 20"))
    rig.stop(job)
    return True


def _offer_nvml():
    """The stand-in is built only for this machine's architecture."""
    library, drop_in = Path(nvml.__file__).with_name(nvml.LIBRARY), Path("/etc/systemd/system/stallwatch.service.d")
    if library.exists():
        driver = nvml.Driver(library.parent, Path("/etc/nvml-state"))
        drop_in.mkdir(parents=True)
        lines = (f"Environment={name}={value}\n" for name, value in driver.variables.items())
        (drop_in / "nvml.conf").write_text("[Service]\n" + "".join(lines))
    return library.exists()


def _notifies(rig, case):
    """Follows the recipe of docs/alerts.md, and tells whether an open verdict then reaches the webhook."""
    chat, url_file = Path(__file__).parents[1] / "deploy/chat", "/etc/stallwatch/webhook"
    rig.run(f"install -D -m 600 /dev/null {url_file}")
    webhook = start_webhook(rig, Path(url_file))
    rig.run(
        f"install {chat}/stallwatch-notify /usr/local/bin/"
        f" && install -m 644 {chat}/stallwatch-notify.service /etc/systemd/system/"
        " && systemctl enable --now stallwatch-notify"
    )
    return wait_for(
        lambda: any(case in one["text"] for one in webhook.messages), lambda: rig.run("journalctl -u stallwatch-notify")
    )


def check_unit():
    """Returns what was checked, and whether it held."""
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder), 0) as rig:
        disk = rig.nvme()
        with_nvml = _offer_nvml()
        rig.run(
            "ip link set lo up; stallwatch service install --metrics 127.0.0.1:9877 && systemctl enable --now"
            " stallwatch"
        )
        member, pid = _user(grp.getgrnam("stallwatch").gr_gid), int(_show(rig, "MainPID"))
        status = Path(f"/proc/{pid}/status").read_text()
        loaders = [_probes(member)[name]["loader"] or "" for name in ("jobs", "block", "profile", "iommu-wait")]
        hog = rig.neighbour("busy", name="greedy", cpus=[CORE])
        held = {
            "it runs as its own user, under its filter": "Uid:\t0" not in status and "Seccomp:\t2" in status,
            "the ledger, block, profile and IOMMU probes use eBPF": sum("libbpf" in one for one in loaders) == 4,
            "a member of the group is told of a fault": _names(
                rig, rig.job("busy", prefix=member), "cpu-contention", member
            ),
            "another user is refused": "permission denied" in stallwatch("status", SOCKET, prefix=_user()).stderr,
        }
        rig.stop(hog)
        job = rig.job("draw_random", prefix=_user())
        flame = ("flame", SOCKET, "--pid", job.pid, "--format", "folded", "--duration", 6)
        named = re.search(r"draw_random \(.*\] (syscall|\w*getrandom);", stallwatch(*flame).stdout)
        held["it names another user's Python and native frames"] = bool(named)
        rig.stop(job)
        held["as root, the step probes count steps"] = uprobes.counts_steps()
        held["as root, collectives and exits are noted"] = uprobes.notes_collectives_and_exits()
        rig.slow_the_iommu()
        reader = rig.job("read_deep", disk, 64)
        wait_for(lambda: rig.run("journalctl -q STALLWATCH_CASE=iommu-contention"), lambda: _probes()["iommu-wait"])
        rig.stop(reader)
        held["it times the IOMMU, and tells the journal"] = _probes()["iommu-wait"]["state"] == "ok"
        held["the timer supplies the SMART log"] = wait_for(lambda: _probes()["drives"]["state"] == "ok", _probes)
        held["the timer supplies PCI capabilities"] = "0000:" in Path("/run/stallwatch-devices/pci").read_text()
        Path("/dev/kmsg").write_text("NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n")
        held["it reads an Xid that we write to the kernel's log"] = bool(
            wait_for(lambda: rig.run("journalctl -q STALLWATCH_CASE=gpu-fault"), _probes)
        )
        held["it serves metrics"] = any('open{case="gpu-fault"' in name for name in scrape("127.0.0.1:9877"))
        held["the notifier's unit posts a verdict"] = _notifies(rig, "gpu-fault")
        if with_nvml:
            held["its child reads the stand-in NVML"] = _probes()["gpu"]["state"] == "ok"
        os.kill(pid, signal.SIGSTOP)
        wait_for(
            lambda: _show(rig, "NRestarts") == "1" and _show(rig, "ActiveState") == "active",
            lambda: rig.run("journalctl -u stallwatch -n 20"),
            pause_s=1,
        )
        by_watchdog = "Watchdog timeout" in rig.run("journalctl -u stallwatch")
        held["the watchdog restarts a frozen daemon"] = by_watchdog and "libbpf" in _probes()["jobs"]["loader"]
        return held


def check_fallback():
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder), 0) as rig:
        disk = rig.nvme()
        rig.run("stallwatch service install; mount -t tmpfs none /sys/kernel/btf; systemctl start stallwatch")
        end = time.monotonic() + 400  # clang is slow in an emulator
        while time.monotonic() < end and {"hung", "starting"} & {
            _probes()[name]["state"] for name in ("block", "profile")
        }:
            time.sleep(2)
        probes = _probes()
        on_bcc = all("bcc" in (probes[name]["loader"] or "") for name in ("block", "profile"))
        assert on_bcc, (probes, rig.run("journalctl -u stallwatch"))
        held = {"with BTF hidden it falls back to bcc": _show(rig, "NRestarts") == "0"}
        held["bcc's profile names a hot path"] = _names(rig, rig.job("draw_random"), "kernel-hotspot", ())
        rig.cap_drive("a", iops=500)
        rig.neighbour("read_deep", disk, 32)
        held["bcc's issuers name a neighbour"] = _names(rig, rig.job("read_disk", disk), "storage-contention", ())
        return held
