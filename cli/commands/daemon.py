"""Implements `stallwatch daemon`, which runs the service in the foreground."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stallwatch import wire
from stallwatch.cli import hangup
from stallwatch.cli.connect import config_of, default_state_dir
from stallwatch.cli.options import FILE, Scope, metrics_option, scope_options_with_servers
from stallwatch.schema.verdicts import Verdict

if TYPE_CHECKING:
    from stallwatch.daemon.metrics.endpoint import Endpoint


def _open_metrics_endpoint(host: str, port: int) -> "Endpoint":
    from stallwatch.daemon.metrics.endpoint import Endpoint

    endpoint = Endpoint(host, port)
    where = f"[{host}]" if ":" in host else host or "0.0.0.0"
    click.echo(f"stallwatch: metrics at http://{where}:{endpoint.server_address[1]}/metrics", err=True)
    return endpoint


@click.command()
@click.option(
    "--state-dir",
    metavar="DIR",
    envvar="STATE_DIRECTORY",
    type=FILE,
    help="Where to keep the history. By default /var/lib/stallwatch for root, else ~/.local/state/stallwatch.",
)
@metrics_option
@click.option(
    "--health-file", metavar="FILE", type=FILE, help="Keep the node's health in this file, for node-problem-detector."
)
@scope_options_with_servers
def daemon(state_dir: Path | None, metrics: tuple[str, int] | None, health_file: Path | None, scope: Scope) -> None:
    """Run the daemon in the foreground.

    It keeps samples and verdicts in the store, logs verdicts, and answers on the socket. SIGTERM ends it.
    """
    from stallwatch.daemon.history.storefile import STORE_NAME
    from stallwatch.daemon.process import footprint, systemd
    from stallwatch.daemon.process.health_file import HealthFile
    from stallwatch.daemon.process.locks import lock_socket, lock_state_dir
    from stallwatch.daemon.process.privileges import give_up_admin
    from stallwatch.daemon.service import Service, raise_file_limit
    from stallwatch.probes.host import Host
    from stallwatch.probes.probe import Context
    from stallwatch.probes.processes.targets import resolve_targets

    host, socket, folder = Host(), Path(scope.socket or wire.DEFAULT_SOCKET), state_dir or default_state_dir()
    has_terminal = os.isatty(hangup.STDOUT) and os.isatty(hangup.STDERR)  # its log goes to stderr
    context = Context(host, config_of(scope, must_be_readable=True))
    footprint.prepare()
    raise_file_limit()
    give_up_admin(context)
    context.targets = resolve_targets(host, scope.pids, scope.cgroups, permanent=True)
    with lock_socket(socket) as listener, lock_state_dir(folder):
        health = HealthFile(health_file) if health_file else None
        endpoint = _open_metrics_endpoint(*metrics) if metrics else None
        service = Service(context, listener=listener, store=folder / STORE_NAME, prune=True)
        if endpoint:
            service.export(endpoint)

        def on_frame(changes: Sequence[Verdict]) -> None:
            if service.node.frames == 1:
                footprint.settle()
                systemd.notify("READY=1")
                click.echo(f"stallwatch: listening on {socket}", err=True)
            elif service.node.frames % footprint.TIDY_EVERY_TICKS == 0:
                footprint.tidy()
            systemd.notify("WATCHDOG=1")  # from the loop itself, so that it stops when the ticks do
            for verdict in changes:
                systemd.log_verdict(verdict)
            if health and (changes or health.due) and not service.node.frames_to_settle(()):
                health.write(service.node.answer((), 0))

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            # Under nohup, SIGHUP stays ignored.
            if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:
                signal.signal(number, lambda *_: service.stop())
        if has_terminal:
            hangup.on_hangup(lambda: hangup.stop_within_grace(service.stop))
        service.run(on_frame)
        systemd.notify("STOPPING=1")
        if endpoint:
            endpoint.stop()
