"""Finds the daemon to ask, or else runs one inside the command."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import click
from msgspec.structs import replace

from stallwatch import wire
from stallwatch.cli.hangup import scratch_folder
from stallwatch.cli.options import Scope
from stallwatch.cli.stderr import warn
from stallwatch.client import Client
from stallwatch.config import DEFAULT_PATH, Config, ConfigError, read_config
from stallwatch.errors import DaemonUnreachable, StallwatchError

# A short check is cut into at least this many intervals, so that a stall can be confirmed within it.
MIN_INTERVALS = 5
SHORTEST_INTERVAL_S = 0.2
SYSTEM_STATE_DIR = Path("/var/lib/stallwatch")
SCRATCH_MIB = 64.0
URLS_ARE_FIXED = "a daemon that already runs reads only the servers that it was started with"


def default_state_dir() -> Path:
    if os.geteuid() == 0:
        return SYSTEM_STATE_DIR
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) / "stallwatch"


def is_absent(path: str | Path) -> bool:
    """Returns whether there is certainly no such file. One in a folder that we may not enter may well be there."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def load_config(path: Path | None, *, must_be_readable: bool = False) -> Config:
    """Reads the given config, or else the node's if it has one.

    A user who may not read the node's config gets a warning and the defaults, unless it `must_be_readable`.
    """
    from stallwatch.analyzers.registry import read_limits
    from stallwatch.probes.registry import check_probe_names

    if path is None and is_absent(DEFAULT_PATH):
        return Config()
    try:
        config = read_config(path or DEFAULT_PATH)
        read_limits(config)
        check_probe_names(config)
    except ConfigError as error:
        if path is None and not must_be_readable and isinstance(error.__cause__, PermissionError):
            warn(f"cannot read {DEFAULT_PATH}: {error}; using the default settings")
            return Config()
        raise StallwatchError(f"{path or DEFAULT_PATH}: {error}") from None
    return config


def config_of(scope: Scope, *, must_be_readable: bool = False) -> Config:
    """Returns the config for probes that this process runs. `--server-metrics` takes the place of the file's URLs."""
    config = load_config(scope.config, must_be_readable=must_be_readable)
    return replace(config, server_metrics=scope.server_metrics or config.server_metrics)


@dataclass(frozen=True)
class Daemon:
    """Gives a command its connection to a daemon, which is either the node's or embedded in the command."""

    client: Client
    connect: Callable[[], Client]
    """Opens one more connection, with the same jobs named."""
    socket: str | None
    """The path of its socket, or None if it is embedded."""
    freeze: Callable[[], None] = lambda: None
    """Ends an embedded daemon's sampling, so that its recording holds no more than its answer."""


def _track_named_jobs(client: Client, scope: Scope) -> Client:
    """Has the daemon track the jobs that the user named, and returns the client. Closes it on failure."""
    try:
        if scope.pids or scope.cgroups:
            client.track(pids=scope.pids, cgroups=scope.cgroups)
    except StallwatchError:
        client.close()
        raise
    return client


def attach(scope: Scope, own_probes: bool = False) -> Client | None:
    """Connects to a running daemon. Returns None if the command is to run the probes itself."""
    if scope.socket:
        if scope.config or own_probes:
            raise click.UsageError("--config and --record are for probes that the command runs itself; drop --socket")
        if scope.server_metrics:
            raise click.UsageError(f"{URLS_ARE_FIXED}; give --server-metrics to `stallwatch daemon`, or drop --socket")
        return Client(scope.socket)
    if scope.config or own_probes or is_absent(wire.DEFAULT_SOCKET):
        return None
    if scope.server_metrics:
        warn(f"{URLS_ARE_FIXED} (server_metrics in its config); running the probes here instead")
        return None
    try:
        return Client(timeout_s=10)
    except DaemonUnreachable as error:
        warn(f"{error}; running the probes here instead")
        return None


@contextmanager
def open_daemon(
    scope: Scope,
    *,
    look_s: float | None = None,
    record: Path | None = None,
    find_jobs: bool = True,
    history: bool = False,
    waits_for: Callable[[str], None] = lambda _: None,
) -> Iterator[Daemon]:
    """Connects to the node's daemon, or else starts an embedded one.

    `look_s` says that an embedded daemon lives for only so long, so it uses short ticks and the burst rate.
    With `history`, it keeps a store in a temporary folder. `waits_for` is told of each step that could hang the start.
    """
    waits_for(f"the daemon at {scope.socket or wire.DEFAULT_SOCKET}")
    if client := attach(scope, own_probes=record is not None):
        path = scope.socket or wire.DEFAULT_SOCKET
        with _track_named_jobs(client, scope):
            yield Daemon(client, lambda: _track_named_jobs(Client(path), scope), path)
        return

    from stallwatch.daemon.history.storefile import STORE_NAME
    from stallwatch.daemon.service import embedded
    from stallwatch.probes.hangs.exits import ExitState
    from stallwatch.probes.host import Host
    from stallwatch.probes.probe import Context
    from stallwatch.probes.processes.targets import resolve_targets

    waits_for(str(scope.config or DEFAULT_PATH))
    config, host = config_of(scope), Host()
    waits_for("the probes")
    if look_s:
        intervals = max(MIN_INTERVALS, config.tracker.confirm_intervals + 2, round(look_s / config.interval_s))
        config = replace(config, interval_s=max(SHORTEST_INTERVAL_S, look_s / intervals))
    targets = resolve_targets(host, scope.pids, scope.cgroups)
    with ExitStack() as stack:
        if history:
            record = stack.enter_context(scratch_folder()) / STORE_NAME
            config = replace(config, store=replace(config.store, max_mib=min(SCRATCH_MIB, config.store.max_mib)))
        context = Context(host, config, targets, find_jobs and not targets)
        service = stack.enter_context(embedded(context, record, prune=history))
        if look_s:
            service.node.rate.burst(look_s + 60)

        def freeze() -> None:
            service.sampling = context.shared(ExitState).has_news()  # a crash is yet to be seen

        def connect() -> Client:
            return _track_named_jobs(Client(service.connect()), scope)

        with connect() as client:
            yield Daemon(client, connect, None, freeze)
