"""`stallwatch flame`."""

import sys
from pathlib import Path

import click

from stallwatch.cli.connect import open_daemon
from stallwatch.cli.options import Scope, duration_option, scope_options
from stallwatch.cli.output import check_writable, write_file
from stallwatch.errors import StallwatchError
from stallwatch.text import printable

DEFAULT_DURATION_S = 5.0


@click.command()
@click.argument("path", required=False, type=click.Path(path_type=Path, readable=False))
@click.option(
    "--format", "form", type=click.Choice(["svg", "folded"]), help="By default svg, or folded for FILE.folded or .txt."
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="By default standard output.",
)
@duration_option(
    "--duration", help="Sample for this long, at the higher rate. By default the daemon's last minute, or 5 s."
)
@click.option("--off-cpu", is_flag=True, help="Show where the threads of jobs wait, by the time waited.")
@scope_options
def flame(
    path: Path | None, form: str | None, output: Path | None, duration: float | None, off_cpu: bool, scope: Scope
) -> None:
    """Draw Python, native and kernel stacks as a flame graph.

    It reads the node, or the recording at PATH. Widths are time, which folded stacks count in microseconds.
    """
    output = None if output == Path("-") else output
    form = form or ("folded" if output and output.suffix in (".folded", ".txt") else "svg")
    if output:
        check_writable(output)
        if path and path.exists() and output.exists() and path.samefile(output):
            raise click.UsageError("the output would replace the recording")
    elif form == "svg" and sys.stdout.isatty():
        raise click.UsageError("name a file for the picture with -o, or use --format folded")
    if path and duration:
        raise click.UsageError("--duration does not go with a recording")
    if path:
        from stallwatch.daemon import replay

        folded = replay.flame(path, scope.for_recording(), off_cpu=off_cpu)
    else:
        look_s = duration or DEFAULT_DURATION_S
        with open_daemon(scope, look_s=look_s) as daemon:
            folded = daemon.client.flame(duration or (0.0 if daemon.socket else look_s), off_cpu=off_cpu)
    if not folded and off_cpu:
        raise StallwatchError("no waits: no thread of a job was blocked; name a job with --pid or --cgroup")
    if not folded:
        raise StallwatchError(
            f"no samples: {'the job' if scope.pids or scope.cgroups else 'the node'} was not on a CPU"
        )
    if form == "svg":
        from stallwatch.cli.flame_svg import draw

        title = "Off-CPU stacks" if off_cpu else "On-CPU stacks"
        text = draw(folded, f"{title} in {path.name}" if path else title, "waiting" if off_cpu else "CPU time")
    else:
        text = "".join(f"{printable(stack)} {weight}\n" for stack, weight in sorted(folded.items()))
    if output:
        write_file(output, text)
    else:
        click.echo(text, nl=False)
