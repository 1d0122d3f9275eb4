"""Implements `stallwatch service`, which installs the systemd units and saves device data that takes root to read."""

import os
import shutil
import subprocess
import sys
from importlib import resources
from ipaddress import ip_address
from pathlib import Path

import click

from stallwatch.cli.options import FILE, metrics_option
from stallwatch.cli.output import write_file
from stallwatch.config import DEFAULT_PATH, ConfigError, read_config
from stallwatch.errors import StallwatchError, reason
from stallwatch.probes.host import Host
from stallwatch.util.urls import parse_urls

UNITS = ("stallwatch.service", "stallwatch-devices.service", "stallwatch-devices.timer")
FILES = dict.fromkeys(UNITS, "etc/systemd/system") | {"stallwatch.conf": "etc/sysusers.d"}
PERF_DROP_IN = {"perf.conf": "etc/systemd/system/stallwatch.service.d"}
METRICS_DROP_IN = {"metrics.conf": "etc/systemd/system/stallwatch.service.d"}
SERVERS_DROP_IN = {"server-metrics.conf": "etc/systemd/system/stallwatch.service.d"}
PACKAGED_COMMAND = "/usr/local/bin/stallwatch"


@click.group()
def service() -> None:
    """Install the systemd service."""


@service.command()
@click.option(
    "--root",
    metavar="DIR",
    default="/",
    type=FILE,
    help="Install into this image or package tree, not into the running system.",
)
@metrics_option
def install(root: Path, metrics: tuple[str, int] | None) -> None:
    """Write the systemd units, and create the user and group. It does not start the service."""
    root, command = root.resolve(), Path(sys.argv[0]).resolve()
    live = root == Path("/")
    if live and os.geteuid() != 0:
        raise StallwatchError("installing the service takes root; run it with sudo")
    if not shutil.which("systemd-sysusers"):
        raise StallwatchError("systemd-sysusers is not installed; the service needs systemd")
    paranoid = Host().number("/proc/sys/kernel/perf_event_paranoid") or 0
    files = FILES | (PERF_DROP_IN if live and paranoid > 2 else {}) | (METRICS_DROP_IN if metrics else {})
    servers = _server_addresses(root)
    for name, folder in (files | (SERVERS_DROP_IN if servers else {})).items():
        text = resources.files("stallwatch.systemd").joinpath(name).read_text()
        text = text.replace("=localhost", f"={servers}") if name in SERVERS_DROP_IN else text
        text = text.replace("=ADDRESS", f"=[{metrics[0]}]:{metrics[1]}") if metrics else text
        try:
            (root / folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StallwatchError(f"cannot make {root / folder}: {reason(error)}") from None
        target, text = root / folder / name, text.replace(f"={PACKAGED_COMMAND} ", f"={_quoted(command)} ")
        if target.is_file() and (earlier := target.read_text(errors="replace")) != text:
            write_file(target.with_name(f"{name}.old"), earlier)
            click.echo(f"Kept the earlier file as {target}.old")
        write_file(target, text)
        target.chmod(0o644)
        click.echo(f"Wrote {target}")
    _run_checked("systemd-sysusers", f"--root={root}", str(root / FILES["stallwatch.conf"] / "stallwatch.conf"))
    if live and Path("/run/systemd/system").is_dir():
        _run_checked("systemctl", "daemon-reload")
    if command.is_relative_to("/tmp") or command.is_relative_to("/var/tmp"):
        click.echo(f"Warning: the service has a /tmp of its own, and will not find {command}.", err=True)
    elif any(path.stat().st_uid for path in (command, *command.parents)):
        click.echo(f"Warning: the owner of {command} can change what runs with privileges. Prefer /opt.", err=True)
    click.echo("Start it:          sudo systemctl enable --now stallwatch")
    click.echo("Add an operator:   sudo usermod -aG stallwatch NAME")


@service.command("save-devices", hidden=True)
def save_devices() -> None:
    """Save SMART logs and PCI capabilities for the daemon. stallwatch-devices.timer runs this."""
    from stallwatch.probes import saved
    from stallwatch.probes.pci.probe import save_capabilities
    from stallwatch.probes.storage import smart

    failures = []
    try:
        save_capabilities(Host())
    except OSError as error:
        failures.append(f"the PCI capabilities: {reason(error)}")
    for controller in smart.local_controllers(Host()):
        try:
            saved.save(controller, smart.read_log(controller))
        except OSError as error:
            failures.append(f"the SMART log of {controller}: {reason(error)}")
    if failures:
        raise StallwatchError(f"cannot save {'; '.join(failures)}")


def _server_addresses(root: Path) -> str:
    """Returns what `IPAddressAllow=` needs for the config's `server_metrics`. A name may stand for any address."""
    path = root / DEFAULT_PATH.relative_to("/")
    try:
        hosts = {url.host for url in parse_urls(read_config(path).server_metrics)} if path.exists() else set()
    except ConfigError as error:
        raise StallwatchError(f"{path}: {error}") from None
    try:
        return " ".join(sorted(host if host == "localhost" else str(ip_address(host)) for host in hosts))
    except ValueError:
        return "any"


def _quoted(path: Path) -> str:
    """Returns the path as it must be written in a systemd unit."""
    text = str(path).replace("%", "%%")
    return f'"{text}"' if " " in text else text


def _run_checked(*command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise StallwatchError(f"{command[0]} failed: {(done.stderr.strip().splitlines() or ['no message'])[-1]}")
