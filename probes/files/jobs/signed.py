"""Turns the errors of a job's log that have a signature into matches."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from stallwatch.probes.files.jobs.errors import Error
from stallwatch.samples.matches import Match

MAX_MATCHES = 64


def match_of(error: Error, host: str | None, name: str) -> Match | None:
    """Returns the match of an error in the file `name`, or None if it has no signature."""
    if not (signature := error.signature):
        return None
    values = (error.signed[1] if error.signed else {}) | ({"host": host} if host else {})
    return Match(signature.id, f"{name}:{error.number}", error.brief, values)


def survived_matches(errors: Sequence[Error], name: str) -> tuple[Match, ...]:
    """Returns a match for each device whose errors matter even if the job went on.

    Each process that has the device open logs the same event, so the count is that of the one which logged most.
    """
    of_device: defaultdict[tuple[str, str | None, str | None], list[Error]] = defaultdict(list)
    for error in errors:
        if error.signed and error.signed[0].outlasts_steps:
            of_device[error.signed[0].id, error.writer.host, error.signed[1].get("device")].append(error)
    matches = []
    for its in list(of_device.values())[:MAX_MATCHES]:
        if match := match_of(its[0], its[0].writer.host, name):
            count = max(Counter(error.writer for error in its).values())
            matches.append(replace(match, count=count))
    return tuple(matches)
