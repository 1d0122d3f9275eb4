"""Reads what a benchmark or a training run printed, for `accept`."""
