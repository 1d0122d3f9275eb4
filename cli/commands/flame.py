"""Implements `stallwatch flame`, which draws or exports the stacks of the node, its history or a file."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import IO

import click

from stallwatch.cli.look import look_at_node
from stallwatch.cli.options import FILE, Scope, duration_option, job_option, range_options, scope_options
from stallwatch.cli.output import check_writable, make_file
from stallwatch.cli.progress_bar import progress, reading
from stallwatch.cli.stderr import warn
from stallwatch.errors import StallwatchError
from stallwatch.util.profiles import MICROSECONDS, Folded
from stallwatch.util.times import Range, span_text

SUFFIXES = {".folded": "folded", ".txt": "folded", ".json": "speedscope", ".speedscope": "speedscope"}
SUFFIXES |= dict.fromkeys((".pprof", ".pb", ".gz", ".prof"), "pprof")


def _stacks_from_history(path: Path, within: Range, jobs: tuple[str, ...], off_cpu: bool) -> tuple[Folded, str, str]:
    from stallwatch.cli.history_source import history_progress
    from stallwatch.daemon.history.profiles import read_profile

    with history_progress() as note:
        folded, span = read_profile(path, within, jobs, off_cpu=off_cpu, on_progress=note)
    return folded, MICROSECONDS, f", {span_text(*span)}"


def _load_stacks(
    path: Path | None, within: Range, jobs: tuple[str, ...], duration: float | None, off_cpu: bool, scope: Scope
) -> tuple[Folded, str, str]:
    """Returns the folded stacks, their unit, and the words that end the graph's title."""
    if path:
        from stallwatch.daemon.history.reader import is_history

        if duration:
            raise click.UsageError("--duration does not go with a file")
        named = (*scope.for_recording(), *jobs)
        if is_history(path):
            return _stacks_from_history(path, within, named, off_cpu)
        from stallwatch.cli.offline.inputs import read_stacks

        if within or jobs or scope.cgroups or off_cpu:
            raise click.UsageError("of text, only --pid can choose; for a time, use `perf script --time`")
        with reading(path):
            return *read_stacks(str(path), scope.pids, warn), f" in {path.name}"
    if within or jobs:
        from stallwatch.cli.history_source import node_history

        with node_history(scope, within or (Range() if duration else Range("1m")), duration) as source:
            return _stacks_from_history(source.path, source.within, (*scope.jobs, *jobs), off_cpu)
    with look_at_node(scope, duration) as (client, seconds):
        return client.flame(seconds, off_cpu=off_cpu), MICROSECONDS, ""


def _write(file: IO[bytes], form: str, folded: Folded, unit: str, title: str, off_cpu: bool) -> None:
    from stallwatch.cli.flames import formats, svg

    if form == "svg":
        file.write(svg.draw(svg.graph_of(folded, unit, off_cpu=off_cpu), title).encode(errors="backslashreplace"))
    elif form == "pprof":
        formats.write_pprof(file, folded, unit, off_cpu=off_cpu)
    elif form == "speedscope":
        formats.write_speedscope(file, folded, unit, title)
    else:
        formats.write_folded(file, folded)


@click.command()
@click.argument("path", required=False, type=FILE)
@click.option(
    "--format",
    "form",
    type=click.Choice(["svg", "folded", "speedscope", "pprof"]),
    help="By default what the output's name says (.folded, .json, .pb.gz), or else svg.",
)
@click.option("-o", "--output", metavar="FILE", type=FILE, help="By default standard output.")
@duration_option(
    "--duration", help="Sample for this long, at the higher rate. By default the daemon's last minute, or 5 s."
)
@click.option("--off-cpu", is_flag=True, help="Show where the threads of jobs wait, by the time waited.")
@range_options
@job_option
@scope_options
def flame(
    path: Path | None,
    form: str | None,
    output: Path | None,
    duration: float | None,
    off_cpu: bool,
    within: Range,
    jobs: tuple[str, ...],
    scope: Scope,
) -> None:
    """Draw Python, native and kernel stacks as a flame graph.

    It reads the node or its history; or PATH, which is a recording, `perf script` text, folded stacks, or - for
    standard input. Our own stacks are counted in microseconds, and perf's by their period.
    """
    output = None if output == Path("-") else output
    form = form or SUFFIXES.get(output.suffix.lower() if output else "", "svg")
    if output:
        check_writable(output, [path] if path else [])
    elif form in ("svg", "pprof") and sys.stdout.isatty():
        raise click.UsageError("name a file with -o, or use --format folded")
    folded, unit, title_suffix = _load_stacks(path, within, jobs, duration, off_cpu, scope)
    if not folded and off_cpu:
        raise StallwatchError("no waits: no thread of a job was blocked; name a job with --pid or --cgroup")
    if not folded:
        raise StallwatchError(f"no samples: {'the job' if scope.jobs or jobs else 'the node'} was not on a CPU")
    title = f"{'Off' if off_cpu else 'On'}-CPU stacks{title_suffix}"

    def write_draft(draft: Path) -> None:
        with draft.open("wb") as file:
            _write(file, form, folded, unit, title, off_cpu)

    # On a terminal the output shows the progress itself, and a bar would be mixed into it.
    with progress("Drawing," if form == "svg" else "Writing,") if output or not sys.stdout.isatty() else nullcontext():
        if output:
            make_file(output, write_draft)
        else:
            _write(sys.stdout.buffer, form, folded, unit, title, off_cpu)
            sys.stdout.buffer.flush()
