"""Writes a range of the history as a timeline in Chrome's trace format, which Perfetto opens."""
