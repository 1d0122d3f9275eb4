"""Implements `stallwatch export`, which writes a range of the history as one recording."""

from contextlib import nullcontext
from pathlib import Path

import click

from stallwatch.cli.options import FILE, Scope, duration_option, range_options, scope_options
from stallwatch.cli.output import check_writable, make_file
from stallwatch.cli.progress_bar import progress
from stallwatch.text import count, printable, size
from stallwatch.util.times import Range


@click.command()
@click.argument("path", required=False, type=FILE)
@click.option("-o", "--output", metavar="FILE", type=FILE, required=True, help="The recording to write.")
@click.option("--redact", is_flag=True, help="Replace the names of hosts, users, jobs, paths and the jobs' code.")
@range_options
@duration_option("--duration", help="Watch for this long, and export that.")
@scope_options
def export(path: Path | None, output: Path, redact: bool, within: Range, duration: float | None, scope: Scope) -> None:
    """Write one recording that opens anywhere, with no root.

    It holds the daemon's last hour unless a range is given, or the recording or state folder at PATH. It always holds
    the whole node; --pid and --cgroup name jobs to watch during --duration.
    """
    from stallwatch.cli.history_source import HistorySource, node_history
    from stallwatch.cli.render import period_lines
    from stallwatch.daemon.history import export as recording
    from stallwatch.daemon.history.excerpt import read_excerpt

    if path and (duration or scope.for_recording()):
        raise click.UsageError("--duration, --pid and --cgroup do not go with a recording")
    check_writable(output, [path] if path else [])
    with nullcontext(HistorySource(path, within)) if path else node_history(scope, within, duration) as source:
        check_writable(output, [source.path])
        summary = []

        def write_draft(draft: Path) -> None:
            recording.export(source.path, source.within, draft, redact=redact)
            answer = read_excerpt(draft).answer  # this also checks that the recording opens
            summary.append(f"{output}: {size(draft.stat().st_size)}, {count(len(answer.verdicts), 'verdict')}")
            summary.extend(period_lines(answer.period) if answer.period else ())

        with progress("Writing the recording,"):
            make_file(output, write_draft)
    click.echo(printable("; ".join(summary)), err=True)
