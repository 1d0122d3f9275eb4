"""The flags that say which nodes, and how to reach them."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from stallwatch.cli.options import Command, duration_option
from stallwatch.cli.progress_bar import reading
from stallwatch.errors import StallwatchError
from stallwatch.text import some_of
from stallwatch.util.times import Range, ago_s

if TYPE_CHECKING:
    from stallwatch.analyzers.cluster.node_answers import NodeAnswers

DEFAULT_TIMEOUT_S = 45.0


def _range_flags(within: Range) -> dict[str, str]:
    """Returns `--since` and `--until` in a form that means the same on every node, whatever its zone and version."""
    try:
        bounds = within.at(time.time())
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    flags = {}
    for flag, text, moment in zip(("--since", "--until"), (within.since, within.until), bounds, strict=True):
        if text is not None:
            seconds = ago_s(text)
            flags[flag] = f"@{moment:.3f}" if seconds is None else f"{seconds:.3f}s"
    return flags


@dataclass(frozen=True)
class RemoteOptions:
    nodes: str | None = None
    command: str = "stallwatch"
    timeout_s: float | None = None
    fanout: int | None = None
    ssh_options: str | None = None

    def roll(
        self, paths: Sequence[str], within: Range, duration_s: float | None = None
    ) -> "tuple[NodeAnswers, dict[str, str]]":
        """With the file of each node that has one. It is an error if none has answered."""
        if bool(paths) == bool(self.nodes):
            raise click.UsageError("give either files and folders, or -w NODES")
        if duration_s and (paths or within):
            raise click.UsageError("--duration goes with -w, and not with --since or --until")
        if self.nodes:
            from stallwatch.cli.nodes.shell import Asking, ask

            flags = {"--duration": duration_s and f"{duration_s:.10g}", **_range_flags(within)}
            words = shlex.join(f"{flag}={value}" for flag, value in flags.items() if value)
            timeout_s = self.timeout_s or DEFAULT_TIMEOUT_S + (duration_s or 0)
            asking = Asking(f"{self.command} check --json {words}", timeout_s, self.fanout, self.ssh_options)
            roll, sources = ask(self.nodes, asking), dict[str, str]()
        else:
            from stallwatch.cli.nodes.files import read_files

            with reading(*paths):
                roll, sources = read_files(paths, within)
        roll.now = time.time()
        if not roll.answers:
            from stallwatch.schema.fleets import remarks_of

            reasons = [f"{one.nodeset}: {one.reason}" for one in remarks_of(roll.unanswered)]
            raise StallwatchError(
                f"no node has answered; {some_of(reasons, 3)}" if reasons else f"no files in {some_of(paths)}"
            )
        return roll, sources


def reach_options(command: Command) -> Command:
    """Adds `-w` and its like, and passes them on as `reach`."""

    @click.option("-w", "nodeset", metavar="NODES", multiple=True, help="Ask these over ssh: gpu[001-512], @group.")
    @click.option("--command", "remote", metavar="CMD", default="stallwatch", help="What starts stallwatch on a node.")
    @duration_option("--timeout", help=f"Give a node this long; by default {DEFAULT_TIMEOUT_S:g} s and the duration.")
    @click.option("--fanout", metavar="N", type=click.IntRange(1), help="Ask this many at once.")
    @click.option("--ssh-options", metavar="TEXT", help="In place of those in clush.conf.")
    @wraps(command)
    def with_reach(
        nodeset: tuple[str, ...],
        remote: str,
        timeout: float | None,
        fanout: int | None,
        ssh_options: str | None,
        **rest: Any,
    ) -> Any:
        return command(reach=RemoteOptions(",".join(nodeset) or None, remote, timeout, fanout, ssh_options), **rest)

    return with_reach
