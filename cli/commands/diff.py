"""Implements `stallwatch diff`, which compares two nodes or two ranges of time."""

import time
from dataclasses import replace
from pathlib import Path

import click

from stallwatch.cli.connect import is_absent
from stallwatch.cli.options import FILE, NAME, Scope, json_option, socket_option
from stallwatch.cli.output import check_writable, write_file
from stallwatch.cli.progress_bar import progress
from stallwatch.cli.render import to_json
from stallwatch.errors import StallwatchError
from stallwatch.util.times import Range, parse_time


def _parse_side(side: str) -> tuple[list[str], Range]:
    """Splits `PATH`, `SINCE..UNTIL` or `PATH@SINCE..UNTIL` into its path and a range. No path means this node."""
    if not is_absent(side) or ".." not in side:
        return [side], Range()
    at_signs = (index for index, char in enumerate(side) if char == "@" and index)
    path_end = max((index for index in at_signs if not is_absent(side[:index])), default=-1)
    since, _, until = side[path_end + 1 :].partition("..")
    try:
        for text in filter(None, (since, until)):
            parse_time(text, time.time())
    except ValueError as error:
        if path_end < 0 and ("/" in side or "@" in side):
            raise StallwatchError(f"{side.rpartition('@')[0] or side}: no such file or directory") from None
        raise click.UsageError(f"{side} is no file, and no range: {error}") from None
    return [side[:path_end]] if path_end > 0 else [], Range(since or None, until or "now")


@click.command()
@click.argument("a", type=NAME)
@click.argument("b", type=NAME)
@click.option(
    "-o", "--output", metavar="FILE", type=FILE, help="Draw the differential flame graph: FILE.svg, or FILE.html."
)
@click.option("--off-cpu", is_flag=True, help="Draw the jobs' waits into the SVG.")
@socket_option
@json_option
def diff(a: str, b: str, output: Path | None, off_cpu: bool, socket: str | None, as_json: bool) -> None:
    """Tell what changed from a good node or time, A, to a slow one, B.

    Each is a recording, the output of `check --json`, or whatever `analyze` reads; a range of this node's history,
    as in 01:00..01:30 or 10m..now; or a range of a recording, as in node.rec@01:00..01:30.
    """
    from stallwatch.analyzers.history.comparison import ComparedSide, compare
    from stallwatch.cli.history_source import load_excerpt
    from stallwatch.cli.reports.changes import changes_text, scaled_sides

    if output:
        if output.suffix.lower() not in (".svg", ".html", ".htm"):
            raise click.UsageError("end the output's name in .svg or .html")
        check_writable(output, (Path(a), Path(b)))
    first, second = (load_excerpt(paths, Scope(socket), within) for paths, within in map(_parse_side, (a, b)))
    with progress("Comparing,"):
        named = (a, first), (b, second)
        sides = (ComparedSide(name, one.answer, one.digests, one.on_cpu, one.profile_stride) for name, one in named)
        difference = compare(*sides)
    click.echo(to_json(difference) if as_json else changes_text(difference))
    if output and output.suffix.lower() != ".svg":
        from stallwatch.cli.reports.html import changes_page

        with progress("Drawing,"):
            page = changes_page(difference, first, second)
        write_file(output, page)
    elif output:
        from stallwatch.cli.flames import svg
        from stallwatch.cli.flames.difference import difference_graph

        before, after = (side.off_cpu if off_cpu else side.on_cpu for side in (first, second))
        if not (before and after):
            raise StallwatchError(f"no flame graph: {b if before else a} holds no {'waits' if off_cpu else 'profile'}")
        with progress("Drawing,"):
            graph = difference_graph(before, after, (first.watched_s, second.watched_s))
            graph = replace(graph, caption=f"{graph.caption} {scaled_sides(difference)}".rstrip())
            drawn = svg.draw(graph, f"{'Off' if off_cpu else 'On'}-CPU stacks, A: {a}, B: {b}")
        write_file(output, drawn)
