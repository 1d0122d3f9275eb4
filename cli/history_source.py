"""Finds this node's history store, for the commands that read a range of time."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import click

from stallwatch.cli.connect import SYSTEM_STATE_DIR, attach, default_state_dir, is_absent, load_config, open_daemon
from stallwatch.cli.options import Scope
from stallwatch.cli.progress_bar import READING_HISTORY, progress, reading, watching
from stallwatch.cli.stderr import warn
from stallwatch.client import Client
from stallwatch.daemon.history.excerpt import Excerpt, read_excerpt
from stallwatch.daemon.history.reader import OnProgress
from stallwatch.daemon.history.storefile import STORE_NAME
from stallwatch.errors import StallwatchError, reason
from stallwatch.util.times import Range

DEFAULT_RANGE = Range("1h")
DEFAULT_DURATION_S = 10.0


@dataclass(frozen=True)
class HistorySource:
    """Names a store or recording, and the range of it to read."""

    path: Path
    within: Range
    is_live: bool = True
    """Whether a daemon is still writing the store."""


@contextmanager
def history_progress(label: str = READING_HISTORY, passes: int = 1) -> Iterator[OnProgress]:
    """Shows how much of a range has been read, in all of its `passes`. Give what it yields to the reading."""
    share: float | None = None
    passed = -1

    def note(done: int, total: int) -> None:
        nonlocal share, passed
        passed += not done
        share = min(1.0, (passed + done / total) / passes)

    def meter(elapsed_s: float) -> tuple[float | None, str]:
        return share, f"{elapsed_s:.0f} s" if share is None else f"{share:.0%}, {elapsed_s:.0f} s"

    with progress(label, meter):
        yield note


def _readable(store: Path) -> Path:
    """Returns the store if it can be opened, and otherwise raises an error that says why not."""
    try:
        store.open("rb").close()
    except OSError as failure:
        hint = "; join the group stallwatch" if isinstance(failure, PermissionError) else ""
        raise StallwatchError(f"cannot read the daemon's history at {store}: {reason(failure)}{hint}") from None
    return store


def _flush_store(client: Client) -> Path:
    """Has the daemon write its latest samples, and returns the path of its store."""
    store, error = client.flush()
    if error:
        warn(f"the history lacks the latest samples: {error}")
    return _readable(Path(store))


def _store_of_stopped_daemon() -> Path:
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
    """Yields the store and the range that a command should read.

    With no range given, it watches for `duration_s`. With no duration either, it takes the daemon's last hour, or
    watches for `DEFAULT_DURATION_S` if there is no daemon.
    """
    if within and (duration_s or scope.config):
        raise click.UsageError("--since and --until do not go with --duration or --config")
    if within:
        scope.refuse_server_metrics("--since and --until")
    if client := None if duration_s else attach(scope):
        with client:
            store = _flush_store(client)
        yield HistorySource(store, within or DEFAULT_RANGE)
    elif within:
        yield HistorySource(_store_of_stopped_daemon(), within, is_live=False)
    else:
        watch_s = duration_s or DEFAULT_DURATION_S
        with open_daemon(scope, look_s=min(watch_s, 60), history=True) as daemon:
            began = time.time()
            with watching(watch_s):
                daemon.client.check(watch_s)
            daemon.freeze()
            yield HistorySource(_flush_store(daemon.client), Range(f"@{began:.3f}"))


def load_excerpt(
    paths: Sequence[str], scope: Scope, within: Range, duration_s: float | None = None, jobs: Sequence[str] = ()
) -> Excerpt:
    """Returns the answer and the profiles in these files, or with no `paths`, in this node's history."""
    if paths:
        from stallwatch.cli.offline.analysis import AnalyzeOptions
        from stallwatch.cli.offline.inputs import read_inputs

        options = AnalyzeOptions(load_config(scope.config), scope.pids, scope.cgroups, within, jobs=jobs)
        with reading(*paths):
            return read_inputs(paths, options)
    with node_history(scope, within, duration_s) as source, history_progress() as note:
        return read_excerpt(source.path, source.within, (*scope.jobs, *jobs), profiles=True, on_progress=note)
