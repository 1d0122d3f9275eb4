"""Removes private names from a recording, for `export --redact`."""
