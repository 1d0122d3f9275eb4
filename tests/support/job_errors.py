"""Simulated errors in the logs of jobs."""

SEEDS = []
