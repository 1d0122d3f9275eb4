"""Implements `stallwatch pin`, which exempts a range of the history from the limits on retention."""

import math

import click

from stallwatch import wire
from stallwatch.cli.options import json_option, range_now, range_options, socket_option
from stallwatch.cli.render import to_json
from stallwatch.client import Client
from stallwatch.schema.verdicts import Pin, unix_time
from stallwatch.text import printable, size
from stallwatch.util.times import Range, span_text


def _pin_line(one: Pin) -> str:
    span = span_text(unix_time(one.since), unix_time(one.until))
    return printable(f"{one.id}  {span}  {size(one.size_bytes)}  {one.reason}".rstrip())


@click.command()
@click.argument("verdict", required=False)
@range_options
@click.option("--reason", metavar="TEXT", default="", help="Why the incident is kept.")
@click.option("--list", "listing", is_flag=True, help="List the pins.")
@click.option("--remove", metavar="ID", help="Remove a pin.")
@socket_option
@json_option
def pin(
    verdict: str | None,
    within: Range,
    reason: str,
    listing: bool,
    remove: str | None,
    socket: str | None,
    as_json: bool,
) -> None:
    """Keep an incident in the history, beyond the limits on age and size.

    It is the VERDICT with this id, which `check --since` shows, from before it opened up to now; or a range.
    """
    if sum(map(bool, (verdict, within, listing, remove))) != 1 or (within and within.since is None):
        raise click.UsageError("give one of: a verdict's id, --since, --list, --remove")
    since, until = (None if math.isinf(moment) else moment for moment in range_now(within))
    with Client(socket or wire.DEFAULT_SOCKET) as client:
        if remove:
            client.unpin(remove)
        if listing or remove:
            pins = client.pins()
            click.echo(to_json(pins) if as_json else "\n".join(map(_pin_line, pins)) or "Nothing is pinned.")
        else:
            added = client.pin(verdict=verdict, since=since, until=until, reason=reason)
            click.echo(to_json(added) if as_json else _pin_line(added))
