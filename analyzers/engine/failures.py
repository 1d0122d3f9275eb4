"""Keeps a bug in one case, or in one consumer of a tick, from stopping the others."""

import logging
import math

import msgspec

from stallwatch.analyzers.case import CannotTell, Finding, NotApplicable, Outcome
from stallwatch.schema.verdicts import Evidence, Owner
from stallwatch.text import printable

log = logging.getLogger("stallwatch")

_VerdictFields = tuple[str, Owner, str, tuple[Evidence, ...], str, str, str | None, tuple[int, ...], tuple[str, ...]]


class Failures:
    """Remembers which parts have raised. Each is logged once, since a bug tends to return on every tick."""

    def __init__(self) -> None:
        self.latest: dict[str, str] = {}
        """By part, its last error."""

    def note(self, part: str, error: Exception) -> None:
        if part not in self.latest:
            log.error("%s failed", part, exc_info=error)
        self.latest[part] = printable(f"{type(error).__name__}: {error}")[:200]

    def guard(self, part: str) -> "_Guard":
        """Returns a context manager that notes what its block raises, and goes on after the block."""
        return _Guard(self, part)


class _Guard(msgspec.Struct):
    """Guards one block. A tick enters over a dozen, and `contextmanager` would take several times as long."""

    failures: Failures
    part: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.failures.note(self.part, error)
        return True


def check_outcome(outcome: Outcome) -> None:
    """Raises if a case returned something that could not be charged, stored or sent, so that this case is blamed."""
    if isinstance(outcome, list):
        for finding in outcome:
            _check_fields(finding)
            _check_loss(finding)
    elif not isinstance(outcome, (CannotTell, NotApplicable)):
        raise TypeError(f"it returned {type(outcome).__name__}, which is no outcome")


def _check_fields(finding: Finding) -> None:
    fields = (
        *(finding.subject, finding.owner, finding.what, finding.evidence, finding.remedy, finding.verify),
        *(finding.culprit, finding.ranks, finding.hosts),
    )
    msgspec.convert(msgspec.to_builtins(fields), _VerdictFields)
    for evidence in finding.evidence:
        if isinstance(evidence.value, float) and not math.isfinite(evidence.value):
            raise ValueError(f"its evidence '{evidence.name}' is no finite number")


def _check_loss(finding: Finding) -> None:
    if not (loss := finding.loss):
        return
    if not (finding.job and loss.intervals and loss.threads):
        raise ValueError("its loss has no job, no interval or no thread")
    if not all(math.isfinite(seconds) for interval in loss.intervals for seconds in interval) or loss.span_s <= 0:
        raise ValueError("its loss is no finite share of some time")
