"""Defines what the readers of benchmark results return."""

from dataclasses import dataclass, field

from stallwatch.probes.files.reader import Reading
from stallwatch.schema.acceptance import Measure


@dataclass
class Results(Reading):
    """Holds the measures that one reader found in a file, or why there are none."""

    measures: list[Measure] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """Why the run's figures cannot be trusted."""
    unreadable: str | None = None
    """Why this reader has no measures. It does not matter in a file that another reader has a result of."""
