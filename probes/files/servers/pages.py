"""Parses a server's metrics page with Prometheus's own parser, and makes a `ServerReading` of one page or two."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from stallwatch.probes.files.servers.tables import TABLES, Mean, Table
from stallwatch.samples.requests import ServerReading

# The parser is slow, so it sees only the lines that the tables name, and only so many of these.
MAX_SERIES, MAX_LINE_CHARS, MAX_PARSED_CHARS = 4096, 1000, 1 << 19
PIECE_CHARS = 8192
MAX_VALUE = 2.0**64
PROCESS_START = "process_start_time_seconds"
UNKNOWN_SERVER = "it has no metric of vLLM, SGLang, Triton, TGI or llama.cpp"
# A rise of fewer units of a total's last printed digit is too coarse for a mean.
MIN_LAST_DIGITS = 5

Labels = tuple[tuple[str, str], ...]


@cache
def _names() -> dict[str, tuple[str, Table]]:
    """Returns each metric and its table, by both spellings: some versions and collectors write `_` for the colon."""
    return {
        spelling: (name, table)
        for table in TABLES
        for name in table.names
        for spelling in (name, name.replace(":", "_"))
    }


@cache
def wanted_line() -> re.Pattern[str]:
    """Returns the pattern of a line that a reading needs. It begins with the newline before it, which is faster."""
    return re.compile(rf"\n[ \t]?((?:{'|'.join((*_names(), PROCESS_START))})[{{ \t].*)")


@dataclass
class Page:
    """Holds the wanted series of one scrape, by name and labels."""

    series: dict[str, dict[Labels, float]] = field(default_factory=dict)
    process_start: float | None = None
    time: float | None = None
    """The timestamp of its series, which few pages have."""

    @property
    def tables(self) -> list[Table]:
        return [table for table in TABLES if not table.names.isdisjoint(self.series)]

    @property
    def counters(self) -> set[str]:
        return self.series.keys() - {name for table in self.tables for name in table.gauge_names}

    @property
    def counted(self) -> float:
        """The sum of all its counters, which only grows while the server runs."""
        return sum(total for name in self.counters for total in self.series[name].values())

    def add(self, line: str) -> None:
        """Adds the series on a line that `wanted_line` has found. Raises `ValueError` if it is malformed."""
        from prometheus_client.parser import text_string_to_metric_families

        if len(line) > MAX_LINE_CHARS:
            raise ValueError(f"it has a line of over {MAX_LINE_CHARS} characters")
        try:
            ((sample,),) = (family.samples for family in text_string_to_metric_families(line))
            value, time = float(sample.value), float(sample.timestamp or 0)
        except Exception:  # the parser has no error type of its own, and quotes the line
            raise ValueError("it is not in Prometheus's text format") from None
        if not 0 <= value < MAX_VALUE:
            return
        if sample.name == PROCESS_START:
            self.process_start = value
        elif known := _names().get(sample.name):
            self._add_series(*known, sample.labels, value)
            self.time = time if 0 < time < MAX_VALUE else self.time

    def _add_series(self, name: str, table: Table, labels: dict[str, str], value: float) -> None:
        if labels.get(table.split_by) and name in table.gauge_names:
            return
        key = tuple(sorted(pair for pair in labels.items() if pair[0] not in table.copied_over))
        series = self.series.setdefault(name, {})
        series[key] = max(value, series.get(key, 0.0))

    def follows(self, before: "Page") -> bool:
        """Tells whether its counters go on from those of an earlier page, with no restart between them."""
        if self.process_start != before.process_start or self.tables[:1] != before.tables[:1]:
            return False
        pairs = [
            (before.series[name][labels], total)
            for name in self.counters & before.counters
            for labels, total in self.series[name].items()
            if labels in before.series[name]
        ]
        return all(earlier <= later for earlier, later in pairs) and (bool(pairs) or not before.counters)


def _wanted_lines(text: str, pause: Callable[[], None]) -> Iterator[str]:
    """Searches a piece at a time, since a search keeps all other threads from running."""
    begin = 0
    while begin >= 0:
        end = text.find("\n", begin + PIECE_CHARS)
        for line in wanted_line().findall(text, begin, len(text) if end < 0 else end):
            yield line
            pause()
        pause()
        begin = end


def parse_page(text: str, pause: Callable[[], None] = lambda: None) -> Page:
    """Returns the page with this text, and calls `pause` often. Raises `ValueError` if it is of no use."""
    page, chars = Page(), 0
    for count, line in enumerate(_wanted_lines(f"\n{text}", pause)):
        chars += len(line)
        if count >= MAX_SERIES or chars > MAX_PARSED_CHARS:
            raise ValueError("it has too many series")
        page.add(line)
    if not page.series:
        raise ValueError(UNKNOWN_SERVER)
    return page


def _rise(name: str, before: Page, page: Page) -> float:
    """Sums a counter's rise over models and engines. A new series began at 0: many appear with their first event."""
    earlier = before.series.get(name, {})
    return sum(total - earlier.get(labels, 0.0) for labels, total in page.series[name].items())


def _mean_s(mean: Mean, digits: int | None, before: Page, page: Page) -> float | None:
    if any(one.series.get(mean.total, {}).keys() != one.series.get(mean.events, {}).keys() for one in (before, page)):
        return None  # a saved page was cut between the two
    rises = {name: _rise(name, before, page) for name in (mean.total, mean.events)}
    for name, rise in rises.items():
        total = max(page.series[name].values())
        if digits and total and rise < MIN_LAST_DIGITS * 10 ** (math.floor(math.log10(total)) + 1 - digits):
            return None
    return round(rises[mean.total] * mean.unit_s / rises[mean.events], 6) if rises[mean.events] >= 1 else None


def _first_present(names: Iterable[str], page: Page) -> str | None:
    return next((name for name in names if name in page.series), None)


def _figures(table: Table, before: Page | None, page: Page) -> dict[str, float | None]:
    """Returns those fields of a reading for which the page has one table's metrics."""
    figures: dict[str, float | None] = {}
    for figure, names in table.gauges.items():
        if name := _first_present(names, page):
            values = page.series[name].values()
            # One engine with a full cache preempts its requests, however empty the others are.
            figures[figure] = round(min(1.0, max(values)), 4) if figure == "kv_cache_share" else sum(values)
    if before is None:
        return figures
    for figure, names in table.counters.items():
        if name := _first_present(names, page):
            figures[figure] = _rise(name, before, page)
    for figure, means in table.means.items():
        if mean := next((one for one in means if {one.total, one.events} <= page.series.keys()), None):
            figures[figure] = _mean_s(mean, table.digits, before, page)
    return figures


def _reading(source: str, before: Page | None, page: Page, span_s: float | None) -> ServerReading:
    figures: dict[str, Any] = {}
    for table in reversed(page.tables):
        figures |= _figures(table, before, page)
    return ServerReading(server=page.tables[0].server, source=source, span_s=span_s, **figures)


def reading_between(source: str, before: Page | None, page: Page, span_s: float | None) -> ServerReading:
    """Returns a page's gauges, and what was counted since the page before, unless the server has restarted."""
    if before and page.follows(before):
        return _reading(source, before, page, span_s)
    return _reading(source, None, page, None)


def reading_until(source: str, page: Page) -> ServerReading:
    """Returns a page's gauges, and what the server has counted in its whole life."""
    return _reading(source, Page(), page, None)
