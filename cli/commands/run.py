"""Implements `stallwatch run`, which starts a command, watches it, and gives the answer when it ends."""

import os
import re
import signal
from contextlib import nullcontext
from pathlib import Path

import click

from stallwatch.cli import hangup
from stallwatch.cli.options import (
    FILE,
    NAME,
    Scope,
    compile_pattern,
    config_option,
    server_metrics_option,
    socket_option,
)
from stallwatch.cli.stderr import warn
from stallwatch.errors import reason

# After a hangup: how long to wait for the job to end from its SIGHUP, and then how long to wait for the answer.
HANGUP_TIMEOUT_S = 1.5


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--json-out", metavar="FILE", type=FILE, help="Write the answer to this file as JSON.")
@click.option("--record", metavar="FILE", type=FILE, help="Save a recording for report, analyze, flame and top.")
@click.option("--json", "as_json", is_flag=True, help="Print the answer as JSON, on standard error.")
@click.option("--steps", is_flag=True, help="Read the job's steps from its output.")
@click.option(
    "--time-pattern",
    metavar="REGEX",
    callback=compile_pattern,
    help="Find the step time in the output with this pattern's one group.",
)
@click.option(
    "--pattern",
    metavar="REGEX",
    callback=compile_pattern,
    help="Find the throughput likewise. Both patterns imply --steps.",
)
@socket_option
@config_option
@server_metrics_option
@click.argument("command", nargs=-1, required=True, type=NAME)
def run(
    json_out: Path | None,
    record: Path | None,
    as_json: bool,
    steps: bool,
    time_pattern: re.Pattern[str] | None,
    pattern: re.Pattern[str] | None,
    socket: str | None,
    config: Path | None,
    server_metrics: tuple[str, ...],
    command: tuple[str, ...],
) -> int:
    """Run a command, and tell where its time went.

    The command keeps its streams, signals and exit status, and runs even if it cannot be watched. The answer goes to
    standard error when it ends.
    """
    from stallwatch.cli.child import Child, exit_as
    from stallwatch.cli.job_output.streams import RelayedStreams
    from stallwatch.cli.run_watcher import Watcher, WatchOptions

    if record and json_out and os.path.abspath(record) == os.path.abspath(json_out):
        raise click.UsageError("--record and --json-out name the same file")
    if pattern and time_pattern:
        raise click.UsageError("give --pattern or --time-pattern, not both")
    if record or config:
        Scope(socket).refuse_socket("--config or --record, which are for probes that the command runs itself")
        socket = None
    if server_metrics:
        Scope(socket).refuse_socket("--server-metrics, which a daemon that already runs cannot take")
        socket = None
    child, has_terminal = Child(command), os.isatty(hangup.STDOUT)
    if not child.path():
        warn(f"{command[0]}: command not found")
        return 127
    own = (custom, bool(time_pattern)) if (custom := pattern or time_pattern) else None
    relayed = RelayedStreams.if_possible() if steps or own else None
    copies = relayed.copies if relayed else None
    scope = Scope(socket, config, server_metrics=server_metrics)
    watcher = Watcher(WatchOptions(scope, record, json_out, as_json, copies, own))
    watcher.wait_until_ready()
    try:
        with relayed.for_job() if relayed else nullcontext((None, None)) as streams:
            watcher.watch(child.start(streams))
    except OSError as error:
        watcher.kill()
        warn(f"cannot run {command[0]}: {reason(error)}")
        return 126
    if has_terminal:
        hangup.on_hangup(hangup.wake_main_thread)
    if (status := child.wait()) is None:
        status = child.wait_at_most(HANGUP_TIMEOUT_S)
    if relayed and status is not None:
        relayed.flush(hurried=child.signalled)
    watcher.finish(HANGUP_TIMEOUT_S if hangup.hung_up.is_set() else None)
    if status is None:  # the job has outlived the terminal, and goes on without us
        hangup.spare_process_group()
        hangup.die_of(signal.SIGHUP)
    return exit_as(status)
