"""Asks nodes for their answers over ssh, through ClusterShell, with its groups and the settings of clush.conf."""

import configparser
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import click
import msgspec
from ClusterShell.Defaults import config_paths
from ClusterShell.Event import EventHandler
from ClusterShell.NodeSet import NodeSet, NodeSetException
from ClusterShell.NodeUtils import GroupResolverError, GroupSourceError
from ClusterShell.RangeSet import RangeSetException
from ClusterShell.Task import task_self

from stallwatch.analyzers.cluster.node_answers import NodeAnswers
from stallwatch.analyzers.cluster.packed_answers import PackedAnswer
from stallwatch.cli.nodes.files import packed
from stallwatch.cli.offline.answers import MalformedAnswer, decode_answer
from stallwatch.cli.progress_bar import progress
from stallwatch.text import count, size

T = TypeVar("T")

MAX_NODES = 100_000
MAX_BYTES = 8 << 20
CONNECT_S = 10.0
_NAME = re.compile(r"\w[\w.:-]*", re.ASCII)
_NOT_FOUND = ("not found", "No such file or directory")


def _expand_node_set(nodes: str) -> Any:
    try:
        found = NodeSet(nodes)
    except (NodeSetException, RangeSetException, GroupResolverError, GroupSourceError, ValueError) as error:
        raise click.UsageError(f"-w {nodes} is no node set: {error}") from None
    if not 0 < len(found) <= MAX_NODES:
        raise click.UsageError(f"-w {nodes} names {len(found)} nodes, and 1 to {MAX_NODES} can be asked")
    if invalid := next((name for name in found if not _NAME.fullmatch(name)), None):
        raise click.UsageError(f"-w: '{invalid}' is no host name")
    return found


class _ReplyCollector(EventHandler, Generic[T]):  # type: ignore[misc]
    """Gathers each node's output, and decodes it when its command ends."""

    def __init__(self, decode: Callable[[bytes], T]) -> None:
        super().__init__()
        self.replies: dict[str, T] = {}
        self.failed: list[tuple[str, str]] = []
        self._decode = decode
        self._output: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._last_error: dict[str, str] = {}

    def ev_read(self, worker: Any, node: str, sname: str, msg: bytes) -> None:
        if sname == "stderr" and msg.strip():
            self._last_error[node] = msg.decode(errors="replace").strip()[:200]
        elif len(self._output[node]) <= MAX_BYTES:
            self._output[node] += msg + b"\n"

    def ev_hup(self, worker: Any, node: str, rc: int) -> None:
        output, error = bytes(self._output.pop(node, b"")), self._last_error.pop(node, "")
        try:
            if len(output) > MAX_BYTES:
                raise MalformedAnswer(f"its reply is over {size(MAX_BYTES)}, the limit for a node")
            self.replies[node] = self._decode(output)
        except (ValueError, msgspec.DecodeError) as why:
            # The node's name is masked, so that the same error from many nodes is grouped into one line.
            message = error.replace(node, "NODE") if error and not isinstance(why, MalformedAnswer) else str(why)
            hint = "; give its path with --command" if message.endswith(_NOT_FOUND) else ""
            self.failed.append((node, f"{'unreachable: ' if rc == 255 else ''}{message}{hint}"))


def _clush_settings() -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, UnicodeError):
        parser.read(config_paths("clush.conf"))
    return dict(parser["Main"]) if parser.has_section("Main") else {}


def run_on_nodes(
    nodes: str,
    command: str,
    decode: Callable[[bytes], T],
    timeout_s: float,
    fanout: int | None,
    ssh_options: str | None,
) -> tuple[dict[str, T], list[tuple[str, str]]]:
    """Runs the command on the nodes in parallel. Returns their decoded replies, and why the others gave none."""
    wanted, task, settings, collector = _expand_node_set(nodes), task_self(), _clush_settings(), _ReplyCollector(decode)
    settings |= {"ssh_options": ssh_options} if ssh_options else {}
    for name in settings.keys() & {"ssh_user", "ssh_path", "ssh_options"}:
        task.set_info(name, settings[name])
    task.set_info("fanout", fanout or int(settings["fanout"] if settings.get("fanout", "").isdecimal() else 64))
    task.set_info("connect_timeout", min(CONNECT_S, timeout_s))
    for name in ("stdout_msgtree", "stderr_msgtree"):
        task.set_default(name, False)
    # The answer is joined into one line: ClusterShell calls us for each line, and an answer has thousands.
    command = f"{command} | tr -d '\\n' | head -c {MAX_BYTES + 1}"
    task.shell(command, nodes=wanted, handler=collector, timeout=timeout_s, stderr=True, stdin=False)

    def meter(elapsed_s: float) -> tuple[float, str]:
        done = len(replies) + len(failed)
        return done / total, f"{done} of {count(total, 'node')}, {elapsed_s:.0f} s"

    replies, failed, total = collector.replies, collector.failed, len(wanted)
    try:
        with progress("Asking", meter):
            task.resume()
    except KeyboardInterrupt:
        task.abort(kill=True)
        raise
    replied = replies.keys() | dict(failed)
    failed += [(node, f"no answer in {timeout_s:g} s") for node in wanted if node not in replied]
    return dict(sorted(replies.items())), failed


def ask_nodes(nodes: str, command: str, timeout_s: float, fanout: int | None, ssh_options: str | None) -> NodeAnswers:
    """Returns the answers that a command gives on the nodes."""

    def decode(output: bytes) -> PackedAnswer:
        return packed(decode_answer(output))

    return NodeAnswers(*run_on_nodes(nodes, command, decode, timeout_s, fanout, ssh_options))
