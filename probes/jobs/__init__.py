"""The `jobs` probe: which jobs run, their ranks, and where the time of each went."""
