"""Implements `stallwatch analyze`, which gives the verdicts of logs, dumps and recordings."""

import sys
from pathlib import Path

import click

from stallwatch.cli.connect import load_config
from stallwatch.cli.options import NAME, config_option, job_options, json_option, range_options, require_option
from stallwatch.cli.progress_bar import reading
from stallwatch.cli.render import show_answer
from stallwatch.util.times import Range


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, type=NAME)
@range_options
@click.option("--rejudge", is_flag=True, help="Judge a recording's samples again, with this version and --config.")
@require_option
@job_options
@config_option
@json_option
def analyze(
    paths: tuple[str, ...],
    within: Range,
    rejudge: bool,
    require: tuple[str, ...],
    pids: tuple[int, ...],
    cgroups: tuple[str, ...],
    config: Path | None,
    as_json: bool,
) -> int:
    """Give the verdicts of logs, dumps and recordings.

    A PATH is a file, a folder, an archive, or - for standard input. Files are known by their content: NCCL and HCL
    logs, dmesg, lspci -vvv, nvidia-smi -q, perf script, copies of /proc and /sys, sosreports and more. A recording
    gives the verdicts of its time. The exit status is that of `check`.

    The logs, Flight Recorder dumps, RAS reports and py-spy dumps of a job that hangs or has died give the rank at
    fault.
    """
    from stallwatch.cli.offline.analysis import AnalyzeOptions, analyze_paths

    if not paths and sys.stdin.isatty():
        raise click.UsageError("name a file, or pipe one in")
    paths = paths or ("-",)
    options = AnalyzeOptions(load_config(config), pids, cgroups, within, rejudge, config is not None)
    with reading(*paths):
        answer = analyze_paths(paths, options)
    show_answer(answer, as_json)
    return answer.exit_status(require)
