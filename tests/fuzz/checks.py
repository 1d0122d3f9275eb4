"""What has to hold for any input: a result that can be printed, or a `StallwatchError`."""

import logging
import math
from contextlib import contextmanager, suppress

import msgspec

from stallwatch import StallwatchError
from stallwatch.cli.offline.answers import decode_answer
from stallwatch.cli.render import answer_text, to_json


class _Contained(logging.Handler):
    def __init__(self):
        super().__init__()
        self.errors = []

    def emit(self, record):
        self.errors += [record.exc_info[1]] if record.exc_info else []


@contextmanager
def no_fault():
    """A probe or a case that fails is only logged, so that the others go on. Here that is a fault too."""
    log, contained = logging.getLogger("stallwatch"), _Contained()
    level = log.level
    log.addHandler(contained)
    log.setLevel(logging.DEBUG)
    try:
        with suppress(StallwatchError):
            yield
    finally:
        log.removeHandler(contained)
        log.setLevel(level)
    if contained.errors:
        raise contained.errors[0]


def _check_figures(value, name):
    if isinstance(value, float):
        assert math.isfinite(value), f"{name} is {value}"
    elif isinstance(value, dict):
        for key, item in value.items():
            _check_figures(item, key)
    elif isinstance(value, list | tuple):
        for item in value:
            _check_figures(item, name)


def printed(value, as_text=repr):
    """msgspec would print NaN and infinity as null."""
    _check_figures(msgspec.to_builtins(value), type(value).__name__)
    as_text(value).encode(errors="backslashreplace")
    return to_json(value, compact=True).encode()


def answered(answer):
    """What one command prints, the next has to read."""
    assert len(decode_answer(printed(answer, answer_text)).verdicts) == len(answer.verdicts)
