"""Ties the totals and the endpoint to the daemon's loop."""

from collections.abc import Callable, Collection

from stallwatch.analyzers.engine.engine import Engine
from stallwatch.daemon.metrics.endpoint import Endpoint
from stallwatch.daemon.metrics.exposition import exposition, of_the_daemon, of_the_node
from stallwatch.daemon.metrics.totals import Totals
from stallwatch.daemon.sampling.probe_runner import ProbeRunner
from stallwatch.samples import Frame
from stallwatch.schema.status import Status


class Exporter:
    def __init__(
        self, endpoint: Endpoint, engine: Engine, slots: Collection[ProbeRunner], status: Callable[[], Status]
    ) -> None:
        self._endpoint, self._engine, self._slots, self._status = endpoint, engine, slots, status
        self._totals = Totals(engine)

    def step(self, frame: Frame | None) -> None:
        """After each turn of the loop, with its frame if it had one."""
        if frame:
            self._totals.note(self._engine, frame)
        self._endpoint.answer(self._page)

    def _page(self) -> bytes:
        return exposition(self._totals, [*of_the_daemon(self._status(), self._slots), *of_the_node(self._engine)])
