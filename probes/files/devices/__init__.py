"""Reads the output of the tools for GPUs, NICs and drives."""
