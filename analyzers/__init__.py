"""Turns samples into verdicts, with no I/O and no clock, so that a recording replays to the same ones."""
