"""`stallwatch top`."""

import sys
from pathlib import Path

import click

from stallwatch.cli.connect import open_daemon
from stallwatch.cli.options import Scope, scope_options


@click.command()
@click.argument("recording", required=False, type=click.Path(path_type=Path, readable=False))
@scope_options
def top(recording: Path | None, scope: Scope) -> int:
    """Show the verdicts and the node, live.

    It attaches to the daemon, or runs an embedded one. With a RECORDING, it shows how that ended.
    """
    from stallwatch.cli.top.feeds import Feed, LiveFeed, RecordedFeed

    def show(feed: Feed) -> int:
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise click.UsageError("top needs a terminal; for a script, use check or watch")
        from stallwatch.cli.top.app import Top

        app = Top(feed)
        try:
            app.run()
        finally:
            feed.close()
        return app.return_code or 0

    if recording:
        return show(RecordedFeed(recording, scope.for_recording()))
    with open_daemon(scope) as daemon:
        return show(LiveFeed(daemon))
