"""Parsers of text formats. They take text, and leave the reading to their callers."""
