"""Implements `stallwatch check`, which gives one answer: on the node now, on its history, or on a copied tree."""

import time

import click
from msgspec.structs import replace

from stallwatch.cli.connect import load_config
from stallwatch.cli.look import look_at_node
from stallwatch.cli.options import (
    NAME,
    Scope,
    duration_option,
    json_option,
    range_options,
    require_option,
    scope_options_with_servers,
)
from stallwatch.cli.progress_bar import progress
from stallwatch.cli.render import show_answer
from stallwatch.client import Client
from stallwatch.schema.verdicts import Answer, brief
from stallwatch.util.times import Range

HANG_LOOK_S, MAX_HANG_LOOK_S = 2.0, 20.0


def _answer_from_history(scope: Scope, within: Range) -> Answer:
    from stallwatch.cli.history_source import history_progress, node_history
    from stallwatch.daemon.history.excerpt import read_excerpt

    with node_history(scope, within) as source, history_progress() as note:
        answer = read_excerpt(source.path, source.within, scope.jobs, on_progress=note).answer
    if source.is_live:
        return answer
    # With no daemon, nobody knows that an open verdict still holds.
    return replace(answer, verdicts=tuple(replace(verdict, drain=False) for verdict in answer.verdicts))


def _settle_hangs(client: Client, answer: Answer) -> Answer:
    """Watches on while a job may hang. The node's daemon would have known by now, but ours has only just started."""
    deadline = time.monotonic() + MAX_HANG_LOOK_S
    with progress("A job has stopped; watching whether it hangs,"):
        while time.monotonic() < deadline and any(
            job.pause and job.pause.may_hang for job in answer.signals.jobs or ()
        ):
            answer = client.check(HANG_LOOK_S)
    return answer


@click.command()
@duration_option(
    "--duration", help="Watch for this long. By default a daemon answers at once, and without one it takes 5 s."
)
@click.option(
    "--root",
    "roots",
    metavar="DIR",
    type=NAME,
    multiple=True,
    help="Read a copied /proc and /sys. Repeat for later snapshots.",
)
@range_options
@require_option
@scope_options_with_servers
@click.option("--brief", "is_brief", is_flag=True, help="Print one line that names no job, for a scheduler.")
@json_option
def check(
    duration: float | None,
    roots: tuple[str, ...],
    within: Range,
    require: tuple[str, ...],
    scope: Scope,
    is_brief: bool,
    as_json: bool,
) -> int:
    """Tell what slows the jobs on this node, now or at an earlier time.

    Exits with 0 if there is no stall or risk, 3 if there is, 4 if one warrants a drain,
    and 5 if a required case could not be checked.
    """
    if within:
        if roots or duration:
            raise click.UsageError("--since and --until do not go with --root or --duration")
        answer = _answer_from_history(scope, within)
    elif roots:
        from stallwatch.cli.offline.snapshots import check_trees

        scope.refuse_socket("--root")
        scope.refuse_server_metrics("--root")
        answer = check_trees(roots, load_config(scope.config), scope.pids, scope.cgroups, duration)
    else:
        with look_at_node(scope, duration) as (client, seconds):
            answer = client.check(seconds)
            if seconds and not duration:
                answer = _settle_hangs(client, answer)
    if is_brief and not as_json:
        click.echo(brief(answer))
    else:
        show_answer(answer, as_json)
    return answer.exit_status(require)
