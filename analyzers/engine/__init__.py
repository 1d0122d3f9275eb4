"""Runs the cases on each tick, and turns their findings into verdicts."""
