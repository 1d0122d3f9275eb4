"""Defines the flags that say which nodes to ask and how to reach them, and collects those nodes' answers."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from stallwatch.cli.options import Command, duration_option, range_now
from stallwatch.cli.progress_bar import reading
from stallwatch.errors import StallwatchError
from stallwatch.text import some_of
from stallwatch.util.times import Range, ago_s

if TYPE_CHECKING:
    from stallwatch.analyzers.cluster.node_answers import NodeAnswers

DEFAULT_TIMEOUT_S = 45.0


def _range_flags(within: Range) -> dict[str, str]:
    """Returns `--since` and `--until` in a form that means the same on every node, whatever its zone and version."""
    bounds = range_now(within)
    flags = {}
    for flag, text, moment in zip(("--since", "--until"), (within.since, within.until), bounds, strict=True):
        if text is not None:
            seconds = ago_s(text)
            flags[flag] = f"@{moment:.3f}" if seconds is None else f"{seconds:.3f}s"
    return flags


@dataclass(frozen=True)
class RemoteOptions:
    """Holds `-w` and the flags that say how to run stallwatch on those nodes."""

    nodes: str | None = None
    command: str = "stallwatch"
    timeout_s: float | None = None
    fanout: int | None = None
    ssh_options: str | None = None

    def collect_answers(
        self, paths: Sequence[str], within: Range, duration_s: float | None = None
    ) -> "tuple[NodeAnswers, dict[str, str]]":
        """Returns the answers of the nodes, from `paths` or over ssh, and the file of each node that has one.

        It raises an error if no node has answered.
        """
        if bool(paths) == bool(self.nodes):
            raise click.UsageError("give either files and folders, or -w NODES")
        if duration_s and (paths or within):
            raise click.UsageError("--duration goes with -w, and not with --since or --until")
        if self.nodes:
            from stallwatch.cli.nodes.ssh import ask_nodes

            flags = {"--duration": duration_s and f"{duration_s:.10g}", **_range_flags(within)}
            arguments = shlex.join(f"{flag}={value}" for flag, value in flags.items() if value)
            timeout_s = self.timeout_s or DEFAULT_TIMEOUT_S + (duration_s or 0)
            command = f"{self.command} check --json {arguments}"
            collected = ask_nodes(self.nodes, command, timeout_s, self.fanout, self.ssh_options)
            sources: dict[str, str] = {}
        else:
            from stallwatch.cli.nodes.files import read_files

            with reading(*paths):
                collected, sources = read_files(paths, within)
        collected.now = time.time()
        if not collected.answers:
            from stallwatch.schema.fleets import remarks_of

            reasons = [f"{one.nodeset}: {one.reason}" for one in remarks_of(collected.unanswered)]
            raise StallwatchError(
                f"no node has answered; {some_of(reasons, 3)}" if reasons else f"no files in {some_of(paths)}"
            )
        return collected, sources


def remote_options(command: Command) -> Command:
    """Adds `-w` and the flags that go with it, and passes them on as `remote`."""

    @click.option(
        "-w",
        "nodeset",
        metavar="NODES",
        multiple=True,
        help="Ask these nodes over ssh, such as gpu[001-512] or @group.",
    )
    @click.option(
        "--command",
        "program",
        metavar="CMD",
        default="stallwatch",
        help="The command that starts stallwatch on a node.",
    )
    @duration_option("--timeout", help=f"Give a node this long; by default {DEFAULT_TIMEOUT_S:g} s and the duration.")
    @click.option("--fanout", metavar="N", type=click.IntRange(1), help="Ask this many nodes at once.")
    @click.option("--ssh-options", metavar="TEXT", help="Use these ssh options instead of those in clush.conf.")
    @wraps(command)
    def with_remote(
        nodeset: tuple[str, ...],
        program: str,
        timeout: float | None,
        fanout: int | None,
        ssh_options: str | None,
        **rest: Any,
    ) -> Any:
        return command(remote=RemoteOptions(",".join(nodeset) or None, program, timeout, fanout, ssh_options), **rest)

    return with_remote
