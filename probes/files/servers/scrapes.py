"""Reads saved scrapes of an inference server's metrics page, and gives a `ServerMetrics` sample.

Totals say nothing of the present, so one scrape gives only its gauges. Two may lie in one file or in two.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from stallwatch.probes.files.log_times import time_of
from stallwatch.probes.files.reader import Block, Reader, Reading, known
from stallwatch.probes.files.servers import pages
from stallwatch.probes.files.servers.pages import Page, reading_between, reading_until
from stallwatch.probes.files.servers.tables import TABLES
from stallwatch.samples import AnySample
from stallwatch.samples.requests import ServerMetrics, ServerReading
from stallwatch.text import percent

MAX_SCRAPES, MAX_LINES = 64, 50_000
MAX_SPAN_S = 86400
_PREFIXES = ("vllm:", "vllm_", "sglang:", "sglang_", "nv_inference_", "tgi_", "llamacpp:", "llamacpp_")
_GAUGES = {name for table in TABLES for name in table.gauge_names}
_FAMILY = re.compile(r"# HELP (\S+)")
# A line that stands above a page: a header of the reply, or what `date` prints.
_DATE = re.compile(r"(?:(?:< )?[Dd]ate: |# )?(?:[A-Z][a-z]{2},? .{6,30}\d\d:\d\d.{0,20}|\d{4}-\d\d-\d\d[ T].{8,24})")
_UNIX_TIME = re.compile(r"(?:# )?(1\d{9}(?:\.\d+)?)")
_DAY_FIRST = re.compile(r"(\d\d?) ([A-Z][a-z]{2}) \d{4}")


@dataclass
class SavedScrape:
    """Holds one page in a file."""

    file: str
    source: str
    time: float | None
    page: Page = field(default_factory=Page)
    is_damaged: bool = False
    """A line of it could not be read."""

    @property
    def server(self) -> tuple[str, float | None]:
        return self.page.tables[0].server, self.page.process_start


def _time_on(line: str) -> float | None:
    """Returns the time on a line that holds nothing else."""
    if unix := _UNIX_TIME.fullmatch(line):
        return float(unix[1])
    time = time_of(_DAY_FIRST.sub(r"\2 \1", line)) if _DATE.fullmatch(line) else None
    if time is not None and (half := re.search(r" (\d\d):\d\d:\d\d ([AP])M", line)):
        return time + 12 * 3600 * ((half[2] == "P") - (half[1] == "12"))
    return time


def _comparable(first: SavedScrape, last: SavedScrape) -> Page:
    """Returns the last page without the counters that the first may have lost, since it was cut short or filtered."""
    page, before = last.page, first.page.series
    kept = {name for table in page.tables for name in (*table.gauge_names, *table.counters.get("preemptions", ()))}
    series = {name: values for name, values in page.series.items() if name in before or name in kept}
    if first.is_damaged:
        series = {name: values for name, values in series.items() if values.keys() <= before.get(name, {}).keys()}
    return Page(series, page.process_start)


def _compare(scrapes: list[SavedScrape]) -> ServerReading:
    """Compares one server's last scrape with its first since it started."""
    if all(one.time is not None for one in scrapes):
        scrapes = sorted(scrapes, key=lambda one: one.time or 0.0)
    elif len({one.file for one in scrapes}) > 1:  # names need not be in order, but totals only grow
        scrapes = sorted(scrapes, key=lambda one: one.page.counted)
    *earlier, last = scrapes
    first = next((one for one in earlier if last.page.follows(one.page)), None)
    if first is None or not (page := _comparable(first, last)).series:
        return reading_between(last.source, None, last.page, None)
    span_s = last.time - first.time if first.time and last.time else 0.0
    reading = reading_between(last.source, first.page, page, round(span_s, 3) if 0 < span_s < MAX_SPAN_S else None)
    return replace(reading, earlier=reading_until(first.source, first.page))


def _server_readings(readings: Sequence[Reading]) -> list[ServerReading]:
    by_server: dict[tuple[str, float | None], list[SavedScrape]] = {}
    for scrape in (scrape for one in readings if isinstance(one, ScrapesReading) for scrape in one.scrapes):
        by_server.setdefault(scrape.server, []).append(scrape)
    return [_compare(scrapes) for scrapes in by_server.values()]


