"""Writes warnings to standard error. The daemon imports this module, so it must not lead to rich."""

import sys
from contextlib import suppress

import click

from stallwatch.text import printable


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def warn(message: str) -> None:
    """Prints one line on standard error, above the progress bar if one is shown."""
    with suppress(OSError):  # `file` is named because click would otherwise bypass the bar's proxy of the stream
        click.echo(f"stallwatch: {printable(message)}", file=sys.stderr, err=True)
