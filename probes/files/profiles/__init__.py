"""Reads profiles: folded stacks, `perf script` and `perf report`."""
