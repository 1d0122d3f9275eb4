"""Builds the public answer from the engine's state: verdicts, coverage, signals and headroom."""
