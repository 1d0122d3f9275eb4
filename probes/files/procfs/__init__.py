"""Parses the files of `/proc`, for the live probes and for `analyze`."""
