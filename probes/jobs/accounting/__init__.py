"""Measures where the time of a job's threads goes, from BPF or from `/proc`."""
