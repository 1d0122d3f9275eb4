"""Defines what a profiler's traces show of a job's GPUs."""

from stallwatch.samples.records import Sample


class Traces(Sample, frozen=True):
    """Sums up the traces of the ranks of one job."""
