"""`stallwatch analyze`."""

from pathlib import Path

import click

from stallwatch.cli.options import Scope, job_options, json_option, require_option
from stallwatch.cli.render import show_answer


@click.command()
@click.argument("path", type=click.Path(path_type=Path, readable=False))
@require_option
@job_options
@json_option
def analyze(
    path: Path, require: tuple[str, ...], pids: tuple[int, ...], cgroups: tuple[str, ...], as_json: bool
) -> int:
    """Give the verdicts of a recording.

    PATH is a file from `run --record`, or a daemon's state folder. Its samples go through the cases again,
    with the thresholds that were recorded. The exit status is that of `check`.
    """
    from stallwatch.daemon import replay

    answer = replay.analyze(path, Scope(pids=pids, cgroups=cgroups).for_recording())
    show_answer(answer, as_json)
    return answer.exit_status(require)
