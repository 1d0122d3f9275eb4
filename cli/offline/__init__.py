"""Analyses collected files with no daemon, for `analyze`, `report`, `diff` and `accept`."""
