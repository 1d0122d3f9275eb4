"""Reads a job's files and runs child processes safely, since a job is not trusted."""
