"""Parses the timestamp at the start of a log line. Syslog gives no year, so times are seconds into an unknown one."""

import re
import time
from functools import lru_cache

from stallwatch.util.year_times import MONTHS, YEAR_S, seconds_into_year

MONTH = f"(?:{'|'.join(MONTHS)})"
WEEKDAY = "(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)"
_UNIX_TIME = re.compile(r"(?<![\d.])(1\d{9})\.\d{3}")
_TIME = re.compile(rf"(?:({MONTH}) +|\d{{4}}-(\d\d)-)(\d\d?)[ T](\d\d):(\d\d):(\d\d)")
# glog's `E0309 02:41:18`, PyTorch's `[E309 02:41:18`, vLLM's `ERROR 03-09 02:41:18` and ts's `[03/09 02:41:18`.
_SHORT_TIME = re.compile(r"(?:\b[IWEF]|(?<![\w/-]))([01]?\d)[-/]?([0-3]\d) (\d\d):(\d\d):(\d\d)")


def time_of(prefix: str) -> int | None:
    """Returns the time in the text as seconds into its year, taken as a leap year, or None if it has none."""
    if not (match := _TIME.search(prefix)):
        unix = _UNIX_TIME.search(prefix)
        return time_of(time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(int(unix[1])))) if unix else None
    return _time_of_fields(*match.groups())


@lru_cache(maxsize=64)
def _time_of_fields(month_name: str | None, month: str, *rest: str) -> int | None:
    """Converts the groups of `_TIME`. The messages of a storm share their second."""
    return seconds_into_year(MONTHS.index(month_name) + 1 if month_name else int(month), *map(int, rest))


def is_later(one: int | None, other: int | None) -> bool:
    """Returns whether `one` is less than half a year after `other`. It is False if either is unknown."""
    return one is not None and other is not None and 0 < (one - other) % YEAR_S < YEAR_S / 2


def time_in_job_log(text: str) -> int | None:
    """Returns what `time_of` does, also for the short forms of a job's loggers."""
    if (found := time_of(text)) is not None or not (match := _SHORT_TIME.search(text)):
        return found
    return seconds_into_year(*map(int, match.groups()))
