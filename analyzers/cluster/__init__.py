"""Draws conclusions from the answers of many nodes, for `fleet`, `place` and `accept`."""
