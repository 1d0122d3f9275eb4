"""Keeps the little of a digest that a timeline needs, so that all the digests of a long period fit in memory."""

from typing import Literal

import msgspec
import zstandard
from msgspec.structs import replace

from stallwatch.schema.history import Digest, Series, VerdictSpan

Work = Literal["steps", "requests"]

_SERIES = msgspec.json.Decoder(tuple[Series, ...])
_NO_SERIES = b""


def spans_with_jobs(digest: Digest) -> tuple[VerdictSpan, ...]:
    """Returns a digest's verdict spans, each with the job that lost the time."""
    job_of = {verdict.id: verdict.job for verdict in digest.answer.verdicts}
    return tuple(span if span.job else replace(span, job=job_of.get(span.id)) for span in digest.spells)


class SlimDigest:
    """Holds a digest's times, verdict spans and series. The series stay compressed until they are asked for."""

    __slots__ = ("_series", "_working", "first_time", "last_time", "spells", "times", "watched_s")

    def __init__(self, digest: Digest, *, with_series: bool = True) -> None:
        self.first_time, self.last_time, self.watched_s = digest.first_time, digest.last_time, digest.watched_s
        self.times, self.spells = digest.times, spans_with_jobs(digest)
        jobs = digest.answer.signals.jobs or ()
        self._working = tuple(job.id for job in jobs if job.steps), tuple(job.id for job in jobs if job.requests)
        # The copy frees the spare room that the compressor leaves.
        packed = zstandard.compress(msgspec.json.encode(digest.series), 1) if with_series else _NO_SERIES
        self._series = bytes(memoryview(packed))

    @property
    def series(self) -> tuple[Series, ...]:
        return _SERIES.decode(zstandard.decompress(self._series)) if self._series else ()

    def shows(self, job: str, work: Work) -> bool:
        """Tells whether a job's steps, or its requests, were known in this digest."""
        return job in self._working[work == "requests"]
