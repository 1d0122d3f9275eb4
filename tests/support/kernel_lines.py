"""Simulated messages of the kernel."""

SEEDS = []
