"""Judges live jobs that have stopped: who makes progress, who waits for whom, and which rank failed first."""
