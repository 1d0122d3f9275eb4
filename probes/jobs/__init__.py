"""Holds the `jobs` probe, which finds the running jobs and their ranks, and measures where the time of each went."""
