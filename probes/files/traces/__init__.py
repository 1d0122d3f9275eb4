"""Reads the traces of profilers."""
