"""Ties the totals and the endpoint to the daemon's loop."""

from collections.abc import Callable, Collection

from stallwatch.analyzers.engine.engine import Engine
from stallwatch.daemon.metrics.endpoint import Endpoint
from stallwatch.daemon.metrics.exposition import daemon_values, exposition, node_values
from stallwatch.daemon.metrics.totals import Totals
from stallwatch.daemon.sampling.probe_runner import ProbeRunner
from stallwatch.samples import Frame
from stallwatch.schema.status import Status


class Exporter:
    """Updates the counters after each tick, and answers the scrapes that wait."""

    def __init__(
        self, endpoint: Endpoint, engine: Engine, runners: Collection[ProbeRunner], status: Callable[[], Status]
    ) -> None:
        self._endpoint, self._engine, self._runners, self._status = endpoint, engine, runners, status
        self._totals = Totals(engine)

    def step(self, frame: Frame | None) -> None:
        """Runs after each pass of the daemon's loop, with its frame if it had one."""
        if frame:
            self._totals.note(self._engine, frame)
        self._endpoint.answer(self._page)

    def _page(self) -> bytes:
        of_node = [*node_values(self._engine), *self._totals.job_values(self._engine)]
        return exposition(self._totals, [*daemon_values(self._status(), self._runners), *of_node])
