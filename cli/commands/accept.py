"""Implements `stallwatch accept`, which passes or fails a node by comparing its benchmark results with a reference."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, cast

import click
from msgspec.structs import replace

from stallwatch.cli.connect import load_config
from stallwatch.cli.options import FILE, NAME, Scope, compile_pattern, config_option, json_option, socket_option
from stallwatch.cli.output import check_writable, write_file
from stallwatch.cli.progress_bar import reading
from stallwatch.cli.render import to_json
from stallwatch.cli.result_source import ResultSource
from stallwatch.config import Config
from stallwatch.errors import StallwatchError
from stallwatch.text import count, figure, printable

if TYPE_CHECKING:
    from stallwatch.probes.files.results.training import TrainingLog


class _CommandAfterDashes(click.Command):
    """Keeps the arguments after `--` apart. Click would drop the `--`, which here tells a command from files."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[cut + 1 :]
        return super().parse_args(ctx, args[:cut])


def _save_reference(path: Path, source: ResultSource, config: Config, log: "type[TrainingLog]", as_json: bool) -> None:
    """Saves the results as a reference, and keeps an earlier one as FILE.old."""
    from stallwatch.cli.offline.results import saved_reference

    if path.is_file() and path.stat().st_size and not saved_reference(str(path)):
        path.open("rb").close()  # if it cannot be read, report that instead
        raise StallwatchError(f"{path} exists and is no reference; choose another name")
    runs = source.read(config, log)
    reference = runs.as_reference()
    if path.is_file() and path.stat().st_size:
        write_file(path.with_name(f"{path.name}.old"), path.read_bytes())
    write_file(path, to_json(reference) + "\n")
    settings = f", with {count(len(reference.configuration), 'setting')}" if reference.configuration else ""
    lines = [f"Saved {path}{settings}:"]
    for one in reference.measures:
        mean = sum(one.values) / len(one.values)
        lines.append(f"  {one.name}: {figure(mean)} {one.unit}, {count(len(one.values), 'run')}")
    lines += [f"This node is not flawless: {one.summary}" for one in runs.seen.verdicts if one.alarming]
    click.echo(to_json(reference) if as_json else "\n".join(map(printable, lines)))


@click.command(cls=_CommandAfterDashes)
@click.argument("results", metavar="[RESULT]... [-- CMD]", nargs=-1, type=NAME)
@click.option(
    "--reference",
    "references",
    metavar="REF",
    type=NAME,
    multiple=True,
    help="A saved reference, or a good node's results.",
)
@click.option("--save", metavar="REF", type=FILE, help="Save this node's results as the reference.")
@click.option("--repeat", metavar="N", type=click.IntRange(1, 1000), default=1, help="Run the command this many times.")
@click.option(
    "--min",
    "least",
    metavar="PERCENT",
    type=click.FloatRange(1, 100, min_open=True),
    help="The share of the reference's speed that passes; 95 by default.",
)
@click.option("--here", is_flag=True, help="The results are from this node, so include its settings and faults.")
@click.option(
    "--node", metavar="FILE", type=NAME, help="Take the node's settings and faults from this recording or saved answer."
)
@click.option(
    "--pattern",
    metavar="REGEX",
    callback=compile_pattern,
    help="Find the throughput in a log with this pattern's one group.",
)
@click.option("--time-pattern", metavar="REGEX", callback=compile_pattern, help="Find the step time likewise.")
@click.option("--junit", metavar="FILE", type=FILE, help="Write JUnit XML to this file.")
@socket_option
@config_option
@json_option
def accept(
    results: tuple[str, ...],
    references: tuple[str, ...],
    save: Path | None,
    repeat: int,
    least: float | None,
    here: bool,
    node: str | None,
    pattern: re.Pattern[str] | None,
    time_pattern: re.Pattern[str] | None,
    junit: Path | None,
    socket: str | None,
    config: Path | None,
    as_json: bool,
) -> int:
    """Pass or fail a node by comparing its speed with a good node's.

    A RESULT is the output of nccl-tests, fio's JSON, a training log, or a recording or saved answer with a job's steps;
    several are repeats. Or it runs CMD and watches it. Exits with 0 if the node passes, 3 or 4 if it fails, 5 if the
    runs are too noisy, and 1 if they are unlike.
    """
    from stallwatch.analyzers.cases.below_reference import CASE, ReferenceLimits
    from stallwatch.analyzers.cluster import gate
    from stallwatch.analyzers.registry import read_limits
    from stallwatch.cli.offline.results import read_runs, saved_reference
    from stallwatch.cli.reports import acceptance
    from stallwatch.probes.files.results.training import TrainingLog, with_pattern

    source = ResultSource(
        results, click.get_current_context().meta["command"], repeat, here, node, Scope(socket, config)
    )
    for wrong, why in (
        (bool(references) == bool(save), "give either --reference or --save"),
        (bool(results) == bool(source.command), "give either the files of a result, or -- and a command"),
        (bool(source.command) + here + bool(node) > 1, "a command, --here and --node do not go together"),
        (repeat > 1 and results, "--repeat goes with a command; give a file for each run"),
        (pattern and time_pattern, "give --pattern or --time-pattern, not both"),
        (save and junit, "--junit goes with --reference"),
    ):
        if wrong:
            raise click.UsageError(why)
    for path in filter(None, (save, junit)):
        check_writable(path, map(Path, (*results, *references, *filter(None, [node]))))
    settings, custom = load_config(config), pattern or time_pattern
    log = with_pattern(custom, bool(time_pattern)) if custom else TrainingLog
    if save:
        _save_reference(save, source, settings, log, as_json)
        return 0
    limits = cast(ReferenceLimits, read_limits(settings)[CASE.id])
    try:
        with reading(*references, what="Reference"):
            saved = saved_reference(references[0]) if len(references) == 1 else None
            reference = saved or read_runs(references, settings, log).as_reference()
        runs, drain = source.read(settings, log), CASE.id in settings.tracker.drain_cases
        limits = replace(limits, min_share=least / 100) if least else limits
        answer = gate.accept(reference, runs.measures, runs.seen, limits, drain=drain)
    except StallwatchError as error:
        if junit:  # otherwise a pipeline would read the previous run's file
            write_file(junit, acceptance.junit_error(str(error)))
        raise
    if junit:
        write_file(junit, acceptance.junit(answer))
    click.echo(to_json(answer) if as_json else acceptance.acceptance_text(answer))
    return answer.exit_status([CASE.id])
