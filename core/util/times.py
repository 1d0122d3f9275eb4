"""Parses and formats times and ranges as people type and read them, in the local time zone."""

import re
from dataclasses import dataclass
from datetime import datetime

from stallwatch.util.durations import MAX_CHARS, Ambiguous, parse_duration

MAX_AGO_S = 20 * 366 * 86400
FORMS = "10m, 01:47, 'yesterday 23:00' or 2026-12-25T01:47:00Z"
_UNIX_TIME = re.compile(r"(?:@\d{1,11}|\d{10})(?:\.\d+)?", re.ASCII)


def _refuse_bare_number(text: str) -> None:
    """Refuses a number that is as likely to be a clock time, a date or a Unix time as a count of seconds."""
    clock = re.fullmatch(r"([01]?\d|2[0-3])[.,]([0-5]\d)", text) or re.fullmatch(r"(0?\d|1\d|2[0-3])([0-5]\d)", text)
    if re.fullmatch(r"0\d+|\d{4,}", text):
        forms = [f"{int(text)}s"]
        if clock:
            forms.append(f"{clock[1]:0>2}:{clock[2]}")
        elif day := re.fullmatch(r"(20\d\d)([01]\d)([0-3]\d)", text):
            forms = ["-".join(day.groups())]
        elif len(text) == 13:  # milliseconds, as in Grafana's links
            forms = [f"@{text[:10]}"]
        raise Ambiguous(text, *forms)
    if clock and not text.isdecimal():
        raise Ambiguous(text, f"{clock[1]:0>2}:{clock[2]}", f"{int(clock[1])}.{clock[2]}s")


def ago_s(text: str) -> float | None:
    """Returns how long ago the text says, or None if it gives a date or a clock time. Raises `Ambiguous`."""
    text = text.strip()
    if text.lower() == "now":
        return 0.0
    if len(text) > MAX_CHARS or _UNIX_TIME.fullmatch(text):
        return None
    length = re.sub(r"^(?:now ?)?-|ago$", "", text, flags=re.IGNORECASE).strip()
    if length == text:
        _refuse_bare_number(text)
        if re.search(r":|\d-\d", text):  # with no "ago", 00:10:00 is a clock time
            return None
    try:
        return parse_duration(length)
    except Ambiguous as error:
        clock = re.fullmatch(r"([01]?\d|2[0-3])h([0-5]\d)", text.lower())
        raise Ambiguous(text, *error.forms, *([f"{clock[1]:0>2}:{clock[2]}"] if clock else [])) from None


def parse_time(text: str, now: float, after: float | None = None, *, end_of_day: bool = False) -> float:
    """Returns the Unix time that the text means. Raises `ValueError` with a message for the user.

    A time of day, or a date with no year, is the latest such one up to `now`, or else the first from `after` on.
    A day alone is its start, unless `end_of_day`.
    """
    try:
        if _UNIX_TIME.fullmatch(text.strip()):
            return float(text.strip().removeprefix("@"))
        if (seconds := ago_s(text)) is not None:
            if seconds <= MAX_AGO_S:
                return now - seconds
        elif len(text) <= MAX_CHARS:
            from stallwatch.util.moments import read_moment

            if moment := read_moment(text):
                when = moment.timestamp(now, after, end_of_day=end_of_day)
                local_time(when)  # the first and last years of the calendar cannot be shown
                return when
    except Ambiguous:
        raise
    except (ValueError, ArithmeticError, OSError) as error:
        raise ValueError(f"'{text}' is no time: {error}") from None
    raise ValueError(f"'{text}' is not a time such as {FORMS}")


def zone_name(moment: float) -> str:
    """Returns the local zone at that time, as in `UTC` or `CET (UTC+01:00)`."""
    local = datetime.fromtimestamp(moment).astimezone()
    offset, name = local.strftime("%z"), local.tzname() or ""
    numeric = f"UTC{offset[:3]}:{offset[3:5]}"
    if name == "UTC" and not local.utcoffset():
        return name
    return f"{name} ({numeric})" if name.isalpha() else numeric


def local_time(moment: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(moment).strftime(form)


def time_text(moment: float) -> str:
    return f"{local_time(moment)} {zone_name(moment)}"


def span_text(since: float, until: float) -> str:
    """Formats a range of Unix times. The date and the zone are given once where both ends share them."""
    if zone_name(since) != zone_name(until):
        return f"{time_text(since)} to {time_text(until)}"
    return f"{local_time(since)} to {time_text(until).removeprefix(local_time(since, '%Y-%m-%d '))}"


@dataclass(frozen=True)
class Range:
    """Holds a time range as it was typed.

    It is parsed late, since what `10m` means depends on what is read: a recording's present is its end.
    """

    since: str | None = None
    until: str | None = None

    def __bool__(self) -> bool:
        return self.since is not None or self.until is not None

    def at(self, now: float) -> tuple[float, float]:
        """Returns both ends as Unix times, given the present. An open end is infinite."""
        since = -float("inf") if self.since is None else parse_time(self.since, now)
        after = since if self.since is not None and ago_s(self.since) is None else None
        until = float("inf") if self.until is None else parse_time(self.until, now, after, end_of_day=True)
        if until < since:
            raise ValueError(f"the range ends at {time_text(until)}, before it begins at {time_text(since)}")
        # Times are shown to the second, so one that is copied from our output takes in all of that second.
        return since, until + 0.999 if until % 1 == 0 else until
