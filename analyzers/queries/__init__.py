"""Answers the questions about a window of samples that several cases ask."""
