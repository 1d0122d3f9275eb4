"""Implements `stallwatch analyze`, which gives the verdicts of logs, dumps and recordings."""

import sys
from pathlib import Path

import click

from stallwatch.cli.connect import load_config
from stallwatch.cli.options import NAME, config_option, job_options, json_option, range_options, require_option
from stallwatch.cli.progress_bar import reading
from stallwatch.cli.render import answer_text, to_json
from stallwatch.util.times import Range


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, type=NAME)
@range_options
@click.option("--rejudge", is_flag=True, help="Judge a recording's samples again, with this version and --config.")
@click.option("--all", "in_full", is_flag=True, help="Print each verdict of many nodes, and do not merge equal ones.")
@require_option
@job_options
@config_option
@json_option
def analyze(
    paths: tuple[str, ...],
    within: Range,
    rejudge: bool,
    in_full: bool,
    require: tuple[str, ...],
    pids: tuple[int, ...],
    cgroups: tuple[str, ...],
    config: Path | None,
    as_json: bool,
) -> int:
    """Find the cause in logs, dumps, traces and recordings.

    A PATH is a file, a folder, an archive, or - for standard input. Files are known by their content: NCCL and HCL
    logs, dmesg, lspci -vvv, nvidia-smi -q, perf script, copies of /proc and /sys, sosreports and more. A recording
    gives the verdicts of its time. The exit status is that of `check`.

    The logs, Flight Recorder dumps, RAS reports and py-spy dumps of a job that hangs or has died give the rank at
    fault. The files of many nodes give one screen, with equal findings merged.
    """
    from stallwatch.cli.nodes.overview import is_of_many_nodes, overview_text
    from stallwatch.cli.offline.analysis import AnalyzeOptions, analysis_of
    from stallwatch.probes.files.intake.walk import walk
    from stallwatch.probes.files.registry import READERS

    if not paths and sys.stdin.isatty():
        raise click.UsageError("name a file, or pipe one in")
    paths = paths or ("-",)
    options = AnalyzeOptions(load_config(config), pids, cgroups, within, rejudge, config is not None)
    with reading(*paths):
        analysis = analysis_of(paths, list(walk(paths, READERS)), options)
        if as_json:
            text = to_json(analysis.answer)
        elif is_of_many_nodes(analysis) and not in_full:
            text = overview_text(analysis)
        else:
            text = answer_text(analysis.answer)
    click.echo(text)
    return analysis.answer.exit_status(require)
