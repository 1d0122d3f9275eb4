"""Scrapes the metrics pages that the user has named, and gives `ServerMetrics` samples. With none, it opens nothing."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stallwatch.probes.probe import Absent, Context, Probe, Unavailable
from stallwatch.probes.processes.listeners import has_address, listeners_of, plain_address
from stallwatch.samples import Jobs
from stallwatch.samples.requests import Requests, ServerMetrics, ServerReading
from stallwatch.util.urls import parse_urls

if TYPE_CHECKING:
    from stallwatch.probes.servers.scraper import Scrape, Scraper

NOT_ASKED_RETRY_S = 60.0
FIND_JOBS_EVERY_S = 30.0


class ServerMetricsProbe(Probe):
    """Reports what each scrape has found since the last tick, with the job that it is about."""

    name = "scrape"
    yields = ServerMetrics
    needs = (Jobs, Requests)
    loader = "http"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if not (context.config.server_metrics and self.host.live):
            raise Absent("no --server-metrics URL", retry_s=NOT_ASKED_RETRY_S)
        import prometheus_client.parser  # noqa: F401 - here, so that it does not count as the cost of a page

        from stallwatch.probes.servers.scraper import Scraper

        self._scrapers = [Scraper(url) for url in parse_urls(context.config.server_metrics)]
        self._owners: dict[tuple[str, int], list[str] | None] = {}
        self._owners_hold_for: object = None
        for scraper in self._scrapers:
            scraper.poll()

    @property
    def threads_cpu_s(self) -> float:
        return sum(scraper.cpu_s for scraper in self._scrapers)

    def read(self, span_s: float | None) -> ServerMetrics:
        scrapes = [(scraper, scraper.poll()) for scraper in self._scrapers]
        problems = [(scraper.url, why) for scraper in self._scrapers if (why := scraper.problem)]
        reasons = "; ".join(f"{url.shown}: {why.reason}" for url, why in problems)
        self.limit = Unavailable(reasons, problems[0][1].enable) if problems else None
        readings = (one for scraper, scrape in scrapes if scrape for one in self._with_jobs(scraper, scrape))
        return ServerMetrics(servers=tuple(readings))

    def _with_jobs(self, scraper: "Scraper", scrape: "Scrape") -> Iterator[ServerReading]:
        """Yields the reading for each job that listens on its port: a named job may overlap one that was found."""
        requests = self.latest(Requests)
        servers = [server.id for server in requests.jobs] if requests else []
        state = [job.id for job in self.jobs], servers, time.monotonic() // FIND_JOBS_EVERY_S
        if state != self._owners_hold_for:
            self._owners, self._owners_hold_for = {}, state
        if (place := (scrape.address, scraper.url.port)) not in self._owners:
            self._owners[place] = self._owners_of(*place)
        owners = self._owners[place]
        if owners == [] and len(servers) == len(self._scrapers) == 1:
            owners = servers  # the port is forwarded to it, as by `docker run -p` or a proxy
        yield from (replace(scrape.reading, job=job) for job in owners) if owners else [scrape.reading]

    def _owners_of(self, address_text: str, port: int) -> list[str] | None:
        """Returns the jobs that listen there, or None if the address is not of this node."""
        address = plain_address(address_text)
        owners = [
            job.id
            for job in self.jobs
            if any(
                one.port == port
                and (one.address.is_unspecified or one.address == address)
                and has_address(self.host, one.pid, address)
                for one in listeners_of(self.host, job.pids)
            )
        ]
        return owners if owners or has_address(self.host, "self", address) else None
