"""Manages the daemon as a process: its locks, privileges, memory, systemd and the health file."""
