"""Implements `stallwatch export`, which writes a range of the history as one recording, or as a timeline."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stallwatch.cli.options import FILE, Scope, duration_option, job_option, range_options, scope_options_with_servers
from stallwatch.cli.output import check_writable, make_file
from stallwatch.text import count, duration, printable, size
from stallwatch.util.times import Range

if TYPE_CHECKING:
    from stallwatch.cli.history_source import HistorySource
    from stallwatch.daemon.history.reader import OnProgress

TIMELINE_ENDINGS = (".json", ".json.gz")


def _write_recording(source: "HistorySource", draft: Path, note: "OnProgress", *, redact: bool) -> list[str]:
    """Writes a recording, and returns what to say of it."""
    from stallwatch.cli.render import period_lines
    from stallwatch.daemon.history import export as recording

    period, verdicts = recording.export(source.path, source.within, draft, redact=redact, on_progress=note)
    return [count(verdicts, "verdict"), *period_lines(period)]


def _write_timeline(
    source: "HistorySource", draft: Path, note: "OnProgress", jobs: Sequence[str], *, redact: bool, compress: bool
) -> list[str]:
    """Writes a timeline, and returns what to say of it."""
    import gzip

    from stallwatch.cli.traces.export import write_trace

    with gzip.open(draft, "wb", compresslevel=6) if compress else draft.open("wb") as out:
        held = write_trace(source.path, source.within, out, jobs, redact=redact, on_progress=note)
    steps = f"the steps of {count(held.jobs_with_steps, 'job')}" if held.jobs_with_steps else "no job's steps"
    notes = [f"{steps}, {count(held.verdicts, 'verdict')}"]
    if held.digests_s:
        notes.append(f"of {duration(held.digests_s)} only digests are left, with no single steps")
    if held.damaged:
        notes.append(f"{count(held.damaged, 'damaged minute')} left out")
    if held.shifted_s:
        notes.append(f"the clock was set back, so what followed is drawn {duration(held.shifted_s)} later")
    return notes


@click.command()
@click.argument("path", required=False, type=FILE)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=FILE,
    required=True,
    help="The recording to write, or the timeline: FILE.json or FILE.json.gz.",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["recording", "timeline"]),
    help="The format, if the file's name does not show it.",
)
@click.option("--redact", is_flag=True, help="Replace the names of hosts, users, jobs, paths and the jobs' code.")
@range_options
@duration_option("--duration", help="Watch for this long, and export that.")
@job_option
@scope_options_with_servers
def export(
    path: Path | None,
    output: Path,
    form: str | None,
    redact: bool,
    within: Range,
    duration: float | None,
    jobs: tuple[str, ...],
    scope: Scope,
) -> None:
    """Save part of the history as a recording, or as a timeline for Perfetto.

    It holds the daemon's last hour unless a range is given, or the recording or state folder at PATH. A recording
    always holds the whole node; --pid and --cgroup name jobs to watch during --duration. A timeline has each rank's
    steps and phases, and the verdicts; --job, --pid and --cgroup choose among its jobs.
    """
    from stallwatch.cli.history_source import HistorySource, history_progress, node_history

    name = output.name.lower()
    form = form or ("timeline" if name.endswith(TIMELINE_ENDINGS) else "recording")
    if jobs and form == "recording":
        raise click.UsageError("a recording holds the whole node; --job goes with a timeline, such as -o FILE.json")
    if path and (duration or (scope.for_recording() and form == "recording")):
        raise click.UsageError("--duration, --pid and --cgroup do not go with a recording")
    if path:
        scope.refuse_server_metrics("a recording")
    check_writable(output, [path] if path else [])
    with nullcontext(HistorySource(path, within)) if path else node_history(scope, within, duration) as source:
        check_writable(output, [source.path])
        summary = []

        def write_draft(draft: Path) -> None:
            with history_progress(f"Writing the {form},", passes=2 if redact else 1) as note:
                if form == "timeline":
                    wanted, compress = (*scope.jobs, *jobs), name.endswith(".gz")
                    notes = _write_timeline(source, draft, note, wanted, redact=redact, compress=compress)
                else:
                    notes = _write_recording(source, draft, note, redact=redact)
            summary.append(f"{output}: {size(draft.stat().st_size)}, {'; '.join(notes)}")

        make_file(output, write_draft)
    click.echo(printable(summary[0]), err=True)
