"""Implements `stallwatch status`, which shows the state, backend and overhead of the daemon's probes."""

from pathlib import Path

import click

from stallwatch.cli.connect import open_daemon
from stallwatch.cli.options import Scope, config_option, json_option, server_metrics_option, socket_option
from stallwatch.cli.render import paragraph, to_json
from stallwatch.schema.status import ProbeStatus, Status
from stallwatch.text import count, duration, printable

COLOURS = {"ok": "green", "limited": "yellow", "unavailable": "yellow", "failed": "red", "hung": "red"}


@click.command()
@socket_option
@config_option
@server_metrics_option
@json_option
def status(socket: str | None, config: Path | None, server_metrics: tuple[str, ...], as_json: bool) -> None:
    """Show what stallwatch can see here, and its overhead.

    For a probe that cannot see everything, it says why, and what would enable it.
    """
    with open_daemon(Scope(socket, config, server_metrics=server_metrics)) as daemon:
        if not daemon.socket:  # overhead is measured between two readings
            with daemon.connect() as follower:
                answers = follower.follow()
                next(answers), next(answers)
        report = daemon.client.status()
    click.echo(to_json(report) if as_json else _status_text(report, daemon.socket))


def _status_text(report: Status, socket: str | None) -> str:
    if socket:
        clients = count(report.clients, "client")
        lines = [f"Daemon at {socket}: PID {report.pid}, up {duration(report.uptime_s)}, {clients}"]
    else:
        lines = ["No daemon is running, so this command ran the probes itself."]
    overhead = [f"{report.cpu_share:.2%} of a core"] if report.cpu_share is not None else []
    overhead += [f"{report.rss_bytes / 2**20:.0f} MiB"] if report.rss_bytes else []
    lines.append(printable(f"stallwatch {report.version} on {report.host}: {', '.join(overhead)}"))
    if report.shedding:
        lines.append(click.style(paragraph("Over budget", report.shedding, 12), fg="yellow"))
    if report.store:
        failure = f" (NOT BEING WRITTEN: {report.store_error})" if report.store_error else ""
        lines.append(f"Store: {report.store}{failure}")
    for file in report.damaged_stores:
        message = (
            f"{file} is an earlier store that was found damaged. What could be read of it was carried over."
            " Delete it once you no longer need it."
        )
        lines.append(click.style(paragraph("Damaged", message, 12), fg="yellow"))
    for part, error in report.failures.items():
        message = f"{part} has failed ({error}). The log has the traceback; please report it."
        lines.append(click.style(paragraph("Bug", message, 12), fg="red"))
    lines += ["", f"{'PROBE':<12}{'STATE':<13}{'EVERY':>6}{'CPU':>9}  LOADER"]
    return "\n".join(lines + [line for probe in report.probes for line in _probe_lines(probe)])


def _probe_lines(probe: ProbeStatus) -> list[str]:
    state = click.style(f"{probe.state:<13}", fg=COLOURS.get(probe.state))
    if probe.state == "absent":
        return [f"{probe.name:<12}{state}{probe.reason}"]
    overhead = "-" if probe.cpu_share is None else f"{probe.cpu_share:.3%}"
    notes = [
        probe.reason,
        probe.enable and f"To enable: {probe.enable}",
        probe.dropped and f"{count(probe.dropped, 'event')} dropped",
    ]
    row = f"{probe.name:<12}{state}{probe.interval_s:>4g} s{overhead:>9}  {probe.loader or '-'}"
    return [row, *(paragraph("", note, 12) for note in notes if note)]
