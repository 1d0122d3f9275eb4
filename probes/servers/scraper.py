"""Scrapes one server on a thread of its own, so that no tick waits for it."""

import threading
import time
from typing import NamedTuple

from stallwatch.probes.files.servers.pages import Page, parse_page, reading_between
from stallwatch.probes.probe import Unavailable
from stallwatch.probes.servers.download import Downloader
from stallwatch.samples.requests import ServerReading
from stallwatch.util.urls import MetricsUrl

# A page that takes more of a core than this is scraped less often.
MAX_CPU_SHARE = 0.01
# After a longer gap, a page's counts would be taken for those of the last minute.
MAX_SPAN_S = 60.0
MAX_CPU_S, RUN_S, PAUSE_S = 0.5, 0.002, 0.005


class Scrape(NamedTuple):
    """Holds a reading, and the address of the server that gave it."""

    reading: ServerReading
    address: str


class _Pacer:
    """Leaves the interpreter to the daemon's other threads most of the time, and ends a scrape that costs too much."""

    def __init__(self) -> None:
        self._paused_at = 0.0

    def pause(self) -> None:
        if (cpu_s := time.thread_time()) > MAX_CPU_S:
            raise Unavailable(f"its page takes over {MAX_CPU_S:g} s of CPU to read")
        if cpu_s - self._paused_at > RUN_S:
            self._paused_at = cpu_s
            time.sleep(PAUSE_S)


class Scraper:
    """Scrapes one URL whenever it is asked to, and holds the result until that is taken."""

    def __init__(self, url: MetricsUrl) -> None:
        self.url = url
        self.problem: Unavailable | None = None
        """Why the last scrape failed."""
        self.cpu_s = 0.0
        self._downloader = Downloader(url)
        self._thread: threading.Thread | None = None
        self._result: Scrape | None = None
        self._page: Page | None = None
        self._page_at = self._rest_until = 0.0

    def poll(self) -> Scrape | None:
        """Returns the result of a scrape that has ended since the last call, and starts the next. Never blocks."""
        if self._thread and self._thread.is_alive():
            return None
        result, self._result = self._result, None
        if time.monotonic() >= self._rest_until:
            self._thread = threading.Thread(target=self._run, name="scrape", daemon=True)
            self._thread.start()
        return result

    def _run(self) -> None:
        began = time.monotonic()
        try:
            self._result, self.problem = self._scrape(), None
        except Unavailable as why:
            self.problem = Unavailable(why.reason, why.enable)  # the original's traceback holds the page
        except ValueError as error:
            self.problem = Unavailable(str(error))
        self.cpu_s += time.thread_time()
        self._rest_until = began + min(MAX_SPAN_S / 2, time.thread_time() / MAX_CPU_SHARE)

    def _scrape(self) -> Scrape:
        pause = _Pacer().pause
        text, address = self._downloader.download(pause)
        now = time.monotonic()
        page, span_s = parse_page(text, pause), round(now - self._page_at, 3)
        before, self._page, self._page_at = self._page if span_s <= MAX_SPAN_S else None, page, now
        return Scrape(reading_between(self.url.shown, before, page, span_s), address)
