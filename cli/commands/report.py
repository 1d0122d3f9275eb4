"""Implements `stallwatch report`, which writes an HTML or Markdown page on one node or on several."""

import gc
import sys
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Sequence
from contextlib import ExitStack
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
from stallwatch.cli.reports.cover import Cover
from stallwatch.errors import StallwatchError, reason
from stallwatch.util.times import Range

if TYPE_CHECKING:
    from stallwatch.analyzers.cluster.node_answers import NodeAnswers
    from stallwatch.cli.reports.incident import Incident

SUFFIXES = {".html": "html", ".htm": "html", ".md": "markdown", ".markdown": "markdown", ".txt": "markdown"}
MAX_NODES_IN_FULL = 3
MAX_TITLE_CHARS, MAX_NOTES_BYTES = 200, 64 << 10


def _read_notes(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_NOTES_BYTES + 1)
    except OSError as error:
        raise StallwatchError(f"cannot read the notes in {path}: {reason(error)}") from None
    if len(data) > MAX_NOTES_BYTES:
        raise StallwatchError(f"{path}: notes may have at most {MAX_NOTES_BYTES >> 10} KiB")
    text = data.decode("utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise StallwatchError(f"{path}: notes have to be plain text")
    return text


def _cover(title: str, notes: Sequence[str], notes_file: Path | None) -> Cover:
    if len(title) > MAX_TITLE_CHARS:
        raise click.UsageError(f"--title may have at most {MAX_TITLE_CHARS} characters; put the rest in --notes")
    return Cover(" ".join(title.split()), "\n\n".join([*notes, *([_read_notes(notes_file)] if notes_file else [])]))


def _are_several_nodes(paths: Sequence[str]) -> bool:
    """Returns whether the paths hold several recordings or answers, and not mostly one node's logs."""
    from stallwatch.cli.nodes.files import files_in, is_answer_or_recording

    is_node = [is_answer_or_recording(path) for path in islice(files_in(paths), 64)]
    return sum(is_node) > 1 and 2 * sum(is_node) >= len(is_node)


def _fleet_report(
    found: "tuple[NodeAnswers, dict[str, str]]", job: str | None, within: Range, form: str, cover: Cover
) -> str:
    """Returns the page on several nodes. The HTML also shows the worst few nodes in full."""
    from stallwatch.analyzers.cluster.fleet import survey
    from stallwatch.cli.reports import html, markdown
    from stallwatch.cli.reports.incident import Incident, read_incident
    from stallwatch.daemon.history.excerpt import Excerpt
    from stallwatch.daemon.history.reader import is_history

    (nodes, files), fleet = found, survey(found[0], job)
    if form != "html":
        return markdown.fleet_page(fleet, cover)
    judged = fleet.job
    stragglers = (judged.failure.hosts if judged.failure else judged.straggler_nodes)[:1] if judged else ()
    worst = [*stragglers, *(group.worst for group in fleet.groups if group.verdict.alarming)]
    incidents = [
        read_incident(Path(files[node]), within)
        if node in files and is_history(Path(files[node]))
        else Incident(Excerpt(nodes.answers[node]))
        for node in list(dict.fromkeys(worst))[:MAX_NODES_IN_FULL]
    ]
    return html.fleet_page(fleet, incidents, cover)


def _read_node(
    paths: Sequence[str], scope: Scope, within: Range, duration: float | None, jobs: Sequence[str], *, redact: bool
) -> "Incident":
    """Reads the report on one node from these files, or with no `paths`, from this node's history."""
    from stallwatch.cli.hangup import scratch_folder
    from stallwatch.cli.history_source import history_progress, load_excerpt, node_history
    from stallwatch.cli.reports.incident import Incident, read_incident
    from stallwatch.daemon.history.reader import is_history, open_history

    if paths and not (len(paths) == 1 and is_history(Path(paths[0]))):
        if redact:
            raise click.UsageError("--redact takes a recording or this node's history, and no other files")
        return Incident(load_excerpt(paths, scope, within, duration, jobs))
    with ExitStack() as stack:
        if paths:
            path = Path(paths[0])
        else:
            source = stack.enter_context(node_history(scope, within, duration))
            path, within = source.path, source.within
        note = stack.enter_context(history_progress(passes=3 if redact else 1))
        boot = None
        if redact:
            from stallwatch.daemon.history.export import export

            with open_history(path) as history:
                boot = history.segments[-1].boot
            hidden = stack.enter_context(scratch_folder()) / "redacted.rec"
            export(path, within, hidden, redact=True, on_progress=note)
            path, within = hidden, Range()
        return read_incident(path, within, (*scope.jobs, *jobs), note, boot)


def _node_report(incident: "Incident", form: str, cover: Cover) -> str:
    if form == "html":
        from stallwatch.cli.reports.html import incident_page
    else:
        from stallwatch.cli.reports.markdown import incident_page
    return incident_page(incident, cover)


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=NAME)
@click.option(
    "-o", "--output", metavar="FILE", type=FILE, help="FILE.html or FILE.md. By default, Markdown is printed."
)
@click.option(
    "--format", "form", type=click.Choice(["html", "markdown"]), help="The format, if the file's name does not show it."
)
@click.option("--title", metavar="TEXT", default="", help="The page's heading. By default, what happened.")
@click.option("--notes", metavar="TEXT", multiple=True, help="A paragraph of your own, as plain text. May repeat.")
@click.option("--notes-file", metavar="FILE", type=FILE, help="A text file with more notes.")
@click.option(
    "--redact", is_flag=True, help="Replace private names, as `export` does. Your title and notes stay as typed."
)
@range_options
@duration_option("--duration", help="Watch for this long, and report on that.")
@job_option
@remote_options
@scope_options_with_servers
def report(
    paths: tuple[str, ...],
    output: Path | None,
    form: str | None,
    title: str,
    notes: tuple[str, ...],
    notes_file: Path | None,
    redact: bool,
    within: Range,
    duration: float | None,
    jobs: tuple[str, ...],
    remote: RemoteOptions,
    scope: Scope,
) -> None:
    """Write a report on an incident, for people with no access to the node.

    It is on the daemon's last hour unless a range is given; or on PATH, which is a recording, the output of
    `check --json`, or whatever `analyze` reads. Several recordings or answers, or -w, give a page on all those nodes.
    The HTML page needs no network, and the Markdown fits a ticket.
    """
    gc.set_threshold(100_000)  # a long history leaves many objects, and hardly any cycles
    output = None if output == Path("-") else output
    form = form or (SUFFIXES.get(output.suffix.lower()) if output else "markdown")
    if not form:
        raise click.UsageError("end the output's name in .html or .md, or give --format")
    if output:
        check_writable(output, [*map(Path, paths), *([notes_file] if notes_file else [])])
    cover = _cover(title, notes, notes_file)
    if redact and (jobs or scope.cgroups):
        raise click.UsageError("--redact replaces the ids of jobs; choose a job with --pid")
    if remote.nodes or paths:
        scope.refuse_server_metrics("files or other nodes")
    if remote.nodes or _are_several_nodes(paths):
        if scope.pids or scope.cgroups or scope.config or redact or len(jobs) > 1:
            raise click.UsageError(
                "a report on several nodes takes one --job, and no --pid, --cgroup, --config or --redact"
            )
        draw = partial(
            _fleet_report, remote.collect_answers(paths, within, duration), jobs[0] if jobs else None, within
        )
    else:
        if paths:
            scope.refuse_socket("files")
            if duration:
                raise click.UsageError("--duration does not go with files")
        draw = partial(_node_report, _read_node(paths, scope, within, duration, jobs, redact=redact))
    with progress("Writing the page,"):
        page = draw(form, cover)
    if output:
        write_file(output, page)
    else:
        sys.stdout.write(page)
