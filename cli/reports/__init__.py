"""Formats the results of `report`, `diff`, `fleet` and `accept` as text, Markdown, HTML or JUnit XML."""
