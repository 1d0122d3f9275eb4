"""Reads a trace of PyTorch's profiler."""

from stallwatch.probes.files.reader import BaseReader

READERS: tuple[type[BaseReader], ...] = ()
