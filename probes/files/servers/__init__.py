"""Reads the metrics pages of inference servers, both for `analyze` and for the live probe."""
