"""Implements `stallwatch top`: chooses a live or a recorded feed, and starts the interface that is in `cli/top/`."""

import sys
from importlib import resources
from pathlib import Path

import click

from stallwatch.cli.connect import open_daemon
from stallwatch.cli.options import FILE, Scope, scope_options_with_servers

DEMOS = {"training": "demo.rec", "server": "demo-server.rec"}


@click.command()
@click.argument("recording", required=False, type=FILE)
@click.option(
    "--demo",
    type=click.Choice(list(DEMOS)),
    is_flag=False,
    flag_value="training",
    help="Show a recording of faults that were staged in an emulated node, under a training job or a server.",
)
@scope_options_with_servers
def top(recording: Path | None, demo: str | None, scope: Scope) -> int:
    """Show a live view of the jobs, the node and the verdicts.

    It attaches to the daemon, or runs an embedded one. Space pauses, and the arrows go back in time. A RECORDING, or a
    state folder, opens at its costliest verdict.
    """
    from stallwatch.cli.top.feeds import Feed, LiveFeed, RecordedFeed

    def show(feed: Feed) -> int:
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise click.UsageError("top needs a terminal; for a script, use check or watch")
        from stallwatch.cli.top.app import TopApp

        app = TopApp(feed)
        try:
            app.run()
        finally:
            feed.close()
        return app.return_code or 0

    if demo and recording:
        raise click.UsageError("--demo does not go with a recording")
    if demo:
        with resources.as_file(resources.files("stallwatch.cli") / DEMOS[demo]) as path:
            return show(RecordedFeed(path, scope.for_recording(), "demo: staged faults"))
    if recording:
        return show(RecordedFeed(recording, scope.for_recording()))
    with open_daemon(scope, history=True) as daemon:
        return show(LiveFeed(daemon, scope.jobs))
