"""Implements `stallwatch watch`, which prints verdicts as they open, change and close."""

from contextlib import suppress

import click

from stallwatch.cli.connect import open_daemon
from stallwatch.cli.options import Scope, json_option, scope_options_with_servers
from stallwatch.cli.render import to_json, verdict_text
from stallwatch.cli.stderr import on_terminal
from stallwatch.text import printable


@click.command()
@scope_options_with_servers
@json_option
def watch(scope: Scope, as_json: bool) -> None:
    """Print verdicts as they open, change and close.

    With --json, each is one object on a line. It runs until Ctrl-C, and exits with 1 if the daemon goes away.
    """
    open_ids = set()
    with suppress(KeyboardInterrupt), open_daemon(scope) as daemon:
        if on_terminal():
            click.echo(f"Watching through {daemon.socket or 'an embedded daemon'}; Ctrl-C ends it.", err=True)
        for verdict in daemon.client.watch():
            if as_json:
                click.echo(to_json(verdict, compact=True))
            elif verdict.state == "open" and verdict.id not in open_ids:
                open_ids.add(verdict.id)
                click.echo(verdict_text(verdict) + "\n")
            else:
                change = "closed" if verdict.state == "closed" else "silenced" if verdict.silenced else "changed"
                click.echo(f"{change} {verdict.case}: {printable(verdict.summary)}\n")
            if verdict.state == "closed":
                open_ids.discard(verdict.id)
