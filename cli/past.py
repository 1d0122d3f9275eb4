"""Finds this node's history, for the commands that look back."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import click

from stallwatch.cli.connect import SYSTEM_STATE_DIR, attach, default_state_dir, is_absent, open_daemon
from stallwatch.cli.options import Scope
from stallwatch.cli.progress import warn
from stallwatch.cli.progress_bar import watching
from stallwatch.client import Client
from stallwatch.daemon.history.storefile import STORE_NAME
from stallwatch.errors import StallwatchError, reason
from stallwatch.util.times import Range

DEFAULT_RANGE = Range("1h")
DEFAULT_DURATION_S = 10.0


@dataclass(frozen=True)
class HistorySource:
    path: Path
    within: Range
    is_live: bool = True
    """A daemon is still writing it."""


def _readable(store: Path) -> Path:
    """Returns the store if it can be opened, and else says why not."""
    try:
        store.open("rb").close()
    except OSError as failure:
        hint = "; join the group stallwatch" * isinstance(failure, PermissionError)
        raise StallwatchError(f"cannot read the daemon's history at {store}: {reason(failure)}{hint}") from None
    return store


def _flushed(client: Client) -> Path:
    store, error = client.flush()
    if error:
        warn(f"the history lacks the latest samples: {error}")
    return _readable(Path(store))


def _left_behind() -> Path:
    """Returns the store of a daemon that is no longer running: the user's own, or else the service's."""
    failures = []
    for store in (folder / STORE_NAME for folder in (default_state_dir(), SYSTEM_STATE_DIR)):
        if not is_absent(store):
            try:
                return _readable(store)
            except StallwatchError as failure:
                failures.append(failure)
    if failures:
        raise failures[-1]
    raise StallwatchError(
        f"no history: no daemon is running, and there is no store to read in {default_state_dir()};"
        " give another state folder or a recording to analyze, report, flame or top"
    )


@contextmanager
def node_history(scope: Scope, within: Range, duration_s: float | None = None) -> Iterator[HistorySource]:
    """With no range: the coming `duration_s`, or else the daemon's last hour, or else a short look of our own."""
    if within and (duration_s or scope.config):
        raise click.UsageError("--since and --until do not go with --duration or --config")
    if client := None if duration_s else attach(scope):
        with client:
            store = _flushed(client)
        yield HistorySource(store, within or DEFAULT_RANGE)
    elif within:
        yield HistorySource(_left_behind(), within, is_live=False)
    else:
        look_s = duration_s or DEFAULT_DURATION_S
        with open_daemon(scope, look_s=min(look_s, 60), history=True) as daemon:
            began = time.time()
            with watching(look_s):
                daemon.client.check(look_s)
            daemon.freeze()
            yield HistorySource(_flushed(daemon.client), Range(f"@{began:.3f}"))
