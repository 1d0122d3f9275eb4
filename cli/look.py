"""Takes one look at the node, for `check`, `flame` and `accept --here`."""

from collections.abc import Iterator
from contextlib import contextmanager

from stallwatch.cli.connect import open_daemon
from stallwatch.cli.options import Scope
from stallwatch.cli.progress_bar import watching
from stallwatch.client import Client

DEFAULT_LOOK_S = 5.0


@contextmanager
def look_at_node(
    scope: Scope, duration_s: float | None, default_s: float = DEFAULT_LOOK_S
) -> Iterator[tuple[Client, float]]:
    """Yields a client and the time for which to have it watch, and shows the progress meanwhile.

    With no `duration_s`, the node's daemon answers from what it has seen, and an embedded one takes `default_s`.
    """
    look_s = duration_s or default_s
    with open_daemon(scope, look_s=look_s) as daemon:
        seconds = duration_s or (0.0 if daemon.socket else look_s)
        with watching(seconds):
            yield daemon.client, seconds
