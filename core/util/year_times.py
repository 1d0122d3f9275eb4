"""Converts between dates and seconds into a year, which is how a log's times are kept, since syslog gives no year.

The year is a leap year, in which every date exists, and January 1 is its day 1.
"""

from datetime import datetime, timedelta

MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
YEAR_S = 366 * 86400
_DAY_ZERO = datetime(1999, 12, 31)
_DAYS_BEFORE = {month: (datetime(2000, month, 1) - _DAY_ZERO).days - 1 for month in range(1, 13)}


def seconds_into_year(month: int, day: int, hour: int, minute: int, second: int) -> int | None:
    """Returns a time as seconds into the year, or None if there is no such month."""
    days = _DAYS_BEFORE.get(month)
    return None if days is None else (((days + day) * 24 + hour) * 60 + minute) * 60 + second


def year_time_text(seconds: float | None) -> str | None:
    """Formats seconds into the year, as in `Mar 9 02:41:18`."""
    if seconds is None:
        return None
    moment = _DAY_ZERO + timedelta(seconds=int(seconds) % YEAR_S)
    return f"{MONTHS[moment.month - 1]} {moment.day} {moment:%H:%M:%S}"
