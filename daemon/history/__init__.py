"""Writes, prunes, reads and exports the store and recordings."""
