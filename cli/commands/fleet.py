"""Implements `stallwatch fleet`, which groups the findings of many nodes and names the outliers."""

import click

from stallwatch.cli.nodes.options import RemoteOptions, remote_options
from stallwatch.cli.options import NAME, duration_option, json_option, range_options
from stallwatch.cli.progress_bar import progress
from stallwatch.cli.render import to_json
from stallwatch.util.times import Range

JOB_DURATION_S = 10.0


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=NAME)
@remote_options
@click.option(
    "--job", metavar="ID", help="Find this job's straggler: 8812, a program, or the start of its pods' names."
)
@duration_option("--duration", help="With -w, have each node watch for this long; with --job, 10 s by default.")
@range_options
@json_option
def fleet(
    paths: tuple[str, ...], remote: RemoteOptions, job: str | None, duration: float | None, within: Range, as_json: bool
) -> int:
    """Summarise many nodes, and name those that stand out.

    A PATH is a recording, the output of `check --json`, or a folder of them. Exits as `check` does, and with 5 if
    nothing is found but some node's state is unknown.
    """
    from stallwatch.analyzers.cluster.fleet import survey
    from stallwatch.cli.reports.fleet import fleet_text

    if job and remote.nodes and not within:
        duration = duration or JOB_DURATION_S
    nodes = remote.collect_answers(paths, within, duration)[0]
    with progress("Comparing the nodes,"):
        found = survey(nodes, job)
    click.echo(to_json(found) if as_json else fleet_text(found))
    return found.exit_status()
