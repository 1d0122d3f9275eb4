"""Reads kernel logs, and the output of `lspci` and `turbostat`."""
