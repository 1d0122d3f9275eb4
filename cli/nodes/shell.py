"""Asks nodes through ClusterShell, with its groups and the ssh settings of clush.conf."""

import configparser
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import click
from ClusterShell.Defaults import config_paths
from ClusterShell.Event import EventHandler
from ClusterShell.NodeSet import NodeSet, NodeSetException
from ClusterShell.NodeUtils import GroupResolverError, GroupSourceError
from ClusterShell.RangeSet import RangeSetException
from ClusterShell.Task import task_self

from stallwatch.analyzers.cluster.node_answers import NodeAnswers
from stallwatch.cli.nodes.files import slim
from stallwatch.cli.offline.answers import MalformedAnswer, NoAnswer, decode_answer
from stallwatch.cli.progress_bar import progress
from stallwatch.text import count

MAX_NODES = 100_000
MAX_BYTES = 8 << 20
CONNECT_S = 10.0
_NAME = re.compile(r"\w[\w.:-]*", re.ASCII)


@dataclass(frozen=True)
class Asking:
    command: str
    timeout_s: float
    fanout: int | None
    ssh_options: str | None


def expand(nodes: str) -> Any:
    try:
        found = NodeSet(nodes)
    except (NodeSetException, RangeSetException, GroupResolverError, GroupSourceError, ValueError) as error:
        raise click.UsageError(f"-w {nodes} is no node set: {error}") from None
    if not 0 < len(found) <= MAX_NODES:
        raise click.UsageError(f"-w {nodes} names {len(found)} nodes, and 1 to {MAX_NODES} can be asked")
    if odd := next((name for name in found if not _NAME.fullmatch(name)), None):
        raise click.UsageError(f"-w: '{odd}' is no host name")
    return found


class _Replies(EventHandler):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.roll = NodeAnswers()
        self._output: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._last_error: dict[str, str] = {}

    def ev_read(self, worker: Any, node: str, sname: str, msg: bytes) -> None:
        if sname == "stderr" and msg.strip():
            self._last_error[node] = msg.decode(errors="replace").strip()[:200]
        elif len(self._output[node]) < MAX_BYTES:
            self._output[node] += msg + b"\n"

    def ev_hup(self, worker: Any, node: str, rc: int) -> None:
        said, error = bytes(self._output.pop(node, b"")), self._last_error.pop(node, "")
        try:
            answer, unread = decode_answer(said)
        except (NoAnswer, MalformedAnswer) as why:
            # Without its own name, the same error of many nodes is one line.
            told = error.replace(node, "NODE") if error and isinstance(why, NoAnswer) else str(why)
            hint = "; give its path with --command" * told.endswith(("not found", "No such file or directory"))
            self.roll.unanswered.append((node, f"{'unreachable: ' * (rc == 255)}{told}{hint}"))
        else:
            self.roll.answers[node] = slim(answer)
            self.roll.remarks += [(node, f"its signals of {', '.join(unread)} cannot be read")] * bool(unread)


def _clush_settings() -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, UnicodeError):
        parser.read(config_paths("clush.conf"))
    return dict(parser["Main"]) if parser.has_section("Main") else {}


def ask(nodes: str, asking: Asking) -> NodeAnswers:
    wanted, task, settings, replies = expand(nodes), task_self(), _clush_settings(), _Replies()
    settings |= {"ssh_options": asking.ssh_options} if asking.ssh_options else {}
    for name in settings.keys() & {"ssh_user", "ssh_path", "ssh_options"}:
        task.set_info(name, settings[name])
    task.set_info("fanout", asking.fanout or int(settings["fanout"] if settings.get("fanout", "").isdecimal() else 64))
    task.set_info("connect_timeout", min(CONNECT_S, asking.timeout_s))
    for name in ("stdout_msgtree", "stderr_msgtree"):
        task.set_default(name, False)
    # ClusterShell calls us for each line, and an answer has thousands.
    command = f"{asking.command} | tr -d '\\n'"
    task.shell(command, nodes=wanted, handler=replies, timeout=asking.timeout_s, stderr=True, stdin=False)

    def meter(elapsed_s: float) -> tuple[float, str]:
        done = len(roll.answers) + len(roll.unanswered)
        return done / total, f"{done} of {count(total, 'node')}, {elapsed_s:.0f} s"

    roll, total = replies.roll, len(wanted)
    try:
        with progress("Asking", meter):
            task.resume()
    except KeyboardInterrupt:
        task.abort(kill=True)
        raise
    heard = roll.answers.keys() | dict(roll.unanswered)
    roll.unanswered += [(node, f"no answer in {asking.timeout_s:g} s") for node in wanted if node not in heard]
    roll.answers = dict(sorted(roll.answers.items()))
    return roll
