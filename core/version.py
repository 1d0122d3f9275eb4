"""Holds the release number, which the build reads and `--version` shows."""

VERSION = "0.1.0"
