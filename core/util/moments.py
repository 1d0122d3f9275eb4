"""Reads dates and clock times as people type them, or paste them from logs. dateutil does the parsing."""

import re
import time as clock
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone, tzinfo

from dateutil import parser

from stallwatch.util.durations import Ambiguous

DAY = timedelta(days=1)
_DAYS_FROM_TODAY = {"yesterday": -1, "today": 0, "tomorrow": 1}
_CLOCK_WORDS = {"noon": "12:00", "midnight": "00:00"}
_HAS_CLOCK = re.compile(r"\d:\d\d|\d *[ap]\.?m\b|\dt\d{4}")
# dateutil fills what a text leaves out from a default. A field that comes out alike under both was in the text.
_DEFAULTS = datetime(2000, 1, 1, 0), datetime(2004, 3, 2, 1)
# The 29th of February comes at least once in this time.
_YEARS_TO_TRY = 8


@dataclass(frozen=True)
class Moment:
    """Holds what a text says of a date and a time. What it leaves out is None."""

    time_of_day: time | None = None
    zone: tzinfo | None = None
    year: int | None = None
    month_and_day: tuple[int, int] | None = None
    weekday: int | None = None
    days_from_today: int | None = None

    def timestamp(self, now: float, after: float | None = None, *, end_of_day: bool = False) -> float:
        """Returns the latest Unix time up to `now` that fits, or else the first from `after` on.

        A day alone means its start, unless `end_of_day`.
        """
        time_of_day = self.time_of_day or (time(23, 59, 59) if end_of_day else time())

        def on(days: list[date]) -> list[float]:
            """Returns the Unix times of that time of day on the days. It comes twice when clocks go back."""
            times = [time_of_day.replace(fold=fold) for fold in (0, 1)]
            return sorted(datetime.combine(day, one, self.zone).timestamp() for day in days for one in times)

        today = datetime.fromtimestamp(now, self.zone).date()
        if self.days_from_today is not None:
            return on([today + self.days_from_today * DAY])[0]
        if self.year and self.month_and_day:
            return on([date(self.year, *self.month_and_day)])[0]
        if after is not None:
            days = self._days_near(datetime.fromtimestamp(after, self.zone).date())
            return next(moment for moment in on(days) if moment >= after)
        days = self._days_near(today)
        # Today's date means this year's, also with a time that is still to come.
        if self.month_and_day or self.time_of_day is None:
            return on([max(day for day in days if day <= today)])[0]
        return [moment for moment in on(days) if moment <= now][-1]

    def _days_near(self, middle: date) -> list[date]:
        """Returns the days that fit, with at least one on each side of `middle`."""
        if self.month_and_day:
            month, day = self.month_and_day
            years = range(middle.year - _YEARS_TO_TRY, middle.year + _YEARS_TO_TRY + 1)
            days = (date(year, month, 1) + (day - 1) * DAY for year in years)
            return [one for one in days if one.month == month]
        days = (middle + offset * DAY for offset in range(-7, 8))
        return [one for one in days if self.weekday in (None, one.weekday())]


def _zone(name: str | None, offset_s: int | None) -> tzinfo | None:
    """Returns the zone that a text names. Of abbreviations only the local ones are known: CST is three zones."""
    if offset_s is not None:
        return timezone(timedelta(seconds=offset_s))
    if name is None:
        return None
    if name in clock.tzname:
        return timezone(timedelta(seconds=-(clock.timezone if name == clock.tzname[0] else clock.altzone)))
    raise ValueError(f"the zone {name} is not the local one; give its offset, as in 01:47+02:00")


