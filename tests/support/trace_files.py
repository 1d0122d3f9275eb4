"""Simulated traces of PyTorch's profiler."""

SEEDS = []
