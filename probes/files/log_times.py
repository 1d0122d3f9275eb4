"""Parses the timestamp at the start of a log line. Syslog gives no year, so times are seconds into an unknown one."""

import re
import time

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
MONTH = f"(?:{'|'.join(_MONTHS)})"
WEEKDAY = "(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)"
_UNIX_TIME = re.compile(r"(?<![\d.])(1\d{9})\.\d{3}")
_TIME = re.compile(rf"(?:({MONTH}) +|\d{{4}}-(\d\d)-)(\d\d?)[ T](\d\d):(\d\d):(\d\d)")
# glog's `E0309 02:41:18`, PyTorch's `[E309 02:41:18`, vLLM's `ERROR 03-09 02:41:18` and ts's `[03/09 02:41:18`.
_SHORT_TIME = re.compile(r"(?:\b[IWEF]|(?<![\w/-]))([01]?\d)[-/]?([0-3]\d) (\d\d):(\d\d):(\d\d)")
_YEAR_S = 366 * 86400
_DAYS_BEFORE = (0, 31, 60, 91, 121, 152, 182, 213, 244, 274, 305, 335)


def _seconds(month: int, day: int, hour: int, minute: int, second: int) -> int | None:
    """Returns a time as seconds into a leap year, in which every date exists. January 1 is its day 1."""
    return (((_DAYS_BEFORE[month - 1] + day) * 24 + hour) * 60 + minute) * 60 + second if 1 <= month <= 12 else None


def time_of(prefix: str) -> int | None:
    """Returns the time in the text as seconds into its year, taken as a leap year, or None if it has none."""
    if not (match := _TIME.search(prefix)):
        unix = _UNIX_TIME.search(prefix)
        return time_of(time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(int(unix[1])))) if unix else None
    month = _MONTHS.index(match[1]) + 1 if match[1] else int(match[2])
    return _seconds(month, *map(int, match.groups()[2:]))


def is_later(one: int | None, other: int | None) -> bool:
    """Returns whether `one` is less than half a year after `other`. It is False if either is unknown."""
    return one is not None and other is not None and 0 < (one - other) % _YEAR_S < _YEAR_S / 2


def time_in_job_log(text: str) -> int | None:
    """Returns what `time_of` does, also for the short forms of a job's loggers."""
    if (found := time_of(text)) is not None or not (match := _SHORT_TIME.search(text)):
        return found
    return _seconds(*map(int, match.groups()))
