"""The release number, read by the build and shown by `--version`."""

VERSION = "0.1.0"
