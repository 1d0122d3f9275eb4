"""`stallwatch check`."""

import sys

import click

from stallwatch.cli.connect import load_config, open_daemon
from stallwatch.cli.options import Scope, duration_option, json_option, require_option, scope_options
from stallwatch.cli.render import show_answer

DEFAULT_DURATION_S = 5.0


@click.command()
@duration_option(
    "--duration", help="Watch for this long. By default a daemon answers at once, and without one it takes 5 s."
)
@click.option(
    "--root", "roots", metavar="DIR", multiple=True, help="Read a copied /proc and /sys. Repeat for later snapshots."
)
@require_option
@scope_options
@json_option
def check(duration: float | None, roots: tuple[str, ...], require: tuple[str, ...], scope: Scope, as_json: bool) -> int:
    """Give one answer now.

    Exits with 0 if there is no stall or risk, 3 if there is, 4 if one warrants a drain,
    and 5 if a required case could not be checked.
    """
    if roots:
        from stallwatch.daemon.snapshots import check_trees

        scope.refuse_socket("--root")
        answer = check_trees(roots, load_config(scope.config), scope.pids, scope.cgroups, duration)
    else:
        look_s = duration or DEFAULT_DURATION_S
        with open_daemon(scope, look_s=look_s) as daemon:
            seconds = duration or (0.0 if daemon.socket else look_s)
            if seconds and sys.stderr.isatty():
                click.echo(f"Watching for {seconds:g} s...", err=True)
            answer = daemon.client.check(seconds)
    show_answer(answer, as_json)
    return answer.exit_status(require)
