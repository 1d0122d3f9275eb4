"""Implements `stallwatch pause`, which has the daemon release the GPU driver for a time."""

import click

from stallwatch import wire
from stallwatch.cli.options import duration_option, json_option, socket_option
from stallwatch.cli.render import to_json
from stallwatch.cli.stderr import warn
from stallwatch.client import Client


@click.command()
@click.argument("probe", type=click.Choice(["gpu"]))
@duration_option("--for", "duration", help="How long, such as 10m.")
@click.option("--end", is_flag=True, help="End the pause now.")
@socket_option
@json_option
def pause(probe: str, duration: float | None, end: bool, socket: str | None, as_json: bool) -> None:
    """Release the GPU driver, for a reset or an upgrade.

    It returns once the daemon no longer holds the driver. It takes root and a running daemon.
    """
    if bool(duration) == end:
        raise click.UsageError("give either --for TIME or --end")
    with Client(socket or wire.DEFAULT_SOCKET) as client:
        until = client.pause(probe, duration or 0.0)
        if until and (error := client.status().store_error):
            warn(f"a restart of the daemon may end this pause, since its state folder cannot be written: {error}")
    message = f"stallwatch has let go of the GPUs until {until}." if until else "stallwatch reads the GPUs again."
    click.echo(to_json({"probe": probe, "until": until}) if as_json else message)