@dataclass
class ScrapesReading(Reading):
    """Holds the scrapes in one file, to be compared with those in the node's other files."""

    scrapes: list[SavedScrape] = field(default_factory=list)

    def samples_among(self, readings: Sequence[Reading]) -> list[AnySample]:
        """Only the node's last such file gives the sample, so that it comes once."""
        is_last = self is [one for one in readings if isinstance(one, ScrapesReading)][-1]
        return [ServerMetrics(servers=tuple(_server_readings(readings)))] if is_last else []


class Scrapes(Reader):
    """Splits a file into scrapes, each of which ends where a metric comes again."""

    kind = "server metrics"
    command = "`date; curl -s HOST:PORT/metrics` twice, a minute apart while the server is slow"
    source_of = ServerMetrics
    needs_live_check = True
    of_node = True
    marks = ("# HELP ", *sorted(_GAUGES), *sorted(name.replace(":", "_") for name in _GAUGES if ":" in name))
    start = re.compile(
        rf"# (?:HELP|TYPE) \w|\b(?:{'|'.join(_PREFIXES)})\w{{1,99}}(?:\{{| [\d.e+ ]{{1,40}}$)"
        r'|^\w{1,99}\{\w{1,99}="|^process_\w{1,99} \d',
        re.MULTILINE,
    )
    start_begins_line = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._scrapes: list[SavedScrape] = []
        self._seen: set[str] = set()
        """The families and series of the latest scrape."""
        self._time_above: float | None = None
        self._lines = 0

    @classmethod
    def needs_another_run(cls, readings: Sequence[Reading]) -> bool:
        return not any(reading.earlier for reading in _server_readings(readings))

    def wants(self, block: Block) -> bool:
        return not self.unread and super().wants(block)

    def feed(self, block: Block) -> None:
        lines, wanted = block.text.split("\n"), pages.wanted_line()
        for row, line in enumerate(lines):
            if self._lines >= MAX_LINES:
                self.unread = f"only its first {MAX_LINES:,} lines of metrics were read, to line {block.numbers[row]:,}"
                return
            if match := wanted.match(f"\n{line}"):
                self._lines, self.claimed = self._lines + 1, True
                scrape = self._scrape_with(re.sub(r"(?<=\})[^}]*$|^([^{ ]+) .*", r"\1", match[1][:2000]), block, row)
                # A last line with no newline may have lost digits.
                scrape.is_damaged |= row == len(lines) - 1 or not _add(scrape.page, match[1])
            elif family := _FAMILY.match(line):
                self._lines += 1
                self._scrape_with(family[0], block, row)
            elif len(line) < 64 and (time := _time_on(line.strip())) is not None:
                self._time_above = time

    def _scrape_with(self, key: str, block: Block, row: int) -> SavedScrape:
        """Returns the scrape that a family or a series belongs to, which is a new one if the latest has it already."""
        if not self._scrapes or key in self._seen:
            removed = block.times[row] if block.times else None
            time = self._time_above or (time_of(removed) if removed else None)
            self._scrapes.append(SavedScrape(self.name, self.cite(block.numbers[row]), time))
            self._seen, self._time_above = set(), None
            del self._scrapes[1 : -MAX_SCRAPES + 1]
        self._seen.add(key)
        return self._scrapes[-1]

    def finish(self) -> Reading | None:
        scrapes = [one for one in self._scrapes if one.page.series]
        for one in scrapes:
            one.time = one.page.time or one.time
        if not scrapes:
            return None
        last = reading_between("", None, scrapes[-1].page, None)
        kv_cache = None if last.kv_cache_share is None else percent(last.kv_cache_share)
        gauges = known(running=last.running, waiting=last.waiting, kv_cache=kv_cache)
        return ScrapesReading(known(server=last.server, scrapes=len(scrapes)) | gauges, scrapes=scrapes)


def _add(page: Page, line: str) -> bool:
    """Adds a line to a page, and tells whether it could be read."""
    try:
        page.add(line)
    except ValueError:
        return False
    return True
