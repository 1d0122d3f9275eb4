"""Holds the probes for hangs and crashes: the threads of a job that pauses, its collectives, and how its ranks end."""