def _for_dateutil(words: str) -> str:
    """Rewrites the zones that dateutil would refuse or misread: it takes UTC+02:00 to be two hours behind."""
    words = re.sub(r"(?:\b[a-z]{3,5} )?\((utc[+-][\d:]+)\)", r"\1", words)  # as we print it
    named_offset = r"(?:utc|gmt|\b[a-z]{1,3}[sde]t) ?([+-])(\d\d?)(?::?(\d\d))?\b"
    words = re.sub(named_offset, lambda match: f"{match[1]}{match[2]:0>2}:{match[3] or '00'}", words)
    return re.sub(r"(\d{4}):(?=\d\d:\d\d:\d\d)", r"\1 ", words).upper()  # a web server's 25/Dec/2026:01:47:03


def read_moment(text: str) -> Moment | None:
    """Returns what the text says, or None if it is no date or time. Raises `ValueError` for an impossible one."""
    names, rest = parser.parserinfo(), []
    weekday = days_from_today = None
    for word in text.lower().split():
        if word in _DAYS_FROM_TODAY and days_from_today is None:
            days_from_today = _DAYS_FROM_TODAY[word]
        elif names.weekday(word.rstrip(",.")) is not None and weekday is None:
            weekday = names.weekday(word.rstrip(",."))
        elif word != "at":
            rest.append(_CLOCK_WORDS.get(word, word))
    words = " ".join(rest)
    if not words:
        is_day = (weekday is None) != (days_from_today is None)
        return Moment(weekday=weekday, days_from_today=days_from_today) if is_day else None
    if match := re.search(r"(?<!\S)(\d\d?)[.h](\d\d)(?= *[ap]m|$)", words):
        raise Ambiguous(text, re.sub(rf"{match[1]}[.hH]{match[2]}", f"{match[1]}:{match[2]}", text))
    has_clock = bool(_HAS_CLOCK.search(words))
    if zone := re.fullmatch(r"(|\d{4}-\d\d-\d\d) ?(z|utc|gmt|(?:utc)?[+-]\d\d:?\d\d)", words):
        if not zone[1] and days_from_today is None:
            return None
        words, has_clock = f"{zone[1]} 00:00 {zone[2]}", True  # dateutil knows a zone only after a time
    try:
        one, other = (parser.parse(_for_dateutil(words), default=day, tzinfos=_zone) for day in _DEFAULTS)
    except parser.ParserError as error:
        if error.__cause__ is None:
            return None
        raise error.__cause__ from None
    has_year, has_month, has_day = one.year == other.year, one.month == other.month, one.day == other.day
    has_date = has_month and has_day
    if (one.hour == other.hour) != has_clock or (has_year or has_month or has_day) != has_date:
        return None
    if not has_clock and one.time() != time():  # dateutil takes 30s for a part of a clock time
        return None
    if not (has_clock or has_date):
        return None
    if days_from_today is not None and (has_date or weekday is not None):
        return None
    if has_date:
        _refuse_unsure_date(text, words, one, has_year)
    if has_year and weekday not in (None, one.weekday()):
        raise ValueError(f"{one:%Y-%m-%d} is a {one:%A}")
    return Moment(
        time_of_day=one.time() if has_clock else None,
        zone=one.tzinfo,
        year=one.year if has_year else None,
        month_and_day=(one.month, one.day) if has_date else None,
        weekday=weekday,
        days_from_today=days_from_today,
    )


def _refuse_unsure_date(text: str, words: str, read: datetime, has_year: bool) -> None:
    """Refuses a date whose day, month and year could be taken for one another, such as 01/02/2026."""
    year = f"{read.year:04}" if has_year else "YYYY"
    as_read, swapped = f"{year}-{read:%m-%d}", f"{year}-{read:%d-%m}"
    if has_year and year not in words:
        raise Ambiguous(text, f"the year in full and first, as in {as_read}")
    is_month_named = f"{read:%b}".lower() in words
    if is_month_named or re.search(rf"{year}\D?0?{read.month}\D?0?{read.day}", words):
        return
    if has_year and words.startswith(year):
        raise ValueError("month must be in 1..12")
    if read.day <= 12 and read.day != read.month:
        raise Ambiguous(text, as_read, swapped)
