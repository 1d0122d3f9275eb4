"""Holds the parts of cases that are too large for one file. Each module builds the findings of one kind."""
