"""Implements `stallwatch report`, which writes an HTML or Markdown page on one node or on several."""

import sys
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stallwatch.cli.nodes.options import RemoteOptions, remote_options
from stallwatch.cli.options import (
    FILE,
    NAME,
    Scope,
    duration_option,
    job_option,
    range_options,
    scope_options_with_servers,
)
from stallwatch.cli.output import check_writable, write_file
from stallwatch.cli.progress_bar import progress
from stallwatch.util.times import Range

if TYPE_CHECKING:
    from stallwatch.analyzers.cluster.node_answers import NodeAnswers
    from stallwatch.daemon.history.excerpt import Excerpt

SUFFIXES = {".html": "html", ".htm": "html", ".md": "markdown", ".markdown": "markdown", ".txt": "markdown"}
MAX_NODES_IN_FULL = 3


def _are_several_nodes(paths: Sequence[str]) -> bool:
    """Returns whether the paths hold several recordings or answers, and not mostly one node's logs."""
    from stallwatch.cli.nodes.files import files_in, is_answer_or_recording

    is_node = [is_answer_or_recording(path) for path in islice(files_in(paths), 64)]
    return sum(is_node) > 1 and 2 * sum(is_node) >= len(is_node)


def _fleet_report(found: "tuple[NodeAnswers, dict[str, str]]", job: str | None, within: Range, form: str) -> str:
    """Returns the page on several nodes. The HTML also shows the worst few nodes in full."""
    from stallwatch.analyzers.cluster.fleet import survey
    from stallwatch.cli.reports import html, markdown
    from stallwatch.cli.reports.incident import Incident
    from stallwatch.daemon.history.excerpt import Excerpt, read_excerpt
    from stallwatch.daemon.history.reader import is_history

    (nodes, files), fleet = found, survey(found[0], job)
    if form != "html":
        return markdown.fleet_page(fleet)
    judged = fleet.job
    stragglers = (judged.failure.hosts if judged.failure else judged.straggler_nodes)[:1] if judged else ()
    worst = [*stragglers, *(group.worst for group in fleet.groups if group.verdict.alarming)]
    excerpts = (
        read_excerpt(Path(files[node]), within, profiles=True)
        if node in files and is_history(Path(files[node]))
        else Excerpt(nodes.answers[node])
        for node in list(dict.fromkeys(worst))[:MAX_NODES_IN_FULL]
    )
    return html.fleet_page(fleet, list(map(Incident, excerpts)))


def _node_report(excerpt: "Excerpt", form: str) -> str:
    from stallwatch.cli.reports.incident import Incident

    if form == "html":
        from stallwatch.cli.reports.html import incident_page
    else:
        from stallwatch.cli.reports.markdown import incident_page
    return incident_page(Incident(excerpt))


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=NAME)
@click.option(
    "-o", "--output", metavar="FILE", type=FILE, help="FILE.html or FILE.md. By default, Markdown is printed."
)
@click.option("--format", "form", type=click.Choice(["html", "markdown"]), help="Where the name does not tell.")
@range_options
@duration_option("--duration", help="Watch for this long, and report on that.")
@job_option
@remote_options
@scope_options_with_servers
def report(
    paths: tuple[str, ...],
    output: Path | None,
    form: str | None,
    within: Range,
    duration: float | None,
    jobs: tuple[str, ...],
    remote: RemoteOptions,
    scope: Scope,
) -> None:
    """Write one page on an incident, for people with no access to the node.

    It is on the daemon's last hour unless a range is given; or on PATH, which is a recording, the output of
    `check --json`, or whatever `analyze` reads. Several recordings or answers, or -w, give a page on all those nodes.
    The HTML page needs no network, and the Markdown fits a ticket.
    """
    output = None if output == Path("-") else output
    form = form or (SUFFIXES.get(output.suffix.lower()) if output else "markdown")
    if not form:
        raise click.UsageError("end the output's name in .html or .md, or give --format")
    if output:
        check_writable(output, map(Path, paths))
    if remote.nodes or paths:
        scope.refuse_server_metrics("files or other nodes")
    if remote.nodes or _are_several_nodes(paths):
        if scope.pids or scope.cgroups or scope.config or len(jobs) > 1:
            raise click.UsageError("a report on several nodes takes one --job, and no --pid, --cgroup or --config")
        draw = partial(
            _fleet_report, remote.collect_answers(paths, within, duration), jobs[0] if jobs else None, within
        )
    else:
        from stallwatch.cli.history_source import load_excerpt

        if paths:
            scope.refuse_socket("files")
            if duration:
                raise click.UsageError("--duration does not go with files")
        draw = partial(_node_report, load_excerpt(paths, scope, within, duration, jobs))
    with progress("Writing the page,"):
        page = draw(form)
    if output:
        write_file(output, page)
    else:
        sys.stdout.write(page)
