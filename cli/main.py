"""Finds and runs the subcommand, and turns every failure into one line and an exit status."""

import importlib
import io
import logging
import os
import signal
import sys
from typing import NoReturn

import click

from stallwatch.cli.hangup import end_with_terminal, exit_if_hung_up
from stallwatch.cli.stderr import warn
from stallwatch.errors import StallwatchError, reason
from stallwatch.version import VERSION

# Each command is in the module of its name in `commands/`. The summaries are here so that `--help` imports none.
COMMANDS = {
    "top": "Show a live view of the jobs, the node and the verdicts.",
    "check": "Tell what slows the jobs on this node, now or at an earlier time.",
    "run": "Run a command, and tell where its time went.",
    "watch": "Print verdicts as they open, change and close.",
    "flame": "Draw Python, native and kernel stacks as a flame graph.",
    "stacks": "Print the stacks of a job's ranks, with equal ranks merged.",
    "analyze": "Find the cause in logs, dumps, traces and recordings.",
    "report": "Write a report on an incident, as HTML or Markdown.",
    "export": "Save part of the history as a recording or a timeline.",
    "diff": "Compare a good node or time with a slow one.",
    "fleet": "Summarise many nodes, and name those that stand out.",
    "accept": "Pass or fail a node by comparing its speed with a good node's.",
    "place": "Tell which nodes should take the next job.",
    "slurm": "Tell a Slurm job's owner what it lost.",
    "explain": "Describe one kind of fault (a case), or list them all.",
    "status": "Show what stallwatch can see here, and its overhead.",
    "silence": "Stop a known verdict from raising alerts for a time.",
    "pin": "Keep an incident in the history.",
    "pause": "Release the GPU driver, for a reset or an upgrade.",
    "daemon": "Run the daemon in the foreground.",
    "service": "Install the systemd service.",
    "completion": "Print a shell's completion script.",
}


class LazyCommands(click.Group):
    """Imports a subcommand's module only when that subcommand is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"stallwatch.cli.commands.{cmd_name}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=LazyCommands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(VERSION, prog_name="stallwatch")
@click.pass_context
def stallwatch(ctx: click.Context) -> None:
    """Tells why the GPUs on this node are waiting: the cause, its measured cost and the fix."""
    if ctx.invoked_subcommand not in ("run", "daemon"):  # these two handle their signals and a hangup themselves
        # `watch` never ends, and on a quiet node it writes nothing that could fail.
        ctx.with_resource(end_with_terminal(also_pipe=ctx.invoked_subcommand == "watch"))


class _WarningHandler(logging.Handler):
    """Prints each log record as a one-line warning, without its traceback."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        warn(record.getMessage() + (f": {type(error).__name__}: {error}" if error else ""))


def _fail(message: str, status: int) -> NoReturn:
    warn(message)
    sys.exit(status)


def main() -> NoReturn:
    debug = bool(os.environ.get("STALLWATCH_DEBUG"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("stallwatch").addHandler(logging.StreamHandler() if debug else _WarningHandler())
    try:
        sys.exit(stallwatch.main(prog_name="stallwatch", standalone_mode=False) or 0)
    except click.UsageError as error:
        message = error.format_message().replace("\n\t", " ")  # click lists the choices one to a line
        if len(sys.argv) == 1 or "\n" in message:
            error.show()
            sys.exit(2)
        command = error.ctx.command_path if error.ctx else "stallwatch"
        _fail(f"{message.rstrip('.')} (see {command} --help)", 2)
    except (click.Abort, KeyboardInterrupt):
        exit_if_hung_up()  # its interrupt may come just before or after the command's block
        sys.exit(128 + signal.SIGINT)
    except StallwatchError as error:
        _fail(str(error), 1)
    except Exception as error:
        if debug:
            raise
        if isinstance(error, OSError) and error.filename:
            _fail(f"{error.filename}: {reason(error)}", 1)
        _fail(f"failed: {type(error).__name__}: {reason(error)} (STALLWATCH_DEBUG=1 shows where)", 1)
