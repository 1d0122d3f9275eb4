"""Judges the profiler's traces of each job together, whichever ranks they are from."""

from collections.abc import Sequence

from stallwatch.config import Config
from stallwatch.probes.files.intake.walk import FilePart
from stallwatch.schema.verdicts import Answer


def with_traces(answer: Answer, parts: Sequence[FilePart], config: Config) -> Answer:
    """Adds what the traces among these files show."""
    return answer
