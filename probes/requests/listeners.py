"""Finds the TCP endpoints on which the processes of jobs listen, in any network namespace (`listeners.bpf.c`)."""

import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.loader import load_with_btf
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context
from stallwatch.samples import Job

# A search visits every open file of the node, so searches are spaced to take at most this share of a core.
SEARCH_SHARE = 0.0005
LONGEST_PAUSE_S = 30.0
# These programs speak HTTP beside a job, and do none of its work.
_BYSTANDER = re.compile(
    r"tensorboard(\.main|_data_server)?|jupyter(lab|[-_].*)?|ipykernel(_launcher)?|notebook|code-server|\.vscode-server"
    r"|wandb(-core)?|aim|visdom|debugpy"
)
_RAY_DAEMON = re.compile(r"raylet|gcs_server|ray-dashboard|/ray/(dashboard|_private|autoscaler|util/client)/")


class Listener(NamedTuple):
    """Pairs an endpoint with a process of a job that listens there."""

    endpoint: maps.Endpoint
    pid: int
    is_ray_worker: bool
    """Ray's own gRPC calls come to such a process, whatever it does."""


def _command(host: Host, pid: int) -> list[str]:
    """Returns the first words of a process's command line, which name its program, script or module."""
    words = (host.data(f"/proc/{pid}/cmdline") or b"")[:4096].decode(errors="replace").split("\0")
    return [word for word in words if not word.startswith("-")][:2]


def is_bystander(command: Sequence[str]) -> bool:
    """Tells whether a command is a dashboard, a notebook, an editor or one of Ray's daemons."""
    named = command if command and "python" in command[0].rpartition("/")[2] else command[:1]
    names = (name for word in named for name in (word.rpartition("/")[2], *word.partition("-packages/")[2].split("/")))
    return any(map(_BYSTANDER.fullmatch, names)) or any(map(_RAY_DAEMON.search, named))


class Listeners:
    """Searches when a new job appears, and soon after a socket begins or ceases to listen or a job gains a process."""

    def __init__(self, context: Context) -> None:
        self._host, self._program = context.host, load_with_btf(context, "listeners", {})
        self._program.attach("on_listen")
        self._found, self._changes = self._program.map(maps.LISTENERS), self._program.map(maps.LISTEN_CHANGES)
        self._endpoints: dict[int, list[maps.Endpoint]] = {}
        self._commands: dict[int, list[str]] = {}
        self._job_ids: set[str] = set()
        self._searched_for: object = None
        self._search_at = self._stale_at = 0.0

    def of(self, jobs: Sequence[Job], now: float) -> dict[str, list[Listener]]:
        """Returns the listeners of each job that has any."""
        earlier_ids, self._job_ids = self._job_ids, {job.id for job in jobs}
        state = self._changes.get(0), [job.pids for job in jobs]
        is_due = now >= (self._stale_at if state == self._searched_for else self._search_at)
        if is_due or self._job_ids - earlier_ids:
            self._search(now)
            self._searched_for = state
        found: dict[str, list[Listener]] = {}
        for job in jobs:
            for pid in self._endpoints.keys() & job.pids:
                if pid not in self._commands:
                    command = _command(self._host, pid)
                    self._commands[pid] = [] if is_bystander(command) else command
                if command := self._commands[pid]:
                    listeners = (Listener(one, pid, command[0].startswith("ray::")) for one in self._endpoints[pid])
                    found.setdefault(job.id, []).extend(listeners)
        return found

    def _search(self, now: float) -> None:
        began = time.thread_time()
        self._program.iterate("find_listeners")
        self._search_at = now + min((time.thread_time() - began) / SEARCH_SHARE, LONGEST_PAUSE_S)
        self._stale_at = now + LONGEST_PAUSE_S  # a process may also be handed a socket that listens already
        self._endpoints = {}
        for one, _ in self._found.items(drain=True):
            self._endpoints.setdefault(one.tgid, []).append(maps.Endpoint(one.network, one.address, one.port))
        self._commands = {pid: command for pid, command in self._commands.items() if pid in self._endpoints}

    def close(self) -> None:
        self._program.close()
