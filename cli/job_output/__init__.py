"""Reads a job's steps from its output for `run --steps`, while that output goes on to the user unchanged."""
